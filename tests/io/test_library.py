import shutil

import numpy as np
import pytest

import eorml as eo

BARE = {"unit": "mK", "redshifts": 8.0, "held_out": 0}


def library(folder, header="file,a,seed", row=lambda i: f"{i},{i}", shape=(4, 4, 4), **settings):
    for index in range(4):
        np.savez(folder / f"{index}.npz", sky=np.full(shape, index, "f4"), cell_mpc=2)
    lines = [header, *(f"{index}.npz,{row(index)}" for index in range(4))]
    (folder / "index.csv").write_text("\n".join(lines))
    return eo.Library(folder / "index.csv", **BARE | settings)


def simulated(folder, sky):
    return eo.simulate(
        folder,
        sky,
        eo.Prior(a=(-0.5, 3.5)),
        seed=0,
        workers=1,
        progress=False,
        max_failed_fraction=0.5,
    )


def test_names_that_differ_by_case_are_different_columns(tmp_path):
    sky = library(tmp_path, "File,A,a,Seed", lambda i: f"{10 * i},{i},{i}")
    rows = sky.rows("training", ("a", "A"), range(4))
    assert sorted(rows.tolist()) == [[i, 10 * i] for i in range(4)]
    with pytest.raises(eo.InputError, match="needs a column for each of a, A"):
        library(tmp_path).rows("training", ("a", "A"), range(4))
    with pytest.raises(eo.InputError, match="has 2 columns a"):
        library(tmp_path, "file,a,a,seed", lambda i: f"1,{i},{i}").rows(
            "training", ("a",), range(4)
        )


def test_its_description_is_the_one_that_stored_campaigns_hold(tmp_path):
    for index in range(2):
        (tmp_path / f"run {index}.cbin").write_bytes(bytes([index]) * 100_000)
    table = 'Runs\nFile;;Zeta;Seed;\n"run 0.cbin";;−1.5;1;\nrun 1.cbin;; 2e0;2; # last\n'
    (tmp_path / "index.csv").write_text(table, encoding="utf-8")
    assert eo.Library(tmp_path / "index.csv").describe()["table"] == "e84ceb5335e2"


@pytest.mark.parametrize(
    "other",
    [{"cell_mpc": 4}, {"sky": np.ones((4, 4, 5))}, {"redshift": 9}],
    ids=["cells", "shape", "redshift"],
)
def test_mixed_grids_stop_a_run(tmp_path, other):
    library(tmp_path)
    for index in range(4):
        arrays = {"sky": np.ones((4, 4, 4)), "cell_mpc": 2, "redshift": 8}
        np.savez(tmp_path / f"{index}.npz", **arrays | (other if index == 2 else {}))
    sky = eo.Library(tmp_path / "index.csv", **BARE | {"redshifts": None})
    with pytest.raises(eo.InputError, match=r"2\.npz holds .* a library needs one grid"):
        simulated(tmp_path / "run", sky)


def test_the_table_may_state_a_cubes_redshift(tmp_path):
    sky = library(tmp_path, "file,redshift,seed", lambda i: f"{7 + i},{i}", redshifts=None)
    assert sky({"redshift": 9}, seed=2).redshifts[0] == 9
    with pytest.raises(eo.InputError, match="one grid, redshift"):
        sky(seed=2)
    with pytest.raises(eo.InputError, match="for `redshifts`, not 8"):
        sky.replace(redshifts=8)({"redshift": 9}, seed=2)


def test_a_damaged_cube_is_a_failure_of_its_row(tmp_path):
    sky = library(tmp_path)
    (tmp_path / "0.npz").write_bytes((tmp_path / "0.npz").read_bytes()[:100])
    np.savez(tmp_path / "3.npz", sky=np.full((4, 4, 4), np.nan), cell_mpc=2)
    campaign = simulated(tmp_path / "run", sky)
    assert sorted(campaign.seeds.tolist()) == [1, 2] and len(campaign.failures) == 2


def test_one_rewritten_voxel_is_noticed_and_a_copy_is_no_change(tmp_path):
    (home := tmp_path / "cubes").mkdir()
    sky = library(home, shape=(64, 64, 32))
    simulated(tmp_path / "run", sky)
    shutil.copytree(home, copy := tmp_path / "copy")
    simulated(tmp_path / "run", sky.replace(table=copy / "index.csv"))
    with (copy / "1.npz").open("r+b") as file:
        file.seek(10_000)
        file.write(b"1234")
    changed = sky.replace(table=copy / "index.csv")
    assert changed.describe() == sky.describe()
    with pytest.raises(eo.InputError, match=r"1\.npz has changed"):
        simulated(tmp_path / "run", changed)

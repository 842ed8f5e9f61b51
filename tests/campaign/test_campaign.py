"""Storing, resuming and extending, on a pool."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from astropy import units
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_campaign

import eorml as eo
from eorml.campaign import store
from eorml.plumbing import files, identity

SKY = eo.Simulator(engine="torch", cells=12, box_mpc=48, redshift=8.0, device="cpu")
PRIOR = eo.Prior(log10_f_esc10=(-1.5, -0.5), log10_m_turn=(8, 9))
MODEL = eo.ForwardModel(SKY, eo.Telescope("ska-aa4", hours=100), eo.Wedge(angle_deg=30))
POWER = eo.PowerSpectrum1D(k_edges=[0.1, 0.4, 0.8])


@pytest.fixture(scope="module")
def run(pool):
    def run(folder, model=SKY, prior=PRIOR, **settings):
        settings = {
            "size": 24,
            "per_seed": 3,
            "seed": 4,
            "workers": pool,
            "progress": False,
        } | settings
        return eo.simulate(folder, model, prior, **settings)

    return run


@pytest.fixture(scope="module")
def whole(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole.folder, tmp_path / "copy")


def test_each_stored_sky_is_that_of_its_parameters_and_seed(whole):
    assert (len(whole), len(whole.seeds.unique()), len(whole.parameters.unique(dim=0))) == (
        24,
        8,
        24,
    )
    direct = SKY(PRIOR.named(whole.parameters[21:]), seed=whole.seeds[-1])
    assert whole[-1].geometry == direct.geometry
    torch.testing.assert_close(whole[-1].brightness_mk, direct[2].brightness_mk, rtol=0, atol=1e-3)
    torch.testing.assert_close(
        whole[-1].neutral_fraction.mean().double(), whole.mean_neutral_fraction[-1]
    )
    theta, cubes = list(whole.batches(10))[-1]
    assert torch.equal(theta, whole.parameters[20:])
    assert torch.equal(cubes[3].brightness_mk, whole[23].brightness_mk)


def test_plain_h5py_reads_it(whole):
    (path,) = whole.folder.glob("*.h5")
    with h5py.File(path) as file:
        assert json.loads(file.attrs["description"])["format_version"] == 1
        np.testing.assert_array_equal(file["parameters"], whole.parameters)
        np.testing.assert_array_equal(file["brightness_mk"][5], whole[5].brightness_mk)


def test_one_worker_growing_it_in_steps_gives_the_same(run, whole, tmp_path):
    with eo.Workers(1) as one:
        assert len(run(tmp_path, size=6, workers=one)) == 6
        assert_same_campaign(run(tmp_path, workers=one), whole)
        stored = sorted(tmp_path.glob("*.h5"))
        assert torch.equal(run(tmp_path, size=12, workers=one).parameters, whole.parameters[:12])
        assert sorted(tmp_path.glob("*.h5")) == stored


def test_summaries_are_the_same_from_stored_skies_and_from_fresh_ones(run, whole, tmp_path):
    stored = run(tmp_path / "stored", MODEL, summary=POWER, skies=whole)
    assert_same_campaign(stored, run(tmp_path / "fresh", MODEL, summary=POWER))
    direct = POWER(MODEL.observe(whole[7], seed=whole.noise_seeds[7])).values
    torch.testing.assert_close(stored.summaries[7], direct)
    with pytest.raises(eo.InputError, match="keeps only summaries"):
        stored[0]


def test_roles_share_no_seed_and_calibration_has_one_for_each_theta(run, whole, tmp_path):
    with pytest.raises(eo.InputError, match="fresh seed for each"):
        run(tmp_path, role="calibration")
    unseen = run(tmp_path, role="calibration", per_seed=1)
    seeds = torch.cat([unseen.seeds, unseen.noise_seeds, whole.seeds.unique(), whole.noise_seeds])
    assert len(seeds.unique()) == len(seeds)
    assert not torch.isin(unseen.parameters, whole.parameters).any()


def test_a_drawn_redshift_is_stored_with_each_sky(run, tmp_path):
    campaign = run(tmp_path, SKY.replace(redshift=None), eo.Prior(redshift=(7, 10)), size=6)
    assert [cube.redshifts[0] for cube in campaign] == campaign.parameters[:, 0].tolist()


@pytest.mark.parametrize("damage", ["truncated", "emptied", "one bit", "deleted"])
def test_damage_is_found_and_redone(run, whole, copy, damage):
    (path,) = copy.glob("*.h5")
    content = bytearray(path.read_bytes())
    content[content.find(whole[9].brightness_mk.numpy().tobytes()) + 100] ^= 1
    path.write_bytes({"truncated": content[:9000], "one bit": content}.get(damage, b""))
    if damage == "deleted":
        path.unlink()
    with pytest.raises(eo.EormlError, match="again"):
        list(eo.Campaign.open(copy))
    assert_same_campaign(run(copy), whole)


def test_a_damaged_manifest_is_written_again_but_only_for_the_same_settings(run, whole, copy):
    (copy / store.MANIFEST).write_text('{"form')
    with pytest.raises(eo.InputError, match="seed: stored 4, now 5"):
        run(copy, seed=5)
    assert_same_campaign(run(copy), whole)


def test_an_interrupted_merge_is_tidied(run, whole, copy, tmp_path):
    for part in run(tmp_path / "small", size=6).folder.glob("*.h5"):
        shutil.copy(part, copy)
    (copy / f"{files.TEMPORARY}abc").write_text("half a file")
    assert_same_campaign(eo.Campaign.open(copy), whole)
    run(copy)
    assert {path.name for path in copy.iterdir()} == {path.name for path in whole.folder.iterdir()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model": SKY.replace(fixed={"alpha_esc": 0})},
            "sky.inputs.ALPHA_ESC: stored -0.5, now 0",
        ),
        (
            {"prior": eo.Prior(log10_f_esc10=(-2, 0), log10_m_turn=(8, 9))},
            r"stored \[-1.5, -0.5\], now \[-2.0, 0.0\]",
        ),
        ({"prior": eo.Prior(log10_m_turn=(8, 9), log10_f_esc10=(-1.5, -0.5))}, "names: stored"),
        ({"seed": 5}, "seed: stored 4, now 5"),
    ],
)
def test_other_settings_are_refused_with_the_difference(run, whole, copy, changes, message):
    with pytest.raises(eo.InputError, match=message):
        run(copy, **changes)
    assert_same_campaign(eo.Campaign.open(copy), whole)


def test_another_simulator_version_is_refused(run, copy, monkeypatch):
    monkeypatch.setattr("eorml.sky.fast.engine.VERSION", "next")
    with pytest.raises(eo.InputError, match='engine_version: stored "1", now "next"'):
        run(copy)


def test_a_folder_in_use_or_holding_something_else_is_refused(run, copy, tmp_path):
    with (
        files.claim(copy, store.MANIFEST),
        pytest.raises(eo.InputError, match="another run is writing"),
    ):
        run(copy)
    with pytest.raises(eo.InputError, match=r"holds something else \('copy'"):
        run(tmp_path)


def test_users_callables_are_told_apart_by_what_they_do():
    def scaled(factor):
        return lambda cube: factor * cube

    described = [
        identity.describe(f)
        for f in (scaled(2), scaled(2), scaled(np.ones(3)), lambda c: c + 1, lambda c: c + 2)
    ]
    others = (slice(0, 2), slice(6, 9), {1}, {2}, 1 * units.deg, 1 * units.arcmin)
    described += [identity.describe(scaled(value)) for value in others]
    assert described[0] == described[1]
    assert len({identity.fingerprint(one) for one in described}) == 10


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 12))), st.integers(1, 50))
def test_shards_and_gaps_cover_every_simulation_once(spans, size):
    kept = store.without_overlaps(
        store.Shard(start, start + length, None) for start, length in spans
    )
    covered = [i for shard in kept for i in range(shard.start, min(shard.stop, size))]
    assert sorted(covered + [i for gap in store.gaps(kept, size) for i in gap]) == list(range(size))

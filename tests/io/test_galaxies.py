"""The cross-power with galaxies, against fields whose cross-power is known."""

import numpy as np
import pytest
import torch
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.table import Table
from radio_images import save
from scipy.stats import norm
from support import full_k

import eorml as eo
from eorml.cosmology import distance_mpc, hubble_per_mpc, planck, redshifts_at
from eorml.io.galaxies import galaxy_cross_power

SHAPE, CELL, FINE = (20, 20, 24), 4.0, 2
LOWEST, EDGES = 8.12, [0.1, 0.25, 0.4, 0.55]
REDSHIFTS = eo.slice_redshifts(LOWEST, SHAPE[2], CELL)
FRONT = float(distance_mpc(planck(), [LOWEST])[0])
K = np.linalg.norm(full_k([FINE * n for n in SHAPE], CELL / FINE), axis=0)
POWER, MK = 35.0, -20  # Of the overdensity up to k = 0.7/Mpc; and the brightness for each unit.
AMPLITUDE = torch.tensor(((K > 0) & (K < 0.7)) * np.sqrt(POWER / (CELL / FINE) ** 3))
# The cube's cells are centred half way between two fine ones.
SHIFT = torch.tensor(np.exp(0.5j * sum(full_k(K.shape, 1.0))))


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return save(tmp_path_factory.mktemp("sky") / "image.fits", CROTA2=90)


def on_sky(cells):
    """RA, Dec and z of positions in cells, by astropy alone."""
    distance = FRONT + CELL * cells[2]
    east, north = (cells[:2] - (SHAPE[0] - 1) / 2) * CELL / distance * units.rad
    places = SkyCoord(0.1, -30, unit="deg").spherical_offsets_by(east, north)
    return {"ra": places.ra.deg, "dec": places.dec.deg, "z": redshifts_at(planck(), distance)}


def universe(rng, galaxies=10_000, noise_mk=2.0, share=1.0):
    """A cube, and galaxies that trace its field on a finer grid over a share of each side."""
    modes = torch.fft.fftn(torch.from_numpy(rng.standard_normal(K.shape))) * AMPLITUDE
    delta, centred = (torch.fft.ifftn(one).real.numpy() for one in (modes, modes * SHIFT))
    seen = (np.indices(K.shape)[:2] < share * len(K)).all(0)
    counts = rng.poisson((1 + delta).clip(min=0) * seen * galaxies / seen.sum())
    cells = np.repeat(np.indices(K.shape).reshape(3, -1), counts.ravel(), axis=1) - 0.5
    cells = (cells + rng.uniform(-0.5, 0.5, cells.shape)) / FINE
    centred = centred[::FINE, ::FINE, ::FINE]
    cube = eo.Cube(MK * centred + noise_mk * rng.standard_normal(SHAPE), CELL, REDSHIFTS)
    return cube, on_sky(cells)


def expected(k):
    """The mock's fine cells undo part of a cell's window, and its density stops at zero."""
    sigma = np.sqrt(POWER * ((K > 0) & (K < 0.7)).mean() / (CELL / FINE) ** 3)
    return MK * POWER * (1 + (k.numpy() * CELL / FINE) ** 2 / 24) * norm.cdf(1 / sigma)


def randoms(rng, share):
    return on_sky(
        rng.uniform(size=(3, 20_000)) * np.multiply(SHAPE, [share, share, 1])[:, None] - 0.5
    )


@pytest.mark.parametrize(
    ("galaxies", "noise_mk", "share", "with_randoms"),
    [(300, 40, 1, False), (8000, 0, 1, False), (8000, 0, 0.5, True), (2000, 5, 0.5, False)],
    ids=["noisy", "sample variance", "small survey", "small survey without randoms"],
)
def test_values_are_unbiased_and_errors_match_the_scatter(
    image, rng, galaxies, noise_mk, share, with_randoms
):
    unclustered, results = randoms(rng, share) if with_randoms else None, []
    for _ in range(30):
        cube, catalogue = universe(rng, galaxies, noise_mk, share)
        results.append(
            galaxy_cross_power(cube, catalogue, like=image, k_edges=EDGES, randoms=unclustered)
        )
    values, errors = (np.stack([vars(r)[n] for r in results]) for n in ("values", "errors"))
    pulls = (values - expected(results[0].k)) / np.sqrt((errors**2).mean(0))
    assert np.abs(pulls.mean(0)).max() < 3.5 / np.sqrt(30)
    assert pulls.std() == pytest.approx(1, abs=0.22)


def test_redshift_errors_and_the_wedges_soft_edge_are_divided_out(image, rng):
    wedge, values = eo.Wedge(angle_deg=45), []
    for _ in range(6):
        cube, catalogue = universe(rng, noise_mk=0)
        same_modes = cube.with_brightness(cube.brightness_mk, wedge.replace(correct_edge=False))
        sigma = 3 * hubble_per_mpc(planck(), catalogue["z"])
        blurred = catalogue | {"z": rng.normal(catalogue["z"], sigma)}
        pairs = [(same_modes, catalogue), (wedge(cube), catalogue)]
        pairs += [(cube, catalogue), (cube, blurred | {"z_err": sigma}), (cube, blurred)]
        values.append(
            [galaxy_cross_power(*p, like=image, k_edges=[0.25, 0.55]).values.item() for p in pairs]
        )
    unfiltered, filtered, sharp, stated, unstated = np.mean(values, 0)
    assert filtered / unfiltered == pytest.approx(1, abs=0.05)  # Uncorrected, it is 0.9.
    assert stated / sharp == pytest.approx(1, abs=0.05)
    assert unstated / sharp < 0.85


def test_every_form_of_catalogue_gives_one_result(image, rng, tmp_path):
    cube, catalogue = universe(rng, 500)
    first = galaxy_cross_power(cube, catalogue, like=image, k_edges=EDGES)
    table = Table({"ID": [f"G#{i}" for i in range(len(catalogue["z"]))]})
    table["RAJ2000"] = catalogue["ra"] / 15
    table["DEJ2000"] = np.radians(catalogue["dec"]) * units.rad
    table["z_spec"], table["RAJ2000"].unit = catalogue["z"], "h"
    table.write(tmp_path / "galaxies.fits")
    table.rename_columns(["RAJ2000", "DEJ2000"], ["RA [h]", "Dec (rad)"])
    table.write(tmp_path / "galaxies.csv")
    eo.write(tmp_path / "maps.fits", cube, like=image)
    for name in ("galaxies.fits", "galaxies.csv"):
        found = galaxy_cross_power(
            cube, tmp_path / name, like=tmp_path / "maps.fits", k_edges=EDGES
        )
        torch.testing.assert_close((found.values, found.errors), (first.values, first.errors))
    assert first.galaxies == len(table)

    twice = {name: np.append(column, column[:200]) for name, column in catalogue.items()}
    weighted = catalogue | {"weight": 1 + (np.arange(len(table)) < 200)}
    batch = eo.Cube.stack([cube, cube.with_brightness(-cube.brightness_mk)])
    one, other = (
        galaxy_cross_power(batch, c, like=image, k_edges=EDGES) for c in (twice, weighted)
    )
    torch.testing.assert_close(one.values[0], -other.values[1])


def test_a_catalogue_elsewhere_and_a_cube_from_elsewhere_are_refused(image, rng):
    cube, catalogue = universe(rng, 100)
    for wrong, message in {
        ("ra", 180.0): "only 0 of",
        ("z", -2.0): "only 0 of",
        ("dec", -100.0): "declinations within",
        ("z", np.nan): "NaN",
    }.items():
        changed = catalogue | {wrong[0]: catalogue[wrong[0]] + wrong[1]}
        with pytest.raises(eo.InputError, match=message):
            galaxy_cross_power(cube, changed, like=image, k_edges=EDGES)
    with pytest.raises(eo.InputError, match="does not lie within"):
        galaxy_cross_power(
            eo.Cube(cube.brightness_mk, CELL, 8.2), catalogue, like=image, k_edges=EDGES
        )
    with pytest.raises(eo.InputError, match="no mode lies in"):
        galaxy_cross_power(cube, catalogue, like=image, k_edges=[0.01, 0.02])


def test_a_cube_on_a_gpu_gives_the_same(image, rng, gpu):
    cube, catalogue = universe(rng, 100)
    here, there = (
        galaxy_cross_power(one, catalogue, like=image, k_edges=EDGES)
        for one in (cube, cube.to("cuda"))
    )
    assert there.values.is_cuda
    torch.testing.assert_close(there.errors.cpu(), here.errors)

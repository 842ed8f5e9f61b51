"""Files written by released versions open in this one. Add to tests/stored; never rewrite it."""

import json

import numpy as np
import pytest
from support import ROOT

import eorml as eo

STORED = ROOT / "tests/stored/format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_campaigns():
    skies, summaries = (eo.Campaign.open(STORED / name) for name in ("skies", "summaries"))
    assert skies.parameters.tolist() == summaries.parameters.tolist() == EXPECTED["parameters"]
    assert skies.seeds.tolist() == EXPECTED["seeds"]
    assert [vars(failure) for failure in skies.failures] == EXPECTED["failures"]
    assert summaries.summaries.tolist() == EXPECTED["summaries"]
    last = skies[-1]
    assert (last.brightness_mk[1, 2].tolist(), last.neutral_fraction[1, 2].tolist()) == tuple(
        EXPECTED["line"]
    )
    assert (last.cell_mpc, last.redshifts.tolist(), last.cosmology.name) == (
        4.0,
        EXPECTED["redshifts"],
        "WMAP9",
    )


@pytest.mark.parametrize("name", EXPECTED["densities"])
def test_posteriors(name):
    posterior = eo.Posterior.load(STORED / f"{name}.h5")
    theta, x, expected = EXPECTED["parameters"], EXPECTED["summaries"], EXPECTED["densities"][name]
    if name.startswith("npe"):
        np.testing.assert_allclose(posterior.log_prob(theta, x), expected, atol=1e-4)
    elif name == "nre":  # Its normalisation is sampled.
        np.testing.assert_allclose(
            np.diff(posterior.log_prob(theta, x[0])), np.diff(expected), atol=1e-4
        )
    else:
        np.testing.assert_allclose(posterior.log_likelihood(x, theta), expected, atol=1e-3)
    assert posterior.training_seeds.tolist() == sorted(set(EXPECTED["seeds"]))


def test_compressor():
    maps = np.random.default_rng(0).random((4, 4, 4))
    compressed = eo.Compressor.load(STORED / "compressor.h5").compress(maps)
    np.testing.assert_allclose(compressed, EXPECTED["compressed"], atol=1e-5)


def test_reconstructor():
    network = eo.Reconstructor.load(STORED / "reconstructor.h5")
    cube = eo.Wedge()(eo.Cube(10 * np.random.default_rng(0).random((16, 16, 16)), 2.5, 8.0))
    line = network.ionised_probability(cube)[1, 2]
    np.testing.assert_allclose(line, EXPECTED["ionised"], atol=2e-3)  # Some CPUs use bfloat16.
    assert network.training[0]["step"] == 60 and network.domain.cell_mpc == (2.5, 2.5)

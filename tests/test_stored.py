"""Files written by released versions open in this one. Add to tests/stored; never rewrite it."""

import json

import numpy as np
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


def test_posteriors():
    for estimator, density in EXPECTED["log_prob"].items():
        posterior = eo.Posterior.load(STORED / f"{estimator}.h5")
        np.testing.assert_allclose(
            posterior.log_prob(EXPECTED["parameters"], EXPECTED["summaries"]), density, atol=1e-4
        )
        assert posterior.training_seeds.tolist() == sorted(set(EXPECTED["seeds"]))

"""The skies that train the posterior, and those of other physics that test it."""

import numpy as np
from survey import REDSHIFT_EDGES, SPECTRA

import eorml as eo

CONE = {"box_mpc": 240, "redshift_range": (6.2, 8.45)}
PRIOR = eo.Prior(
    log10_f_star10=(-1.8, -0.8),
    log10_f_esc10=(-2.4, -0.4),
    alpha_esc=(-1, 1),
    log10_m_turn=(7.5, 10.5),
)
HORIZONS_MPC = (15.0, 45.0)
# Each prior is narrowed to histories that are under way in the bands.
GALAXIES = eo.Prior(log10_f_esc10=(-1.4, -0.8), alpha_esc=(-0.6, 0.4), log10_m_turn=(8.3, 9.3))
QUICKER = {"DIM": 80, "ZPRIME_STEP_FACTOR": 1.04, "Z_HEAT_MAX": 16.0, "USE_TS_FLUCT": False}
TEMPLATES = {
    "const-zeta": (
        "const-zeta",
        {},
        eo.Prior(HII_EFF_FACTOR={"log_uniform": (10, 30)}, log10_m_turn=(8.3, 9.3)),
        40,
    ),
    "fixed-halos": ("fixed-halos", {}, GALAXIES, 30),
    "latest-discrete": ("latest-discrete", {"SAMPLER_MIN_MASS": 1e10}, GALAXIES, 20),
}


def own(work, role, size, workers):
    """Half of the skies with each limit on the distance that ionising photons travel."""
    return [
        eo.simulate(
            work / f"{role}-{horizon:g}",
            eo.Simulator(
                engine="torch", cells=48, fixed={"DIM": 96, "R_BUBBLE_MAX": horizon}, **CONE
            ),
            PRIOR,
            summary=SPECTRA,
            role=role,
            size=size // len(HORIZONS_MPC),
            per_seed=50 if role == "training" else 1,
            seed=seed,
            workers=workers,
        )
        for seed, horizon in enumerate(HORIZONS_MPC)
    ]


def other(work, name, workers):
    template, fixed, prior, size = TEMPLATES[name]
    sky = eo.Simulator(template=template, cells=40, fixed=QUICKER | fixed, **CONE)
    settings = {"summary": SPECTRA, "role": "calibration", "seed": 10, "workers": workers}
    return [eo.simulate(work / name, sky, prior, size=size, **settings)]


def arrays(campaigns):
    """θ, seeds, (skies, band, bin) power, and (skies, band) neutral fractions."""

    def joined(get):
        return np.concatenate([get(one) for one in campaigns])

    return (
        joined(lambda one: one.parameters),
        joined(lambda one: one.seeds),
        joined(lambda one: one.summaries.view(len(one), 3, -1)).astype(float),
        joined(lambda one: np.stack([*one.neutral_fractions(REDSHIFT_EDGES).values()], 1)[:, ::-1]),
    )

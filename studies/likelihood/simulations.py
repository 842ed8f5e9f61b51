"""The study's forward model, and its campaigns."""

from pathlib import Path

import eorml as eo

WORK = Path(__file__).parents[2] / "runs/likelihood"
SEED = 7
PRIOR = eo.Prior(
    log10_f_star10=(-1.8, -0.8),
    log10_f_esc10=(-1.6, -0.4),
    alpha_esc=(-1.0, 0.2),
    log10_m_turn=(8.0, 9.8),
)
FIDUCIAL = {"log10_f_star10": -1.3, "log10_f_esc10": -1.0, "alpha_esc": -0.5, "log10_m_turn": 8.7}
SKY = eo.Simulator(engine="torch", cells=32, box_mpc=160, redshift_range=(6.2, 9.2))
STEPS = eo.Telescope("ska-aa4", hours=1000), eo.Wedge()
POWER = eo.PowerSpectrum1D(k_edges=[0.1, 0.22, 0.32, 0.42, 0.52, 0.65], chunks=4)
CAMPAIGNS = {
    "training": {"size": 32_000, "per_seed": 16},
    "realisation": {"size": 4000, "per_seed": 16, "one_sky": True},
    "fiducial": {"size": 500, "role": "fiducial", "at": FIDUCIAL},
    "mock": {"size": 1, "role": "mock", "at": FIDUCIAL},
    "unseen": {"size": 10_000, "role": "calibration"},
}


def simulate(workers=None):
    with eo.Workers(workers) as started:
        for name, settings in CAMPAIGNS.items():
            sky = SKY.replace(engine="21cmfast") if name == "mock" else SKY
            model = eo.ForwardModel(sky, *STEPS)
            eo.simulate(
                WORK / name, model, PRIOR, seed=SEED, summary=POWER, workers=started, **settings
            )


def campaign(name):
    return eo.Campaign.open(WORK / name)

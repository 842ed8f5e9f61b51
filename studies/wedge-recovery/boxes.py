"""The 21cmFAST skies on which the networks are scored. No network has seen their seeds."""

from pathlib import Path

import numpy as np
import torch

import eorml as eo

WORK = Path(__file__).parents[2] / "runs/wedge-recovery"
CELLS = 128
# The paper simulated cells of 1.5 Mpc, and resampled them to 2.3 Mpc afterwards.
FINE, COARSE = 1.5, 300 / CELLS
SEEDS = {FINE: range(7001, 7005), COARSE: range(7011, 7014)}
# The erratum's Table A2: the share of voxels that are not wholly ionised, and the mean IoU.
TABLE_A2 = {
    0.270: 0.813,
    0.351: 0.795,
    0.432: 0.770,
    0.510: 0.749,
    0.583: 0.718,
    0.645: 0.686,
    0.698: 0.647,
    0.745: 0.625,
}
HALF = 0.510
SHARES = {FINE: (0.08, *TABLE_A2, 0.95), COARSE: tuple(TABLE_A2)}


def redshifts(cell_mpc):
    """Where a box of another seed, on the torch engine, has each neutral share."""
    sky = eo.Simulator(engine="torch", cells=64, box_mpc=64 * cell_mpc)
    grid = np.array([5.8, 6.2, 6.5, 6.8, 7.1, 7.4, 7.7, 8.0, 8.5, 9.0, 10.0, 11.0])
    shares = [
        float((sky({"redshift": z}, seed=0).neutral_fraction > 0).double().mean()) for z in grid
    ]
    return {share: round(np.interp(share, shares, grid), 2) for share in SHARES[cell_mpc]}


def save(name, cube):
    np.savez_compressed(
        WORK / "partial.npz",
        brightness_mk=cube.brightness_mk.half().numpy(),
        ionised=(cube.neutral_fraction == 0).numpy(),
        history=cube.neutral_fraction.mean((0, 1)).numpy(),
        cell_mpc=cube.cell_mpc,
        redshifts=cube.redshifts,
    )
    (WORK / "partial.npz").rename(WORK / f"{name}.npz")


def load(name, device):
    """A clean cube, its ionised voxels, and the mean neutral fraction of each slice."""
    with np.load(WORK / f"{name}.npz") as file:
        cube = eo.Cube(file["brightness_mk"], float(file["cell_mpc"]), file["redshifts"])
        return cube.to(device), torch.from_numpy(file["ionised"]).to(device), file["history"]


def box_name(cell_mpc, share, seed):
    return f"box-{cell_mpc:.1f}-{share:.3f}-{seed}"


def make_boxes():
    WORK.mkdir(parents=True, exist_ok=True)
    for cell_mpc, seeds in SEEDS.items():
        sky, wanted = eo.Simulator(cells=CELLS, box_mpc=CELLS * cell_mpc), redshifts(cell_mpc)
        for seed in seeds:
            for share, redshift in wanted.items():
                if not (WORK / f"{box_name(cell_mpc, share, seed)}.npz").exists():
                    save(box_name(cell_mpc, share, seed), sky({"redshift": redshift}, seed=seed))


CONE_SEEDS = {
    "light cone": range(7021, 7024),
    "coarse light cone": range(7031, 7037),
    "light cone in absorption": range(7041, 7043),
}


def cone_name(kind, seed):
    return f"{kind.replace(' ', '-')}-{seed}"


def make_cones():
    coarse = eo.Simulator(cells=32, box_mpc=160, redshift_range=(6.2, 9))
    cold = coarse.replace(template="Park19", redshift_range=(6, 14), rsd=True)
    skies = [
        (eo.Simulator(cells=64, box_mpc=128, redshift_range=(6.4, 8.6)), {}),
        (coarse, {}),
        (cold, {"log10_l_x": 39.0}),
    ]
    for kind, (sky, parameters) in zip(CONE_SEEDS, skies, strict=True):
        for seed in CONE_SEEDS[kind]:
            if not (WORK / f"{cone_name(kind, seed)}.npz").exists():
                save(cone_name(kind, seed), sky(parameters, seed=seed))

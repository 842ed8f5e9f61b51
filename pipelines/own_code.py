"""A toy simulator and a summary, for own-code.toml."""

import numpy as np

import eorml as eo

CELLS, CELL_MPC = 16, 4.0


def bubbles(parameters: dict[str, float], seed: int, brightness_mk: float) -> eo.Cube:
    """Spheres of ionised gas, at random in a uniform periodic box."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(0, CELLS, (rng.poisson(parameters["bubbles"]), 3, 1, 1, 1))
    apart = (np.indices((CELLS,) * 3) - centres + CELLS / 2) % CELLS - CELLS / 2
    neutral = (CELL_MPC * np.linalg.norm(apart, axis=1) > parameters["radius_mpc"]).all(0)
    return eo.Cube(brightness_mk * neutral, cell_mpc=CELL_MPC, redshifts=8.0)


def roughness(cube: eo.Cube) -> list[float]:
    """The mean step between neighbours along the line of sight."""
    return [float(cube.brightness_mk.diff().abs().mean())]

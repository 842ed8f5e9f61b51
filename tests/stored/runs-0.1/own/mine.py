import numpy as np

import eorml as eo


def sky(parameters, seed):
    values = np.random.default_rng(seed).normal(0, parameters["rms_mk"], (4, 4, 4))
    return eo.Cube(values, cell_mpc=4.0, redshifts=8.0)


def spread(cube):
    return [float(cube.brightness_mk.std())]

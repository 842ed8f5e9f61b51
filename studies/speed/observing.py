"""The telescope, wedge and summaries beside their peers, on one thread. About nine minutes.

Each size runs in a fresh process. `first` includes building masks, bins and uv maps; peers get
theirs ready-made where they can take them. Bins are the same on both sides.
"""

import contextlib
import io
import json
import sys
import warnings
from functools import partial

from timing import compared, in_fresh_process, on_cuda, peak_gb, record, rounded, seconds

SHAPES = {f"{n}³": (n, n, n) for n in (64, 128, 256)} | {"64 × 64 × 512 cone": (64, 64, 512)}
CELL = 2.0


def cube_of(shape):
    import torch

    import eorml as eo

    if shape[0] >= 200:
        values = torch.randn(shape).clamp_(min=0)
        return eo.Cube(
            values, CELL, eo.slice_redshifts(6, shape[2], CELL) if shape[2] > shape[0] else 8.0
        )
    where = {"redshift": 8.0} if shape[2] == shape[0] else {"redshift_range": (6.2, 10)}
    sky = eo.Simulator(engine="torch", cells=shape[0], box_mpc=CELL * shape[0], cache_gb=0, **where)
    cube = sky(seed=7).to("cpu").section(slice(shape[2]))
    return eo.Cube(cube.brightness_mk.contiguous(), CELL, cube.redshifts)


def our_steps():
    import numpy as np

    import eorml as eo

    log, linear = np.geomspace(0.09, 1.5, 11), np.linspace(0.05, 1.5, 11)
    return {
        "1D power": eo.PowerSpectrum1D(k_edges=log),
        "2D power": eo.PowerSpectrum2D(k_perp_edges=linear, k_par_edges=linear),
        "cross-power": lambda cube: eo.CrossPower(k_edges=log)(cube, cube),
        "equilateral bispectrum": eo.Bispectrum(k_edges=log),
        "bispectrum, all triangles": eo.Bispectrum(
            k_edges=np.linspace(0.05, 1.04, 11), triangles="all"
        ),
        "noise draw": partial(eo.Telescope("ska-aa4", hours=1000), seed=1),
        "wedge": eo.Wedge(window_mpc=128),
        "Minkowski functionals": eo.MinkowskiFunctionals(),
        "bubble sizes": eo.BubbleSizes(edges_mpc=np.geomspace(2, 100, 21)),
        "moments": eo.Moments(),
        "wavelet scattering": eo.WaveletScattering(scales_mpc=(2, 4, 8)),
        "maps": eo.Maps(shape=(8, 8, 16)),
    }


def peers_of(cube, steps):
    """{work: {peer: call}}"""
    import numpy as np
    import powerbox
    import scipy.special
    import skimage.measure
    import tools21cm as t2c
    import torch
    from scipy import stats

    # kymatio still imports a function that SciPy has renamed.
    scipy.special.sph_harm = lambda m, n, phi, theta: scipy.special.sph_harm_y(n, m, theta, phi)
    from kymatio.torch import HarmonicScattering3D

    data, z = cube.brightness_mk.numpy(), cube.redshifts
    sides, cells = [CELL * n for n in data.shape], len(data)
    log, linear = np.array(steps["1D power"].k_edges), np.array(steps["2D power"].k_par_edges)
    box = partial(powerbox.get_power, data, sides, bins_upto_boxlen=True, nthreads=1)
    uv_map, antennas = t2c.get_uv_map(cells, 8.0, boxsize=sides[0], int_time=1800.0, verbose=False)
    scattering = HarmonicScattering3D(2, data.shape, L=2, integral_powers=[1.0])
    levels = data.mean() + data.std() * np.array(steps["Minkowski functionals"].thresholds)
    antennas_xyz, _ = t2c.subarray_type_to_antxyz("AA4", verbose=False)

    def noise():
        # Channel by channel, as noise_cube_coeval does, but without its one-second sleep.
        settings = {"boxsize": sides[0], "uv_map": uv_map, "N_ant": antennas, "verbose": False}
        maps = [t2c.noise_map(cells, 8.0, 0.1, subarray_type=antennas_xyz, **settings) for _ in z]
        sky = [t2c.apply_uv_response_on_image(data[..., i], uv_map) for i in range(len(z))]
        return t2c.jansky_2_kelvin(np.stack(maps, -1), 8.0, sides[0]) + np.stack(sky, -1)

    peers = {
        "1D power": {
            "powerbox": partial(box, bins=log),
            "tools21cm": partial(t2c.power_spectrum_1d, data, kbins=log, box_dims=sides),
            "tools21cm on torch": partial(
                t2c.power_spectrum_1d, data, kbins=log, box_dims=sides, backend="torch"
            ),
        },
        "2D power": {
            "powerbox": partial(box, bins=linear, res_ndim=2),
            "tools21cm": partial(
                t2c.power_spectrum_2d, data, kbins=[linear, linear], box_dims=sides
            ),
        },
        "cross-power": {
            "tools21cm": lambda: [
                t2c.cross_power_spectrum_1d(data, data, kbins=log, box_dims=sides),
                *(t2c.power_spectrum_1d(data, kbins=log, box_dims=sides) for _ in range(2)),
            ]
        },
        "equilateral bispectrum": {
            "tools21cm": lambda: t2c.Bispectrum(data, sides, verbose=False).bispectrum_k(
                n_bins=log, verbose=False
            )
        },
        "noise draw": {"tools21cm": noise},
        # The peers give only the Euler characteristic, one of our four functionals.
        "Minkowski functionals": {
            "scikit-image": lambda: [skimage.measure.euler_number(data > level) for level in levels]
        },
        # A tenth of its default number of rays, and fewer than ours.
        "bubble sizes": {
            "tools21cm": partial(
                t2c.mfp, data == 0, boxsize=sides[0], iterations=10**6, verbose=False
            )
        },
        "moments": {
            "SciPy": lambda: [f(data, axis=None) for f in (np.var, stats.skew, stats.kurtosis)]
        },
        "wavelet scattering": {"kymatio": partial(scattering, torch.from_numpy(data))},
        "maps": {
            "scikit-image": partial(
                skimage.measure.block_reduce, data, (cells // 8, cells // 8, len(z) // 16), np.mean
            )
        },
    }
    if z[0] != z[-1]:
        peers["wedge"] = {
            "tools21cm": partial(t2c.rolling_wedge_removal_lightcone, data, z, CELL, 64)
        }
    return peers


def measure(shape):
    cube, steps = cube_of(shape), our_steps()
    first = {name: seconds(step, cube) for name, step in steps.items()}
    results = {}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        peers = peers_of(cube, steps)
        for name, step in steps.items():
            results[name] = {"first_ms": rounded(1e3 * first[name])} | on_cuda(step, cube)
            results[name] |= compared(partial(step, cube), peers.get(name, {}))
    return results


def measure_large(shape):
    cube, times = cube_of(shape), ("first_ms", "repeated_ms")
    return {
        name: {key: rounded(1e3 * seconds(step, cube)) for key in times}
        for name, step in our_steps().items()
    } | {"peak_gb": peak_gb()}


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["size", shape]:
            print(json.dumps(measure(json.loads(shape))))
        case ["large", shape]:
            print(json.dumps(measure_large(json.loads(shape))))
        case _:
            results = {
                name: in_fresh_process(__file__, "size", list(shape))
                for name, shape in SHAPES.items()
            }
            results["200 × 200 × 1000 cone"] = in_fresh_process(__file__, "large", [200, 200, 1000])
            record("observing", results)

"""Reading files, Fisher matrices and the U-Net, on one thread. About two minutes."""

import contextlib
import io
import json
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from astropy.io import fits
from observing import CELL, cube_of
from timing import compared, in_fresh_process, on_cuda, peak_gb, record

import eorml as eo
from eorml.reconstruction.reconstructor import build

SHAPES = {"64³": (64, 64, 64), "256³": (256, 256, 256), "200 × 200 × 1000 cone": (200, 200, 1000)}
FISHERS = {"500 skies of 50 entries": (500, 50, 50), "5000 skies of 500 entries": (5000, 500, 500)}
ARCMIN = 0.75


def radio_image(path, values):
    """Saves them by angle and falling frequency, and returns the MHz."""
    step = min(0.1, 70 / values.shape[2])
    axes = [
        ("RA---SIN", -ARCMIN / 60, 0),
        ("DEC--SIN", ARCMIN / 60, -30),
        ("FREQ", -step * 1e6, 2e8),
    ]
    header = {"BUNIT": "mK"}
    for number, axis in enumerate(axes, 1):
        cards = zip(("CTYPE", "CDELT", "CRVAL", "CRPIX"), (*axis, 1), strict=True)
        header |= {f"{card}{number}": value for card, value in cards}
    fits.writeto(path, values.T, fits.Header(header))
    return 200 - step * np.arange(values.shape[2])


def on_cubes(shape, folder):
    import tools21cm as t2c

    cube = cube_of(shape)
    values = cube.brightness_mk.numpy()
    t2c.save_cbin(str(cbin := folder / "cube.cbin"), values)
    mhz = radio_image(image := folder / "image.fits", values)
    read = partial(eo.read, cbin, cell_mpc=CELL, redshifts=cube.redshifts, unit="mK")
    works = {
        # The peer only copies the bytes. We also check the values, which the next row's peer does.
        "reading .cbin": (read, {"tools21cm": partial(t2c.read_cbin, str(cbin))}),
        "reading .cbin and refusing NaN": (
            read,
            {"tools21cm and NumPy": lambda: np.isfinite(t2c.read_cbin(str(cbin))).all()},
        ),
        "reading and regridding FITS": (
            partial(eo.read, image),
            {
                "tools21cm": lambda: t2c.observational_lightcone_to_physical(
                    fits.getdata(image).T.astype("f4"), mhz, ARCMIN, verbose=False
                )
            },
        ),
    }
    return {name: compared(*work) for name, work in works.items()} | bubbles(cube)


def bubbles(cube):
    """The peer is the network of Gagnon-Hartman et al. (2021), untrained, in our own code."""
    inside = cube.section(slice(int(cube.redshifts.searchsorted(10))))  # The network's domain.
    filtered, ours = eo.Wedge(angle_deg=75)(inside), eo.Reconstructor.pretrained("noiseless")
    paper = replace(ours, network=build({"kind": "paper"}, seed=0).eval(), mirrors=1)
    peers = {"the paper's U-Net": partial(paper.ionised_probability, filtered)}
    small = cube.geometry.voxels <= 128**3
    row = compared(partial(ours.ionised_probability, filtered), peers if small else {})
    return {"bubble map": row | on_cuda(ours.ionised_probability, filtered)}


def fisher(skies, pairs, entries):
    """No library takes these arrays. The formula alone has no error bar, and keeps its biases."""
    rng = np.random.default_rng(0)
    fiducial, minus = rng.normal(size=(skies, entries)), rng.normal(size=(3, pairs, entries))
    plus = minus + rng.normal(size=(3, 1, entries)) + 0.1 * rng.normal(size=minus.shape)

    def formula():
        slopes = (plus - minus).mean(1) / 2
        return slopes @ np.linalg.solve(np.cov(fiducial.T), slopes.T)

    ours = partial(eo.fisher, fiducial, plus, minus, np.ones(3))
    return {"Fisher matrix": compared(ours, {"the bare formula in NumPy": formula})}


if __name__ == "__main__":
    match sys.argv[1:]:
        case [size]:
            with (
                TemporaryDirectory() as scratch,
                contextlib.redirect_stdout(io.StringIO()),
                warnings.catch_warnings(action="ignore"),
            ):
                rows = (
                    fisher(*FISHERS[size])
                    if size in FISHERS
                    else on_cubes(SHAPES[size], Path(scratch))
                )
            print(json.dumps(rows | {"peak_gb": peak_gb()}))
        case _:
            record(
                "analysis", {size: in_fresh_process(__file__, size) for size in SHAPES | FISHERS}
            )

"""The study's figures."""

import maps
import numpy as np
from boxes import FINE, HALF
from matplotlib.figure import Figure

import eorml as eo

ARRAYS = {"ska-aa4": "SKA-Low AA4", "hera-350": "HERA-350"}


def draw_skill(skill, path):
    """Mean IoU against wedge angle and depth, for the network and for a Wiener filter."""
    figure = Figure((10, 7), layout="constrained")
    methods = {"iou_at_true_share": "network", "wiener_iou": "Wiener filter"}
    for axes, (array, title) in zip(figure.subplots(2, 2), ARRAYS.items(), strict=True):
        for axis, (key, method) in zip(axes, methods.items(), strict=True):
            scores = np.array(skill[array][key])[..., 0]
            image = axis.imshow(scores, origin="lower", vmin=1 / 3, vmax=0.9, aspect="auto")
            for (row, column), score in np.ndenumerate(scores):
                colour = "white" if score < 0.65 else "black"
                axis.text(column, row, f"{score:.2f}", ha="center", va="center", color=colour)
            axis.set_xticks(range(scores.shape[1]), [f"{angle}°" for angle in skill["angles_deg"]])
            axis.set_yticks(range(scores.shape[0]), skill["hours"])
            axis.set(title=f"{title}: {method}", xlabel="wedge angle", ylabel="hours")
    figure.colorbar(image, ax=figure.axes, label="mean IoU (chance is 0.33)", shrink=0.6)
    figure.savefig(path, dpi=85)


def draw_slices(path):
    """A sky, what two instruments keep of it, and what the network makes of that."""
    network, (seed, clean, _, _) = eo.Reconstructor.pretrained(), maps.stored(FINE, [HALF])[0]
    names = ("noiseless, 75°", maps.MILD)
    figure = Figure((15, 3.1 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(len(names), 5), names, strict=True):
        data = maps.observed(clean, maps.INSTRUMENTS[name], seed)
        rebuilt, probability = network.reconstruct(data)
        top = 3 * float(data.brightness_mk.std())
        panels = {
            "sky [mK]": (clean.brightness_mk, "magma", 0, 30),
            f"{name} [mK]": (data.brightness_mk, "RdBu_r", -top, top),
            "expected sky [mK]": (rebuilt.brightness_mk, "magma", 0, 30),
            "chance of being ionised": (probability, "Greys", 0, 1),
            "a sample [mK]": (network.sample(data, 1, seed).brightness_mk[0], "magma", 0, 30),
        }
        side = clean.cell_mpc * len(probability)
        for axis, (title, (field, colours, low, high)) in zip(axes, panels.items(), strict=True):
            image = axis.imshow(
                field[64].cpu(), colours, vmin=low, vmax=high, origin="lower", extent=(0, side) * 2
            )
            axis.set(title=title, xlabel="line of sight [Mpc]")
            figure.colorbar(image, ax=axis, shrink=0.7)
        axes[0].set_ylabel("across the sky [Mpc]")
    figure.savefig(path, dpi=70)

"""The study's two figures."""

import numpy as np
from matplotlib.figure import Figure

COLOURS = {"noiseless": "C0", "ska-aa4": "C1", "hera-350": "C2"}


def draw_curves(results, middle, table, path):
    figure = Figure((12.5, 3.9), layout="constrained")
    iou, cross, reliability = figure.subplots(1, 3)
    iou.plot(list(table), [row[-1] for row in table.values()], "ks--", label="Table A2 (noiseless)")
    for name, colour in COLOURS.items():
        rows = [results[name][key] for share in table if (key := f"{share:.3f}") in results[name]]
        x = [row["neutral_fraction"][0] for row in rows]
        iou.errorbar(
            x, *np.transpose([row["mean_iou"] for row in rows]), fmt="o-", color=colour, label=name
        )
        iou.plot(x, [row["filtered_map_at_best_threshold"][0] for row in rows], "x:", color=colour)
        cross.plot(middle[name]["k"], middle[name]["cross"], "o-", color=colour)
        curve = middle[name]["reliability"]
        enough = curve.voxels > 1000
        reliability.plot(curve.predicted[enough], curve.observed[enough], "o-", color=colour)
    fine = results["noiseless, 1.5 Mpc cells"].values()
    x, y = ([row[key][0] for row in fine] for key in ("neutral_fraction", "mean_iou"))
    iou.plot(x, y, "o--", color="C0", fillstyle="none", label="noiseless, 1.5 Mpc cells")
    iou.plot([], [], "x:", color="grey", label="best threshold on the filtered map")
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    iou.set(xlabel="neutral fraction of the label", ylabel="mean IoU")
    cross.set(
        xlabel="k [Mpc$^{-1}$]",
        ylabel="normalised cross-power with the label",
        xscale="log",
        ylim=(-0.05, 1),
    )
    reliability.plot([0, 1], [0, 1], color="black", linewidth=0.7)
    reliability.set(xlabel="predicted chance of being ionised", ylabel="share that is ionised")
    figure.savefig(path, dpi=85)


def draw_slices(maps, path):
    figure = Figure((11, 5.2 * len(maps)), layout="constrained")
    rows = iter(figure.subplots(2 * len(maps), 4))
    for name, (clean, observed, truth, probability) in maps.items():
        side, middle = clean.cell_mpc * len(truth), len(truth) // 2
        top = 3 * float(observed.brightness_mk.std())
        panels = {
            "clean [mK]": (clean.brightness_mk, "magma", 0, 25),
            f"{name}, filtered [mK]": (observed.brightness_mk, "RdBu_r", -top, top),
            "ionised": (truth, "Greys", 0, 1),
            "predicted chance": (probability, "Greys", 0, 1),
        }
        for across in (True, False):
            for axis, (title, (field, colours, low, high)) in zip(
                next(rows), panels.items(), strict=True
            ):
                plane = field[:, :, middle] if across else field[middle]
                image = axis.imshow(
                    plane,
                    cmap=colours,
                    vmin=low,
                    vmax=high,
                    origin="lower",
                    extent=(0, side, 0, side),
                )
                axis.set_title(title, fontsize=10)
                axis.set_xlabel("y [Mpc]" if across else "line of sight [Mpc]", fontsize=9)
                axis.set_ylabel("x [Mpc]" if across else "y [Mpc]", fontsize=9)
                axis.tick_params(labelsize=8)
                figure.colorbar(image, ax=axis, shrink=0.7)
    figure.savefig(path, dpi=70)

"""Scores of the network's samples of the sky."""

import numpy as np
import torch
from boxes import FINE, HALF
from maps import INSTRUMENTS, MILD, observed, simulated, stored, stored_cones, summary

import eorml as eo

TRIED = ("noiseless, 75°", MILD)
DRAWS = 19  # The truth's rank then has 20 values, which make exact intervals of 50%, 70% and 90%.


def power(cube):
    """Up to the Nyquist wavenumber, from twice the box's lowest."""
    lowest = 4 * np.pi / (cube.geometry.shape[0] * cube.cell_mpc)
    return eo.PowerSpectrum1D(k_edges=np.geomspace(0.99 * lowest, np.pi / cube.cell_mpc, 9))(cube)


def share_and_size(ionised):
    """The ionised share, and the mean length in cells of a chord through a bubble."""
    walls = sum((ionised & ~ionised.roll(1, axis)).sum((-3, -2, -1)) for axis in (-3, -2, -1)) / 3
    voxels = ionised.sum((-3, -2, -1))
    return torch.stack([voxels / ionised.shape[-3:].numel(), voxels / walls.clamp(min=1)], -1).cpu()


def compared(network, skies, steps, draws):
    """The samples' power over the truth's, their statistics, and the truth's rank among them."""
    drawn_power, true_power, errors, ranks = [], [], [], []
    for seed, clean, truth, _ in skies:
        network.require_unseen(seed)
        drawn = network.sample(observed(clean, steps, seed), draws, seed)
        true = power(clean.observed())
        drawn_power.append(power(drawn).values.mean(0).cpu().numpy())
        true_power.append(true.values.cpu().numpy())
        each, actual = share_and_size(drawn.brightness_mk == 0), share_and_size(truth)
        errors.append([each[:, 0].mean() - actual[0], each[:, 1].mean() / actual[1] - 1])
        ranks.append((each < actual).sum(0).numpy())
    ratios = np.array(drawn_power) / np.mean(true_power, 0)
    ratios += 1 - np.array(true_power) / np.mean(true_power, 0)
    results = {
        "skies": len(skies),
        "k": true.k.numpy().round(3).tolist(),
        "power_ratio": [summary(column) for column in ratios.T],
        "share_error": summary([one[0] for one in errors]),
        "size_error": summary([one[1] for one in errors]),
    }
    if draws == DRAWS:
        outside = np.minimum(ranks, DRAWS - np.array(ranks))
        results["coverage"] = {
            name: {f"{100 - 10 * tail}%": summary(column >= tail) for tail in (5, 3, 1)}
            for name, column in zip(("share", "size"), outside.T, strict=True)
        }
    return results


def spectra():
    """On 21cmFAST's boxes and light cones."""
    network = eo.Reconstructor.pretrained()
    cases = {
        "box": stored(FINE, [HALF])[:3],
        "coarse light cone": stored_cones("coarse light cone"),
    }
    return {
        case: {name: compared(network, skies, INSTRUMENTS[name], 1) for name in TRIED}
        for case, skies in cases.items()
    }


def coverage():
    """On torch-engine boxes with sources from within the training prior, since it needs many."""
    network = eo.Reconstructor.pretrained()
    sky = eo.Simulator(engine="torch", cells=24, box_mpc=72, redshift=7.5)
    skies = simulated(sky, 20, 9100, log10_f_esc10=(-1.3, -0.8), log10_m_turn=(8.4, 9.0))
    return {name: compared(network, skies, INSTRUMENTS[name], DRAWS) for name in [MILD]}

"""How parameters are written in plots and in GetDist, and the colours of plots."""

import re

from eorml.sky.parameters import canonical

BLUE, RED, GREY = "#1f5fa8", "#c8402f", "#d5d9de"
COLOURS = (BLUE, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#333333", "#8c510a")
LATEX = {
    "F_STAR10": r"\log_{10} f_{*,10}",
    "ALPHA_STAR": r"\alpha_*",
    "F_ESC10": r"\log_{10} f_{\rm esc,10}",
    "ALPHA_ESC": r"\alpha_{\rm esc}",
    "M_TURN": r"\log_{10}(M_{\rm turn}/M_\odot)",
    "t_STAR": r"t_*",
    "L_X": r"\log_{10}(L_X/{\rm SFR})",
    "NU_X_THRESH": r"E_0/{\rm eV}",
    "redshift": "z",
}


def latex(name: str) -> str:
    if band := re.fullmatch(r"neutral_fraction(_z([\d.]+)_([\d.]+))?", name):
        return r"\bar x_{\rm HI}" + (f"({band[2]}<z<{band[3]})" if band[1] else "")
    plain = re.sub(r"\W", "_", name, flags=re.ASCII).replace("_", r"\_")
    return LATEX.get(canonical(name), rf"{{\rm {plain}}}")


def label(name: str) -> str:
    return f"${latex(name)}$"

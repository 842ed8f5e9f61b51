"""How parameters are written in plots and in GetDist."""

import re

from eorml.sky.parameters import canonical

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
    plain = re.sub(r"\W", "_", name, flags=re.ASCII).replace("_", r"\_")
    return LATEX.get(canonical(name), rf"{{\rm {plain}}}")


def label(name: str) -> str:
    return f"${latex(name)}$"

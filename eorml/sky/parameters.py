"""Names of the simulator's inputs, and which of them a choice of physics reads.

Inside eorml an input goes by its name in 21cmFAST 4.1, whichever version is installed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from eorml.plumbing.errors import InputError

OURS = {
    "log10_f_star10": "F_STAR10",
    "alpha_star": "ALPHA_STAR",
    "log10_f_esc10": "F_ESC10",
    "alpha_esc": "ALPHA_ESC",
    "log10_m_turn": "M_TURN",
    "t_star": "t_STAR",
    "log10_l_x": "L_X",
    "e0_ev": "NU_X_THRESH",
    "x_ray_index": "X_RAY_SPEC_INDEX",
}

RENAMED_IN_4_3 = {
    "F_STAR10": "F_STAR10_ACG",
    "ALPHA_STAR": "ALPHA_STAR_ACG",
    "F_ESC10": "F_ESC10_ACG",
    "M_TURN": "M_TURN_STELLAR_FEEDBACK",
    "L_X": "LX_OVER_SFR_ACG",
    "F_STAR7_MINI": "F_STAR7_MCG",
    "ALPHA_STAR_MINI": "ALPHA_STAR_MCG",
    "F_ESC7_MINI": "F_ESC7_MCG",
    "L_X_MINI": "LX_OVER_SFR_MCG",
    "USE_MINI_HALOS": "USE_MCGS",
    "FIXED_VAVG": "V_CB_AVG_DEBUG",
    "INTEGRATION_METHOD_ATOMIC": "INTEGRATION_METHOD_ACGS",
    "INTEGRATION_METHOD_MINI": "INTEGRATION_METHOD_MCGS",
    "MIN_XE_FOR_FCOLL_IN_TAUX": "MIN_XE_FOR_NION_IN_TAUX",
}

_CANONICAL = OURS | {new: old for old, new in RENAMED_IN_4_3.items()}
_SET_ELSEWHERE = {"HII_DIM": "cells", "BOX_LEN": "box_mpc", "LOWRES_CELL_SIZE_MPC": "box_mpc"}


def canonical(name: str) -> str:
    return _CANONICAL.get(name, name)


def spoken(name: str) -> str:
    """An input's name for messages: eorml's own, if it has one."""
    return next((ours for ours, theirs in OURS.items() if theirs == name), name)


def canonical_inputs(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` under their canonical names, refusing one input named twice."""
    spelt: dict[str, str] = {}
    for name in values:
        if name in _SET_ELSEWHERE:
            raise InputError(f"{name} is set by the simulator's `{_SET_ELSEWHERE[name]}`; use that")
        if (other := spelt.setdefault(canonical(name), name)) != name:
            raise InputError(f"{other} and {name} are the same input; keep one")
    return {key: values[name] for key, name in spelt.items()}


@dataclass(frozen=True)
class Physics:
    """The switches that decide which inputs reach the brightness temperature."""

    spin_temperature: bool = False
    recombinations: bool = False
    minihalos: bool = False
    feedback: bool = False
    """Whether reionisation raises the turnover mass, even without minihalos."""
    constant_efficiency: bool = False
    halo_scatter: bool = False
    upper_turnover: bool = False
    turnover_is_mass: bool = True
    photon_conservation: bool = False
    dvdr: bool = False
    luminosity: bool = False
    """Whether the UV luminosity function is among the observables."""

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> Self:
        """The switches among all of 21cmFAST's inputs."""
        return cls(
            spin_temperature=inputs["USE_TS_FLUCT"],
            recombinations=inputs.get("INHOMO_RECO", inputs.get("RECOMB_MODEL") != "none"),
            minihalos=inputs["USE_MINI_HALOS"],
            feedback=inputs.get("USE_REIONIZATION_PHOTOHEATING_FEEDBACK", False),
            constant_efficiency=inputs["SOURCE_MODEL"] == "CONST-ION-EFF",
            halo_scatter=inputs["SOURCE_MODEL"] in ("DEXM-ESF", "CHMF-SAMPLER")
            or inputs["HALO_SCALING_RELATIONS_MEDIAN"],
            upper_turnover=inputs["USE_UPPER_STELLAR_TURNOVER"],
            turnover_is_mass=inputs["M_MIN_in_Mass"],
            photon_conservation=inputs["PHOTON_CONS_TYPE"] != "no-photoncons",
        )

    def missing_for(self, name: str) -> str | None:
        """The physics that an input or observable needs and this choice lacks, if there is any."""
        heating, varies = self.spin_temperature, not self.constant_efficiency
        rules = (
            (
                heating,
                "spin temperature (template 'Park19', or USE_TS_FLUCT)",
                "L_X NU_X_THRESH X_RAY_SPEC_INDEX NU_X_BAND_MAX NU_X_MAX R_MAX_TS N_STEP_TS "
                "CLUMPING_FACTOR X_RAY_Tvir_MIN spin_temperature_k kinetic_temperature_k",
            ),
            (
                heating or self.recombinations,
                "spin temperature or recombinations (template 'Park19')",
                "T_RE Y_He",
            ),
            (
                heating or self.recombinations or self.luminosity,
                "spin temperature, recombinations or the observable uv_luminosity_function",
                "t_STAR",
            ),
            (
                varies and not (self.minihalos or self.feedback or self.halo_scatter),
                "one population of galaxies, without scatter or feedback (template 'Park19')",
                "uv_luminosity_function",
            ),
            (self.recombinations, "recombinations (template 'Park19')", "ALPHA_UVB"),
            (
                self.minihalos,
                "minihalos (template 'minihalos')",
                "F_STAR7_MINI ALPHA_STAR_MINI F_ESC7_MINI L_X_MINI F_H2_SHIELD A_LW BETA_LW A_VCB "
                "BETA_VCB FIXED_VAVG POP3_ION",
            ),
            (not varies, "a constant efficiency (template 'const-zeta')", "HII_EFF_FACTOR"),
            (varies, "mass-dependent sources (template 'simple')", "ALPHA_STAR F_ESC10 ALPHA_ESC"),
            (varies or heating, "mass-dependent sources (template 'simple')", "F_STAR10 POP2_ION"),
            (
                self.halo_scatter,
                "discrete haloes (template 'latest-discrete')",
                "SIGMA_STAR SIGMA_LX SIGMA_SFR_LIM SIGMA_SFR_INDEX CORR_STAR CORR_SFR CORR_LX",
            ),
            (
                self.upper_turnover,
                "USE_UPPER_STELLAR_TURNOVER",
                "UPPER_STELLAR_TURNOVER_MASS UPPER_STELLAR_TURNOVER_INDEX",
            ),
            (varies or self.turnover_is_mass, "M_MIN_in_Mass = true", "M_TURN"),
            (not self.turnover_is_mass, "M_MIN_in_Mass = false", "ION_Tvir_MIN X_RAY_Tvir_MIN"),
            (self.photon_conservation, "a PHOTON_CONS_TYPE", "PHOTONCONS_CALIBRATION_END"),
            (self.dvdr and not heating, "dvdr = true without spin temperature", "MAX_DVDR"),
        )
        key = canonical(name)
        return next((needs for on, needs, names in rules if not on and key in names.split()), None)

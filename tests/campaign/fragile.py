"""A user's simulator that fails in every way, each in its own stretch of the prior."""

import ctypes
import os
import time

import numpy as np

import eorml as eo

FAULTS = {
    "SIGSEGV": 0.0,
    "no result within": 0.06,
    "GSL error": 0.09,
    "2 NaN": 0.15,
    "exit status 3": 0.21,
}
HEALTHY_FROM = 0.24


def fault_at(a):
    return None if a >= HEALTHY_FROM else [name for name, low in FAULTS.items() if a >= low][-1]


def simulate(parameters, seed, faults=True, seconds=0.0):
    values = parameters["a"] * np.random.default_rng(seed).standard_normal((6, 6, 6))
    time.sleep(seconds)
    match faults and fault_at(parameters["a"]):
        case "SIGSEGV":
            ctypes.string_at(0)
        case "no result within":
            time.sleep(1000)
        case "GSL error":
            raise RuntimeError("GSL error <script>")
        case "2 NaN":
            values[0, 0, :2] = np.nan
        case "exit status 3":
            os._exit(3)
    return eo.Cube(values, 4.0, 8.0)

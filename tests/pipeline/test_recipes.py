"""Any recipe or override gives the right value or our own error; and the limits of a job."""

import json
import os
import shlex
import subprocess
import tomllib
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import ROOT

import eorml as eo
from eorml.pipeline import parts, resources, sections
from eorml.pipeline.checks import rehearse
from eorml.pipeline.toml import overridden, read_tables

TABLES = tomllib.loads("""
prior = { log10_amplitude = [0, 2] }
sky = { kind = "gaussian", cells = 4, box_mpc = 16 }
campaign = { size = 40 }
wedge = { angle_deg = 10 }
summary.a = { kind = "power-1d", k_edges = [0.1, 2] }
summary.b = { kind = "imnn", of.kind = "moments" }
""")
RECORDS = {
    "sky": parts.SKIES["gaussian"],
    "campaign": sections.TrainingSet,
    "wedge": eo.Wedge,
    "foregrounds": eo.Foregrounds,
    "summary.a": eo.PowerSpectrum1D,
    "summary.b": sections.Imnn,
    "summary.b.of": eo.Moments,
    "inference": type(eo.Recipe(TABLES).inference),
    "fisher": sections.FisherSet,
    "fiducial": sections.Fiducial,
    "calibration": sections.CalibrationSet,
    "mock": sections.Mock,
}
ODD = ["self", "kind", "of", "function", "weights", "table", "log10_amplitude", "redshift", "a", ""]
PATHS = [f"{table}.{key}" for table, record in RECORDS.items() for key in record.model_fields]
PATHS += [f'{table}."{key}"' for table in (*RECORDS, "prior", "derived", "summary") for key in ODD]
PATHS += [
    *RECORDS,
    "seed",
    "summary",
    "prior",
    "derived.x.redshift",
    "neutral_fraction",
    "telescope",
]
WORDS = [*parts.SKIES, *parts.SUMMARIES, *ODD, "classical", "torch", "x.py:f", "\0", "x" * 5000]
NUMBERS = [0, 1, -1, 2, 30, 0.5, 1e-300, 1e300, 10**7, 10**30]
ATOMS = st.sampled_from([*map(json.dumps, [*WORDS, *NUMBERS, True]), "nan", "-inf", "1979-05-27"])
VALUES = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(st.sampled_from(ODD), inner).map(lambda pair: '{{"{}" = {}}}'.format(*pair))
    ),
    max_leaves=4,
)


@settings(max_examples=int(os.environ.get("EORML_FUZZ", 400)))
@given(st.lists(st.tuples(st.sampled_from(PATHS), VALUES).map("=".join), min_size=1, max_size=2))
def test_any_setting_is_taken_or_refused(overrides):
    with suppress(eo.EormlError):
        recipe = eo.Recipe(overridden(TABLES, overrides))
        resources.require_memory(recipe, 1)
        assert eo.Recipe(recipe.as_json).as_json == recipe.as_json
        if resources.sky_bytes(recipe) < 10**6:
            rehearse(recipe)


@settings(max_examples=300)
@given(st.text("ab.=\"'[]{}, \n#1\\é", max_size=12))
@example("a=" + "[" * 2000 + "]" * 2000)
@example("a=" + "9" * 5000)
@example(".".join("a" * 2000) + "=1")
def test_any_text_is_an_override_or_refused(text):
    with suppress(eo.InputError):
        changed = overridden({}, [text])
        with suppress(ValueError, RecursionError):
            assert changed == tomllib.loads(text)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("a.b=ska-aa4", {"a": {"b": "ska-aa4"}}),
        (" a . b = [1, 2] ", {"a": {"b": [1, 2]}}),
        ('derived."T_S at 7.9".redshift=7.9', {"derived": {"T_S at 7.9": {"redshift": 7.9}}}),
        ("a=x=y", {"a": "x=y"}),
    ],
)
def test_overrides_give_the_value_that_they_state(override, expected):
    assert overridden({}, [override]) == expected


@given(st.binary(max_size=30))
@example(b"a = " + b"[" * 2000 + b"]" * 2000)
@example(b"#" * 2**21)
def test_any_file_is_a_recipe_or_refused(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.toml").write_bytes(content)
    with suppress(eo.InputError):
        assert read_tables(path, ()) == tomllib.loads(content.decode("utf-8-sig"))


def test_a_recipe_made_in_python_is_stored_as_it_was_meant():
    summary = {"kind": "power-1d", "k_edges": np.array([0.1, 2.0])}
    prior = {"slope": torch.distributions.Beta(2.0, 3.0)}
    recipe = eo.Recipe(TABLES | {"summary": summary, "prior": prior})
    again = eo.Recipe(json.loads(json.dumps(recipe.as_json)))
    assert again.summaries == recipe.summaries and again.prior.describe() == recipe.prior.describe()


@pytest.mark.parametrize(
    ("slurm", "files", "megabytes"),
    [
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "4"}, {}, 400),
        ({"SLURM_MEM_PER_NODE": "300"}, {"job/step/memory.max": "max"}, 300),
        ({"SLURM_MEM_PER_NODE": "0"}, {"job/memory.max": 200 * 2**20}, 200),
        ({}, {"memory/old/memory.limit_in_bytes": 100 * 2**20}, 100),
    ],
)
def test_the_memory_is_that_of_the_job(tmp_path, monkeypatch, slurm, files, megabytes):
    (tmp_path / "membership").write_text("4:memory:/old\n0::/job/step\n")
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "environ", slurm)
    assert resources.usable_memory() == megabytes * 2**20
    with pytest.raises(eo.InputError, match="this job may use"):
        resources.require_memory(eo.Recipe(TABLES), 1)


def test_the_slurm_script_queues_training_like_itself(tmp_path):
    for name in ("srun", "sbatch"):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > "{tmp_path}/{name}.txt"\n')
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_ACCOUNT": "dp 004", "SLURM_JOB_PARTITION": "cosma8"}
    words = ["my recipe.toml", "out; $HOME", "--set", "seed=2"]
    environment = job | {"PATH": str(tmp_path)}
    subprocess.run(["/bin/bash", ROOT / "pipelines/slurm.sh", *words], env=environment, check=True)
    *options, wrapped = (tmp_path / "sbatch.txt").read_text().splitlines()
    assert options[-3:] == ["--account=dp 004", "--partition=cosma8", "--dependency=afterok:7"]
    run = ["eorml", "run", words[0], "--out", *words[1:]]
    assert shlex.split(wrapped.removeprefix("--wrap=")) == [*run, "--workers", "1"]
    assert (tmp_path / "srun.txt").read_text().splitlines() == [*run, "--until", "summarize"]

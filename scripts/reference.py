"""Write docs/api.md, and the tables of docs/recipes.md, from the code."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import eorml
from eorml.campaign.dispatch import CampaignSettings
from eorml.campaign.stencil import Stencil
from eorml.diagnostics.assessment import Assessment
from eorml.diagnostics.predictive import PredictiveCheck
from eorml.diagnostics.ranking import Information
from eorml.diagnostics.sbc import Calibration
from eorml.inference.familiarity import Familiarity
from eorml.inference.settings import Training
from eorml.io.cubes import Metadata
from eorml.io.spectra import Units
from eorml.io.tabulated import Spectrum
from eorml.pipeline import parts as recipe
from eorml.pipeline import sections as tables
from eorml.plumbing.record import Record
from eorml.summaries.base import Statistic
from eorml.training.loop import Schedule

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- The rest of this page is written by scripts/reference.py. -->\n"
LAYERS = {
    "plumbing": "Errors",
    "cosmology": "Cubes and priors",
    "cube": "Cubes and priors",
    "prior": "Cubes and priors",
    "sky": "Skies",
    "instrument": "Observing",
    "forward": "Observing",
    "summaries": "Summaries",
    "io": "Files",
    "campaign": "Campaigns",
    "reconstruction": "Networks",
    "training": "Networks",
    "compression": "Networks",
    "protocols": "Observing",
    "observables": "Cubes and priors",
    "inference": "Posteriors",
    "diagnostics": "Diagnostics",
    "report": "Plots",
    "pipeline": "Recipes",
}
# Results that calls return, and settings that they take by name.
RETURNED = (Spectrum, Stencil, Familiarity, Calibration, Assessment, PredictiveCheck, Information)
SETTINGS = (Metadata, Units, CampaignSettings, Schedule, Training)
IN_RECIPES = (*recipe.SKIES.values(), *recipe.STEPS.values(), *recipe.SUMMARIES.values())
# Whatever the reference lists must go on working, so it leaves out what only our own layers call.
INTERNAL = re.compile(
    r"_(?!_call__).*|describe|check|require.*|peak_bytes|mismatch|on|edge|varied|with_prior|networks"
    r"|can_crash|runs_on|distinct_seed|for_one_visit|apply|warn|gaussians|quoted|joined|at_least"
    r"|hidden_nats|least_precisions|sample_with_density|(Information\.at|ForwardModel\.of|Sky\.size)"
    r"|(Workers\.(?!is_root|count).*|(Library|Recipe)\.(?!load|model|summary$).*|Simulator\.batches)"
    r"|(Telescope|Foregrounds|Reconstructor)\.batch"
)


def table(heading: str, record: type[Record], skip: Iterable[str] = ()) -> str:
    lines = [f"\n{heading}\n"]
    if record.__name__ in eorml.__all__:
        lines += [f"`eo.{record.__name__}`\n"]
    lines += ["| Key | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in record.model_fields.items():
        if name not in skip:
            default = field.get_default(call_default_factory=True)
            shown = (
                "" if field.is_required() or default in (None, {}) else f"`{json.dumps(default)}`"
            )
            meaning = " ".join((field.description or "").split()).replace("|", "\\|")
            lines.append(
                f"| `{name}` | {'required' if field.is_required() else shown} | {meaning} |"
            )
    return "\n".join(lines) + "\n"


def recipes() -> str:
    parts = [table("## sky", recipe.SKIES["simulator"])]
    parts += [
        table(f'### sky, `kind = "{k}"`', recipe.SKIES[k])
        for k in ("gaussian", "library", "custom")
    ]
    parts += [table("## campaign", tables.TrainingSet)]
    parts += [table(f"## {name}", step) for name, step in recipe.STEPS.items()]
    several = "## summary\n\nOne table with a `kind`, or several named `[summary.NAME]`."
    several += " Those that are measured directly take these keys."
    parts += [table(several, Statistic)]
    parts += [
        table(f'### `kind = "{kind}"`', one, Statistic.model_fields)
        for kind, one in recipe.SUMMARIES.items()
    ]
    parts += [table("## inference\n\nAlso the settings of `eo.fit_posterior`.", Training)]
    derived = "## neutral_fraction\n\nWith this table, even empty, it is inferred along with θ."
    parts += [table(derived, tables.NeutralFraction), table("## fiducial", tables.Fiducial)]
    parts += [table("## calibration", tables.CalibrationSet), table("## mock", tables.Mock)]
    ranks = "With this table `eorml run` also ranks the summaries; `eorml forecast` does only that."
    parts += [table(f"## fisher\n\n{ranks}", tables.FisherSet)]
    return "".join(parts)


def prose(docstring: str | None) -> str:
    """As Markdown: arguments become a list, and examples a block."""
    text, _, arguments = inspect.cleandoc(docstring or "").partition("\n\nArgs:\n")
    text = re.sub(r"(?ms)^(>>>.*?)(?=\n\n|\Z)", r"```text\n\1\n```", text)
    items = re.findall(r"(?ms)^    (\w[\w, ]*): (.*?)(?=^    \w|^>>>|\Z)", arguments)
    listed = "\n".join(f"- `{name}`: {' '.join(meaning.split())}" for name, meaning in items)
    return f"{text}\n\n{listed}".strip()


def call(function: Any) -> str:
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return "(" + re.sub(r"^(self|cls)(, /)?(, |$)", "", ast.unparse(node.args)) + ")"


def members(kind: type) -> Iterable[str]:
    """A line for each public field, property and method that the class itself defines."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    made = next((node.body for node in body if getattr(node, "name", "") == "__init__"), [])
    for node, following in pairwise([*made, *body, None]):
        meaning = getattr(following.value, "value", "") if isinstance(following, ast.Expr) else ""
        if isinstance(node, ast.AnnAssign | ast.Assign) and not issubclass(kind, Record):
            target = ast.unparse(getattr(node, "target", None) or node.targets[0])
            name = shown = target.removeprefix("self.")
            if not meaning and (node in made or "repr=False" in ast.unparse(node)):
                continue
        elif isinstance(node, ast.FunctionDef):
            name, meaning, member = node.name, ast.get_docstring(node), getattr(kind, node.name)
            called = inspect.isfunction(member) or inspect.ismethod(member)
            shown = name + (call(member) if called else "")
        else:
            continue
        if not any(map(INTERNAL.fullmatch, (name, f"{kind.__name__}.{name}"))):
            yield f"- **`{shown}`** {textwrap.indent(prose(meaning), '  ').strip()}".rstrip()


def entry(thing: Any) -> str:
    name = "eo." * (thing.__name__ in eorml.__all__) + thing.__name__
    if inspect.isfunction(thing):
        return f"### {name}\n\n`{thing.__name__}{call(thing)}`\n\n{prose(thing.__doc__)}"
    parts = [f"### {name}"]
    if inspect.isfunction(made := vars(thing).get("__init__")) and not hasattr(
        thing, "__dataclass_fields__"
    ):
        parts.append(f"`{thing.__name__}{call(made)}`")
    parts.append(prose(ast.get_docstring(ast.parse(inspect.getsource(thing)).body[0])))
    if thing in (*IN_RECIPES, Statistic, Training):
        parts.append("Its arguments are [the keys of its table](recipes.md).")
    elif issubclass(thing, Record):
        parts.append(table("", thing).split("\n\n")[-1].strip())
    return "\n\n".join(filter(None, [*parts, "\n".join(members(thing))]))


def api() -> str:
    def layer(thing: Any) -> str:
        return LAYERS[thing.__module__.split(".")[1]]

    things = [*(getattr(eorml, name) for name in eorml.__all__), *RETURNED, *SETTINGS]
    order = [*LAYERS.values()]
    things.sort(key=lambda thing: order.index(layer(thing)))
    return "".join(
        f"\n## {title}\n\n" + "\n\n".join(map(entry, group)) + "\n"
        for title, group in groupby(things, layer)
    )


def pages() -> dict[Path, str]:
    made = {DOCS / "recipes.md": recipes(), DOCS / "api.md": api()}
    return {path: path.read_text().partition(MARK)[0] + MARK + text for path, text in made.items()}


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)

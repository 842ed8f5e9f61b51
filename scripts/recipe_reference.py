"""Write the tables of docs/recipes.md from the records' fields."""

import json
from collections.abc import Iterable
from pathlib import Path

import eorml
from eorml.inference.settings import Training
from eorml.pipeline import recipe, tables
from eorml.record import Record
from eorml.summaries.base import Summary

PAGE = Path(__file__).parents[1] / "docs/recipes.md"
MARK = "<!-- The rest of this page is written by scripts/recipe_reference.py. -->\n"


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


def page() -> str:
    parts = [PAGE.read_text().partition(MARK)[0], MARK, table("## sky", recipe.SKIES["simulator"])]
    parts += [
        table(f'### sky, `kind = "{k}"`', recipe.SKIES[k])
        for k in ("gaussian", "library", "custom")
    ]
    parts += [table("## campaign", tables.TrainingSet)]
    parts += [table(f"## {name}", step) for name, step in recipe.STEPS.items()]
    several = "## summary\n\nOne table with a `kind`, or several named `[summary.NAME]`."
    several += " All but `custom` take these keys."
    parts += [table(several, Summary)]
    parts += [
        table(f'### `kind = "{kind}"`', one, Summary.model_fields)
        for kind, one in recipe.SUMMARIES.items()
    ]
    parts += [table("## inference\n\nAlso the settings of `eo.fit_posterior`.", Training)]
    derived = "## neutral_fraction\n\nWith this table, even empty, it is inferred along with θ."
    parts += [table(derived, tables.NeutralFraction), table("## fiducial", tables.Fiducial)]
    parts += [table("## calibration", tables.CalibrationSet), table("## mock", tables.Mock)]
    parts += [table("## fisher\n\nFor `eorml forecast`.", tables.FisherSet)]
    return "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())

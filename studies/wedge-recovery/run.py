"""How well are ionised regions recovered, by which telescope and through which wedge?

    python studies/wedge-recovery/run.py [STAGE ...]

Stages keep their work in runs/wedge-recovery. Making the skies takes 15 minutes of one core.
Scoring takes a few minutes on a GPU, and about an hour of one core without.
"""

import json
import sys
from pathlib import Path

import boxes
import figures
import maps
import samples

HERE = Path(__file__).parent
SCORES = (
    maps.table_fine,
    maps.table_coarse,
    maps.instruments,
    maps.skill,
    maps.shapes,
    samples.spectra,
    samples.coverage,
)


def slices():
    figures.draw_slices(HERE / "slices.png")


def report():
    """Gather the stages' scores into results.json, and draw the map of skill."""
    names = [stage.__name__ for stage in SCORES]
    results = {name: json.loads((boxes.WORK / f"{name}.json").read_text()) for name in names}
    lines = [
        f"{json.dumps(name)}: {json.dumps(one, ensure_ascii=False)}"
        for name, one in results.items()
    ]
    (HERE / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    figures.draw_skill(results["skill"], HERE / "skill.png")


if __name__ == "__main__":
    for stage in (boxes.make_boxes, boxes.make_cones, *SCORES, slices, report):
        if stage.__name__ in (sys.argv[1:] or [stage.__name__]) and (found := stage()):
            (boxes.WORK / f"{stage.__name__}.json").write_text(json.dumps(found))

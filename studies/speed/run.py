"""Time everything beside its peers, on CUDA too where there is one, and write ratios.md.

python studies/speed/run.py [engine] [observing] [analysis] [calibration] [commands] [batches]

All six take about 50 minutes. With the word `table`, it only rewrites ratios.md from results.json.
"""

import json
import subprocess
import sys

from timing import HERE

PARTS = ("engine", "observing", "analysis", "calibration", "commands", "batches")
TENFOLD = ("power", "bispectrum", "noise", "wedge", "box, new seed")
GOALS = dict.fromkeys(TENFOLD, 10) | {"campaign": 4, "cone, new seed": 20, "new θ": 100}
GOALS |= {"`gaussian": 100, "`flow-likelihood": 10, "`nre": 10}
# Their peers do another job: the bare formula has no errors, and the bare read checks no value.
WITHOUT_GOAL = ("Fisher matrix", "reading .cbin")
TITLES = {
    "observing": "Telescope, wedge and summaries",
    "analysis": "Files, bubble maps and Fisher matrices",
    "commands, files": "Commands on a file",
    "commands, runs": "Whole runs",
}


def duration(ms):
    return "" if ms is None else f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1e3:.3g} s"


def line(work, size, row):
    peers, goal = row.get("peers_ms", {}), next((GOALS[k] for k in GOALS if k in work), 2)
    cells = [work, size, duration(row["repeated_ms"]), "", "", "", "", duration(row.get("cuda_ms"))]
    if peers:
        fastest = min(peers, key=peers.get)
        ratio = peers[fastest] / row["repeated_ms"]
        shown = f"{float(f'{ratio:.2g}'):g}"
        if work in WITHOUT_GOAL or "goal" in row:
            goal = ""
        elif ratio < goal:
            shown = f"**{shown}**"
        cells[3:7] = fastest, duration(peers[fastest]), shown, goal
    return "| " + " | ".join(map(str, cells)) + " |"


def engine(results):
    for name, found in results["engine"].items():
        kind, size = name.split(", ")
        for key, work in (("new_seed", "new seed"), ("new_theta", "new θ")):
            ms = {side: 1e3 * found[side][key] for side in found.keys() - {"ratio"}}
            row = {"repeated_ms": ms["torch"], "peers_ms": {"21cmFAST": ms["21cmfast"]}}
            yield f"{kind}, {work}", size, row | {"cuda_ms": ms.get("cuda")}


def calibration(results):
    for name, found in results.items():
        if name.startswith("calibration, "):
            sides = found.keys() - {"ratio"}
            ms = {side: 1e3 * found[side]["seconds"] / found[side]["posteriors"] for side in sides}
            row = {"repeated_ms": ms["ours"], "peers_ms": {"sbi": ms["sbi"]}}
            size = f"each of {found['ours']['posteriors']:,}"
            yield f"`{name.split(', ')[1]}`", size, row | {"cuda_ms": ms.get("cuda")}


def batches(results):
    on_gpu = results.get("batches, cuda", {})
    for size, found in results["batches, cpu"].items():
        for start, work in (("warm", "campaign"), ("cold", "campaign, with start-up")):
            ours, release = (1e3 / found[side][start] for side in ("now", "release"))
            row = {"repeated_ms": ours, "peers_ms": {"eorml 0.1.0": release}}
            if size in on_gpu:
                row["cuda_ms"] = 1e3 / on_gpu[size][start]
            yield work, size, row


def pieces(results):
    for name, found in results["batches, pieces"].items():
        work, _, size = name.partition(", ")
        peers = {"eorml 0.1.0": 1e3 * found["release"]}
        yield work, size, {"repeated_ms": 1e3 * found["now"], "peers_ms": peers, "goal": None}


def by_work(section):
    rows = [(w, size, r) for size, found in section.items() for w, r in found.items()]
    order = [work for work, *_ in rows]
    return sorted((r for r in rows if r[0] != "peak_gb"), key=lambda r: order.index(r[0]))


def page(results):
    tables = {"The torch engine": engine(results), "Each sky of a campaign": batches(results)}
    tables["The slowest calls, beside the first release"] = pieces(results)
    tables["Calibration"] = calibration(results)
    tables |= {title: by_work(results[name]) for name, title in TITLES.items()}
    header = "| Work | Size | Ours | Fastest peer | Its time | Ratio | Goal | Ours on CUDA |\n"
    return (
        f"# Ratios against peers\n\nWritten by `run.py`, on {results['machine']}. Bold ratios miss "
        "their goal. [The README](README.md) has the methods, and says which rows are of 0.1.0.\n"
    ) + "".join(
        f"\n## {title}\n\n{header}{'| --- ' * 8}|\n" + "".join(line(*row) + "\n" for row in rows)
        for title, rows in tables.items()
    )


if __name__ == "__main__":
    if strange := set(sys.argv[1:]) - {*PARTS, "table"}:
        sys.exit(f"unknown part {strange.pop()}; choose from {', '.join(PARTS)}, table")
    for part in PARTS:
        if part in (sys.argv[1:] or PARTS):
            subprocess.run([sys.executable, HERE / f"{part}.py"], check=True)
    (HERE / "ratios.md").write_text(page(json.loads((HERE / "results.json").read_text())))

"""Template Park19 on the torch engine beside 21cmFAST: a light cone from z = 6 to 25.

python studies/speed/heating.py          one thread each, at 32³ and 64³: about ten minutes
python studies/speed/heating.py 128      the same at 128³: about an hour
python studies/speed/heating.py large    the 200³ light cone's memory
python studies/speed/heating.py cuda     on a GPU, which needs no 21cmFAST if given --tables

--torch leaves out 21cmFAST, and keeps the times that results.json has for it. Times on a CPU are
CPU times. The torch engine follows the physics of the installed 21cmFAST.
"""

import argparse
import json
import time

from timing import HERE, in_fresh_process, peak_gb, record, rounded, seconds

BOXES_MPC = {32: 150, 64: 150, 128: 300, 200: 300}
BATCHES = {32: 32, 64: 12, 128: 8}


def simulator(cells, **settings):
    import eorml as eo

    return eo.Simulator(
        template="Park19", cells=cells, box_mpc=BOXES_MPC[cells], redshift_range=(6, 25), **settings
    )


def thetas(count):
    """All nine parameters, within a few percent of their ranges from the template's values."""
    import numpy as np

    centres = {
        "log10_f_star10": (-1.3, 0.1),
        "alpha_star": (0.5, 0.05),
        "log10_f_esc10": (-1.0, 0.1),
        "alpha_esc": (-0.5, 0.05),
        "log10_m_turn": (8.7, 0.1),
        "t_star": (0.5, 0.05),
        "log10_l_x": (40.5, 0.2),
        "e0_ev": (500, 50),
        "x_ray_index": (1.0, 0.2),
    }
    rng = np.random.default_rng(0)
    return {name: mid + reach * rng.uniform(-1, 1, count) for name, (mid, reach) in centres.items()}


def cpu_seconds(call, *arguments, **named):
    began = time.process_time()
    call(*arguments, **named)
    return rounded(time.process_time() - began)


def measure(engine, cells):
    if cells == 200:
        return {
            "seconds": cpu_seconds(simulator(cells, engine="torch", device="cpu"), seed=1),
            "peak_gb": peak_gb(),
        }
    if engine == "21cmfast":
        sky = simulator(cells)
        times = {
            "new_seed": cpu_seconds(sky, seed=1),
            "each_theta": cpu_seconds(sky, thetas(1), seed=1),
        }
        return times | {"peak_gb": peak_gb()}
    sky, batch = (
        simulator(cells, engine="torch", device="cpu", physics_version=engine),
        BATCHES[cells],
    )
    return {
        "first": cpu_seconds(sky, seed=0),
        "new_seed": cpu_seconds(sky, seed=1),
        "one_theta": cpu_seconds(sky, thetas(1), seed=1),
        "batch": batch,
        "each_theta": rounded(cpu_seconds(sky, thetas(batch), seed=1) / batch),
        "peak_gb": peak_gb(),
    }


def compare(sizes, with_21cmfast):
    from eorml.sky.reference import PHYSICS_VERSION

    section, path = f"heating, 21cmFAST {PHYSICS_VERSION}", HERE / "results.json"
    rows = json.loads(path.read_text()).get(section, {})
    for cells in sizes:
        row = rows.setdefault(f"light cone, {cells}³", {})
        row["torch"] = in_fresh_process(__file__, cells, "--measure", PHYSICS_VERSION)
        if with_21cmfast:
            row["21cmfast"] = in_fresh_process(__file__, cells, "--measure", "21cmfast")
        if "21cmfast" in row:
            names = ("new_seed", "each_theta")
            row["ratio"] = {
                name: rounded(row["21cmfast"][name] / row["torch"][name]) for name in names
            }
        record(section, rows)


def on_gpu(cells, batch, tables):
    import torch

    sky = simulator(cells, engine="torch", device="cuda", tables=tables, cache_gb=30)
    torch.cuda.reset_peak_memory_stats()
    times = {
        "first": seconds(sky, seed=0),
        "new_seed": seconds(sky, seed=1),
        "one_theta": seconds(sky, thetas(1), seed=1),
        "each_theta": seconds(sky, thetas(batch), seed=1) / batch,
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
    }
    return {"gpu": torch.cuda.get_device_name(), "batch": batch} | {
        name: rounded(value) for name, value in times.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="*", default=["32", "64"])
    parser.add_argument("--tables", help="a file from Simulator.save_tables")
    parser.add_argument("--torch", action="store_true")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure, int(arguments.what[0]))))
    elif arguments.what == ["large"]:
        record("heating, 200³ light cone", in_fresh_process(__file__, 200, "--measure", "4.1"))
    elif arguments.what == ["cuda"]:
        cases = ((64, 64), (128, 16))
        record(
            "heating, cuda",
            {f"light cone, {n}³": on_gpu(n, rows, arguments.tables) for n, rows in cases},
        )
    else:
        compare(map(int, arguments.what), not arguments.torch)

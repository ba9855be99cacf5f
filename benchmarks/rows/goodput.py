"""Goodput under a kill and a replacement every 15 s, and the plot of it."""

import time
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.jobs import Ours, SleepingJob, Torchft, Torchrun
from benchmarks.table import Line, stack
from benchmarks.workers.workload import Workload

_STEP_SECONDS, _TASKS, _FAULT_SECONDS = 2.0, 112, 15


def measure(bench: Bench) -> dict[str, Any]:
    nodes, seconds = (3, 45) if bench.smoke else (8, bench.goodput_seconds)
    workload = Workload(_TASKS, _STEP_SECONDS * nodes / _TASKS)
    # With a lower minimum, the first node to be ready would start a long step alone.
    sizes = f"{nodes - 1}:{nodes}"
    systems = {
        "elastic_opd": lambda folder: Ours(folder, workload, f"--nnodes={sizes}"),
        "torchft": lambda folder: Torchft(folder, workload, least=nodes - 1),
        "torchrun": lambda folder: Torchrun(folder, workload, sizes),
    }
    kills = list(range(_FAULT_SECONDS, round(seconds), _FAULT_SECONDS))
    commits = {}
    for name, system in systems.items():
        with system(bench.folder / name) as job:
            commits[name] = _run(job, nodes, kills, seconds)
    return {"commits": commits, "kills": kills, "step_seconds": _STEP_SECONDS, "seconds": seconds}


def _run(job: SleepingJob, nodes: int, kills: list[int], seconds: float) -> list[float]:
    """When each step committed. The run ends with a step, so that no system loses a part of one."""
    start = time.monotonic()
    job.add_nodes(nodes)
    for moment in kills:
        time.sleep(max(0, start + moment - time.monotonic()))
        job.take_victim().kill()
        job.add_nodes()
    time.sleep(max(0, start + seconds - time.monotonic()))
    count = len(job.commits())
    job.wait_for(lambda: len(job.commits()) > count, "a last step")
    return [commit.time - start for commit in job.commits()[: count + 1]]


def lines(figures: dict[str, Any]) -> list[Line]:
    # As many nodes are up at every moment, and a step holds `step_seconds` of task time for each.
    commits, step = figures["commits"], figures["step_seconds"]
    whole = {name: len(times) * step / times[-1] for name, times in commits.items()}
    later = {
        name: (len(times) - 1) * step / (times[-1] - times[0]) if len(times) > 1 else 0
        for name, times in commits.items()
    }
    peers = [name for name in commits if name != "elastic_opd"]
    return [
        Line(
            f"Goodput over {figures['seconds']:g} s, start-up included (sleeping)",
            f"{whole['elastic_opd']:.1%}",
            stack(f"{name} {whole[name]:.1%}" for name in peers),
            "90% or more, and above both",
            whole["elastic_opd"] >= 0.9 and all(whole["elastic_opd"] > whole[name] for name in peers),
        ),
        Line(
            "Goodput in that run, from the first committed step",
            f"{later['elastic_opd']:.1%}",
            stack(f"{name} {later[name]:.1%}" for name in peers),
        ),
    ]


def plot(figures: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, end = figure.subplots(), figures["seconds"]
    for number, moment in enumerate(figures["kills"]):
        axes.axvline(
            moment, color="0.85", linewidth=1, label=None if number else "a node killed and replaced"
        )
    axes.plot([0, end], [0, end / figures["step_seconds"]], ":", color="0.4", label="no time lost")
    for (name, times), color in zip(
        figures["commits"].items(), ("#0072b2", "#e69f00", "#cc79a7"), strict=True
    ):
        axes.step([0, *times], range(len(times) + 1), where="post", color=color, linewidth=2, label=name)
    axes.set(xlim=(0, end), ylim=(0, None), xlabel="seconds since launch", ylabel="committed steps")
    axes.set_title("Progress under the same faults (sleeping tasks)", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", framealpha=1, edgecolor="white")
    figure.savefig(file, dpi=120)

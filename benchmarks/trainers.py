"""Real distillations that step in turn, so that a change in the machine's speed falls on all alike."""

import json
import os
import random
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.bench import BenchError, peers_bin
from benchmarks.jobs import WORKERS, Job, our_launcher

PAIRS = {
    "distilgpt2 from gpt2": ("distilbert/distilgpt2", "openai-community/gpt2"),
    "SmolLM2 135M from 360M": ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"),
}
# Each is one token in both tokenizers. Prompts of one length spare TRL all padding.
_WORDS = ("old", "river", "city", "went", "over", "small", "house", "and", "green", "light", "under", "road")
_PATIENCE = 900


class Trainer(NamedTuple):
    trl_class: str | None = None
    """None for ours."""
    workers: int = 1
    settings: Mapping[str, Any] = {}


def step_in_turn(
    folder: Path, pair: str, trainers: dict[str, Trainer], *, prompts: int, new_tokens: int, steps: int
) -> dict[str, dict[str, Any]]:
    """The seconds of each trainer's steps, after one to warm up, and its peak memory."""
    folder.mkdir(parents=True)
    draws, file = random.Random(0), folder / "prompts.txt"
    texts = (" ".join(["The", *draws.choices(_WORDS, k=11)]) for _ in range(prompts * (steps + 2)))
    file.write_text("".join(f"{text}\n" for text in texts))
    student, teacher = PAIRS[pair]
    common = {"student": student, "teacher": teacher, "prompts": str(file), "lr": 1e-5}
    common |= {"batch_size": prompts, "max_new_tokens": new_tokens, "steps": steps + 2}

    with ExitStack() as cleanup:
        jobs, turns = {}, {}
        for name, trainer in trainers.items():
            jobs[name] = job = cleanup.enter_context(Job(folder / name))
            os.mkfifo(job.folder / "turns")
            turns[name] = cleanup.enter_context((job.folder / "turns").open("r+b", buffering=0))
            job.nodes.append(job.start(*_command(trainer, common)))

        def allow(name: str) -> None:
            turns[name].write(b"." * trainers[name].workers)

        def finish(name: str, step: int) -> float:
            def rows() -> list[dict[str, Any]]:
                found = [row for row in jobs[name].rows() if row["step"] == step]
                return found if len(found) == trainers[name].workers else []

            done = jobs[name].wait_for(rows, f"step {step} of {name}", _PATIENCE)
            counts = [sum(row[kind] for row in done) for kind in ("prompt_tokens", "tokens")]
            if counts != (wanted := [12 * prompts, new_tokens * prompts]):
                raise BenchError(f"{name} learnt from {counts} prompt and new tokens, not {wanted}")
            return max(row["seconds"] for row in done)

        for name in jobs:
            allow(name)
        for name in jobs:
            finish(name, 0)
        seconds: dict[str, list[float]] = {name: [] for name in jobs}
        for step in range(1, steps + 1):
            for name in list(jobs)[:: 1 if step % 2 else -1]:
                allow(name)
                seconds[name].append(finish(name, step))
        return {name: {"seconds": seconds[name], "peak_bytes": jobs[name].peak_bytes()} for name in jobs}


def _command(trainer: Trainer, common: dict[str, Any]) -> list[object]:
    if trainer.trl_class:
        arguments = json.dumps({**common, "trainer": trainer.trl_class})
        return [peers_bin() / "python", WORKERS / "distil_trl.py", arguments]
    launcher = (
        our_launcher(f"--nproc-per-node={trainer.workers}") if trainer.workers > 1 else [sys.executable]
    )
    return [*launcher, WORKERS / "distil_ours.py", json.dumps({**common, **trainer.settings})]

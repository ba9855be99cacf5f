"""The job as a script sees it."""

import json
import operator
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

import torch

from elastic_opd.channel import Ended
from elastic_opd.distributed.current import pack_broadcast, set_current_job, unpack_broadcast
from elastic_opd.distributed.exact import GradientSum
from elastic_opd.errors import (
    CallsDifferError,
    ExitStatus,
    ExplainedError,
    InputError,
    JobError,
    SettingsDifferError,
    StartOverError,
    StateChangedError,
)
from elastic_opd.job.admission import Admission
from elastic_opd.job.checkpoints import snapshot
from elastic_opd.job.departure import Departure
from elastic_opd.job.identity import check_identity
from elastic_opd.job.options import Options
from elastic_opd.job.prelude import Prelude
from elastic_opd.job.protocol.messages import Call, Knock
from elastic_opd.job.replica import Replica, State
from elastic_opd.job.scribe import Scribe
from elastic_opd.job.seeding import generators_restored, seed_all
from elastic_opd.job.stepper import Step, Stepper
from elastic_opd.job.tasks import Tasks
from elastic_opd.job.transfer import Position
from elastic_opd.job.worker import Worker
from elastic_opd.log import log
from elastic_opd.runlog.directory import Outcome, RunDirectory
from elastic_opd.runlog.fence import SupersededError
from elastic_opd.runlog.writer import StepRecords, to_json

Task = TypeVar("Task")
Value = TypeVar("Value")

_STREAM_NAME = re.compile(r"[A-Za-z0-9_-]+")


class Job:
    """One worker's handle on a job; see `join`. No method raises because the members changed."""

    def __init__(
        self, run: RunDirectory, replica: Replica, options: Options, settings: Mapping[str, Any]
    ) -> None:
        self._run, self._replica, self._options = run, replica, options
        self._phase: Literal["before", "loop", "left the loop", "after", "closed"] = "before"
        self._steps: int | None = None
        self._step: Step | None = None
        self._left_in: Step | None = None
        self._calls = 0
        self._busy = False
        self._at_break: State | None = None
        self._prelude = Prelude()
        self._cleanup = ExitStack()
        self._worker = worker = Worker(run)
        self._cleanup.callback(worker.close)
        self._scribe = Scribe(worker, self._prelude, options)
        self._cleanup.callback(self._scribe.close)
        self._departure = Departure(worker, replica, self._scribe)
        self._cleanup.callback(self._departure.close)
        self._admission = Admission(worker, replica, self._scribe)
        self._stepper = Stepper(worker, replica, self._scribe, self._admission, self._departure, options)
        set_current_job(self)
        self._cleanup.callback(set_current_job, None)
        try:
            check_identity(run, {**settings, **options.that_change_weights()}, replica.shape())
            self._open()
        except BaseException as error:
            self._close(error)
            raise
        seed_all(options.seed, "before")

    @property
    def rank(self) -> int:
        """This worker's place among the present members. It changes, so base no result on it."""
        return self._worker.members.index(self._worker.name)

    @property
    def world_size(self) -> int:
        return len(self._worker.members)

    @property
    def generation(self) -> int:
        return self._worker.generation

    @property
    def is_main(self) -> bool:
        return self._worker.is_main

    @property
    def run_dir(self) -> Path:
        return self._run.path

    def steps(self, count: int) -> Iterator[int]:
        """Like `range(count)`, from wherever the job is. Its end, or a break by all, writes a checkpoint.

        If the run is already done and `count` asks for no more, the process exits with status 0.
        """
        if self._phase != "before" or self._steps is not None or self._busy:
            raise CallsDifferError("a job has one steps() loop, and it has been started already")
        if (count := operator.index(count)) < 0:
            raise InputError(f"steps() takes a count that is not negative, not {count}")
        self._prelude.seal()
        self._steps = self._scribe.steps = count
        return self._loop(count)

    def map(
        self,
        tasks: Iterable[Task],
        function: Callable[[Task], Value],
        *,
        costs: Iterable[float] | None = None,
    ) -> list[Value]:
        """Run `function` on each task, somewhere, and give every worker all results in task order.

        A task may run more than once, but counts once. If one fails wherever it runs, every worker
        raises TaskError.
        """
        return self._run_tasks(tasks, function, costs, None)

    def accumulate(
        self,
        tasks: Iterable[Task],
        function: Callable[[Task], Value],
        parameters: Iterable[torch.Tensor],
        *,
        costs: Iterable[float] | None = None,
    ) -> list[Value]:
        """Like `map`, and set each parameter's `.grad` to the sum of what the tasks' backward passes left.

        That is None if no task touched it, and all NaN if one's gradient was not finite or out of range.
        """
        unique = {id(p): p for p in ([parameters] if isinstance(parameters, torch.Tensor) else parameters)}
        if not unique:
            raise InputError("accumulate was given no parameters; a generator of them can be used only once")
        return self._run_tasks(tasks, function, costs, [p for p in unique.values() if p.requires_grad])

    def broadcast(self, data: Value) -> Value:
        """The main worker's `data`, once all have called. ValueError on all, if it cannot be sent."""
        index, signature = self._next_call("broadcast")
        if not self._worker.holds_state:
            return self._prelude.replay(index, signature) if self._prelude.has(index) else data
        shared = unpack_broadcast(self._worker.ask_main(signature, lambda: pack_broadcast(data)))
        if self._phase == "before":
            self._prelude.keep(index, signature, shared)
        return shared

    def barrier(self) -> None:
        """Wait for every present member."""
        _, signature = self._next_call("barrier")
        if self._worker.holds_state:
            self._worker.gather(signature)

    def report(self, **values: Any) -> None:
        """Add the main worker's values to this step's line in metrics.jsonl."""
        plain = json.loads(to_json(values))
        if self._step:
            self._step.reported |= plain
        elif self._worker.holds_state and self.is_main:
            self._worker.fence.event("report", "reported outside a step", values=plain)

    def record(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add rows to `records/NAME.jsonl` for this step. Every worker calls it; they are written once."""
        if not _STREAM_NAME.fullmatch(name) or name in ("metrics", "timeline"):
            raise InputError(
                f"{name!r} cannot name records; use letters, digits, - and _, and not metrics or timeline"
            )
        if not self._step or self._busy:
            raise CallsDifferError("record() belongs inside a step, and outside any task")
        self._step.records.add(name, rows)

    def publish(self, name: str) -> AbstractContextManager[Path]:
        """A path at which to write a file or folder. On a clean exit it becomes `run_dir / name`, whole.

        A worker that was dropped meanwhile publishes nothing.
        """
        if not Path(name).parts or Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"publish takes a name inside the run directory, not {name!r}")
        return self._worker.fence.publish(self._run.path / name)

    def heartbeat(self) -> None:
        """Tell the agent that long work is alive. Cheap, and safe from any thread."""
        self._worker.beats += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._finish()
        except BaseException as late:
            error = late
            raise
        finally:
            self._close(error)

    def _open(self) -> None:
        """Either found the job together with others, or get ready to replay what came before steps()."""

        def is_under_way() -> bool:
            return (
                self._run.prelude_folder.exists() or bool(self._run.checkpoint_steps()) or bool(self._done())
            )

        if not is_under_way() and self._admission.wait(Knock("join"), is_under_way):
            if self._admission.founded:
                self._admission.compare_and_admit("in join", Knock("join"), Position(0, []))
            return
        if not self._done():
            # For the sake of rank and world_size. The others do not wait for this worker until it knocks.
            self._worker.announce()
            self._worker.session.wait_for_roster(lambda: bool(self._done()))
        if (done := self._done()) and done.steps is None:
            self._leave_late(done)
        self._prelude.load(self._run)

    def _loop(self, count: int) -> Iterator[int]:
        self._phase = "loop"
        position, just_admitted = self._enter_loop(count)
        last = position.step if position.ended is not None and count <= position.ended else count
        for number in range(position.step, last):
            self._step, self._calls = Step(StepRecords(number)), 0
            self._stepper.begin(number, count, just_admitted=just_admitted and number == position.step)
            self._worker.activity = f"step {number}"
            seed_all(self._options.seed, number)
            try:
                yield number
            except GeneratorExit:
                # A break or an exception. Only what comes next can tell which, so the others hear of it then.
                if self._phase == "loop":
                    self._leave_loop()
                    self._at_break = snapshot(self._replica.encode()) if self.is_main else None
                raise
            self._finish_step()
        self._leave_loop()
        self._end_loop()

    def _enter_loop(self, count: int) -> tuple[Position, bool]:
        """Where this worker starts, and whether the others have already agreed on that step."""
        if self._worker.holds_state:
            self._scribe.start(Position(0, []))
            return self._scribe.position, False

        def too_late() -> bool:
            if (done := self._done()) and count <= (done.steps or 0):
                self._leave_late(done)
            return False

        too_late()
        position = self._admission.wait(Knock("steps", count), too_late)
        assert position
        self._scribe.start(position, resumed=self._admission.founded)
        return position, not self._admission.founded

    def _finish_step(self) -> None:
        if self._step:
            self._scribe.add(self._step.finish(self._worker))
            self._step = None

    def _leave_loop(self) -> None:
        self._phase, self._calls = "left the loop", 0
        self._left_in, self._step = self._step, None
        seed_all(self._options.seed, "after")

    def _end_loop(self) -> None:
        assert self._steps is not None
        self._step = self._left_in
        self._finish_step()
        self._phase = "after"
        state, self._at_break = self._at_break, None
        self._stepper.end(self._steps, state)
        self._worker.activity = "the code after the loop"

    def _next_call(self, kind: str) -> tuple[int, str]:
        if self._busy or self._phase == "closed":
            where = "inside a task" if self._busy else "after its `with` block"
            raise CallsDifferError(f"the job's {kind}() was called {where}")
        if self._phase == "left the loop":
            self._end_loop()
        index, self._calls = self._calls, self._calls + 1
        where = f"of step {self._step.records.step}" if self._step else f"{self._phase} the loop"
        return index, f"call {index} {where} ({kind})"

    def _run_tasks(
        self,
        items: Iterable[Any],
        function: Callable[[Any], Any],
        costs: Iterable[float] | None,
        parameters: Sequence[torch.Tensor] | None,
    ) -> list[Any]:
        worker, options = self._worker, self._options
        kind: Literal["map", "accumulate"] = "map" if parameters is None else "accumulate"
        index, call = self._next_call(kind)
        identity = (options.seed, self._step.records.step if self._step else self._phase, index)
        tasks = Tasks(worker, items, function, costs, identity)
        signature = f"{call[:-1]}: {tasks.describe(parameters or ())})"
        if parameters is not None:
            tasks.gradient = GradientSum(
                parameters, len(tasks.costs), options.scale_bits if options.exact_sum else None
            )
        elif not worker.holds_state and self._prelude.has(index):
            return list(self._prelude.replay(index, signature))
        # After the loop nothing depends on the state any more, so an export may merge or move it.
        before = self._replica.glance() if self._phase != "after" else None
        activity, worker.activity, self._busy = worker.activity, call, True
        try:
            with generators_restored():
                if worker.holds_state:
                    result = worker.call(Call(kind, signature, tasks.costs), tasks.run, tasks.gradient)
                    assert result
                    finished = result.tasks
                else:
                    finished = tasks.run_alone(signature)
        finally:
            worker.activity, self._busy = activity, False
        if before and tasks.ran_any and (changed := self._replica.glance().changed_since(before)):
            raise StateChangedError(
                f"a task of {call} changed {changed}, so the weights would depend on who ran it. Tasks must "
                "leave the state alone: put BatchNorm layers in eval mode, or use a norm that keeps no "
                "running statistics"
            )
        worker.rates.add(finished, tasks.costs, worker.session.roster)
        if self._step:
            self._step.tasks += ((index, task._replace(result=b"")) for task in finished)
        values = [pickle.loads(task.result) for task in finished]
        if self._phase == "before" and kind == "map":
            self._prelude.keep(index, signature, values)
        return values

    def _finish(self) -> None:
        if self._phase == "loop":
            self._leave_loop()
        if self._phase == "left the loop":
            self._end_loop()
        if not self._worker.holds_state:
            raise SettingsDifferError(
                f"this script has no steps() loop, but the run in {self._run.path} has one"
            )
        self._worker.gather("the end of the `with` block")
        step = self._scribe.position.step if self._phase == "after" else 0
        steps = self._steps if self._phase == "after" else None
        self._stepper.conclude(Outcome(state="done", cause=f"done at step {step}", step=step, steps=steps))

    def _done(self) -> Outcome | None:
        outcome = self._run.outcome()
        return outcome if outcome and outcome.state == "done" else None

    def _leave_late(self, done: Outcome) -> None:
        cause = f"the run in {self._run.path} is already {done.cause}"
        self._worker.expect_goodbyes()
        self._worker.launcher.tell(Ended("done", cause, done.step))
        if not self._worker.launcher.is_agent:
            log.info("%s", cause)
        raise SystemExit(int(ExitStatus.DONE))

    def _close(self, error: BaseException | None) -> None:
        self._phase, self._at_break = "closed", None
        with self._cleanup:
            if isinstance(error, SupersededError):
                error = StartOverError(str(error))
            if not isinstance(error, ExplainedError):
                return
            how: Any = next(how for kind, how in _ENDINGS if isinstance(error, kind))
            if how == "failed" and self._worker.holds_state:
                with suppress(OSError):
                    if not self._run.outcome():
                        step = self._worker.step
                        self._scribe.end(
                            Outcome(state="failed", cause=str(error), step=step, steps=self._steps)
                        )
            self._worker.expect_goodbyes()
            self._worker.launcher.tell(Ended(how, str(error), self._worker.step))
            error.shown = self._worker.launcher.is_agent


_ENDINGS = (
    (StartOverError, "start over"),
    (JobError, "failed"),
    (SettingsDifferError, "refused"),
    (InputError, "bad input"),
)

"""A shift: one set of workers, from their start until the job ends or they have to go."""

import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty
from typing import Any, Protocol

from elastic_opd.agent.chronicle import Chronicle
from elastic_opd.agent.crew import Crew
from elastic_opd.agent.post import Post
from elastic_opd.agent.progress import JobProgress, Vitals
from elastic_opd.channel import (
    STACK_SIGNAL,
    Attach,
    Channel,
    Depart,
    Ended,
    Ready,
    Resharded,
    SaveCheckpoint,
    Signalled,
    Speeds,
    Trouble,
    WorkerProgress,
)
from elastic_opd.errors import ExitStatus
from elastic_opd.log import log
from elastic_opd.rendezvous.membership import AwakeClock, Membership, Standing, anyone_answers
from elastic_opd.rendezvous.records import NO_GENERATION, Generation, Node, NodeRecord
from elastic_opd.rendezvous.rules import Limits
from elastic_opd.runlog.directory import Nodes
from elastic_opd.runlog.fence import Claim, Fence, claimed_generation, newest_claim

_TURN_SECONDS = 0.05
_LOOK_SECONDS = 0.25
# How long a signalled node waits to be let go by the others before it saves, to be safe.
_HANDOVER_SECONDS = 2.0
# How long workers that have nothing to save get to exit by themselves.
_GRACE_SECONDS = 4.0
# A straggler is reported once it has been one for this long. A busy machine makes brief ones.
_SLOW_SECONDS = 2.0


class Duties(Protocol):
    def should_rendezvous(self, members: Sequence[str], waiting: Sequence[str]) -> bool: ...

    def reshard(self, progress: JobProgress) -> Mapping[str, float]: ...

    def monitor_progress(self, progress: JobProgress) -> Sequence[str]: ...

    def report_progress(self, progress: JobProgress) -> None: ...

    def should_save_checkpoint(self, progress: JobProgress) -> bool: ...


@dataclass(frozen=True)
class Verdict:
    """How a shift ended."""

    status: ExitStatus | None
    """None if new workers should start."""
    cause: str
    fault: bool = False
    """Whether the restart counts against the budget."""
    finished: bool = False
    """Whether this node saw the job to its end."""
    step: int | None = None


class Shift:
    def __init__(
        self,
        post: Post,
        duties: Duties,
        size: int,
        exit_codes: Callable[[], dict[int, int]],
        set_ranks: Callable[[int, int, int, int], None],
    ) -> None:
        self._post, self._duties, self._settings = post, duties, post.settings
        self._exit_codes, self._set_ranks = exit_codes, set_ranks
        self._crew = Crew(size)
        self.node_id = self._crew.node_id
        self._fence = Fence(post.run, self.node_id)
        self._chronicle = Chronicle(self._fence, self.node_id)
        self._membership: Membership | None = None
        self._standing = Standing()
        self._clock = AwakeClock(1.0)
        self._verdict: Verdict | None = None
        self._kill_at = math.inf
        self._since: dict[str, float] = {}
        self._looked_at = 0.0
        self._troubled_at: float | None = None
        self._speeds: Mapping[str, float] = {}

    def run(self, pids: Mapping[int, int]) -> Verdict:
        now = self._clock.tick()
        self._crew.vitals = {rank: Vitals(pid, now) for rank, pid in pids.items()}
        while True:
            self._read_inbox(_TURN_SECONDS)
            self._post.turned_at = time.monotonic()
            self._follow_membership()
            if codes := self._exit_codes():
                self._note_exits(codes)
            if self._post.signals:
                self._leave()
            if self._clock.now - self._looked_at >= _LOOK_SECONDS:
                self._looked_at = self._clock.now
                self._look()
            saving = any(
                v.progress and v.progress.saving for r, v in self._crew.vitals.items() if r not in codes
            )
            if self._verdict and (
                len(codes) == len(pids) or (self._clock.now >= self._kill_at and not saving)
            ):
                return self._last_word(self._verdict, codes)
            if self._post.signals.count(signal.SIGINT) > 1:
                return Verdict(ExitStatus.PREEMPTED, "interrupted twice")

    def close(self) -> None:
        self._withdraw()
        self._crew.close()
        self._chronicle.resharded(None, None)
        self._fence.close()

    def _read_inbox(self, patience: float) -> None:
        with suppress(Empty):
            while True:
                item = self._post.inbox.get(timeout=patience)
                patience = 0
                if item:
                    self._clock.tick()
                    self._hear(*item)
        self._clock.tick()

    def _hear(self, channel: Channel, message: Any) -> None:
        crew = self._crew
        if isinstance(message, Attach) and message.node_id == self.node_id:
            crew.channels[channel] = message.local_rank
            crew.attached.add(message.local_rank)
        if (rank := crew.channels.get(channel)) is None:
            return channel.close()
        match message:
            case Ready(address):
                crew.addresses[rank] = address
                if crew.is_ready and not (self._membership or self._verdict or crew.hung_up):
                    self._register()
            case WorkerProgress():
                held = crew.holds_state
                crew.vitals[rank].note(message, self._clock.now)
                if crew.holds_state != held and self._membership:
                    self._membership.update(holds_state=crew.holds_state)
            case Trouble(generation, node_ids, silent_for, broken) if self._membership:
                self._membership.suspect(generation, node_ids, silent_for, broken)
                if broken and crew.generation and generation == crew.generation.number:
                    self._troubled_at = self._troubled_at or time.monotonic()
            case Resharded(generation, moved) if crew.generation and generation == crew.generation.number:
                self._chronicle.resharded(moved, self._progress().step)
            case Signalled():
                self._post.signals.append(signal.SIGTERM)
            case Ended():
                self._note_ending(message)
            case None:
                del crew.channels[channel]
                crew.hung_up = True
                if not crew.ended:
                    self._withdraw()  # At once: the others need not wait for the process to wind down.

    def _register(self) -> None:
        post, settings = self._post, self._settings
        workers = tuple(address for _, address in sorted(self._crew.addresses.items()))
        node = Node(self.node_id, post.name, post.responder.address, workers, post.started)
        self._membership = Membership(
            post.store,
            post.responder,
            NodeRecord(node, floor=claimed_generation(post.run)),
            Limits(settings.min_nodes, settings.max_nodes, settings.heartbeat_timeout),
            lambda members, waiting: self._duties.should_rendezvous(
                [n.name for n in members], [n.name for n in waiting]
            ),
            post.wake,
        )

    def _withdraw(self) -> None:
        if self._membership:
            self._membership.close()
            self._membership = None

    def _follow_membership(self) -> None:
        if not self._membership:
            return
        if self._membership.crash:
            raise self._membership.crash
        self._standing = self._membership.standing
        mine, newest = self._crew.generation, self._standing.generation
        if self._crew.ended or (mine and newest.number == mine.number):
            return
        me, was = newest.member(self.node_id), mine.member(self.node_id) if mine else None
        if me and (not was or me.since == was.since):
            self._start_generation(newest)
        elif mine and newest.number < mine.number:
            self._end(Verdict(None, "the store has lost this job's generation"), save=True)
        elif mine:
            self._dropped(newest.number)

    def _start_generation(self, generation: Generation) -> None:
        node_ids = tuple(member.node.id for member in generation.members)
        self._fence.claim = Claim(number=generation.number, job=self._post.job, node_ids=node_ids)
        self._deal(self._progress(generation))
        if self._post.outcome_at_start and len(generation.joined) == len(generation.members):
            generation = replace(generation, losses=())  # They left with the run's last ending.
        first_rank = self._crew.start_generation(generation, self._post.job, self._settings.heartbeat_timeout)
        self._chronicle.generation(generation, self._troubled_at or time.monotonic())
        self._troubled_at = None
        self._set_ranks(first_rank, generation.world_size, node_ids.index(self.node_id), len(node_ids))

    def _dropped(self, number: int) -> None:
        self._withdraw()
        if self._post.signals:
            self._end(Verdict(ExitStatus.PREEMPTED, "left the job; the others have taken over its tasks"))
        else:
            # Its workers are somewhere in a step that is long past, and a loop cannot be rewound.
            self._end(Verdict(None, f"generation {number} went on without this node"), grace=0)

    def _leave(self) -> None:
        crew, standing = self._crew, self._standing
        cause = f"left on {self._post.signals[0].name}"
        if self._verdict:
            if crew.ended:
                self._kill_at = min(self._kill_at, self._clock.now + _GRACE_SECONDS)
        elif not crew.holds_state or not self._membership:
            self._withdraw()
            self._end(Verdict(ExitStatus.PREEMPTED, cause), grace=0)
        else:
            if "leaving" not in self._since:
                self._membership.update(leaving=True)
            overdue = self._lasted("leaving", True) >= _HANDOVER_SECONDS
            if overdue or not standing.other_holders or standing.short_of is not None:
                self._end(Verdict(ExitStatus.PREEMPTED, f"saved and {cause}"), save=True, state="preempted")

    def _note_ending(self, ended: Ended) -> None:
        if self._crew.ended or self._verdict:
            return
        self._crew.ended = ended
        if self._membership:
            self._membership.stop_proposing()
        if ended.how == "done":
            # The script may have more to do after its `with` block, so there is no deadline.
            self._verdict = Verdict(
                ExitStatus.DONE, ended.cause, finished=bool(self._crew.generation), step=ended.step
            )
            return
        if ended.how == "stopped":
            verdict = Verdict(ExitStatus.DONE, ended.cause, finished=True, step=ended.step)
            return self._end(verdict, grace=self._settings.task_timeout)
        self._withdraw()
        if ended.how == "start over":
            self._look_at_claims()
            return self._end(Verdict(None, ended.cause))
        status = ExitStatus.FAILED if ended.how == "failed" else ExitStatus.BAD_INPUT
        if ended.how == "refused" and anyone_answers(self._post.store, self._settings.heartbeat_timeout):
            status = ExitStatus.TURNED_AWAY
        self._end(Verdict(status, ended.cause))

    def _note_exits(self, codes: dict[int, int]) -> None:
        if self._verdict:
            return
        self._read_inbox(_TURN_SECONDS)  # Its last words may still be on their way.
        rank, code = max(codes.items(), key=lambda item: item[1] != 0)
        if self._verdict or (code == 0 and len(codes) < self._crew.size and not self._crew.channels):
            return
        self._withdraw()
        save = not self._standing.other_holders
        if code in (ExitStatus.DONE, ExitStatus.BAD_INPUT):
            self._end(
                Verdict(ExitStatus(code), ""), save=save, grace=_GRACE_SECONDS if self._crew.channels else 0
            )
        else:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            self._fail(f"worker {self._post.name}/{rank} {how}")

    def _fail(self, cause: str) -> None:
        self._withdraw()
        self._fence.event("restart", cause, node=self._post.name)
        save = not self._standing.other_holders and bool(self._crew.channels)
        self._end(Verdict(None, cause, fault=True), save=save, grace=_GRACE_SECONDS if save else 0)

    def _end(
        self, verdict: Verdict, *, save: bool = False, state: Any = None, grace: float | None = None
    ) -> None:
        """Tell the workers to go. They are killed after `grace` seconds, unless they are saving."""
        if self._verdict:
            return
        self._verdict = verdict
        if grace is None:
            grace = self._settings.task_timeout if save else _GRACE_SECONDS
        self._kill_at = self._clock.now + (grace if self._crew.channels else 0)
        # A worker that is still loading has nothing to lose.
        for rank in self._crew.vitals.keys() - self._crew.attached:
            self._crew.signal(rank, signal.SIGKILL)
        status = ExitStatus.FAILED if verdict.status is None else verdict.status
        self._crew.send(Depart(status, verdict.cause, state, save))

    def _last_word(self, verdict: Verdict, codes: dict[int, int]) -> Verdict:
        failed = ExitStatus.FAILED in codes.values()
        if verdict.status == ExitStatus.PREEMPTED and failed:
            verdict = Verdict(ExitStatus.FAILED, "left without a checkpoint")
        elif (
            self._crew.ended
            and self._crew.ended.how == "done"
            and (code := next(filter(None, codes.values()), 0))
        ):
            verdict = Verdict(
                ExitStatus.FAILED, f"the job is {verdict.cause}, but then a worker ended with status {code}"
            )
        if verdict.status is not None and verdict.cause:
            self._chronicle.resharded(None, None)
            (log.info if verdict.status in (ExitStatus.DONE, ExitStatus.PREEMPTED) else log.error)(
                "%s", verdict.cause
            )
        return verdict

    def _look(self) -> None:
        if self._verdict:
            return
        self._look_at_outcome()
        self._look_at_claims()
        self._look_at_vitals()
        if self._membership and not self._verdict:
            reason = self._look_at_deadlines()
            self._look_at_progress(reason)

    def _look_at_outcome(self) -> None:
        outcome = self._post.run.outcome()
        if outcome and outcome != self._post.outcome_at_start and outcome.state in ("failed", "stopped"):
            self._withdraw()
            self._end(
                Verdict(ExitStatus.FAILED if outcome.state == "failed" else ExitStatus.DONE, outcome.cause)
            )

    def _look_at_claims(self) -> None:
        """This is how a node that is cut off from the store learns that the others went on."""
        mine, run = self._fence.claim, self._post.run
        if mine and (newest := newest_claim(run)) and newest.supersedes(mine, self.node_id):
            if newest.job == mine.job:
                self._dropped(newest.number)
            else:
                self._end(Verdict(ExitStatus.TURNED_AWAY, f"another job has taken over {run.path}"), grace=0)

    def _look_at_vitals(self) -> None:
        now, settings = self._clock.now, self._settings
        for rank, vitals in self._crew.vitals.items():
            vitals.look(now)
            worker, still = f"worker {self._post.name}/{rank}", now - vitals.moved_at
            if self._verdict:
                return
            if not vitals.progress:
                if still >= settings.startup_timeout:
                    self._fail(f"{worker} made no progress for {still:.0f} s before join (--startup-timeout)")
            elif now - vitals.heard_at >= settings.heartbeat_timeout and vitals.is_frozen():
                self._crew.signal(rank, signal.SIGKILL)
                self._fail(f"{worker} was frozen for {now - vitals.heard_at:.0f} s")
            elif still >= settings.task_timeout:
                stuck = f"{worker} made no progress in {vitals.progress.activity} for {still:.0f} s"
                log.warning("%s is stuck; its stack follows", worker)
                self._crew.signal(rank, STACK_SIGNAL)
                time.sleep(_LOOK_SECONDS)
                self._fail(f"{stuck} (--task-timeout)")

    def _look_at_deadlines(self) -> str | None:
        """What the job is waiting for, if anything."""
        standing, settings, needed = self._standing, self._settings, self._settings.min_nodes
        short = standing.short_of is not None
        reason = f"waiting for nodes: there are {standing.short_of} of the {needed} needed" if short else None
        if reason and standing.missing and self._crew.generation:
            reason += f" (lost {', '.join(standing.missing)})"
        reason = reason or (standing.unreachable and f"waiting to join: {standing.unreachable}")
        spare = not self._crew.generation and len(standing.generation.members) == settings.max_nodes
        if self._lasted("waiting", bool(reason)) >= settings.join_timeout:
            verdict = Verdict(
                ExitStatus.FAILED, f"gave up after {settings.join_timeout:g} s of {reason} (join_timeout)"
            )
            self._end(verdict, save=True, state="failed")
        elif short and self._post.run.request_file("stop").exists():
            self._end(Verdict(ExitStatus.DONE, "stopped on request"), save=True, state="stopped")
        offline = self._lasted("offline", bool(standing.store_error))
        if offline >= settings.store_timeout:
            cause = f"gave up after {settings.store_timeout:g} s without the store (store_timeout)"
            # Not "failed": it may be this node alone that is cut off, and then the others go on.
            self._end(Verdict(ExitStatus.FAILED, cause), save=True, state="preempted")
        self._chronicle.store(standing.store_error, settings.store_timeout)
        if self._lasted("short", short) >= _LOOK_SECONDS:
            self._chronicle.waiting(reason, nodes=standing.short_of or 0, needed=needed)
        elif not short:
            standing_by = (
                self._lasted("spare", spare) >= 1 and "standing by as a spare: the job has its most nodes"
            )
            self._chronicle.waiting(reason or standing_by or None)
        return reason if short else None

    def _look_at_progress(self, waiting: str | None) -> None:
        progress = self._progress()
        slow: Sequence[str] = ()
        if self._crew.generation:
            named = set(self._duties.monitor_progress(progress))
            slow = [name for name in progress.rates if self._lasted(name, name in named) >= _SLOW_SECONDS]
            self._chronicle.stragglers(slow, progress)
            self._deal(progress)
            self._duties.report_progress(progress)
            if self._duties.should_save_checkpoint(progress):
                self._crew.send(SaveCheckpoint())
        if not self._verdict and not self._standing.store_error:
            spares = [] if waiting else list(self._standing.spares)
            nodes = Nodes(members=list(progress.nodes), spares=spares, stragglers=list(slow), waiting=waiting)
            self._chronicle.refresh(nodes)

    def _deal(self, progress: JobProgress) -> None:
        speeds = {name: float(speed) for name, speed in self._duties.reshard(progress).items()}
        if not all(0 <= speed < math.inf for speed in speeds.values()):
            raise ValueError(f"reshard must give finite speeds that are not negative, not {speeds}")
        if speeds != self._speeds:
            self._speeds = speeds
            self._crew.send(Speeds(speeds))

    def _progress(self, generation: Generation | None = None) -> JobProgress:
        generation = generation or self._crew.generation or NO_GENERATION
        latest = next((v.progress for v in self._crew.vitals.values() if v.progress), None)
        nodes = [member.node for member in generation.members]
        workers = (f"{node.name}/{rank}" for node in nodes for rank in range(len(node.workers)))
        rates = {name: latest.rates.get(name) if latest else None for name in workers}
        step = latest.step if latest else None
        return JobProgress(generation.number, tuple(node.name for node in nodes), step, rates)

    def _lasted(self, condition: str, holds: bool) -> float:
        """For how long a condition has held; -1 if it does not."""
        if not holds:
            self._since.pop(condition, None)
            return -1.0
        return self._clock.now - self._since.setdefault(condition, self._clock.now)

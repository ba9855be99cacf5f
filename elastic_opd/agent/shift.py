"""A shift: one set of workers, from their start until the job ends or they have to go."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from queue import Empty
from typing import Any

from elastic_opd.agent.chronicle import Chronicle
from elastic_opd.agent.crew import Crew
from elastic_opd.agent.lookout import LOOK_SECONDS, Duties, Lookout
from elastic_opd.agent.post import Post
from elastic_opd.agent.progress import Vitals
from elastic_opd.agent.verdict import GRACE_SECONDS, Verdict
from elastic_opd.agent.workers import LocalWorkers
from elastic_opd.channel import (
    Attach,
    Channel,
    Depart,
    Ended,
    Ready,
    Resharded,
    Signalled,
    Trouble,
    WorkerProgress,
)
from elastic_opd.errors import ExitStatus
from elastic_opd.rendezvous.membership import AwakeClock, Membership, Standing, anyone_answers
from elastic_opd.rendezvous.records import Generation, Node, NodeRecord
from elastic_opd.rendezvous.rules import Limits
from elastic_opd.runlog.directory import Outcome
from elastic_opd.runlog.fence import Claim, Fence, claimed_generation, newest_claim

_TURN_SECONDS = 0.05
# How long a signalled node waits to be let go by the others before it saves, to be safe.
_HANDOVER_SECONDS = 3.0


class Shift:
    def __init__(
        self,
        post: Post,
        duties: Duties,
        workers: LocalWorkers,
        on_generation: Callable[[Generation, str], None],
    ) -> None:
        self._post, self._duties, self._settings = post, duties, post.settings
        self._workers, self._on_generation = workers, on_generation
        self.node_id = workers.node_id
        self._crew = Crew(self.node_id, len(workers.pids))
        self._fence = Fence(post.run, self.node_id)
        self._chronicle = Chronicle(self._fence, self.node_id)
        self._clock = AwakeClock(1.0)
        self._lookout = Lookout(post, duties, self._crew, self._chronicle, self._clock)
        self._membership: Membership | None = None
        self._standing = Standing()
        self._verdict: Verdict | None = None
        self._kill_at = math.inf
        self._looked_at = 0.0
        self._troubled_at: float | None = None

    def run(self) -> Verdict:
        now, pids = self._clock.tick(), self._workers.pids
        self._crew.vitals = {rank: Vitals(pid, now) for rank, pid in pids.items()}
        while True:
            self._read_inbox()
            self._post.turned_at = time.monotonic()
            self._follow_membership()
            if codes := self._workers.exit_codes():
                self._note_exits(codes)
            if self._post.signals:
                self._leave()
            if not self._verdict and self._clock.now - self._looked_at >= LOOK_SECONDS:
                self._looked_at = self._clock.now
                self._look()
            out_of_time = self._clock.now >= self._kill_at and not self._crew.is_saving(but=codes)
            if self._verdict and (len(codes) == len(pids) or out_of_time):
                self._chronicle.resharded(None, None)
                return self._checked(self._verdict, codes)
            if self._post.signals.count(signal.SIGINT) > 1:
                return Verdict(ExitStatus.PREEMPTED, "interrupted twice")

    def record_failure(self, cause: str) -> None:
        """This node gives up. If it was the job's last, so does the job."""
        standing = self._standing
        if len(standing.generation.members) == 1 and not standing.spares:
            with suppress(OSError):
                self._fence.write(self._post.run.outcome_file, Outcome(state="failed", cause=cause))

    def close(self) -> None:
        self._withdraw()
        self._crew.close()
        self._fence.close()

    def _read_inbox(self) -> None:
        patience = _TURN_SECONDS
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
        current = crew.generation.number if crew.generation else None
        match message:
            case Ready(address):
                crew.addresses[rank] = address
                if crew.is_ready and not (self._membership or self._verdict):
                    self._register()
            case WorkerProgress():
                held = crew.holds_state
                crew.vitals[rank].note(message, self._clock.now)
                if crew.holds_state != held and self._membership:
                    self._membership.update(holds_state=crew.holds_state)
            case Trouble(generation, node_ids, silent_for, broken) if self._membership:
                self._membership.suspect(generation, node_ids, silent_for, broken)
                if broken and generation == current:
                    self._troubled_at = self._troubled_at or time.monotonic()
            case Resharded(generation, moved) if generation == current:
                self._chronicle.resharded(moved, self._lookout.progress().step)
            case Signalled():
                self._post.signals.append(signal.SIGTERM)
            case Ended() if not self._verdict:
                self._note_ending(message)
            case Ended() if message.how == "bad input" and crew.ended and crew.ended.how == "done":
                self._verdict, crew.ended = Verdict(ExitStatus.BAD_INPUT, message.cause), message
            case None:
                del crew.channels[channel]
                crew.addresses.pop(rank, None)
                if not crew.ended:
                    self._withdraw()  # At once: the others need not wait for the process to wind down.

    def _register(self) -> None:
        post, settings = self._post, self._settings

        def should_admit(members: Sequence[Node], waiting: Sequence[Node]) -> bool:
            return self._duties.should_rendezvous([n.name for n in members], [n.name for n in waiting])

        workers = tuple(address for _, address in sorted(self._crew.addresses.items()))
        node = Node(self.node_id, post.name, post.responder.address, workers, post.started)
        record = NodeRecord(node, floor=claimed_generation(post.run))
        limits = Limits(settings.min_nodes, settings.max_nodes, settings.heartbeat_timeout)
        self._membership = Membership(post.store, post.responder, record, limits, should_admit, post.wake)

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
            self._end(Verdict(None, "the store has lost this job's generation", save=True))
        elif mine:
            self._dropped(newest.number)

    def _start_generation(self, generation: Generation) -> None:
        node_ids = tuple(member.node.id for member in generation.members)
        self._fence.claim = Claim(number=generation.number, job=self._post.job, node_ids=node_ids)
        self._lookout.deal(self._lookout.progress(generation))
        self._crew.start_generation(generation, self._post.job, self._settings.heartbeat_timeout)
        if self._post.outcome_at_start and len(generation.joined) == len(generation.members):
            generation = replace(generation, losses=())  # They left when the run last ended.
        self._chronicle.generation(generation, self._troubled_at or time.monotonic())
        self._troubled_at = None
        self._on_generation(generation, self.node_id)

    def _dropped(self, number: int) -> None:
        self._withdraw()
        if self._post.signals:
            self._end(Verdict(ExitStatus.PREEMPTED, "left the job; the others have taken over its tasks"))
        else:
            # Its workers are somewhere in a step that is long past, and a loop cannot be rewound.
            self._end(Verdict(None, f"generation {number} went on without this node", grace=0))

    def _leave(self) -> None:
        standing, cause = self._standing, f"left on {self._post.signals[0].name}"
        if self._verdict:
            if self._crew.ended:
                self._kill_at = min(self._kill_at, self._clock.now + GRACE_SECONDS)
        elif not self._crew.holds_state or not self._membership:
            self._withdraw()
            self._end(Verdict(ExitStatus.PREEMPTED, cause, grace=0))
        else:
            if not (waited := self._lookout.lasted("leaving", True)):
                self._membership.update(leaving=True)
            if waited >= _HANDOVER_SECONDS or not standing.other_holders or standing.short_of is not None:
                grace = self._settings.task_timeout
                self._end(
                    Verdict(
                        ExitStatus.PREEMPTED, f"saved and {cause}", save=True, state="preempted", grace=grace
                    )
                )

    def _note_ending(self, ended: Ended) -> None:
        self._crew.ended = ended
        if ended.how in ("done", "stopped"):
            if self._membership:
                self._membership.stop_proposing()
            step = ended.step if self._crew.generation and ended.how == "done" else None
            verdict = Verdict(
                ExitStatus.DONE, ended.cause, finished_at=step, grace=self._settings.task_timeout
            )
            if ended.how == "stopped":
                self._end(verdict)
            else:
                self._verdict = verdict  # The script may have more to do after its `with` block.
            return
        self._withdraw()
        if ended.how == "start over":
            self._look_at_claims()
            return self._end(Verdict(None, ended.cause, fault=not self._crew.generation))
        status = ExitStatus.FAILED if ended.how == "failed" else ExitStatus.BAD_INPUT
        if ended.how == "refused" and anyone_answers(self._post.store, self._settings.heartbeat_timeout):
            status = ExitStatus.TURNED_AWAY
        self._end(Verdict(status, ended.cause))

    def _note_exits(self, codes: dict[int, int]) -> None:
        if not self._verdict:
            self._read_inbox()  # Its last words may still be on their way.
        rank, code = max(codes.items(), key=lambda item: item[1] != 0)
        # A script that never calls join is done when all its workers are.
        if self._verdict or (code == 0 and len(codes) < self._crew.size and not self._crew.channels):
            return
        if code in (ExitStatus.DONE, ExitStatus.BAD_INPUT):
            early = code == ExitStatus.DONE and self._crew.attached
            cause = f"worker {self._post.name}/{rank} exited before the job was done" if early else ""
            self._retire(Verdict(ExitStatus(code), cause))
        elif code < 0:
            self._fail(f"worker {self._post.name}/{rank} was killed by {signal.Signals(-code).name}")
        else:
            self._fail(f"worker {self._post.name}/{rank} exited with status {code}")

    def _fail(self, cause: str) -> None:
        self._chronicle.restart(self._post.name, cause)
        self._retire(Verdict(None, cause, fault=True))

    def _retire(self, verdict: Verdict) -> None:
        """One worker is gone, so all go. If the rest hold the only state, they save it first."""
        self._withdraw()
        save = not self._standing.other_holders
        self._end(replace(verdict, save=save, grace=GRACE_SECONDS if save else 0))

    def _end(self, verdict: Verdict) -> None:
        if self._verdict:
            return
        self._verdict = verdict
        self._kill_at = self._clock.now + (verdict.grace if self._crew.attached else 0)
        for rank in self._crew.vitals.keys() - self._crew.attached:
            self._crew.signal(rank, signal.SIGKILL)  # Still loading, with nothing to lose.
        status = ExitStatus.FAILED if verdict.status is None else verdict.status
        self._crew.send(Depart(status, verdict.cause, verdict.state, verdict.save))

    def _checked(self, verdict: Verdict, codes: dict[int, int]) -> Verdict:
        """The verdict, unless the workers' exit statuses belie it."""
        if verdict.status == ExitStatus.PREEMPTED and verdict.save and ExitStatus.FAILED in codes.values():
            return Verdict(ExitStatus.FAILED, "left without a checkpoint")
        code = next(filter(None, codes.values()), 0)
        if code and self._crew.ended and self._crew.ended.how == "done":
            return Verdict(ExitStatus.FAILED, f"{verdict.cause}, but then a worker ended with status {code}")
        return verdict

    def _look(self) -> None:
        if verdict := self._lookout.ending():
            self._withdraw()
            return self._end(verdict)
        self._look_at_claims()
        if not self._verdict and (cause := self._lookout.stuck_worker()):
            self._fail(cause)
        if self._membership and not self._verdict:
            if verdict := self._lookout.deadline(self._standing):
                return self._end(verdict)
            self._lookout.follow(self._standing)

    def _look_at_claims(self) -> None:
        """This is how a node that is cut off from the store learns that the others went on."""
        mine, run = self._fence.claim, self._post.run
        if mine and (newest := newest_claim(run)) and newest.supersedes(mine, self.node_id):
            if newest.job == mine.job:
                self._dropped(newest.number)
            else:
                self._end(Verdict(ExitStatus.TURNED_AWAY, f"another job has taken over {run.path}", grace=0))

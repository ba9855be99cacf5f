"""Who is in the next generation. No I/O: views, probe answers and the time are passed in.

Any node may propose a generation, and the store's compare-and-swap picks one. So these rules
decide only how good a generation is. That there is one member list a generation rests on the store.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from elastic_opd.rendezvous.records import (
    NO_GENERATION,
    Generation,
    How,
    Loss,
    Member,
    Node,
    NodeRecord,
    Suspicion,
)

Answer = Literal["alive", "died", "restarted"]
"""What a probe found: that node, a closed port, or that agent with new workers."""
ShouldAdmit = Callable[[Sequence[Node], Sequence[Node]], bool]

# A node that was just killed may still answer one probe, so a broken link waits this long for a culprit.
_RETRY_AFTER = 0.5
# Long enough to hear every refusal of one round of probes, and so to tell a death from a firewall.
_REFUSALS_SETTLE = 0.02
_TURN_SECONDS = 0.1


@dataclass(frozen=True)
class Limits:
    min_nodes: int
    max_nodes: int | None
    heartbeat_timeout: float


@dataclass
class _Watch:
    """What this node knows of one member that it has reason to probe."""

    last_heard: float
    asked_since: float
    answered: bool = False
    gone: How | None = None
    gone_at: float = 0.0


class MembershipRules:
    """One node's view of the job, and the generation that it would form next."""

    def __init__(self, node_id: str, limits: Limits, should_admit: ShouldAdmit) -> None:
        self._id = node_id
        self._limits = limits
        self._should_admit = should_admit
        self._generation = NO_GENERATION
        self._members: dict[str, Member] = {}
        self._records: Mapping[str, NodeRecord] = {}
        self._watches: dict[str, _Watch] = {}
        self._asked_to_report = False
        self._broken_at: float | None = None
        self._wanted_since: float | None = None
        self.short_of: int | None = None
        """How many nodes there are, while that is too few to form a generation."""

    def see(self, generation: Generation, records: Mapping[str, NodeRecord], now: float) -> None:
        """Take in the store's view."""
        if generation.number != self._generation.number:
            self._members = {member.node.id: member for member in generation.members}
            self._watches = {i: watch for i, watch in self._watches.items() if self._is_unheard(i, watch)}
            self._broken_at = self._wanted_since = None
        self._generation, self._records = generation, records
        # A lapsed lease is a reason to probe and no more: the store may be what went away.
        lapsed = self._members.keys() - records.keys()
        self._watch(lapsed, now, silent_for=self._limits.heartbeat_timeout * 2 / 3)
        reports = {i: silent for i, silent in self._reports().items() if silent and i != self._id}
        self._asked_to_report = bool(reports) and self._id in self._members
        named = set(reports).union(*reports.values()) if self._asked_to_report else set()
        self._watch(named, now)
        if self._broken_at is None:
            for node_id in self._watches.keys() - lapsed - named:
                if not self._is_unheard(node_id, self._watches[node_id]):
                    del self._watches[node_id]

    def suspect(
        self, generation: int, node_ids: Iterable[str], now: float, *, silent_for: float, broken: bool
    ) -> None:
        """A worker's link to these nodes broke or fell silent. That blames nobody: it starts a probe."""
        if generation == self._generation.number:
            self._watch(node_ids, now, silent_for=silent_for)
            if broken and self._broken_at is None:
                self._broken_at = now

    def to_probe(self) -> list[Node]:
        return [self._members[i].node for i in sorted(self._watches)]

    def heard(self, node_id: str, answer: Answer, now: float) -> None:
        if watch := self._watches.get(node_id):
            if answer == "alive":
                self._watches[node_id] = _Watch(now, now, answered=True)
            elif not watch.gone:
                watch.gone, watch.gone_at = answer, now

    def suspicion(self, now: float) -> Suspicion | None:
        """What this node's record should say, so that others can check it from where they stand."""
        if self._id not in self._members:
            return None
        patience = self._limits.heartbeat_timeout / 6
        silent = tuple(sorted(i for i, watch in self._watches.items() if now - watch.asked_since >= patience))
        return Suspicion(self._generation.number, silent) if silent or self._asked_to_report else None

    def waiting(self) -> list[Node]:
        """Nodes that could be admitted, oldest first. One that holds state yet is out was dropped."""
        records = (self._records[i] for i in self._records.keys() - self._members.keys())
        nodes = (record.node for record in records if not record.holds_state and not record.leaving)
        return sorted(nodes, key=lambda node: (node.started, node.id))

    def proposal(self, now: float) -> Generation | None:
        """The generation to write now, if there should be a new one and it is this node's turn."""
        wanted = self._wanted(now)
        if wanted is None:
            self._wanted_since = None
            return None
        if self._wanted_since is None:
            self._wanted_since = now
        # Taking turns by age keeps a change at one write, however many nodes notice it.
        ids = [member.node.id for member in wanted.members]
        turn = ids.index(self._id) if self._id in ids else 0
        return wanted if now >= self._wanted_since + _TURN_SECONDS * math.log2(1 + turn) else None

    def _wanted(self, now: float) -> Generation | None:
        self.short_of = None
        lost = self._lost(now)
        retry = self._broken_at is not None and now - self._broken_at >= _RETRY_AFTER
        retry = retry and all(watch.answered for watch in self._watches.values())
        unleased = [i for i in self._members if i not in lost and i not in self._records]
        if unleased:
            # They cannot hear of a new generation, so forming one drops them: only if it must be.
            others_hold = any(self._holds_state(i) for i in self._members if i not in lost)
            if not (lost or retry) or not others_hold:
                return None
            lost |= {i: self._loss(i, "silent", now) for i in unleased}
        staying = [member for i, member in self._members.items() if i not in lost]
        if staying and self._id not in self._members:
            return None
        admitted = self._admitted([member.node for member in staying])
        if len(staying) + len(admitted) < self._limits.min_nodes:
            self.short_of = len(staying) + len(admitted)
            return None
        if not (lost or admitted or retry):
            return None
        number = 1 + max([self._generation.number, *(record.floor for record in self._records.values())])
        members = (*staying, *(Member(node, number) for node in admitted))
        return Generation(number, members, tuple(lost.values()))

    def _admitted(self, staying: list[Node]) -> list[Node]:
        waiting, most = self.waiting(), self._limits.max_nodes
        if waiting and (len(staying) < self._limits.min_nodes or self._should_admit(staying, waiting)):
            return waiting if most is None else waiting[: max(0, most - len(staying))]
        return []

    def _lost(self, now: float) -> dict[str, Loss]:
        lost: dict[str, How] = {}
        refused: dict[str, How] = {}
        overdue = False
        for node_id, watch in self._watches.items():
            if node_id not in self._records:
                if watch.gone or self._is_overdue(watch, now):
                    lost[node_id] = watch.gone or "silent"
            elif self._is_overdue(watch, now):
                overdue = True
            elif watch.gone and now - watch.gone_at >= _REFUSALS_SETTLE:
                refused[node_id] = watch.gone
        rest = [i for i in self._members if i not in lost]
        # A firewall refuses connections just as a dead node does. So a refusal alone removes
        # neither a majority nor the last holder of the state.
        kept = [i for i in rest if i not in refused]
        if len(kept) >= len(refused) and self._keeps_state(kept, rest):
            lost, rest = lost | refused, kept
        if overdue and self._id in self._members:
            lost |= {i: self._verdict(i) for i in self._unconnected(rest, now)}
            rest = [i for i in rest if i not in lost]
        leaving = {i for i in rest if i in self._records and self._records[i].leaving}
        if self._keeps_state([i for i in rest if i not in leaving], rest):
            lost |= dict.fromkeys(sorted(leaving), "preempted")
        return {i: self._loss(i, how, now) for i, how in lost.items()}

    def _unconnected(self, members: list[str], now: float) -> list[str]:
        """Whom to drop so that all the rest reach each other: few, and never the last holder."""
        reports = self._reports()
        if mine := self.suspicion(now):
            reports[self._id] = mine.silent
        age = {node_id: -position for position, node_id in enumerate(members)}
        cut: dict[str, set[str]] = defaultdict(set)
        for reporter, silent in reports.items():
            for other in silent:
                if reporter in age and other in age:
                    cut[reporter].add(other)
                    cut[other].add(reporter)
        holders = {i for i in members if self._holds_state(i)}
        dropped = []
        while candidates := [i for i in cut if cut[i] and holders != {i}]:
            worst = max(candidates, key=lambda i: (len(cut[i]), i not in reports, i not in holders, -age[i]))
            for other in cut.pop(worst):
                cut[other].discard(worst)
            holders.discard(worst)
            dropped.append(worst)
        # The last holder has not spoken either. Its lease will tell whether it is frozen or cut off.
        if len(holders) == 1 and not holders & reports.keys() and any(i in reports for i in dropped):
            return []
        return dropped

    def _reports(self) -> dict[str, tuple[str, ...]]:
        return {
            node_id: record.suspicion.silent
            for node_id, record in self._records.items()
            if record.suspicion and record.suspicion.generation == self._generation.number
        }

    def _watch(self, node_ids: Iterable[str], now: float, silent_for: float = 0.0) -> None:
        for node_id in node_ids:
            if node_id != self._id and node_id in self._members:
                self._watches.setdefault(node_id, _Watch(now - silent_for, now))

    def _is_unheard(self, node_id: str, watch: _Watch) -> bool:
        return node_id in self._members and (bool(watch.gone) or not watch.answered)

    def _is_overdue(self, watch: _Watch, now: float) -> bool:
        timeout = self._limits.heartbeat_timeout
        return now - watch.last_heard >= timeout and now - watch.asked_since >= timeout / 3

    def _holds_state(self, node_id: str) -> bool:
        return node_id in self._records and self._records[node_id].holds_state

    def _keeps_state(self, kept: list[str], before: list[str]) -> bool:
        return any(map(self._holds_state, kept)) or not any(map(self._holds_state, before))

    def _verdict(self, node_id: str) -> How:
        watch = self._watches.get(node_id)
        return watch.gone if watch and watch.gone else "silent"

    def _loss(self, node_id: str, how: How, now: float) -> Loss:
        loss = Loss(self._members[node_id].node.name, how)
        watch = self._watches.get(node_id)
        return replace(loss, silent_for=now - watch.last_heard) if watch and how == "silent" else loss

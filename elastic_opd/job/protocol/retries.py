"""The tasks of one call that failed, and wait to be tried elsewhere."""

from collections import deque
from collections.abc import Callable

from elastic_opd.job.protocol.messages import Failed


class Retries:
    def __init__(self) -> None:
        self.failures: dict[int, dict[int, Failed]] = {}
        """By position and then by rank, first failure first."""
        # By who failed them, so that one worker that fails at everything makes no search longer.
        self._waiting: dict[frozenset[int], deque[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, rank: int, failure: Failed) -> None:
        failures = self.failures.setdefault(failure.position, {})
        failures[rank] = failure
        self._waiting.setdefault(frozenset(failures), deque()).append(failure.position)

    def find(self, suits: Callable[[frozenset[int]], bool]) -> int | None:
        """A waiting task, chosen by the ranks on which it failed."""
        return next((positions[0] for ranks, positions in self._waiting.items() if suits(ranks)), None)

    def take(self, suits: Callable[[frozenset[int]], bool]) -> int | None:
        if (position := self.find(suits)) is not None:
            ranks = frozenset(self.failures[position])
            self._waiting[ranks].popleft()
            if not self._waiting[ranks]:
                del self._waiting[ranks]
        return position

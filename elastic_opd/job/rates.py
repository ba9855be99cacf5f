"""How fast each worker is, measured from the tasks that it finished."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from elastic_opd.job.protocol.messages import Finished

_MEMORY = 0.9
_LEAST_SECONDS = 0.5
_LEAST_TASKS = 3


@dataclass
class _Record:
    usual: float = 0.0
    """How long its tasks would have taken at their calls' overall pace."""
    taken: float = 0.0
    seconds: float = 0.0
    tasks: int = 0


class Rates:
    """Workers are compared only within a call, because costs need not share a unit across calls."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._tasks = self._seconds = 0.0

    def add(self, tasks: Sequence[Finished], costs: Sequence[float], workers: Sequence[str]) -> None:
        seconds, cost = sum(task.seconds for task in tasks), sum(costs)
        self._tasks = self._tasks * _MEMORY + len(tasks)
        self._seconds = self._seconds * _MEMORY + seconds
        by_worker = defaultdict(list)
        for task in tasks:
            by_worker[task.worker].append(task)
        self._records = {name: self._records.get(name) or _Record() for name in workers}
        if len(by_worker) < 2 or not cost:
            return
        for name, own in by_worker.items():
            if record := self._records.get(name):
                taken = sum(task.seconds for task in own)
                record.usual = (
                    record.usual * _MEMORY + sum(costs[task.position] for task in own) * seconds / cost
                )
                record.taken = record.taken * _MEMORY + taken
                record.seconds += taken
                record.tasks += len(own)

    def table(self, workers: Sequence[str]) -> dict[str, float | None]:
        """Tasks of average cost a second; None until there is enough to go by."""
        rates: dict[str, float | None] = dict.fromkeys(workers)
        if self._seconds:
            pace = self._tasks / self._seconds
            for name in workers:
                record = self._records.get(name)
                if len(workers) == 1:
                    rates[name] = pace
                elif record and record.seconds >= _LEAST_SECONDS and record.tasks >= _LEAST_TASKS:
                    rates[name] = pace * record.usual / record.taken
        return rates

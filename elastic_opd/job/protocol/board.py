"""Who runs which task of one call."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from elastic_opd.distributed.sharding import cost_balanced_shards


class Board:
    """The waiting tasks, dealt out by cost. A worker that runs dry takes from the most loaded one."""

    def __init__(self, costs: Sequence[float], waiting: Iterable[int], speeds: Mapping[int, float]) -> None:
        self._costs = costs
        self._speeds = speeds
        positions = list(waiting)
        shards = cost_balanced_shards(
            positions,
            costs=[costs[position] for position in positions],
            world_size=len(speeds),
            speeds=list(speeds.values()),
        )
        self.hands = {rank: deque(shard) for rank, shard in zip(speeds, shards, strict=True)}
        self._loads = {rank: sum(costs[position] for position in hand) for rank, hand in self.hands.items()}
        self._waiting = len(positions)

    def take(self, rank: int) -> int | None:
        """The next task for this worker. One with speed 0 gets none."""
        if not self._waiting or not self._speeds[rank]:
            return None
        owner = rank
        if not self.hands[rank]:
            owner = max((other for other, hand in self.hands.items() if hand), key=self._time_left)
        position = self.hands[owner].popleft()
        self._loads[owner] -= self._costs[position]
        self._waiting -= 1
        return position

    def _time_left(self, rank: int) -> float:
        return self._loads[rank] / self._speeds[rank]

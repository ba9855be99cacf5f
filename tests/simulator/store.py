"""A store with leases and one compare-and-swap, which each node sees a little late."""

from bisect import bisect_right
from typing import NamedTuple

from elastic_opd.rendezvous.records import NO_GENERATION, Generation


class View(NamedTuple):
    revision: int
    time: float
    generation: Generation
    records: dict


class Store:
    def __init__(self, world):
        self._world = world
        self.newest = View(0, -float("inf"), NO_GENERATION, {})
        self._history = [self.newest]
        self.outages = 0
        self.cut_off = []
        """Names of the machines that cannot reach it."""

    def is_reachable_from(self, agent):
        return not self.outages and agent.name not in self.cut_off

    def as_of(self, time):
        return self._history[bisect_right(self._history, time, key=lambda view: view.time) - 1]

    def register(self, record):
        self._write(self.newest.generation, {**self.newest.records, record.node.id: record})

    def remove(self, node_id):
        if node_id in self.newest.records:
            records = dict(self.newest.records)
            del records[node_id]
            self._write(self.newest.generation, records)

    def advance(self, seen, generation):
        if seen is not self.newest.generation:
            return False
        self._write(generation, self.newest.records)
        return True

    def _write(self, generation, records):
        self.newest = View(len(self._history), self._world.clock.now, generation, records)
        self._history.append(self.newest)
        for agent in self._world.machines.values():
            agent.store_changed()

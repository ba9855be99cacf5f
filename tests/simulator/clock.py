"""Simulated time, and processes that can die or freeze in it."""

import heapq
from itertools import count


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = count()

    def after(self, delay, action, *args, process=None):
        heapq.heappush(self._events, (self.now + delay, next(self._order), process, action, args))

    def run(self, until, stop):
        events = self._events
        while events and events[0][0] <= until and not stop():
            self.now, _, process, action, args = heapq.heappop(events)
            if process is None or process.is_running:
                action(*args)
            elif process.alive:
                process.backlog.append((action, args))


class Process:
    """What it has scheduled waits while it is frozen, and never happens once it is dead."""

    def __init__(self, clock):
        self.clock = clock
        self.alive = self.is_running = True
        self.stopped_at = None
        self.backlog = []

    def after(self, delay, action, *args):
        self.clock.after(delay, action, *args, process=self)

    def freeze(self):
        if self.is_running:
            self.is_running, self.stopped_at = False, self.clock.now

    def thaw(self):
        self.is_running, self.stopped_at = True, None
        backlog, self.backlog = self.backlog, []
        for action, args in backlog:
            self.after(0, action, *args)

    def die(self):
        self.freeze()
        self.alive = False

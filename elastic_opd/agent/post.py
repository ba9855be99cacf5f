"""What a node keeps across restarts of its workers: its store, its listeners and its inbox."""

import time
from queue import SimpleQueue
from signal import Signals
from typing import Any

import psutil

from elastic_opd.addresses import LOOPBACK, Acceptor
from elastic_opd.channel import Channel
from elastic_opd.rendezvous.probe import Responder
from elastic_opd.rendezvous.store import Store
from elastic_opd.runlog.directory import RunDirectory
from elastic_opd.settings import LaunchSettings


class Post:
    def __init__(self, settings: LaunchSettings, name: str, store: Store, host: str) -> None:
        self.settings, self.name, self.store, self.host = settings, name, store, host
        self.run = RunDirectory(settings.run_dir.absolute())
        self.job = f"{settings.rdzv_backend} {settings.rdzv_id}".strip()
        self.outcome_at_start = self.run.outcome()
        """How the run ended before this node started. Only a later ending concerns it."""
        self.started = psutil.Process().create_time()
        self.turned_at = time.monotonic()
        self.signals: list[Signals] = []
        self.inbox: SimpleQueue[tuple[Channel, Any] | None] = SimpleQueue()
        self.switchboard = Acceptor(LOOPBACK, lambda connection: Channel(connection, self._deliver))
        """Where workers connect. Each must name its node's random id."""
        self.responder = Responder(host, name, settings.heartbeat_timeout / 3)

    def wake(self) -> None:
        self.inbox.put(None)

    def _deliver(self, channel: Channel, message: Any) -> None:
        self.inbox.put((channel, message))

    def close(self) -> None:
        self.switchboard.close()
        self.responder.close()
        self.store.close()

"""The store for nodes on one machine: files in the run directory, and no server to lose.

A lease is a file that its owner keeps locked and touches. The kernel drops the lock when the owner
dies, and the touching stops when it freezes. Nobody ever waits for a lock. The generation is the
highest-numbered file, and `link`, which refuses to overwrite, is the compare-and-swap.
"""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from elastic_opd.rendezvous.store import Store, StoreUnavailableError, View

# A listing that races with a write and a removal must still find a recent generation.
_GENERATIONS_KEPT = 8


class EmbeddedStore(Store):
    def __init__(self, folder: Path, *, lease_seconds: float) -> None:
        self._folder = folder
        self._lease_seconds = lease_seconds
        self._leases: dict[str, int] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="elastic-opd-lease", daemon=True)
        self._renewer.start()

    def view(self) -> View:
        with self._reachable():
            while True:
                names = self._names()
                version = max(self._versions(names), default=0)
                try:
                    generation = (self._folder / f"{version}.generation").read_text() if version else ""
                except FileNotFoundError:
                    continue  # Removed, so there is a newer one.
                ids = (name.removesuffix(".node") for name in names if name.endswith(".node"))
                nodes = {node_id: record for node_id in ids if (record := self._live_record(node_id))}
                return View(generation or None, version, nodes)

    def register(self, node_id: str, record: str) -> None:
        with self._lock, self._reachable():
            if node_id not in self._leases:
                with self._draft("") as draft:
                    lease = os.open(draft, os.O_RDWR)
                    fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.replace(self._folder / f"{node_id}.lease")
                self._leases[node_id] = lease
            with self._draft(record) as draft:
                draft.replace(self._folder / f"{node_id}.node")

    def withdraw(self, node_id: str) -> None:
        with self._lock, self._reachable():
            if node_id in self._leases:
                os.close(self._leases.pop(node_id))
                self._remove(node_id)

    def advance(self, version: int, generation: str) -> bool:
        with self._reachable():
            if max(self._versions(self._names()), default=0) != version:
                return False
            with self._draft(generation) as draft:
                try:
                    os.link(draft, self._folder / f"{version + 1}.generation")
                except FileExistsError:
                    return False
            versions = sorted(self._versions(self._names()))
            for old in versions[:-_GENERATIONS_KEPT]:
                (self._folder / f"{old}.generation").unlink(missing_ok=True)
            # After a long freeze the link can succeed because its number was removed long ago.
            return version + 1 in versions[-_GENERATIONS_KEPT:]

    def finish(self, marker: str, gone: Collection[str] = ()) -> None:
        view = self.view()
        # An empty generation keeps the numbering going, so that no stale writer can win afterwards.
        if view.generation and view.nodes.keys() <= set(gone) and self.advance(view.version, ""):
            with self._reachable(), self._draft(marker) as draft:
                draft.replace(self._folder / "finished.json")

    def close(self) -> None:
        self._closed.set()
        self._renewer.join()
        for node_id in list(self._leases):
            with suppress(StoreUnavailableError):
                self.withdraw(node_id)

    def _live_record(self, node_id: str) -> str | None:
        try:
            with (self._folder / f"{node_id}.lease").open("rb", buffering=0) as lease:
                try:
                    fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    if time.time() - os.fstat(lease.fileno()).st_mtime > self._lease_seconds:
                        return None
                    return (self._folder / f"{node_id}.node").read_text()
            self._remove(node_id)
        except FileNotFoundError:
            pass  # Withdrawn since the listing.
        return None

    def _remove(self, node_id: str) -> None:
        for suffix in ("node", "lease"):
            (self._folder / f"{node_id}.{suffix}").unlink(missing_ok=True)

    def _renew(self) -> None:
        while not self._closed.wait(self._lease_seconds / 4):
            with self._lock, suppress(OSError):
                for lease in self._leases.values():
                    os.utime(lease)

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except FileNotFoundError:
            return []

    @staticmethod
    def _versions(names: list[str]) -> list[int]:
        return [int(name.removesuffix(".generation")) for name in names if name.endswith(".generation")]

    @contextmanager
    def _draft(self, text: str) -> Iterator[Path]:
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f"{uuid.uuid4().hex}.draft"
        try:
            draft.write_text(text)
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreUnavailableError(f"cannot use {self._folder}: {error.strerror}") from error

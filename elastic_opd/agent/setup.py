"""From launch settings to the things that an agent is built from."""

import os
import socket
import sys
from pathlib import Path

import psutil
import torch
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo

from elastic_opd import addresses
from elastic_opd.errors import InputError, JobError
from elastic_opd.rendezvous.embedded import EmbeddedStore
from elastic_opd.rendezvous.store import Store, StoreUnavailableError
from elastic_opd.settings import LaunchSettings


class _Label(RendezvousHandler):
    """torchelastic names a job by its handler. This agent forms generations without one."""

    def __init__(self, settings: LaunchSettings) -> None:
        self._settings = settings

    def get_backend(self) -> str:
        return self._settings.rdzv_backend

    def get_run_id(self) -> str:
        return self._settings.rdzv_id or "embedded"

    def next_rendezvous(self) -> RendezvousInfo:
        raise NotImplementedError("ElasticOPDAgent forms its own generations")

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        raise NotImplementedError("a node never closes the job for the others")

    def num_nodes_waiting(self) -> int:
        raise NotImplementedError("override ElasticOPDAgent.should_rendezvous, which is told who waits")

    def shutdown(self) -> bool:
        return True


def worker_spec(settings: LaunchSettings) -> WorkerSpec:
    program = ("-m", settings.module) if settings.module else (settings.script,)
    tether = ("-I", "-S", str(Path(__file__).with_name("tether.py")), str(os.getpid()))
    # torchelastic expands $ in arguments, and these are the user's own text.
    arguments = tuple(str(a).replace("$", "$$") for a in (*tether, "-u", *program, *settings.args))
    return WorkerSpec(
        role="worker",
        local_world_size=_worker_count(settings.nproc_per_node),
        rdzv_handler=_Label(settings),
        entrypoint=sys.executable,
        args=arguments,
        max_restarts=settings.max_restarts,
        event_log_handler=settings.event_log_handler,
    )


def open_store(settings: LaunchSettings) -> tuple[Store, str]:
    """The store, and the IP address at which other nodes reach this one."""
    host = _own_ip(settings.local_addr) if settings.local_addr else None
    if settings.rdzv_backend == "embedded":
        folder = settings.run_dir.absolute() / "rendezvous"
        return EmbeddedStore(folder, lease_seconds=settings.heartbeat_timeout), addresses.LOOPBACK
    # Imported here, so that a job on one machine does not wait for gRPC.
    from elastic_opd.rendezvous.etcd import EtcdStore

    store = EtcdStore(
        settings.rdzv_endpoint,
        settings.rdzv_id,
        lease_seconds=settings.heartbeat_timeout,
        options=settings.rdzv_options,
    )
    try:
        return store, host or store.local_address()
    except StoreUnavailableError as error:
        store.close()
        raise JobError(f"{error}; check --rdzv-endpoint, or give --local-addr to wait for it") from None


def _own_ip(address: str) -> str:
    try:
        ip = str(socket.getaddrinfo(address, None, type=socket.SOCK_STREAM)[0][4][0])
        addresses.listen(ip)[0].close()
    except OSError as error:
        raise InputError(
            f"--local-addr {address} is not an address of this machine: {error.strerror}"
        ) from None
    return ip


def _worker_count(setting: str) -> int:
    if setting.isdigit():
        return int(setting)
    gpus = 0 if setting == "cpu" else torch.cuda.device_count()
    if setting == "gpu" and not gpus:
        raise InputError("--nproc-per-node is gpu, but torch sees no GPU on this machine")
    return gpus or len(psutil.Process().cpu_affinity() or ()) or 1

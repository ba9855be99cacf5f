"""torchelastic's agent, as far as it starts, reaps and reports on local worker processes."""

import json
import logging
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from torch.distributed import HashStore
from torch.distributed.elastic.agent.server import Worker, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.events import Event, EventSource, record
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

from elastic_opd import addresses
from elastic_opd.rendezvous.records import Generation

_ENVIRONMENT = {
    # NCCL's watchdog would kill the survivors of a fault.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # torchelastic's handlers raise wherever the agent happens to be. It may have the one that means "abort".
    "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGQUIT",
}


class ProcessAgent(LocalElasticAgent):
    """Workers start before any rendezvous, so that loading a model holds up nobody else."""

    def __init__(self, spec: WorkerSpec) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull))
        # It logs each signal and exit as a fault. This agent says what they mean, once.
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)

    def _spawn(self, environment: Mapping[str, str]) -> dict[int, int]:
        """Start the workers. Returns their process ids by local rank."""
        with _environment({**_ENVIRONMENT, **environment}):
            self._initialize_workers(self._worker_group)
        return {worker.local_rank: worker.id for worker in self._worker_group.workers}

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        size = worker_group.spec.local_world_size
        worker_group.workers = [Worker(rank, rank, rank, size, size) for rank in range(size)]
        group: Any = worker_group
        group.store, group.master_addr, group.master_port = HashStore(), addresses.LOOPBACK, 0
        group.group_rank, group.group_world_size = 0, 1

    def _set_ranks(self, generation: Generation, node_id: str) -> None:
        group: Any = self._worker_group
        nodes = [member.node for member in generation.members]
        group.group_rank, group.group_world_size = [node.id for node in nodes].index(node_id), len(nodes)
        first_rank = sum(len(node.workers) for node in nodes[: group.group_rank])
        for worker in group.workers:
            worker.global_rank = worker.role_rank = first_rank + worker.local_rank
            worker.world_size = worker.role_world_size = generation.world_size
        self._emit("RENDEZVOUS")

    def _exit_codes(self) -> dict[int, int]:
        """Of the workers that have exited. `_monitor_workers` would stop the rest, which may have to save."""
        handlers = getattr(self._pcontext, "subprocess_handlers", {})
        return {rank: code for rank, handler in handlers.items() if (code := handler.proc.poll()) is not None}

    def _shutdown(self, death_sig: signal.Signals = signal.SIGKILL, timeout: int = 30) -> None:
        # Each worker leads a process group. What it started, such as data loaders, goes with it.
        for pid in self._pcontext.pids().values() if self._pcontext else ():
            with suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
                if not psutil.pid_exists(pid) or psutil.Process(pid).ppid() == os.getpid():
                    os.killpg(pid, signal.SIGKILL)
        super()._shutdown(signal.SIGKILL, timeout)

    def _emit(self, state: str) -> None:
        record(self._construct_event(state, EventSource.AGENT), self._worker_group.spec.event_log_handler)

    def _construct_event(
        self,
        state: str,
        source: EventSource,
        worker: Worker | None = None,
        raw_error: str | None = None,
        duration_ms: float | None = None,
        exit_code: int | None = None,
        worker_pid: int | None = None,
    ) -> Event:
        # The parent's looks up this machine's name in DNS each time, which can block for a long time.
        group, spec = self._worker_group, self._worker_group.spec
        details = {
            "group_world_size": group.group_world_size,
            "exit_code": exit_code,
            "worker_pid": worker_pid,
        }
        metadata = {
            "run_id": spec.rdzv_handler.get_run_id(),
            "rdzv_backend": spec.rdzv_handler.get_backend(),
            "hostname": socket.gethostname(),
            "role": spec.role,
            "state": state,
            "group_rank": group.group_rank,
            "global_rank": worker.global_rank if worker else None,
            "worker_id": str(worker.id) if worker else None,
            "agent_restarts": spec.max_restarts - self._remaining_restarts,
            "total_run_time": self._total_execution_time,
            "duration_ms": duration_ms,
            "raw_error": raw_error,
            "metadata": json.dumps(details),
        }
        return Event(f"torchelastic.worker.status.{state}", source=source, metadata=metadata)


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

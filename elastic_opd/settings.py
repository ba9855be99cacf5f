"""How a node is launched. Names and meanings follow torchrun."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class LaunchSettings(BaseModel):
    """What `elastic_opd.launch` needs to run one node."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    script: str | None = None
    """The Python file that each worker runs."""
    module: str | None = None
    """The module that each worker runs, instead of a script."""
    args: tuple[str, ...] = ()
    """Arguments for the script or module."""

    run_dir: Path
    """The run directory. Every node of a job must see the same one."""
    nnodes: str = "1:"
    """How many nodes the job needs and takes: N, MIN:MAX, or MIN: for no maximum."""
    nproc_per_node: str = "1"
    """Workers on this node: a number, or gpu, cpu or auto for one on each."""
    rdzv_backend: Literal["embedded", "etcd"] = "embedded"
    """Where nodes meet: embedded (one machine, no server) or etcd."""
    rdzv_endpoint: str = ""
    """The etcd servers, as HOST:PORT[,HOST:PORT...]."""
    rdzv_id: str = ""
    """The job's name in etcd."""
    rdzv_conf: str = Field("", repr=False)
    """Further rendezvous options, as KEY=VALUE[,KEY=VALUE...]."""
    max_restarts: int = Field(3, ge=0)
    """How often this node restarts workers that died or hung."""
    local_addr: str | None = None
    """The address at which other nodes reach this one. Default: the one that leads to etcd."""
    node_name: str | None = None
    """This node's name in logs and reports. Default: host name and process id."""
    heartbeat_timeout: float = Field(10, gt=0, allow_inf_nan=False)
    """Seconds of silence after which a node is dropped."""
    task_timeout: float = Field(1800, gt=0)
    """Seconds without progress after which a worker is restarted."""
    startup_timeout: float = Field(1800, gt=0)
    """The same, for a worker that has not called join yet."""
    health_port: int | None = Field(None, ge=1, le=65535)
    """Answer liveness probes at GET /healthz on this port."""
    metrics_port: int | None = Field(None, ge=1, le=65535)
    """Serve Prometheus metrics at GET /metrics on this port."""

    @property
    def min_nodes(self) -> int:
        return int(self.nnodes.partition(":")[0])

    @property
    def max_nodes(self) -> int | None:
        most = self.nnodes.rpartition(":")[2]
        return int(most) if most else None

    @property
    def rdzv_options(self) -> dict[str, str]:
        """`rdzv_conf`, less the two deadlines below: what the store itself reads."""
        return {k: v for k, v in self._conf.items() if k not in ("join_timeout", "store_timeout")}

    @property
    def join_timeout(self) -> float:
        """Seconds that the job may stay below its minimum size."""
        return float(self._conf.get("join_timeout", 600))

    @property
    def store_timeout(self) -> float:
        """Seconds that the store may stay out of reach."""
        return float(self._conf.get("store_timeout", 600))

    @property
    def _conf(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.rdzv_conf.split(",") if pair)

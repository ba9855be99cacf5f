"""Elastic training: add, preempt, kill or freeze any node, and end with the same weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from elastic_opd.errors import (
    CallsDifferError,
    InputError,
    JobError,
    StateChangedError,
    TaskError,
)

if TYPE_CHECKING:
    from elastic_opd.agent import ElasticOPDAgent, launch
    from elastic_opd.job import Job, join
    from elastic_opd.settings import LaunchSettings

__all__ = [
    "CallsDifferError",
    "ElasticOPDAgent",
    "InputError",
    "Job",
    "JobError",
    "LaunchSettings",
    "StateChangedError",
    "TaskError",
    "join",
    "launch",
]

# Loaded on first use, so that `--help`, `status` and torchrun's plug-in never pay for torch.
_HOMES = {
    "ElasticOPDAgent": "agent",
    "launch": "agent",
    "Job": "job",
    "join": "job",
    "LaunchSettings": "settings",
}


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return import_module(f"{__name__}.distributed")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

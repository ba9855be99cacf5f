"""`launch`: one node, from settings to exit status."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from elastic_opd.agent.health import serve_health
from elastic_opd.agent.post import Post
from elastic_opd.errors import InputError
from elastic_opd.imports import heavy_imports
from elastic_opd.log import show_logs
from elastic_opd.runlog.directory import RunDirectory
from elastic_opd.runlog.prometheus import serve_metrics
from elastic_opd.settings import LaunchSettings

if TYPE_CHECKING:
    from elastic_opd.agent.agent import ElasticOPDAgent

_EVERY_INTERFACE = "0.0.0.0"


def launch(settings: LaunchSettings, agent_class: "type[ElasticOPDAgent] | None" = None) -> int:
    """Run one node of a job until the job ends or the node leaves. Returns the exit status.

    Raises InputError, before the node joins the job, for settings that cannot work on this machine.
    """
    show_logs()
    host = settings.local_addr or _EVERY_INTERFACE
    with ExitStack() as stack:
        agent = agent_class(settings) if agent_class else _agent_with_a_head_start(settings)
        stack.callback(agent.close)
        try:
            if settings.health_port:
                stack.callback(serve_health(agent.is_alive, settings.health_port, host))
            if settings.metrics_port:
                stack.callback(serve_metrics(RunDirectory(settings.run_dir), settings.metrics_port, host))
        except OSError as error:
            raise InputError(
                f"cannot serve --health-port or --metrics-port on {host}: {error.strerror}"
            ) from None
        agent.run()
        return int(agent.exit_status)


def _agent_with_a_head_start(settings: LaunchSettings) -> "ElasticOPDAgent":
    """Agent and workers each take seconds to import torch, so they do it side by side."""
    with ExitStack() as on_error:
        post = Post(settings)
        on_error.callback(post.close)
        post.start_workers()
        with heavy_imports():
            from elastic_opd.agent.agent import ElasticOPDAgent
        agent = ElasticOPDAgent(settings, post)
        on_error.pop_all()
        return agent

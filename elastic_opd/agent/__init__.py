"""The agent: it owns a node's membership, and watches its workers."""

from elastic_opd.agent.agent import ElasticOPDAgent
from elastic_opd.agent.launching import launch
from elastic_opd.agent.progress import JobProgress

__all__ = ["ElasticOPDAgent", "JobProgress", "launch"]

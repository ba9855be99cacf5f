"""The store for jobs that span machines: etcd 3.4 or later, through its v3 API."""

from elastic_opd.rendezvous.etcd.store import EtcdStore

__all__ = ["EtcdStore"]

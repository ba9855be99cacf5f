"""Importing gRPC and `etcd3` without harm to the rest of the process."""

import ast
import os
import sys
from importlib import import_module
from importlib.metadata import distribution
from types import ModuleType

from google.protobuf import descriptor_pool
from google.protobuf.internal import builder

_PACKAGE = "etcd3.etcdrpc"
_GENERATED = ("kv_pb2", "auth_pb2", "rpc_pb2")  # each after those that it imports

# gRPC would print lines of its own for each failed connection, and hook into each start of a worker.
_GRPC_DEFAULTS = {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}


def import_grpc() -> ModuleType:
    """gRPC reads its variables once, with its first channel. Workers must not inherit them."""
    unset = {name: value for name, value in _GRPC_DEFAULTS.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        grpc = import_module("grpc")
        grpc.insecure_channel("127.0.0.1:1").close()  # a channel connects only when it is used
        return grpc
    finally:
        for name in unset:
            del os.environ[name]


def import_etcdrpc() -> ModuleType:
    """etcd3's messages and stubs. Afterwards a plain `import etcd3` works too.

    Its generated modules predate protobuf 3.21, which refuses to run them. Pinning protobuf would
    shut out tensorboard and wandb, and the pure-Python switch would slow the whole process. So the
    modules are rebuilt from the descriptors in their own source, before `etcd3` looks for them.
    """
    if _PACKAGE in sys.modules:
        return sys.modules[_PACKAGE]
    # A private pool, since names such as "rpc.proto" may be taken in the default one.
    pool = descriptor_pool.DescriptorPool()
    modules = {name: ModuleType(f"{_PACKAGE}.{name}") for name in _GENERATED}
    for name, module in modules.items():
        descriptor = vars(module)["DESCRIPTOR"] = pool.AddSerializedFile(_serialized_descriptor(name))
        builder.BuildTopDescriptorsAndMessages(descriptor, module.__name__, vars(module))
        sys.modules[module.__name__] = module
    package = import_module(_PACKAGE)
    vars(package).update(modules)
    return package


def _serialized_descriptor(name: str) -> bytes:
    source = distribution("etcd3").locate_file(f"etcd3/etcdrpc/{name}.py").read_text()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.keyword(arg="serialized_pb", value=ast.Call(args=[ast.Constant(value=str(text))])):
                return text.encode("latin1")
    raise ImportError(f"this etcd3's {name}.py is not laid out as expected. Install etcd3==0.12.0")

"""One rank's place in a group of fixed size, and the collectives that scripts need most."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist

from elastic_opd.distributed.current import pack_broadcast, unpack_broadcast
from elastic_opd.distributed.sharding import check_rank

BUCKET_BYTES = 64 << 20


@dataclass
class OPDDistributedContext:
    """Collectives on the default process group. With one rank they need no group at all.

    Data that cannot be sent raises ValueError on every rank, so that none is left waiting.
    """

    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        check_rank(self.rank, self.world_size)
        if self.local_rank < 0:
            raise ValueError(f"local_rank must not be negative, but is {self.local_rank}")

    @property
    def enabled(self) -> bool:
        """Whether there are other ranks."""
        return self.world_size > 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast_object(self, value: Any) -> Any:
        """Rank 0's value. What other ranks pass is ignored."""
        if not self.enabled:
            return value
        box: list[Any] = [pack_broadcast(value) if self.is_main else None]
        dist.broadcast_object_list(box, src=0)
        return unpack_broadcast(box[0])

    def all_gather_object(self, value: Any) -> tuple[Any, ...]:
        """Every rank's value, in rank order."""
        if not self.enabled:
            return (value,)
        packed = [b""] * self.world_size
        dist.all_gather_object(packed, pack_broadcast(value))
        return tuple(map(unpack_broadcast, packed))

    @torch.no_grad()
    def broadcast_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        """Overwrite every rank's parameters with rank 0's, in place.

        Raises RuntimeError on every rank, before anything is sent, unless all ranks pass the
        same shapes and dtypes in the same order.
        """
        if not self.enabled:
            return
        tensors = list(parameters)
        schemas = self.all_gather_object(
            tuple((tuple(tensor.shape), str(tensor.dtype)) for tensor in tensors)
        )
        for rank, schema in enumerate(schemas):
            for position, (first, other) in enumerate(zip_longest(schemas[0], schema, fillvalue="absent")):
                if first != other:
                    raise RuntimeError(
                        f"parameter schemas differ: parameter {position} is {first} on rank 0 "
                        f"and {other} on rank {rank}. Build the same model on every rank"
                    )

        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.reshape(-1).to(bucket[0].device) for tensor in bucket])
            dist.broadcast(flat, src=0)
            for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(part.view(tensor.shape))


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Runs of one dtype. They depend on the schema alone, so every rank cuts the same ones."""
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket: list[torch.Tensor] = []
        size = 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            if bucket and size + tensor.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket

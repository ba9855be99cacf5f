"""Collectives for use anywhere in a worker: over the current job, or else the default process group."""

from typing import Any

import torch.distributed as dist

from elastic_opd.distributed.current import current_job, pack_broadcast, unpack_broadcast


def broadcast_from_rank_zero(data: Any) -> Any:
    """Rank 0's `data`, once every rank has called. What other ranks pass is ignored.

    Raises ValueError on every rank if the data cannot be pickled or exceeds `MAX_BROADCAST_BYTES`.
    """
    if (job := current_job()) is not None:
        return job.broadcast(data)
    _require_group("broadcast_from_rank_zero")
    box: list[Any] = [pack_broadcast(data) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box, src=0)
    dist.barrier()
    return unpack_broadcast(box[0])


def barrier() -> None:
    """Return once every rank has called."""
    if (job := current_job()) is not None:
        job.barrier()
    else:
        _require_group("barrier")
        dist.barrier()


def _require_group(caller: str) -> None:
    if not dist.is_initialized():
        raise RuntimeError(
            f"{caller}() was called outside a worker. Call it inside `with elastic_opd.join(...)`, "
            "or after torch.distributed.init_process_group()"
        )

"""One of four gloo ranks. It goes through every scene in turn and writes down what it saw."""

import json
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from elastic_opd import distributed
from elastic_opd.distributed import context, current

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
QUEUE = FOLDER / "queue"
GROUP_TIMEOUT = 1
parallel = distributed.OPDDistributedContext(rank=RANK, local_rank=RANK, world_size=4)


def wait_for(*names):
    deadline = time.monotonic() + 120
    while not all((FOLDER / name).exists() for name in names):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def mapped(tasks, function, **options):
    options = {"directory": QUEUE, "parallel": parallel} | options
    return distributed.map_rank_tasks(tasks, function, **options)


def objects():
    return [parallel.broadcast_object({"from": RANK}), parallel.all_gather_object(RANK * 2)]


def unpicklable_gather():
    return parallel.all_gather_object(threading.Lock() if RANK == 2 else RANK)


def parameters():
    def make(seed):
        torch.manual_seed(seed)
        floats = [torch.randn(5, 3).t(), torch.randn(()), torch.randn(0), torch.randn(40), torch.randn(2)]
        return [*map(torch.nn.Parameter, floats), torch.randn(4).bfloat16(), torch.randint(2**60, (3,))]

    context.BUCKET_BYTES = 100
    mine = make(RANK)
    parallel.broadcast_parameters(iter(mine))
    return all(map(torch.equal, mine, make(0)))


def unlike_parameters():
    parallel.broadcast_parameters([torch.zeros(2), torch.zeros((3, 2) if RANK == 3 else (2, 3))])


def broadcast_is_a_barrier():
    if RANK == 3:
        wait_for("calling-0", "calling-1", "calling-2")
        time.sleep(0.3)  # room for the others to return too early
    (FOLDER / f"calling-{RANK}").touch()
    data = distributed.broadcast_from_rank_zero("zero" if RANK == 0 else threading.Lock())
    return [data, (FOLDER / "calling-3").exists()]


def unpicklable_broadcast():
    distributed.broadcast_from_rank_zero(threading.Lock())


def oversized_broadcast():
    current.MAX_BROADCAST_BYTES = 5000
    distributed.broadcast_from_rank_zero(bytes(5000))


def static():
    return mapped(range(10), lambda task: task * task, scheduling="static")


def dynamic():
    def run(task):
        if task == 0:
            wait_for(*(f"task-{other}" for other in range(1, 30)))
        (FOLDER / f"task-{task}").touch(exist_ok=False)
        return -task

    pairs = mapped(range(30), run)
    return [len(pairs), distributed.ordered_results(parallel.all_gather_object(pairs), 30)]


def no_tasks():
    return mapped([], str)


def failing_task():
    return mapped(range(8), lambda task: 1 / (task - 6), scheduling="static")


def unlike_tasks():
    return mapped(range(5 if RANK == 1 else 4), str)


def unshared_directory():
    return mapped(range(4), str, directory=QUEUE / "other" if RANK == 2 else QUEUE)


def slow_rank():
    def run(task):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=GROUP_TIMEOUT))
        time.sleep(2 * GROUP_TIMEOUT if task == 1 else 0)

    pairs = mapped(range(4), run, scheduling="static")
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=120))
    return pairs


def lost_ranks():
    def freeze_or_die(task):
        (FOLDER / f"last-{RANK}").touch()
        wait_for(*(f"last-{rank}" for rank in range(4)))
        if task in (1, 2):
            os.kill(os.getpid(), signal.SIGKILL if task == 1 else signal.SIGSTOP)

    return mapped(range(4), freeze_or_die, scheduling="static", heartbeat_timeout=5)


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{FOLDER}/group", timedelta(seconds=120), 4, RANK)
seen = {}
for scene in [
    objects,
    unpicklable_gather,
    parameters,
    unlike_parameters,
    broadcast_is_a_barrier,
    unpicklable_broadcast,
    oversized_broadcast,
    static,
    dynamic,
    no_tasks,
    failing_task,
    unlike_tasks,
    unshared_directory,
    slow_rank,
    lost_ranks,
]:
    distributed.barrier()
    try:
        seen[scene.__name__] = scene()
    except Exception as error:
        seen[scene.__name__] = f"{type(error).__name__}: {error}"
    (FOLDER / f"{RANK}.json").write_text(json.dumps(seen))
os._exit(0)  # the group has dead members, so it cannot be shut down

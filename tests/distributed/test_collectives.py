import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from elastic_opd.distributed import OPDDistributedContext, barrier, broadcast_from_rank_zero, map_rank_tasks
from elastic_opd.distributed.current import set_current_job


@pytest.mark.slow
def test_four_gloo_ranks_share_data_and_tasks_and_none_hangs_on_a_fault(tmp_path):
    script = Path(__file__).with_name("ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, str(rank), tmp_path]) for rank in range(4)]
    try:
        assert [ranks[rank].wait(300) for rank in (0, 1, 3)] == [0, -signal.SIGKILL, 0]
        ranks[2].send_signal(signal.SIGCONT)
        assert ranks[2].wait(60) == 0
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]

    for rank, saw in enumerate(seen):
        assert saw["objects"] == [{"from": 0}, [0, 2, 4, 6]]
        assert saw["unpicklable_gather"].startswith("ValueError: the data to send cannot be pickled")
        assert saw["parameters"] is True
        assert saw["unlike_parameters"].startswith("RuntimeError: parameter schemas differ: parameter 1")
        assert saw["broadcast_is_a_barrier"] == ["zero", True]
        assert saw["unpicklable_broadcast"].startswith("ValueError: the data to send cannot be pickled")
        assert saw["oversized_broadcast"].startswith("ValueError: the data to send is too large")
        assert saw["static"] == [[task, task * task] for task in range(rank, 10, 4)]
        assert saw["dynamic"][1] == [-task for task in range(30)]
        assert saw["no_tasks"] == []
        assert saw["failing_task"].startswith("RuntimeError: task 6 failed on rank 2:\nTraceback")
        assert "ZeroDivisionError" in saw["failing_task"]
        assert saw["unlike_tasks"].startswith("ValueError") and "5 tasks" in saw["unlike_tasks"]
        assert "all ranks must share" in saw["unshared_directory"]
        assert saw["slow_rank"] == [[rank, None]]
    assert min(saw["dynamic"][0] for saw in seen) <= 1, "the rank that is held up takes no more tasks"
    for rank in (0, 3):
        assert "rank 1 died" in seen[rank]["lost_ranks"]
        assert "rank 2 showed no life" in seen[rank]["lost_ranks"]
    assert "went on without rank 2" in seen[2]["lost_ranks"]
    assert [path.name for path in (tmp_path / "queue").rglob("*")] == ["other"]


def test_one_rank_needs_no_process_group_and_no_directory(tmp_path):
    alone = OPDDistributedContext(rank=0, local_rank=0, world_size=1)
    assert alone.is_main and not alone.enabled
    assert alone.broadcast_object("x") == "x"
    assert alone.all_gather_object("x") == ("x",)
    alone.broadcast_parameters([torch.ones(1)])
    assert map_rank_tasks("ab", str.upper, directory=tmp_path / "q", parallel=alone) == [(0, "A"), (1, "B")]
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="scheduling"):
        map_rank_tasks("ab", str.upper, directory=tmp_path, parallel=alone, scheduling="random")


def test_parameters_travel_in_one_flat_bucket_a_dtype_and_only_if_the_schemas_agree(monkeypatch):
    context = OPDDistributedContext(rank=1, local_rank=1, world_size=2)
    parameters = [torch.zeros(2, 3), torch.zeros(1, dtype=torch.int64), torch.zeros(4)]
    schema = (((2, 3), "torch.float32"), ((1,), "torch.int64"), ((4,), "torch.float32"))
    sent = []
    monkeypatch.setattr(
        torch.distributed, "broadcast", lambda flat, src: sent.append((flat.fill_(7).shape, src))
    )

    monkeypatch.setattr(context, "all_gather_object", lambda mine: (schema[:2], mine))
    with pytest.raises(RuntimeError, match="parameter schemas differ: parameter 2 is absent on rank 0"):
        context.broadcast_parameters(parameters)
    assert not sent

    monkeypatch.setattr(context, "all_gather_object", lambda mine: (schema, mine))
    context.broadcast_parameters(parameters)
    assert sent == [((10,), 0), ((1,), 0)]
    assert all((parameter == 7).all() for parameter in parameters)


def test_outside_a_worker_the_error_names_both_ways_in():
    for call in (barrier, lambda: broadcast_from_rank_zero(1)):
        with pytest.raises(RuntimeError, match=r"outside a worker.*join.*init_process_group"):
            call()


def test_inside_a_job_the_job_carries_the_call():
    class Job:
        barriers = 0

        def broadcast(self, data):
            return ["through the job", data]

        def barrier(self):
            self.barriers += 1

    set_current_job(job := Job())
    try:
        barrier()
        assert (broadcast_from_rank_zero(1), job.barriers) == (["through the job", 1], 1)
    finally:
        set_current_job(None)

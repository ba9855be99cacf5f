"""Sleeping tasks under stock torchrun. It saves at each step, so a restart loses only the step in hand."""

import itertools
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from sleeper import Sleeper
from workload import Workload, arguments, journal

workload = Workload(**arguments()["workload"])
model = Sleeper(workload)
dist.init_process_group("gloo", timeout=timedelta(seconds=5))
rank, size, first = dist.get_rank(), dist.get_world_size(), 0
if os.path.exists("checkpoint.pt"):
    first, state = torch.load("checkpoint.pt")
    model.load_state_dict(state)
for step in itertools.count(first):
    gradient = model.run_share(workload.draw(step)[0][rank::size])
    try:
        dist.all_reduce(gradient)
    except RuntimeError:
        os._exit(1)  # At once: the other ranks and the agent learn of the fault from this exit.
    model.update()
    if rank == 0:
        torch.save((step + 1, model.state_dict()), "checkpoint.new")
        os.replace("checkpoint.new", "checkpoint.pt")
    journal(step=step, size=size)

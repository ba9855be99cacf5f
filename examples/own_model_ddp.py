"""The training of own_model.py as a plain DDP script: a fixed size, and no way to resume.

torchrun --standalone --nproc-per-node 2 examples/own_model_ddp.py runs/ddp
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, TASKS, ROWS = 100, 8, 32

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def backward_on(seed):
    points = torch.randn(ROWS, 2, generator=torch.Generator().manual_seed(seed))
    loss = (ddp(points) - points.prod(1, keepdim=True)).square().mean() / TASKS
    (loss * world_size).backward()  # DDP averages over ranks, and the sum is wanted
    return loss.detach()


run_dir = Path(sys.argv[1])
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
assert TASKS % world_size == 0, "every rank must run as many backward passes as the others"
ddp = nn.parallel.DistributedDataParallel(model)
for step in range(STEPS):
    seeds = range(step * TASKS, (step + 1) * TASKS)[rank::world_size]
    optimizer.zero_grad()
    with ddp.no_sync():
        loss = sum(backward_on(seed) for seed in seeds[:-1])
    loss += backward_on(seeds[-1])
    dist.all_reduce(loss)
    optimizer.step()
    if rank == 0 and (step + 1) % 25 == 0:
        print(f"step {step + 1}: loss {loss:.4f}")
if rank == 0:
    run_dir.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), run_dir / "model.pt")
dist.destroy_process_group()

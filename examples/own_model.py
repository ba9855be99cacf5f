"""Fit a small network on an elastic job. However it is run, it ends with the same weights.

python examples/own_model.py runs/own
elastic-opd run --run-dir runs/own examples/own_model.py    # again in another terminal adds a node
"""

import sys

import torch
from torch import nn

import elastic_opd

STEPS, TASKS, ROWS = 100, 8, 32

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def backward_on(seed):
    points = torch.randn(ROWS, 2, generator=torch.Generator().manual_seed(seed))
    loss = (model(points) - points.prod(1, keepdim=True)).square().mean() / TASKS
    loss.backward()
    return loss.item()


def save(name):
    with job.publish(name) as file:
        torch.save(model.state_dict(), file)


run_dir = sys.argv[1] if sys.argv[1:] else None  # None takes the launcher's
with elastic_opd.join({"model": model, "optimizer": optimizer}, run_dir=run_dir) as job:
    for step in job.steps(STEPS):
        seeds = range(step * TASKS, (step + 1) * TASKS)
        loss = sum(job.accumulate(seeds, backward_on, model.parameters()))
        optimizer.step()
        job.report(loss=loss)
        if job.is_main and (step + 1) % 25 == 0:
            print(f"step {step + 1}: loss {loss:.4f}")
    job.map(["model.pt"], save)

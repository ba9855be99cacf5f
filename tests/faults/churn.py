"""`python churn.py COUNT RUN_DIR ENDPOINT`: nodes join a toy job one after another, and each is lost.

Every agent and worker is a real process. They are forked from this one, so torch is imported once.
"""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import elastic_opd.job
from elastic_opd.agent import ElasticOPDAgent, launch, workers
from elastic_opd.runlog.directory import RunDirectory
from elastic_opd.settings import LaunchSettings

TOY = Path(__file__).with_name("toy.py")


def be_a_node(name, run_dir, endpoint, toy_args):
    os.setsid()
    orders, order = os.pipe()
    if not (worker := os.fork()):
        with open(orders) as lines:
            os.environ.update(json.loads(lines.readline()), TOY_NODE=name)
        sys.argv = [str(TOY), *toy_args]
        runpy.run_path(str(TOY), run_name="__main__")
        os._exit(0)

    def hand_over(_command, env, **_):
        os.write(order, json.dumps(env).encode() + b"\n")
        return SimpleNamespace(pid=worker, poll=lambda: None, wait=lambda _: None)

    workers.Popen = hand_over
    store = {"rdzv_endpoint": endpoint, "rdzv_id": Path(run_dir).parent.name} if endpoint else {}
    settings = LaunchSettings(run_dir=run_dir, script=str(TOY), node_name=name, **store)
    os._exit(launch(settings, ElasticOPDAgent))


def main(count, run_dir, endpoint, *toy_args):
    timeline = RunDirectory(Path(run_dir)).stream_file("timeline")
    for number in range(int(count)):
        name = f"passer-{os.getpid()}-{number}"
        if not (node := os.fork()):
            be_a_node(name, run_dir, endpoint, toy_args)
        try:
            deadline = time.monotonic() + 200
            with timeline.open() as rows:
                rows.seek(0, os.SEEK_END)
                while f'"{name}/0"' not in rows.read():
                    assert time.monotonic() < deadline, f"{name} never took part"
                    time.sleep(0.01)
        finally:
            os.killpg(node, signal.SIGKILL)
            os.waitpid(node, 0)


if __name__ == "__main__":
    assert elastic_opd.job, "imported before any fork"
    main(*sys.argv[1:])

"""A bounded, seeded soak: real nodes under random faults, and then the weights against an undisturbed run.

The seed fixes the faults and their pauses. Where in a step each one lands is up to the machine.
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.etcd_server import EtcdCluster
from tests.faults.stage import Stage, undisturbed
from tests.harness import Cluster

TIMEOUT = 3
NODES = 4
PHASES = ("task", "reduction", "commit", "optimizer", "between", "checkpoint")
TOY_FLAGS = ("--checkpoint-every", 20, "--sleep", 0.03)


class Soak:
    def __init__(self, stage, etcd, seed):
        self.stage, self.etcd, self.random = stage, etcd, random.Random(seed)
        self.faults = {
            "kill a node": lambda node: node.kill(),
            "kill an agent": lambda node: node.signal(signal.SIGKILL, workers=False),
            "kill a worker": lambda node: [worker.kill() for worker in node.workers[:1]],
            "kill a node in a chosen phase": self.kill_in_phase,
            "preempt a node": lambda node: (node.terminate(), node.wait()),
            "freeze a node briefly": lambda node: self.freeze(node, TIMEOUT / 3),
            "freeze a node past the timeout": lambda node: self.freeze(node, TIMEOUT + 2),
            "kill every node": lambda _: [node.kill() for node in self.live()],
            "preempt every node": self.preempt_all,
        }
        self.weights = [3, 2, 2, 5, 3, 2, 2, 1, 1]
        if etcd:
            self.faults["restart etcd's leader"] = lambda _: (etcd.leader().kill(), etcd.start())
            self.weights.append(2)

    def run(self, count):
        tally = Counter()
        for _ in range(count):
            tally["add a node"] += self.refill()
            [kind] = self.random.choices(list(self.faults), self.weights)
            pause, pick = self.random.uniform(0, 2), self.random.random()
            time.sleep(pause)
            nodes = self.live()
            self.faults[kind](nodes[int(pick * len(nodes))])
            tally[kind] += 1
            print(f"step {self.steps_done()}: {kind}", flush=True)
        tally["add a node"] += self.refill()
        return tally

    def live(self):
        return [node for node in self.stage.nodes.values() if node.popen.poll() is None]

    def steps_done(self):
        return len(self.stage.cluster.metrics())

    def refill(self):
        """Start what is missing, and wait until the job has stepped again. Some may still be loading."""
        missing = NODES - len(self.live())
        for _ in range(missing):
            self.stage.start(f"n{len(self.stage.nodes)}", args=("--steps", 10**6, *TOY_FLAGS))
        since, run = time.time(), self.stage.cluster.run
        self.stage.cluster.wait_for(
            lambda: (progress := run.progress()) and progress.time > since and len(progress.members) > 1,
            "two workers to be stepping",
        )
        return missing

    def kill_in_phase(self, _):
        phase = self.random.choice(PHASES)
        self.stage.trap("any", phase)
        self.stage.nodes[self.stage.sprung(phase)].wait()

    def freeze(self, node, seconds):
        node.signal(signal.SIGSTOP)
        time.sleep(seconds)
        node.signal(signal.SIGCONT)

    def preempt_all(self, _):
        nodes = self.live()
        for node in nodes:
            node.terminate()
        assert {node.wait() for node in nodes} <= {143, -signal.SIGTERM}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--store", choices=("embedded", "etcd"), default="etcd")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="elastic-opd-chaos-"))
    print(f"Logs are in {folder}, and are kept if the soak fails.")
    with ExitStack() as stack:
        etcd = stack.enter_context(EtcdCluster(folder / "etcd", 3)) if options.store == "etcd" else None
        stage = Stage(stack.enter_context(Cluster(folder)))
        stage.move_gate(10**6)
        stage.flags = ("--heartbeat-timeout", TIMEOUT, "--max-restarts", options.faults)
        stage.flags += ("--rdzv-endpoint", etcd.endpoint, "--rdzv-id", "chaos") if etcd else ()
        soak = Soak(stage, etcd, options.seed)
        tally = soak.run(options.faults)

        stage.cluster.run.request_file("stop").touch()
        statuses = [node.wait() for node in soak.live()]
        assert not any(statuses), f"nodes ended with {statuses} on a stop"
        stage.args = ("--steps", stage.cluster.run.outcome().step + 1)
        stage.start("last")
        stage.nodes["last"].wait()
        for kind, count in tally.most_common():
            print(f"{count:4}  {kind}")
        print(f"weights after {soak.steps_done()} steps: {(stage.cluster.run_dir / 'weights').read_text()}")
        print(f"of an undisturbed process: {undisturbed(*stage.args)[0]}")
        stage.finish("last")
        noisy = [name for name, node in stage.nodes.items() if "Traceback" in node.output]
        assert not noisy, f"{noisy} printed a traceback"
    shutil.rmtree(folder)
    print("The weights and every record are identical.")


if __name__ == "__main__":
    sys.exit(main())

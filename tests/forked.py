"""Starts `elastic-opd` from a process that has imported it already. That import is half of a node's start.

Its workers start as ever, and the tests of the launchers and of the manual use the real command.
"""

import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["elastic_opd.agent.agent", "elastic_opd.cli.node"])


class ForkedCommand:
    """As much of `subprocess.Popen` as the harness uses."""

    def __init__(self, arguments, log_file, environment):
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log_file, environment))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        self._process.join()
        return self.returncode


def _run(arguments, log_file, environment):
    from elastic_opd.cli import main

    os.setsid()
    with log_file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["elastic-opd", *arguments]
    main()

"""The errors that users see, and the exit statuses that go with them."""

from enum import IntEnum


class ExitStatus(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    TURNED_AWAY = 3
    PREEMPTED = 143


class InputError(ValueError):
    """A flag, file or model is wrong. Trying again cannot help, so nothing restarts."""


class SettingsDifferError(InputError):
    """This worker was started with other settings, or another model, than its run."""


class JobError(RuntimeError):
    """The job cannot go on. Every worker raises it, and nothing restarts."""


class TaskError(JobError):
    """A task failed wherever it ran."""


class CallsDifferError(JobError):
    """The workers did not all make the same call."""


class StateChangedError(JobError):
    """A task changed the state, or the replicas of the state no longer agree."""

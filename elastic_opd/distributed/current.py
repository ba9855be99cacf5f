"""The job that this process works for, if any, and the form in which a broadcast travels."""

import pickle
from typing import Any, Protocol

MAX_BROADCAST_BYTES = 1 << 30
"""The most that one broadcast may carry, once pickled."""

_DATA, _REFUSAL = b"d", b"r"


class JobCollectives(Protocol):
    """Collectives that outlive a change of members."""

    def broadcast(self, data: Any) -> Any: ...

    def barrier(self) -> None: ...


_current: JobCollectives | None = None


def current_job() -> JobCollectives | None:
    return _current


def set_current_job(job: JobCollectives | None) -> None:
    global _current
    _current = job


def pack_broadcast(data: Any) -> bytes:
    """Pickle `data`, or the reason why it cannot be sent: a sender that raised would hang the rest."""
    try:
        pickled = pickle.dumps(data, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        reason = f"the data to send cannot be pickled: {type(error).__name__}: {error}"
    else:
        if len(pickled) <= MAX_BROADCAST_BYTES:
            return _DATA + pickled
        reason = (
            f"the data to send is too large: {len(pickled):,} bytes exceeds the limit of "
            f"{MAX_BROADCAST_BYTES:,}. Write it to a shared file and send the path"
        )
    return _REFUSAL + reason.encode(errors="backslashreplace")


def unpack_broadcast(packed: bytes) -> Any:
    """The data that was packed, or ValueError with the sender's reason."""
    if packed.startswith(_REFUSAL):
        raise ValueError(packed[1:].decode())
    try:
        return pickle.loads(memoryview(packed)[1:])
    except Exception as error:
        raise ValueError(f"the data sent cannot be unpickled: {type(error).__name__}: {error}") from error

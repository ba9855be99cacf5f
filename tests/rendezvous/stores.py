"""Helpers for tests of stores."""

import time

from elastic_opd.rendezvous.store import StoreUnavailableError


def eventually(condition, seconds=60):
    """The condition's first true value. A store that is out of touch counts as false."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if value := condition():
                return value
            last = value
        except StoreUnavailableError as error:
            last = error
        assert time.monotonic() < deadline, f"still {last!r} after {seconds} s"
        time.sleep(0.02)


def is_out_of_touch(store):
    try:
        store.view()
    except StoreUnavailableError:
        return True
    return False

"""The package's one logger: plain lines on standard error."""

import logging
import re
import sys

log = logging.getLogger("elastic_opd")

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class _PlainLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            # sys.stderr is looked up each time, because a progress bar swaps it.
            sys.stderr.write(f"elastic-opd: {level}{printable(self.format(record))}\n")
            sys.stderr.flush()
        except OSError:
            self.handleError(record)


def show_logs() -> None:
    """Print the package's log, unless the program has given it a handler of its own."""
    if not log.handlers:
        log.addHandler(_PlainLines())
        log.setLevel(logging.INFO)
        log.propagate = False

"""What a command writes: results, notes and failures, with no control characters."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TextIO

from toolrt import _log

USAGE = 2
INTERRUPTED = 130


class Failure(Exception):
    """The command cannot be carried out. The message says why."""


def note(text: str) -> None:
    """Write one line to standard error, whatever the text holds."""
    print(_log.printable(" ".join(text.split())), file=sys.stderr, flush=True)


def show(text: str, out: TextIO) -> None:
    """Write a result, and to a terminal without its control characters."""
    if out.isatty():
        text = "\n".join(_log.printable(line.expandtabs()) for line in text.split("\n"))
    print(text.encode(out.encoding, "backslashreplace").decode(out.encoding), file=out, flush=True)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Give standard output, and send what the user's code and its children print to stderr."""
    with ExitStack() as stack:
        out = sys.stdout
        if sys.stdout is sys.__stdout__:  # Else a caller has replaced it, and it may be no file.
            out.flush()
            # A program reads JSON as UTF-8, whatever the locale. Only a terminal has its own way.
            legacy = out.isatty() and out.encoding != "ascii"
            encoding = out.encoding if legacy else "utf-8"
            out = stack.enter_context(open(os.dup(1), "w", encoding=encoding))
            stack.callback(os.dup2, out.fileno(), 1)
            os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield out


@contextmanager
def unlogged(event: str) -> Iterator[None]:
    """Keep out of the log what the command reports itself."""

    def other(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(event)

    logger = logging.getLogger("toolrt")
    logger.addFilter(other)
    try:
        yield
    finally:
        logger.removeFilter(other)


@contextmanager
def starting() -> Iterator[None]:
    """Report a runtime or a server that does not start in one line."""
    try:
        with unlogged("toolset failed"):
            yield
    except Exception as error:
        # toolrt's own errors are whole sentences, and their classes mean nothing to an operator.
        kind = "" if type(error).__module__.startswith("toolrt.") else f"{type(error).__name__}: "
        raise Failure(f"cannot start: {kind}{error}") from error

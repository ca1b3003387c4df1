"""Turns what a user can get wrong into one line and an exit code."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click

FAILED = 1
BAD_INPUT = 2
UNREACHABLE = 3
PARTLY_DONE = 4
INTERRUPTED = 130


class Failure(click.ClickException):
    """A message for the user, and the code to exit with."""

    def __init__(self, message: str, exit_code: int = BAD_INPUT) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc]


def printable(text: object) -> str:
    """Spell out control characters, so that a user's data cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listed(names: Iterable[object], most: int = 8) -> str:
    texts = sorted(map(repr, names))
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def note(text: str) -> None:
    """Tell the user something that is no part of the command's output."""
    click.echo(printable(text), err=True)


@contextmanager
def explained() -> Iterator[None]:
    """Raise a `Failure` for every error that is not a fault in sdstream."""
    try:
        yield
    except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
        raise  # click's to handle; it ends quietly when the reader of a pipe has gone
    except KeyboardInterrupt as interrupt:
        raise Failure("interrupted", INTERRUPTED) from interrupt
    except Exception as error:
        code = exit_code(error)
        if code is None:
            raise
        raise Failure(_message(error), code) from error


def exit_code(error: Exception) -> int | None:
    """None for a fault in sdstream, which keeps its traceback."""
    from sdstream.errors import InputError, ModelFileError
    from sdstream.protocol.errors import DaemonError

    if isinstance(error, InputError | ModelFileError | FileNotFoundError):
        return BAD_INPUT
    if isinstance(error, ConnectionError | TimeoutError):
        return UNREACHABLE
    return FAILED if isinstance(error, DaemonError | OSError) else None


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """A first Ctrl-C or SIGTERM waits for the end of the block."""
    interrupts = []

    def defer(number: int, frame: object) -> None:
        interrupts.append(number)
        if len(interrupts) > 1:
            raise KeyboardInterrupt

    usual = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if interrupts:
        raise KeyboardInterrupt

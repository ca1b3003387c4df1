"""Turns any exception into an error of the protocol, without logging what a row held."""

import errno
import logging
import sqlite3
import traceback

from sdstream.errors import InputError, LimitError, ModelFileError
from sdstream.protocol import errors

log = logging.getLogger("sdstream")

_LIBRARY_ERRORS = (
    (LimitError, errors.OverLimitError),
    (InputError, errors.BadInputError),
    (ModelFileError, errors.BadModelFileError),
)
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StartError(errors.DaemonError):
    """The daemon cannot start as asked."""


def as_refusal(error: BaseException) -> errors.DaemonError:
    if isinstance(error, errors.DaemonError):
        return error
    for cause, refusal in _LIBRARY_ERRORS:
        if isinstance(error, cause):
            return refusal(str(error))
    if isinstance(error, sqlite3.DatabaseError | OSError):
        full = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        if full or getattr(error, "errno", None) in _NO_SPACE:
            return errors.DiskFullError("the daemon's disk is full, so nothing was written")
        return errors.StorageError(f"the daemon cannot use its disk, which may be full: {error}")
    # An exception's message can quote a row, so only its type and its frames are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("internal error: %s\n%s", type(error).__name__, frames.rstrip())
    return errors.DaemonError(f"internal error ({type(error).__name__}); see the daemon's log")

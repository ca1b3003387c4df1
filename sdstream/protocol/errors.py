"""What can go wrong between a client and the daemon: one class for each code of the protocol."""

from typing import Any, ClassVar

from sdstream.errors import InputError, LimitError, ModelFileError


class DaemonError(Exception):
    """A request failed. `details` holds the error's other fields, such as `models`."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500  # over HTTP

    def __init__(self, message: str, /, **details: Any) -> None:
        super().__init__(message)
        self.details = details

    @property
    def prediction(self) -> Any:
        """The answer to a prediction whose `id` could not be stored, otherwise None."""
        return self.details.get("prediction")


class BadRequestError(DaemonError):
    """The message does not follow the protocol."""

    code, status = "bad_request", 400


class VersionError(DaemonError):
    """The daemon speaks another version of the protocol."""

    code, status = "version", 400


class BadInputError(DaemonError, InputError):
    """A row, label, weight, id, name or setting is not valid."""

    code, status = "bad_input", 400


class OverLimitError(DaemonError, LimitError):
    """A stated limit was passed."""

    code, status = "limit", 413


class BusyError(DaemonError):
    """Too much is in flight. Nothing was done: send the request again later."""

    code, status = "busy", 429


class UnavailableError(DaemonError):
    """Over HTTP: the daemon is starting or stopping. Nothing was done: send the request again."""

    code, status = "unavailable", 503


class UnauthorizedError(DaemonError):
    """An HTTP request has no token that the daemon knows."""

    code, status = "unauthorized", 401


class ForbiddenError(DaemonError):
    """The client's key or token does not allow this."""

    code, status = "forbidden", 403


class ReadOnlyError(DaemonError):
    """A replica was asked to write."""

    code, status = "read_only", 403


class WrongShardError(DaemonError):
    """Another daemon of the cluster holds this model."""

    code, status = "wrong_shard", 421


class UnknownModelError(DaemonError, LookupError):
    """No model has this name."""

    code, status = "unknown_model", 404


class ModelExistsError(DaemonError):
    """A model already has this name."""

    code, status = "model_exists", 409


class UnsupportedError(DaemonError):
    """This kind of model does not offer the operation."""

    code, status = "unsupported", 400


class UnknownIdError(DaemonError, LookupError):
    """No prediction was made with this id."""

    code, status = "unknown_id", 404


class ExpiredIdError(DaemonError, LookupError):
    """The row waited for its label longer than the model's retention."""

    code, status = "expired_id", 404


class AlreadyLearnedError(DaemonError):
    """The row with this id has been learned, so its label can no longer change."""

    code, status = "already_learned", 409


class IdConflictError(DaemonError):
    """This id belongs to another row, or this idempotency key to another request."""

    code, status = "id_conflict", 409


class UnknownSnapshotError(DaemonError, LookupError):
    """The model has no such snapshot."""

    code, status = "unknown_snapshot", 404


class BadModelFileError(DaemonError, ModelFileError):
    """A model file or snapshot is damaged, or comes from a newer release."""

    code, status = "bad_model_file", 400


class DiskFullError(DaemonError):
    """The daemon's disk is full, so the write was refused."""

    code, status = "disk_full", 507


class StorageError(DaemonError):
    """The daemon could not read or write its state."""

    code, status = "storage", 500


class AbortedError(DaemonError):
    """The write named by `after` was not committed, so this one was not either."""

    code, status = "aborted", 409


class StaleRequestError(DaemonError):
    """The daemon no longer has the reply to this write. It was not applied again."""

    code, status = "stale", 409


ERRORS = {kind.code: kind for kind in DaemonError.__subclasses__()} | {"internal": DaemonError}


def error_from(error: dict[str, Any]) -> DaemonError:
    """The exception for the `error` map of a reply. A code from a newer daemon is kept as is."""
    details = {key: value for key, value in error.items() if key not in ("code", "message")}
    return ERRORS.get(error["code"], DaemonError)(error["message"], **details)

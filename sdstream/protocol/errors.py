"""What can go wrong between a client and the daemon: one class for each code of the protocol."""

from typing import Any, ClassVar

from sdstream.errors import InputError, LimitError, ModelFileError


class DaemonError(Exception):
    """A request failed. `details` holds the error's other fields, such as `models`."""

    code: ClassVar[str] = "internal"

    def __init__(self, message: str, /, **details: Any) -> None:
        super().__init__(message)
        self.details = details

    @property
    def prediction(self) -> Any:
        """The answer to a prediction whose `id` could not be stored, otherwise None."""
        return self.details.get("prediction")


class BadRequestError(DaemonError):
    """The message does not follow the protocol."""

    code = "bad_request"


class VersionError(DaemonError):
    """The daemon speaks another version of the protocol."""

    code = "version"


class BadInputError(DaemonError, InputError):
    """A row, label, weight, id, name or setting is not valid."""

    code = "bad_input"


class OverLimitError(DaemonError, LimitError):
    """A stated limit was passed."""

    code = "limit"


class BusyError(DaemonError):
    """Too much is in flight. Nothing was done: send the request again later."""

    code = "busy"


class ForbiddenError(DaemonError):
    """The client's key does not allow this."""

    code = "forbidden"


class ReadOnlyError(DaemonError):
    """A replica was asked to write."""

    code = "read_only"


class WrongShardError(DaemonError):
    """Another daemon of the cluster holds this model."""

    code = "wrong_shard"


class UnknownModelError(DaemonError, LookupError):
    """No model has this name."""

    code = "unknown_model"


class ModelExistsError(DaemonError):
    """A model already has this name."""

    code = "model_exists"


class UnsupportedError(DaemonError):
    """This kind of model does not offer the operation."""

    code = "unsupported"


class UnknownIdError(DaemonError, LookupError):
    """No prediction was made with this id."""

    code = "unknown_id"


class ExpiredIdError(DaemonError, LookupError):
    """The row waited for its label longer than the model's retention."""

    code = "expired_id"


class AlreadyLearnedError(DaemonError):
    """The row with this id has been learned, so its label can no longer change."""

    code = "already_learned"


class IdConflictError(DaemonError):
    """This id belongs to another row."""

    code = "id_conflict"


class UnknownSnapshotError(DaemonError, LookupError):
    """The model has no such snapshot."""

    code = "unknown_snapshot"


class BadModelFileError(DaemonError, ModelFileError):
    """A model file or snapshot is damaged, or comes from a newer release."""

    code = "bad_model_file"


class DiskFullError(DaemonError):
    """The daemon's disk is full, so the write was refused."""

    code = "disk_full"


class StorageError(DaemonError):
    """The daemon could not read or write its state."""

    code = "storage"


class AbortedError(DaemonError):
    """The write named by `after` was not committed, so this one was not either."""

    code = "aborted"


class StaleRequestError(DaemonError):
    """The daemon no longer has the reply to this write. It was not applied again."""

    code = "stale"


ERRORS = {kind.code: kind for kind in DaemonError.__subclasses__()} | {"internal": DaemonError}


def error_from(error: dict[str, Any]) -> DaemonError:
    """The exception for the `error` map of a reply. A code from a newer daemon is kept as is."""
    details = {key: value for key, value in error.items() if key not in ("code", "message")}
    return ERRORS.get(error["code"], DaemonError)(error["message"], **details)

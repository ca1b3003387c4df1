"""The protocol's version and its stated limits."""

from sdstream.errors import LimitError
from sdstream.inputs.nesting import MAX_DEPTH
from sdstream.inputs.rows import MAX_CLASSES, MAX_FEATURES, MAX_TEXT

VERSION = 2
VERSIONS = (1, 2)  # that a daemon serves

MAX_MESSAGE_BYTES = 4 << 20
MAX_CONTAINERS = 250_000  # maps and arrays: one byte on the wire can become seventy in memory
MAX_BATCH_ROWS = 10_000
MAX_ID_LENGTH = 256
MAX_MODEL_NAME = 128
MAX_CLIENT_BYTES = 64
MAX_TOP = 1000
MAX_IN_FLIGHT = 64
MAX_BYTES_IN_FLIGHT = 8 << 20
MAX_MODEL_FILE_BYTES = 1 << 30
# How many of a client's latest writes the daemon can recognise when they are sent again.
REPLY_WINDOW = 2 * MAX_IN_FLIGHT
# A message is decoded in one piece, so batches of about this size keep other clients' waits short.
CHUNK_BYTES = 256 << 10

LIMITS = {
    "message_bytes": MAX_MESSAGE_BYTES,
    "batch_rows": MAX_BATCH_ROWS,
    "features": MAX_FEATURES,
    "nesting": MAX_DEPTH,
    "text_length": MAX_TEXT,
    "classes": MAX_CLASSES,
    "id_length": MAX_ID_LENGTH,
    "model_name_length": MAX_MODEL_NAME,
    "requests_in_flight": MAX_IN_FLIGHT,
    "bytes_in_flight": MAX_BYTES_IN_FLIGHT,
    "model_file_bytes": MAX_MODEL_FILE_BYTES,
}
TOO_MANY_CONTAINERS = (
    f"a message may hold {MAX_CONTAINERS:,} maps and arrays; "
    f"the batch_rows limit is {MAX_BATCH_ROWS:,}"
)


def check_size(n_bytes: int) -> None:
    if n_bytes > MAX_MESSAGE_BYTES:
        raise LimitError(
            f"a message of {n_bytes:,} bytes is over the message_bytes limit "
            f"of {MAX_MESSAGE_BYTES:,}"
        )


def check_rows(n_rows: int) -> None:
    if n_rows > MAX_BATCH_ROWS:
        raise LimitError(f"{n_rows:,} rows are over the batch_rows limit of {MAX_BATCH_ROWS:,}")

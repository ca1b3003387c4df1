"""What a client raises: a class for each of the protocol's error codes."""

from sdstream.protocol.errors import *  # noqa: F403

"""Until the handlers take typed requests."""

from sdstream.protocol.request import Request

__all__ = ["Request"]

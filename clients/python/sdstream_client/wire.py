"""Where the daemon listens, for programs that speak the protocol themselves."""

from sdstream.protocol.codec import default_endpoint

__all__ = ["default_endpoint"]

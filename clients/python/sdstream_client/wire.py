"""Where the daemon listens, for programs that speak the protocol themselves."""

from sdstream.protocol.addresses import default_endpoint

__all__ = ["default_endpoint"]

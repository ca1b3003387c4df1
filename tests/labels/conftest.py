from tests.daemon.conftest import call, client, shared

__all__ = ["call", "client", "shared"]

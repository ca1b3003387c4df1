"""The handlers of the protocol's operations. Each module here registers its own with `handles`."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from sdstream.protocol.request import Request

Handler = Callable[[Any, Any], Any]
H = TypeVar("H", bound=Handler)

_handlers: dict[type[Request], Handler] = {}


def handles(*kinds: type[Request]) -> Callable[[H], H]:
    """Register a function of the registry and a request, which is checked, allowed and no resend.

    It is `async`, or else returns its result or a future of that, which saves making a task.
    """

    def register(handler: H) -> H:
        _handlers.update(dict.fromkeys(kinds, handler))
        return handler

    return register


def handlers() -> dict[type[Request], Handler]:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return _handlers

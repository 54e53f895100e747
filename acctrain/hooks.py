"""Optional methods of users' classes, which may use the same name for something of their own."""

import inspect
from collections.abc import Callable
from typing import Any


def overridden(owner: object, base: type, name: str) -> Callable[..., Any] | None:
    """The method of `owner`, if it is not that of `base` and takes the same arguments."""
    method, inherited = getattr(owner, name, None), getattr(base, name)
    if getattr(method, "__func__", method) is inherited:
        return None
    try:
        inspect.signature(method).bind(*list(inspect.signature(inherited).parameters)[1:])  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return method

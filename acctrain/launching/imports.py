"""Import torch and transformers quickly, in a process that acctrain's own command has started."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 100


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pause the garbage collector, which would take a third of the time of large imports and find next to nothing.

    What those imports make lives as long as the process. It is frozen, so that no later collection goes through it.
    """
    was_enabled = gc.isenabled()
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) - modules > _MANY_MODULES:
            gc.freeze()
            atexit.register(_unfreeze_for_triton)
        if was_enabled:
            gc.enable()


def _unfreeze_for_triton() -> None:
    """Let the exit collect everything after all, or Triton's bindings would print pages about leaked objects."""
    if "triton" in sys.modules:
        gc.unfreeze()

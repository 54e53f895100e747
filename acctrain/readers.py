"""Find modules that read a child's weight themselves, as a Mamba layer does to hand it to a kernel."""

import dis
import inspect
import re
from functools import cache
from itertools import pairwise
from typing import Any

from torch import nn


def children_read(module: nn.Module, *, in_forward: bool = True) -> list[nn.Module]:
    """Return the children whose `.weight` a module reads in its forward methods or, if not `in_forward`, in others."""
    kind: type = type(module)
    names = _weight_owners(kind, in_forward)
    return [child for name, child in module.named_children() if name in names]


@cache
def _weight_owners(kind: type, in_forward: bool) -> set[Any]:
    named = (item for base in kind.__mro__ if base is not nn.Module for item in vars(base).items())
    methods = [
        inspect.unwrap(method)
        for name, method in named
        if inspect.isfunction(method) and ("forward" in name) == in_forward and not _is_setup_method(name)
    ]
    steps = (pair for method in filter(inspect.isfunction, methods) for pair in pairwise(dis.get_instructions(method)))
    return {owner.argval for owner, read in steps if (read.opname, read.argval) == ("LOAD_ATTR", "weight")}


def _is_setup_method(method: str) -> bool:
    return bool(re.search("(^|_)(re)?(init|reset|tie|resize|embeddings)", method))

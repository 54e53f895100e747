"""Modules that read a child's weight themselves, as a Mamba layer does to hand it to a kernel."""

import dis
import inspect
import re
from functools import cache
from itertools import pairwise
from typing import Any

from torch import nn


def children_read(module: nn.Module, *, in_forward: bool = True) -> list[nn.Module]:
    """Those for which its forward methods, or else its others, say `child.weight`."""
    kind: type = type(module)
    names = _weight_owners(kind, in_forward)
    return [child for name, child in module.named_children() if name in names]


@cache
def _weight_owners(kind: type, in_forward: bool) -> set[Any]:
    named = (item for base in kind.__mro__ if base is not nn.Module for item in vars(base).items())
    methods = [
        inspect.unwrap(method)
        for name, method in named
        if inspect.isfunction(method) and ("forward" in name) == in_forward and not _builds(name)
    ]
    steps = (pair for method in filter(inspect.isfunction, methods) for pair in pairwise(dis.get_instructions(method)))
    return {owner.argval for owner, read in steps if (read.opname, read.argval) == ("LOAD_ATTR", "weight")}


def _builds(method: str) -> bool:
    return bool(re.search("(^|_)(re)?(init|reset|tie|resize|embeddings)", method))

"""Training on borrowed time. The names in `__all__` are the public interface.

`DeadlineCallback` is public too. It stands apart so that `import *` does not import transformers. So do the built-in
recipes in `acctrain.recipes`, and their parts in `acctrain.files` and `acctrain.hf`. Every other submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acctrain.branches import ParallelBranches
    from acctrain.callback import Callback
    from acctrain.config.importing import import_named
    from acctrain.config.settings import HogwildConfig, TrainConfig
    from acctrain.data.datasets import Data
    from acctrain.data.rounds import Rounds
    from acctrain.errors import RunFailed, UsageError
    from acctrain.estimates import Estimate
    from acctrain.folder.result import Result
    from acctrain.launching.heartbeat import heartbeat
    from acctrain.metrics import Gather, Mean, WholeBatch
    from acctrain.own_loop.callback import DeadlineCallback as DeadlineCallback
    from acctrain.own_loop.deadline import Deadline
    from acctrain.position import progress
    from acctrain.recipe import Budget, Origin, Recipe, Turn
    from acctrain.trainer import Trainer, launch, train

__version__ = "1.2.0.dev0"

__all__ = [
    "Budget",
    "Callback",
    "Data",
    "Deadline",
    "Estimate",
    "Gather",
    "HogwildConfig",
    "Mean",
    "Origin",
    "ParallelBranches",
    "Recipe",
    "Result",
    "Rounds",
    "RunFailed",
    "TrainConfig",
    "Trainer",
    "Turn",
    "UsageError",
    "WholeBatch",
    "heartbeat",
    "import_named",
    "launch",
    "progress",
    "train",
]

# Names load on first use, so that `acctrain status` and `--help` never pay for importing torch.
_HOMES = {
    "branches": ["ParallelBranches"],
    "callback": ["Callback"],
    "config.importing": ["import_named"],
    "config.settings": ["HogwildConfig", "TrainConfig"],
    "data.datasets": ["Data"],
    "data.rounds": ["Rounds"],
    "errors": ["RunFailed", "UsageError"],
    "estimates": ["Estimate"],
    "folder.result": ["Result"],
    "launching.heartbeat": ["heartbeat"],
    "metrics": ["Gather", "Mean", "WholeBatch"],
    "own_loop.callback": ["DeadlineCallback"],
    "own_loop.deadline": ["Deadline"],
    "position": ["progress"],
    "recipe": ["Budget", "Origin", "Recipe", "Turn"],
    "trainer": ["Trainer", "launch", "train"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"acctrain.{home}"), name))
    raise AttributeError(f"module 'acctrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "DeadlineCallback"]

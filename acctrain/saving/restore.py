"""Reading a checkpoint into a freshly built learner, on any number of processes."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acctrain.core.state import RunState
from acctrain.saving.checkpoint import STATE
from acctrain.saving.identity import check_identity, identity
from acctrain.saving.tensors import Shards, read_tree, restore
from acctrain.training.learner import Learner


def read_settings(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / STATE).read_bytes())["settings"]


def load_checkpoint(checkpoint: Path, learner: Learner, *, training: bool) -> tuple[RunState, dict[str, Any]]:
    """Restore the learner; unless `training`, only what evaluation needs. Returns the run's state and its feed's."""
    summary = json.loads((checkpoint / STATE).read_bytes())
    check_identity(summary["identity"], identity(learner), training=training)
    state, tree = RunState.from_json(summary["run"]), read_tree(checkpoint)
    if training:
        _load_optimizer(learner, tree["optimizer"], tree["initial groups"])

    weights = learner.parameters | learner.buffers()
    for name, saved in tree["model"].items():
        restore(weights[name], saved)
    if tree["model extras"]:
        learner.model.load_state_dict(copy.deepcopy(tree["model extras"]), strict=False)
    if learner.ema:
        for name, average in learner.ema.averages.items():
            restore(average, (tree["ema"] or {}).get(name, tree["model"][name]))
    if tree["best"] and summary["settings"]["best_metric"] == learner.config.best_metric:
        learner.remember_best()
        for name, best in (learner.best or {}).items():
            restore(best, tree["best"][name])
    else:
        state.best, state.evaluations_since_best = None, 0
    learner.recipe.load_state_dict(copy.deepcopy(tree["recipe"]))
    return state, copy.deepcopy(tree["feed"])


def _load_optimizer(learner: Learner, saved: dict[str, Any], initial_groups: list[dict[str, Any]]) -> None:
    """State follows each parameter's name, since a changed setting may have put it in another group."""

    def load(parameter: Tensor, value: Any) -> Any:
        if isinstance(value, Shards) or (learner.sharded and getattr(value, "shape", None) == parameter.shape):
            dtype = value[0].dtype if isinstance(value, Shards) else value.dtype
            return restore(torch.empty_like(parameter, dtype=dtype, requires_grad=False), value)
        return copy.deepcopy(value)

    numbers = {name: number for number, name in enumerate(name for group in initial_groups for name in group["params"])}
    state = {key: copy.deepcopy(values) for key, values in saved["state"].items() if not isinstance(key, int)}
    for number, name in enumerate(name for group in learner.initial_groups for name in group["params"]):
        if values := saved["state"].get(numbers.get(name)):
            state[number] = {key: load(learner.parameters[name], value) for key, value in values.items()}

    # Some optimizers keep state in their groups, so that comes back too, but not over an option that has been changed.
    groups = learner.optimizer.state_dict()["param_groups"]
    for group, now, old, then in zip(
        groups, learner.initial_groups, saved["param_groups"], initial_groups, strict=False
    ):
        if now["params"] == then["params"]:
            group |= {key: value for key, value in old.items() if key != "params" and now.get(key) == then.get(key)}
    learner.optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})

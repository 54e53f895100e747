"""The settings that a run keeps from job to job, and what happens when a job is given others."""

import logging
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from acctrain import __version__
from acctrain.checkpoint.identity import TRUST_DATA
from acctrain.config.recipes import changed_fields, same_value
from acctrain.config.settings import LENGTHS, TrainConfig, given, make_config, plain
from acctrain.errors import Refusal
from acctrain.folder.layout import START_AFRESH, RunFolder
from acctrain.folder.result import Result
from acctrain.shards import same_weights

logger = logging.getLogger(__name__)

Changes = dict[str, tuple[Any, Any]]
"""For each setting that differs, the run's value and the job's."""

# A job may change these, but that changes the result, so it is mentioned.
_NOTABLE = (
    "lr",
    "weight_decay",
    "max_grad_norm",
    "schedule",
    "warmup",
    "ema_decay",
    "ema_warmup",
    "best_metric",
    "precision",
)
_OF_THE_RESULT = (*_NOTABLE, *LENGTHS, "max_epochs", "seed", "batch_size", "patience")
_KEPT = (*_OF_THE_RESULT, "micro_batch_size", "eval_every", "eval_at_start", "check_splitting", "max_skipped_updates")


def kept_settings(saved: Mapping[str, Any] | None, recipe_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checkpoint's settings that replace the defaults, except a length that the user has edited."""
    if not saved:
        return {}
    is_resized = _edited_defaults(saved, recipe_defaults).keys() & LENGTHS
    names = [name for name in _KEPT if not (is_resized and name in LENGTHS)]
    return {name: saved["settings"].get(name) for name in names}


def settings_entries(settings: Mapping[str, Any], recipe_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's record of the settings.

    By the recipe's defaults in it, a later job tells a user's edit of them from a new release's.
    """
    defaults = {"release": __version__, "values": _plain_defaults(recipe_defaults)}
    return {"settings": settings, "recipe defaults": defaults}


def ignored_defaults(saved: Mapping[str, Any], recipe_defaults: Mapping[str, Any], config: TrainConfig) -> Changes:
    """Return the defaults that the user has edited in the recipe, and that the run's own settings override."""
    chosen = given(config)
    edited = _edited_defaults(saved, recipe_defaults)
    pairs = {name: (saved["settings"].get(name), new) for name, new in edited.items() if name in _OF_THE_RESULT}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new and name not in (*chosen, *LENGTHS)}


def mention_changes(then: Mapping[str, Any], now: Mapping[str, Any], ignored: Changes) -> None:
    """Say which settings a job that trains on has changed, and which of the recipe's new defaults it passes over."""
    if changes := _changes(then, now, _NOTABLE):
        logger.warning("The settings differ from those that the run has had so far: %s.", _describe(changes))
    for name, (old, new) in ignored.items():
        logger.warning(
            "The run keeps the %s that it began with, %s. For the recipe's new default, give %s %s.",
            name,
            old,
            _flag(name),
            new,
        )


def changes_to_a_finished_run(then: Mapping[str, Any], now: Mapping[str, Any], result: Result) -> Changes:
    """Return the settings that would have given another result. A budget that the run did not reach is not one."""
    idle = [name for name in LENGTHS if now.get(name) is None]
    if result.stop_reason != "time_budget":
        idle.append("time_budget")
    return _changes(then, now, [name for name in _OF_THE_RESULT if name not in idle]) | _other_source(then, now)


def already_finished(changes: Changes, folder: RunFolder) -> Refusal:
    """Return the refusal of a job that brings `changes` to a finished run."""
    return Refusal(
        f"{folder.shown} holds a run that has finished with other settings: {_describe(changes)}. Nothing was trained "
        f"or changed. {_ways_on(folder)}"
    )


def check_starting_point(
    saved: Mapping[str, Any], settings: Mapping[str, Any], checksum: list[int] | None, folder: RunFolder
) -> None:
    """Refuse a job that names other weights to start from, since the checkpoint's would replace them.

    `checksum` is that of the model as this job has built it.
    """
    then = saved["settings"]
    began_with = saved["identity"]["starting model"]
    others = _other_source(then, settings)
    changes = _changes(then, settings, ())
    if began_with is None and "recipe.model" in changes:  # Without a checksum, only the name can tell.
        old, new = changes["recipe.model"]
        if not _is_gone(old):
            others["recipe.model"] = old, new
    elif began_with and checksum and not same_weights(began_with, checksum):
        pairs = {f"recipe.{name}": (then["recipe"].get(name, new), new) for name, new in settings["recipe"].items()}
        others |= {name: (old, new) for name, (old, new) in pairs.items() if isinstance(new, str) and old != new}
    if others and settings["check_data"] is not False:
        raise Refusal(
            f"The run in {folder.shown} began with other weights, and would go on with those: {_describe(others)}. "
            f"To resume it, change that back, or if you know that they are the same, pass {TRUST_DATA}. "
            f"{_ways_on(folder)}"
        )


@contextmanager
def naming_changes(saved: Mapping[str, Any] | None, settings: Mapping[str, Any], folder: RunFolder) -> Iterator[None]:
    """Add the fields that this job has changed to a refusal of its model or its data, as the likely cause."""
    try:
        yield
    except Refusal as refusal:
        if type(refusal) is not Refusal or not saved:
            raise
        changes = _changes(saved["settings"], settings, ())
        if not changes:
            raise
        reason = str(refusal).removesuffix(START_AFRESH)
        raise Refusal(f"{reason}This job differs in {_describe(changes)}. {_ways_on(folder)}") from None


def _changes(then: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> Changes:
    """Return those of the named settings that differ, and the recipe's fields that do."""
    pairs = {name: (then.get(name), now[name]) for name in names if name in now and then.get(name) != now[name]}
    return pairs | {f"recipe.{name}": pair for name, pair in changed_fields(then["recipe"], now["recipe"]).items()}


def _other_source(then: Mapping[str, Any], now: Mapping[str, Any]) -> Changes:
    """Return a change of `init_from`. Only a run's first job needs it, so it may have moved or been left out."""
    old = then.get("init_from")
    new = now.get("init_from")
    return {} if not new or same_value(old, new) or _is_gone(old) or _is_gone(new) else {"init_from": (old, new)}


def _is_gone(place: Any) -> bool:
    return isinstance(place, str) and os.path.isabs(place) and not os.path.exists(place)


def _edited_defaults(saved: Mapping[str, Any], recipe_defaults: Mapping[str, Any]) -> dict[str, Any]:
    then = saved["recipe defaults"]
    if not then or then["release"] != __version__:
        return {}
    return {
        name: value for name, value in _plain_defaults(recipe_defaults).items() if then["values"].get(name) != value
    }


def _plain_defaults(recipe_defaults: Mapping[str, Any]) -> dict[str, Any]:
    config = make_config(recipe_defaults)
    chosen = given(config)
    return {name: value for name, value in plain(config).items() if name in chosen and name in _KEPT}


def _describe(changes: Changes) -> str:
    return ", ".join(f"{_flag(name)} ({old} before, {new} now)" for name, (old, new) in changes.items())


def _flag(name: str) -> str:
    return "the recipe" if name == "recipe.class" else f"--{name.replace('_', '-')}"


def _ways_on(folder: RunFolder) -> str:
    source = shlex.quote(str(folder.shown))
    return f"To train its model further in a new run, give --init-from {source} and another output_dir. {START_AFRESH}"

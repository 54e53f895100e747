"""This module turns `--try` into candidates, and a candidate into a run's settings. It does not import torch."""

import csv
import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from acctrain.config.fields import check_names
from acctrain.config.settings import TrainConfig, given, layered, make_config, plain
from acctrain.errors import UsageError

Candidate = dict[str, Any]
"""A candidate holds the settings in which it differs from the others. A recipe's field is `recipe.NAME`."""

_MOST_CANDIDATES = 64
_RATE_FACTORS = (1, 3, 1 / 3)
_OF_THE_SWEEP = (
    "output_dir",
    "time_budget",
    "time_limit",
    "best_metric",
    "max_restarts",
    "resume",
    "trust_checkpoint",
    "hogwild",
    "recipe",
    "recipe.class",
)


def parse_candidates(tried: Iterable[str]) -> list[Candidate]:
    """Return every combination of the values in texts such as `lr=1e-4,1e-3`. Fields are left as they were typed."""
    choices: dict[str, list[Any]] = {}
    for text in tried:
        name, values = _parse(text)
        own = choices.setdefault(name, [])
        for value in values:
            if value not in own:
                own.append(value)
    count = math.prod(map(len, choices.values()))
    if count > _MOST_CANDIDATES:
        raise UsageError(f"--try gives {count:,} combinations, and a sweep takes {_MOST_CANDIDATES}. Try fewer values.")
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())] if choices else []


def _parse(text: str) -> tuple[str, list[Any]]:
    name, _, listed = text.partition("=")
    name = name.strip().lstrip("-").replace("-", "_")
    cells = next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))
    values = [cell.strip() for cell in cells if cell.strip()]
    if not values:
        raise UsageError(f"--try {name} has no values. Give them after an equals sign, as in --try lr=1e-4,1e-3.")
    if name in _OF_THE_SWEEP or name.startswith("hogwild."):
        raise UsageError(f"{name} cannot be tried, since all of a sweep's candidates share it. Give it as a flag.")
    if name.startswith("recipe."):
        return name, values
    check_names([name], plain(TrainConfig()), "setting")
    return name, [plain(make_config({name: value}))[name] for value in values]


def rates_around(lr: float) -> list[Candidate]:
    """Return the candidates of a sweep that was given none."""
    rates = (lr if factor == 1 else float(f"{lr * factor:.2g}") for factor in _RATE_FACTORS)
    return [{"lr": float(rate)} for rate in dict.fromkeys(rates)]


def default_folder(recipe: str) -> str:
    """Return where a sweep of the recipe of this name goes, beside the folder of a plain run."""
    return f"runs/{recipe}-sweep"


def fields_of(candidate: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe's fields that a candidate sets."""
    return {name.removeprefix("recipe."): value for name, value in candidate.items() if name.startswith("recipe.")}


def config_of(candidate: Mapping[str, Any], shared: TrainConfig, **overrides: Any) -> TrainConfig:
    """Return a candidate's settings, which lie over the `shared` ones."""
    own = {name: value for name, value in candidate.items() if not name.startswith("recipe.")}
    return make_config(layered(given(shared), own) | overrides)

"""Give a prompt's answers their rewards. Users' functions are called as TRL's `GRPOTrainer` calls them."""

import inspect
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch.distributed as dist
from transformers import set_seed

from acctrain import RunFailed, UsageError, heartbeat, import_named, progress
from acctrain.recipes.grpo.answers import CHECKS
from acctrain.recipes.grpo.calling import TimedOut, call_within
from acctrain.recipes.grpo.fields import Reward
from acctrain.recipes.grpo.prompts import Question

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_SHOWN_CHARACTERS = 300


class Rewarded(NamedTuple):
    """These are the rewards of one prompt's answers."""

    totals: list[float | None]
    """Each answer has its weighted sum here, or None if no function applies to it."""
    metrics: dict[str, float]
    """These are the means of each of several functions, and what the functions have logged."""


@dataclass(frozen=True)
class Rewards:
    """Rewards are the functions that score answers, by name, with a weight for each."""

    functions: Mapping[str, Reward]
    weights: Sequence[float]
    timeout: float

    @staticmethod
    def load(rewards: Sequence[Reward], weights: Sequence[float] | None, timeout: float) -> "Rewards":
        """Import the functions that are named. A built-in one stays a name."""
        functions: dict[str, Reward] = {}
        for number, reward in enumerate(rewards, 1):
            function = import_named(reward) if isinstance(reward, str) and reward not in CHECKS else reward
            if not (callable(function) or reward in CHECKS):
                raise UsageError(
                    f"--recipe.reward names {reward}, which is a {type(function).__name__} and no function."
                )
            name = reward.rpartition(":")[2] if isinstance(reward, str) else _name_of(reward)
            functions[f"{name}_{number}" if name in functions else name] = function
        return Rewards(functions, weights or [1.0] * len(rewards), timeout)

    def check_columns(self, file: str, columns: Sequence[str]) -> None:
        """Refuse a function that needs an argument which is no column of a file."""
        for name, function in self.functions.items():
            if isinstance(function, str):
                continue
            try:
                inspect.signature(function).bind(**_accepted(function, dict.fromkeys([*columns, *_ALWAYS_GIVEN])))
            except TypeError as error:
                raise UsageError(
                    f"The reward function {name} cannot be called: {error}. It gets prompts, completions and the "
                    f"columns of {file}, which are {', '.join(columns)}."
                ) from None

    def of(
        self, question: Question, answers: list[str], written: list[str], tokens: list[list[int]], seed: int
    ) -> Rewarded:
        """Score one prompt's answers. A function gets them as `written`, and the same random numbers on any process."""
        logged: dict[str, list[float]] = defaultdict(list)
        values = {}
        for name, function in self.functions.items():
            if isinstance(function, str):
                values[name] = [CHECKS[function](answer, question.reference) for answer in answers]
            else:
                set_seed(seed % 2**32)
                arguments = _arguments(question, written, tokens, logged)
                values[name] = self._call(name, function, arguments, question)
                heartbeat()
        if len(values) > 1:
            logged |= {f"reward/{name}": [one for one in own if one is not None] for name, own in values.items()}
        totals = [self._total(own) for own in zip(*values.values(), strict=True)]
        return Rewarded(totals, {name: fmean(own) for name, own in logged.items() if own})

    def _total(self, values: Sequence[float | None]) -> float | None:
        terms = [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
        return math.fsum(terms) if terms else None

    def _call(
        self, name: str, function: Callable[..., Any], arguments: dict[str, Any], question: Question
    ) -> list[Any]:
        """Return a function's checked rewards, or fail the run with a message that names the prompt."""

        def failure(what: str, advice: str) -> RunFailed:
            prompt = " ".join(question.text.split())[:_SHOWN_CHARACTERS]
            return RunFailed(
                f"The reward function {name} {what}, on the prompt of {question.place}: {prompt!r}. {advice}, and run "
                "the same command to resume."
            )

        try:
            returned = call_within(self.timeout, function, _accepted(function, arguments))
        except TimedOut:
            advice = "Mend it, or raise --recipe.reward_timeout"
            raise failure(f"has not returned within {self.timeout:g} s", advice) from None
        except RunFailed:  # The trainer's watchdog raises these in whatever is running.
            raise
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            what = f"raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
            raise failure(what, "Mend it") from error
        count = len(arguments["completions"])
        rewards = _numbers(returned)
        if rewards is None or len(rewards) != count:
            raise failure(f"returned {returned!r:.80}", f"Let it return a number for each of the {count} completions")
        if wrong := [reward for reward in rewards if reward is not None and not math.isfinite(reward)]:
            raise failure(f"returned {wrong[0]}", "Let it return finite numbers, or None where it does not apply")
        return rewards


def _arguments(
    question: Question, answers: list[str], tokens: list[list[int]], logged: dict[str, list[float]]
) -> dict[str, Any]:
    """Return a function's arguments, each with an item for each answer. They are copies, which it may edit."""
    is_conversation = not isinstance(question.prompt, str)
    return {name: [deepcopy(value) for _ in answers] for name, value in question.columns.items()} | {
        "prompts": [deepcopy(question.prompt) for _ in answers],
        "completions": [[{"role": "assistant", "content": text}] if is_conversation else text for text in answers],
        "completion_ids": deepcopy(tokens),
        "trainer_state": _trainer_state(),
        "log_metric": lambda name, value: logged[f"reward/{name}"].append(float(value)),
        "log_extra": lambda column, values: None,
    }


def _trainer_state() -> SimpleNamespace:
    """Return the fields of transformers' `TrainerState` that a recipe can know."""
    step, fraction = progress()
    return SimpleNamespace(
        global_step=step,
        max_steps=round(step / fraction) if step and fraction else sys.maxsize,
        is_world_process_zero=not dist.is_initialized() or dist.get_rank() == 0,
    )


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that a function takes. One with `**columns` takes all."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _numbers(returned: Any) -> list[float | None] | None:
    """Return what a function has returned as floats, or None if it is no sequence of numbers."""
    try:
        return (
            None if isinstance(returned, str | Mapping) else [None if one is None else float(one) for one in returned]
        )
    except (TypeError, ValueError):
        return None


def _name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # It may be a `functools.partial`.
    return getattr(function, "__name__", type(function).__name__).strip("<>")

"""Define the flags of `grpo`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from acctrain import UsageError
from acctrain.hf import LanguageModelFields
from acctrain.recipes.fields import FITTED_HELP, FileFields, check_max_length
from acctrain.recipes.grpo.answers import CHECKS

Reward = str | Callable[..., Any]

BUILT_IN_REWARDS = tuple(CHECKS)


@dataclass(kw_only=True)
class GRPOFields(LanguageModelFields, FileFields):
    """These are the fields of `GRPO`."""

    model: str = "auto"
    """A Hugging Face model's name, or a folder. auto is SmolLM2-135M-Instruct, or the default model of --init-from."""
    reward: Reward | list[Reward] = "auto"
    """exact, number, file.py:function or module:function, or several. auto takes number or exact, by the answers."""
    reward_weights: list[float] | None = None
    """A weight for each reward, such as 1,0.5. Unset, each counts once."""
    reward_timeout: float = 60.0
    """The seconds that a reward function may take for one prompt's answers. 0 sets no limit."""
    samples: int = 8
    """The answers that are sampled for each prompt."""
    max_new_tokens: int = 256
    """The most tokens in an answer. One that is cut off there is rewarded, but not trained on."""
    temperature: float = 1.0
    """The temperature of the samples. Evaluation takes the likeliest tokens."""
    updates: int = 1
    """The updates that are made on each round of samples."""
    epsilon: float = 0.2
    """In a round's later updates, how far a token's probability may move before it is clipped."""
    epsilon_high: float | None = None
    """The same limit for a rise. Unset, epsilon."""
    beta: float = 0.0
    """The weight of the KL divergence from the starting weights, such as 0.04."""
    max_useless_rounds: int = 20
    """Stop after this many rounds in a row in which no prompt's answers differ in their rewards. 0 never stops."""
    messages_column: str | int | None = None
    """The column with lists of messages. A last one by the assistant is the reference answer."""
    prompt_column: str | int | None = None
    """The column with the prompt, or a template of several, such as '{Body} {Question}'."""
    response_column: str | int | None = None
    """The column with the reference answer, for the rewards exact and number."""
    label_column: str | int | None = None
    """The column that says whether a reference answer is good. Rows with false are left out. none keeps every row."""
    chat_template: str | None = None
    """In place of the model's: a Jinja file, a model that has one, a template, or none to continue the prompt."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "0.0001 with LoRA and 3e-05 without, or less for a model wider than 576",
        "epochs": "3 under 500 prompts, else 1",
        "eval_every": "at most ten times a run, and after two training prompts for each one evaluated",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        self.check_fields()
        self._check_rewards()
        if self.samples < 2:
            raise UsageError(f"--recipe.samples is {self.samples}. A prompt's answers are compared, so give 2 or more.")
        for name in ("max_new_tokens", "temperature", "updates", "epsilon", "epsilon_high"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"--recipe.{name} is {value}. Give a number above 0.")
        for name in ("beta", "reward_timeout", "max_useless_rounds"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UsageError(f"--recipe.{name} is {getattr(self, name)}. Give 0 or more.")
        if self.lora_dropout:
            raise UsageError(
                "grpo trains the very model that has sampled, without dropout. Leave out --recipe.lora_dropout."
            )

    @property
    def rewards(self) -> list[Reward]:
        return list(self.reward) if isinstance(self.reward, list | tuple) else [self.reward]

    @property
    def named_functions(self) -> list[str]:
        """Return the rewards that name a function to import."""
        return [reward for reward in self.rewards if isinstance(reward, str) and ":" in reward]

    def check_paths(self) -> None:
        super().check_paths()
        for reference in self.named_functions:
            source = reference.rpartition(":")[0]
            if source.endswith(".py") and not Path(source).expanduser().is_file():
                raise UsageError(f"There is no file {source}. Check the path that --recipe.reward gives.")

    def _check_rewards(self) -> None:
        if isinstance(self.reward, str) and "," in self.reward:
            self.reward = [name.strip() for name in self.reward.split(",")]
        for reward in self.rewards or [""]:
            is_known = reward in (*BUILT_IN_REWARDS, "auto") or re.fullmatch(r".+:\w+", str(reward))
            if not (callable(reward) or is_known):
                raise UsageError(f"--recipe.reward is {reward!r}. Give exact, number or file.py:function.")
        weights = self.reward_weights
        if weights is not None and (len(weights) != len(self.rewards) or not all(map(math.isfinite, weights))):
            raise UsageError(
                f"--recipe.reward_weights is {weights}. Give a number for each of the {len(self.rewards)} rewards."
            )

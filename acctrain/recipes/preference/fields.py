"""Define the flags of `preference`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from acctrain import UsageError
from acctrain.hf import LanguageModelFields
from acctrain.recipes.fields import FITTED_HELP, FileFields, check_max_length


@dataclass(kw_only=True)
class PreferenceFields(LanguageModelFields, FileFields):
    """These are the fields of `Preference`."""

    model: str = "auto"
    """A Hugging Face model's name, or a folder. auto is SmolLM2-135M-Instruct, or the default model of --init-from."""
    prompt_column: str | int | None = None
    """The column with the prompt, or a template of several. With none, the prompt is what both answers begin with."""
    chosen_column: str | int | None = None
    """The column with the better answer: a text, or messages."""
    rejected_column: str | int | None = None
    """The column with the worse answer."""
    chat_template: str | None = None
    """In place of the model's: a Jinja file, a model that has one, a template, or none to join texts as they are."""
    beta: float = 0.1
    """How strongly the model is held to the one that it started from."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "5e-05 with LoRA and 1e-05 without, or less for a model wider than 576",
        "epochs": "3 under 500 pairs, else 1",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        self.check_fields()
        if not 0 < self.beta < math.inf:
            raise UsageError(f"--recipe.beta is {self.beta}. Give a number above 0, such as 0.1.")

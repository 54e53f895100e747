"""Define the flags of `causal-lm`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from acctrain.hf import LanguageModelFields
from acctrain.recipes.fields import FITTED_HELP, FileFields, check_max_length


@dataclass(kw_only=True)
class CausalLMFields(LanguageModelFields, FileFields):
    """These are the fields of `CausalLM`."""

    model: str = "auto"
    """A Hugging Face model's name, or a folder. auto is SmolLM2-135M-Instruct, or what fits a time budget."""
    messages_column: str | int | None = None
    """The column with lists of messages: a name, a position from 1, or a path such as data.turns."""
    prompt_column: str | int | None = None
    """The column with the prompt, or a template of several, such as '{title}: {body}'."""
    response_column: str | int | None = None
    """The column with the response."""
    text_column: str | int | None = None
    """The column with plain text, all of which is scored."""
    label_column: str | int | None = None
    """The column that says whether an answer is good. Rows with false are left out. none trains on every row."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "0.0003 with LoRA; without, 0.0001, or less for a model wider than 576",
        "epochs": "3 under 2,000 examples, else 1",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        self.check_fields()

"""Define the flags of `token-classification`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from acctrain.recipes.fields import FITTED_HELP, FileFields, check_max_length


@dataclass(kw_only=True)
class TokenClassificationFields(FileFields):
    """These are the fields of `TokenClassification`."""

    model: str = "auto"
    """A Hugging Face model's name, or a folder. auto is roberta-base, or what fits the language and the budget."""
    max_length: int | None = None
    """The most tokens in a window. A longer text goes in several, which overlap."""
    tokens_column: str | int | None = None
    """The column with the list of tokens: a name, a position from 1, or a path such as data.words."""
    tags_column: str | int | None = None
    """The column with a tag for each token."""
    text_column: str | int | None = None
    """The column with the text that the spans lie in."""
    spans_column: str | int | None = None
    """The column with the entities, each as a start, an end and a label."""
    split_words: bool = True
    """Whether the tokenizer, also the exported one, reads punctuation as if it stood between spaces, as BERT's does."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "0.0002, less for a model larger than MiniLM: 5e-05 for roberta-base",
        "epochs": "enough for 400 updates, from 3 to 20",
        "batch_size": "about 512 or 1,024 tokens, from 4 to 32 examples",
        "best_metric": "max:eval/f1",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)

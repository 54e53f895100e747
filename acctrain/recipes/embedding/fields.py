"""Define the flags of `embedding`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from acctrain import UsageError
from acctrain.recipes.common.aliases import Merge
from acctrain.recipes.fields import FITTED_HELP, FileFields, check_max_length


@dataclass(kw_only=True)
class EmbeddingFields(FileFields):
    """These are the fields of `Embedding`."""

    model: str = "auto"
    """A sentence-transformers model or a plain encoder. auto is all-MiniLM-L6-v2, or fits the language and budget."""
    max_length: int | None = None
    """The most tokens in an example. Unset, as many as the model and the memory take."""
    long_texts: Literal["fit", "cut"] = "fit"
    """fit keeps as much of a long text as it can. cut keeps the first 512 tokens."""
    anchor_column: str | int | None = None
    """The column with a pair's query: a name, a position from 1, a path such as post.body, or '{title}: {body}'."""
    positive_column: str | int | None = None
    """The column with the text that the query should find, or with a list of them."""
    negative_column: str | int | None = None
    """The columns with texts, or lists of texts, that it should not find, joined by commas; or none."""
    text_column: str | int | None = None
    """In place of pairs, the column with a labelled text."""
    label_column: str | int | None = None
    """The column with a text's label, with 1 or 0 for whether a pair belongs together, or with its grade; or none."""
    merge_labels: Merge = "auto"
    """auto makes one class of Card and card, and of 1 and 1.0. true merges only the first, and numbers also 01."""
    query_prompt: str | None = None
    """What goes before each anchor or labelled text. Unset, the model's own."""
    document_prompt: str | None = None
    """What goes before each positive and negative. Unset, the model's own."""
    max_negatives: int = 16
    """The most negatives of a pair's own. Later ones are left out."""
    scale: float = 20.0
    """What the loss multiplies cosines by: the inverse of its temperature."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "at batch 32, 0.0001 for pairs and 0.0003 for labels, less for larger models",
        "epochs": "enough for 300 updates, from 3 to 10; 1 from 100,000 examples",
        "batch_size": "16 under 500 examples, else 32",
        "best_metric": "max:eval/mrr; max:eval/spearman for grades",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        if self.max_negatives < 0:
            raise UsageError(f"--recipe.max_negatives is {self.max_negatives}. Give 0 or more.")
        if not 0 < self.scale <= 1000:
            raise UsageError(f"--recipe.scale is {self.scale}. Give a number above 0 and up to 1,000, such as 20.")

"""Define the flags of `reranker`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from acctrain import UsageError
from acctrain.recipes.fields import FITTED_HELP, FileFields, check_max_length


@dataclass(kw_only=True)
class RerankerFields(FileFields):
    """These are the fields of `Reranker`."""

    model: str = "auto"
    """A cross-encoder or a plain encoder. auto is ms-marco-MiniLM-L6-v2, or what fits the language and the budget."""
    max_length: int | None = None
    """The most tokens of a query and a passage together. Unset, as many as the model and the memory take."""
    query_column: str | int | None = None
    """The column with the query: a name, a position from 1, a path such as post.body, or '{title}: {body}'."""
    passage_column: str | int | None = None
    """The column with the passage, or with a list of them. Without labels, they are the right ones."""
    negative_column: str | int | None = None
    """The columns with wrong passages, or lists of them, joined by commas; or none."""
    label_column: str | int | None = None
    """The column with 1 or 0, or a grade, for the passage, or with a list of those for a list of passages; or none."""
    mined_negatives: int = 4
    """Where the file lacks wrong passages, each query gets so many of the others that share its words."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "0.00005, less for larger models",
        "epochs": "enough for 300 updates, from 2 to 10",
        "batch_size": "32 pairs",
        "best_metric": "max:eval/ndcg_at_10",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        if self.mined_negatives < 1:
            raise UsageError(f"--recipe.mined_negatives is {self.mined_negatives}. Give 1 or more.")

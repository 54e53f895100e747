"""Define the flags of `text-classification`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from acctrain import UsageError
from acctrain.recipes.common.aliases import Merge, Weights
from acctrain.recipes.fields import FITTED_HELP, FileFields, check_lora_rank, check_max_length


@dataclass(kw_only=True)
class TextClassificationFields(FileFields):
    """These are the fields of `TextClassification`."""

    model: str = "auto"
    """A Hugging Face model's name, or a folder. auto is all-MiniLM-L6-v2, or what fits the language and the budget."""
    max_length: int | None = None
    """The most tokens in an example. Unset, as many as the model and the memory take."""
    long_texts: Literal["fit", "cut"] = "fit"
    """fit keeps as much of a long text as it can. cut keeps the first 512 tokens."""
    text_column: str | int | None = None
    """The column with the text: a name, a position from 1, a path such as post.body, or '{title}: {body}'."""
    pair_column: str | int | None = None
    """The column with the second text of a pair."""
    label_column: str | int | None = None
    """The column with the label. With a column of 0s and 1s for each label, their names joined by commas."""
    merge_labels: Merge = "auto"
    """auto makes one class of Card and card, and of 1 and 1.0. true merges only the first, and numbers also 01."""
    task: Literal["auto", "single-label", "multi-label", "regression"] = "auto"
    """auto, single-label, multi-label or regression. auto is single-label unless the labels are clearly not."""
    label_separator: str | None = None
    """What joins several labels in one cell, such as a comma."""
    class_weights: Weights | None = None
    """For lopsided data: balanced, false, or weights such as {spam: 5}. Only multi-label is balanced by default."""
    tune_thresholds: bool | None = None
    """Whether multi-label chooses each label's threshold. Unset, it does if the model has a bias to export them in."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank, such as 8, and the output layer. 0 trains every weight."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "0.0003 at batch 64, less for smaller batches and larger models; with LoRA, 0.001 at batch 64",
        "epochs": "enough for 600 updates, from 3 to 20",
        "batch_size": "16 under 1,000 examples, 32 under 4,000, else 64",
        "best_metric": "max:eval/accuracy; max:eval/micro_f1 for several labels, min:eval/rmse for scores",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        check_lora_rank(self.lora_rank)
        is_useless = self.task in ("single-label", "regression") or not self.label_separator
        if self.label_separator is not None and is_useless:
            raise UsageError(
                "--recipe.label_separator splits cells for the task multi-label. Give one, or leave it out."
            )

"""Define the flags of `seq2seq`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from acctrain import UsageError
from acctrain.files import check_source
from acctrain.recipes.fields import FITTED_HELP, FileFields, check_lora_rank, check_max_length


@dataclass(kw_only=True)
class Seq2SeqFields(FileFields):
    """These are the fields of `Seq2Seq`."""

    model: str = "auto"
    """T5, BART, Marian, mBART, M2M100, NLLB or the like. auto is flan-t5-small, or what fits a time budget."""
    train_targets: str | None = None
    """The file with a target for each line of --recipe.train. Unset, train.de is found beside train.en."""
    eval_targets: str | None = None
    """The file with a target for each line of --recipe.eval."""
    source_column: str | int | None = None
    """The column with the source: a name, a position from 1, a path such as post.body, or '{title}: {body}'."""
    target_column: str | int | None = None
    """The columns with the right targets, or with lists of them, joined by commas."""
    source_language: str | None = None
    """The code of the language to translate from, such as en. It picks the column, and tells a model that needs it."""
    target_language: str | None = None
    """The code of the language to translate into."""
    prefix: str | None = None
    """What goes before each source, such as 'summarize: '. Unset, what the model has for the two languages."""
    max_length: int | None = None
    """The most tokens in a source. Unset, as many as the model and the memory take. A target is never cut."""
    max_new_tokens: int | None = None
    """The most tokens that the model writes. Unset, half as many again as the longest training target has."""
    beams: int = 1
    """The beams of the search, in evaluation and in the export. 1 takes the likeliest token each time."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank, such as 16, and freeze the model. 0 trains every weight."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "0.0003 for T5, 0.00005 for other models, less for wide ones; with LoRA, 0.001",
        "epochs": "enough for 300 updates, from 3 to 10",
        "batch_size": "16",
        "best_metric": "max:eval/chrf with a target_language, else max:eval/rouge_l",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        check_lora_rank(self.lora_rank)
        for name, value in (("beams", self.beams), ("max_new_tokens", self.max_new_tokens)):
            if value is not None and value < 1:
                raise UsageError(f"--recipe.{name} is {value}. Give 1 or more.")
        if self.eval_targets and not self.eval:
            raise UsageError("--recipe.eval_targets needs its sources. Give their file as --recipe.eval.")

    def check_paths(self) -> None:
        super().check_paths()
        for source in filter(None, [self.train_targets, self.eval_targets]):
            check_source(str(source))

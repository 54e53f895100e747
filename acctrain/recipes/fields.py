"""Define the fields that all recipes for files have.

Each recipe's own are in its `fields.py`. None of these imports torch, so a command can check its flags at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar, Literal, get_args, get_origin

from acctrain import UsageError
from acctrain.files import check_source

FITTED_HELP = {
    "max_epochs": "twice the default epochs",
    "eval_at_start": "True, with evaluation data",
    "eval_every": "at most ten times a run, and after nine training examples for each one evaluated",
}

_SHORTEST_LIMIT = 8


@dataclass(kw_only=True)
class FileFields:
    """These fields say which files are read and how, and which model is trained."""

    train: str
    """The training data: a file, a glob, a folder, an s3:// or gs:// URL, or the name of a Hugging Face dataset."""
    eval: str | None = None
    """The evaluation data. Without it, the training data's validation split is used, or part of it is held out."""
    eval_fraction: float | None = None
    """The share to hold out when there is no evaluation data; 0 for none. Unset, a tenth, or less of a large file."""
    group_column: str | int | None = None
    """A column, such as a patient or a customer, whose rows are all trained on or all held out."""
    hold_out: Literal["auto", "rows"] = "auto"
    """auto takes a validation split, or holds out copies and related rows together. rows takes single training rows."""
    max_lost: float | None = None
    """The share of rows that may be unusable. Unset, a twentieth, and no whole class."""
    model: str
    """A Hugging Face model's name, or a folder."""
    encoding: str | None = None
    """The files' text encoding, such as cp1252, when it is not UTF-8."""
    header: bool = True
    """Whether the first row names the columns."""
    all_parts: bool = True
    """Whether like sheets of a workbook, and like lists of a JSON document, are all read."""
    keep_totals: bool = False
    """Whether a row such as Total, which adds up the rows above it, is an example."""

    fitted_help: ClassVar[Mapping[str, str]] = {}
    """`--help` shows these in the place of the defaults that depend on the data and the model."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            choices = get_args(declared.type) if get_origin(declared.type) is Literal else ()
            value = getattr(self, declared.name)
            if choices and value not in choices:
                listed = f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"
                raise UsageError(f"--recipe.{declared.name} is {value!r}. Give {listed}.")
        if self.eval_fraction is not None and not 0 <= self.eval_fraction < 1:
            raise UsageError(f"--recipe.eval_fraction is {self.eval_fraction}. Give a share from 0 to under 1.")
        if self.eval_fraction and self.eval is not None:
            raise UsageError("Give either --recipe.eval or --recipe.eval_fraction, not both.")
        if self.max_lost is not None and not 0 <= self.max_lost <= 1:
            raise UsageError(f"--recipe.max_lost is {self.max_lost}. Give a share from 0 to 1.")
        if self.group_column is not None and self.hold_out == "rows":
            raise UsageError("--recipe.hold_out rows ignores groups. Leave it out, or leave out --recipe.group_column.")

    def check_paths(self) -> None:
        """Refuse a path that leads nowhere, without reading anything."""
        for source in filter(None, [self.train, self.eval]):
            check_source(str(source))
        model = str(self.model)
        if model.startswith(("/", "./", "../", "~")) and not Path(model).expanduser().is_dir():
            raise UsageError(f"Cannot load the model {model!r}: there is no such folder. Check --recipe.model.")


def check_max_length(max_length: int | None) -> None:
    if max_length is not None and max_length < _SHORTEST_LIMIT:
        raise UsageError(f"--recipe.max_length is {max_length}. Give at least {_SHORTEST_LIMIT} tokens.")


def check_lora_rank(rank: int) -> None:
    if rank < 0:
        raise UsageError(f"--recipe.lora_rank is {rank}. Give a rank such as 8, or 0 for no LoRA.")

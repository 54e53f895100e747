"""Define the flags of `image-classification`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from acctrain import UsageError
from acctrain.recipes.common.aliases import Merge, Weights
from acctrain.recipes.fields import FITTED_HELP, FileFields


@dataclass(kw_only=True)
class ImageClassificationFields(FileFields):
    """These are the fields of `ImageClassification`."""

    train: str
    """A folder or zip with a folder for each class, a table of paths and labels, or a Hugging Face dataset."""
    model: str = "auto"
    """A Hugging Face model's name, or a folder. auto is resnet-50, or what fits a time budget."""
    image_column: str | int | None = None
    """A table's column with the picture or its path: a name, a position from 1, or a template such as 'a/{id}.jpg'."""
    label_column: str | int | None = None
    """A table's column with the label."""
    merge_labels: Merge = "auto"
    """auto makes one class of Card and card, and of 1 and 1.0. true merges only the first, and numbers also 01."""
    class_weights: Weights = False
    """For lopsided data: balanced, or weights such as {cracked: 5}."""
    image_size: int | None = None
    """The side of the square that pictures are resized to. Unset, the model's own, or less for small pictures."""
    bit_depth: int | None = None
    """How many of their 16 bits the pictures use, such as 12. Unset, as many as nine pictures in ten need."""
    heic: bool = True
    """Whether HEIC photos are read, which takes pillow-heif."""
    augment: bool = True
    """Whether training pictures are shifted, zoomed, turned and lit a little differently each time."""
    mirror: bool = False
    """Whether half of the training pictures are mirrored left to right. It suits most photos, and no writing."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "at batch 32, 0.0001 for convolutions, 1e-05 for DINOv2, else 5e-05",
        "epochs": "enough for 600 updates, from 3 to 20",
        "batch_size": "16 under 1,000 pictures, 32 under 20,000, else 64",
        "best_metric": "max:eval/accuracy",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bit_depth is not None and not 8 <= self.bit_depth <= 16:
            raise UsageError(f"--recipe.bit_depth is {self.bit_depth}. Give a number from 8 to 16.")

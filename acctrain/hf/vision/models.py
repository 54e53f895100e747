"""This module finds out what images a Hugging Face model expects, and fits the model to another image size."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoImageProcessor

from acctrain import UsageError
from acctrain.files.pixels.decoding import BICUBIC, pillow
from acctrain.hf.loading import is_quantized, load, load_exported, load_pretrained, quietly
from acctrain.hf.packing.token_cap import token_cap
from acctrain.hf.stored import load_weights
from acctrain.hf.vision.batch_norm import freeze_batch_norm
from acctrain.hf.vision.passes import speed_up

# These families have a table of position embeddings, which can be resampled.
_WITH_POSITIONS = {"deit", "dinov2", "dinov2_with_registers", "vit"}
_CONVOLUTIONAL = {"bit", "convnext", "convnextv2", "mobilenet_v1", "mobilenet_v2", "regnet", "resnet"}
_MIN_DEFAULT_SIZE = 112  # Pretrained features fade in a smaller image, however little it shows.
LARGEST = 1024


@dataclass(frozen=True)
class VisionModel:
    """A vision model classifies images that are resized whole to a square of `size`, and normalized."""

    name: str
    config: Any
    size: int
    mean: list[float]
    std: list[float]

    @staticmethod
    def open(name: str) -> "VisionModel":
        """Read a model's config, and infer its image size and normalization by giving its processor plain colours."""
        config = _load_config(name)
        colours = [pillow().new("RGB", (64, 48), colour) for colour in ("black", "white", "red")]
        processor = load(AutoImageProcessor, name)
        values = processor(images=colours, return_tensors="np").get("pixel_values", np.empty(0))
        if values.ndim == 4 and values.shape[1] == 3 and values.shape[2] == values.shape[3]:
            size = values.shape[2]
            black, white, red = values[:, :, size // 2, size // 2].astype(float)
            if np.allclose(red, [white[0], *black[1:]]) and (white > black).all():
                std = 1 / (white - black)
                return VisionModel(name, config, size, (0 - black * std).round(6).tolist(), std.round(6).tolist())
        raise UsageError(f"{name} does not take square RGB pictures. Choose another model.")

    def resized(self, asked: int | None, usual_side: int) -> "VisionModel":
        """Return the model at the size that is `asked` for, or else at one that suits images of `usual_side`."""
        return replace(self, size=_choose_size(self.config, self.size, asked, usual_side))

    @property
    def usual_rate(self) -> float:
        """Return the learning rate for a batch of 32. DINOv2's features are easily lost."""
        if self.config.model_type.startswith("dinov2"):
            return 1e-5
        return 1e-4 if self.config.model_type in _CONVOLUTIONAL else 5e-5

    def patch_cap(self) -> int:
        """Return the most patches of 16 by 16 pixels for a pass, to stay within the memory and a CPU's cache."""
        # A convolutional model needs about as much as a ViT.
        return token_cap(self.config if hasattr(self.config, "hidden_size") else transformers.ViTConfig(), usual=2048)

    def load_lazily(self, **options: Any) -> Any:
        """Load the model for training, with its weights still in their files and its BatchNorm frozen."""
        kind = transformers.AutoModelForImageClassification
        model = load_pretrained(kind, self.name, lazily=not is_quantized(self.config), **options)
        _fit_to_size(model, self.size)
        freeze_batch_norm(model)
        return speed_up(model)

    def load_for_prediction(self) -> Any:
        return load_exported(transformers.AutoModelForImageClassification, Path(self.name))

    def save_processor(self, path: Path) -> None:
        """Write the processor that resizes and normalizes as training did."""
        size = {"height": self.size, "width": self.size}
        with quietly():
            transformers.ViTImageProcessorPil(
                size=size, resample=BICUBIC, image_mean=self.mean, image_std=self.std, do_convert_rgb=True
            ).save_pretrained(path)


def _load_config(name: str) -> Any:
    try:
        config = load(transformers.AutoConfig, name)
    except ImportError:  # The config of a timm model needs timm.
        config = None
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING or config.model_type == "timm_wrapper":
        raise UsageError(
            f"{name} is not one of transformers' own models for pictures. Choose one, such as microsoft/resnet-50 "
            "or facebook/dinov2-small."
        )
    return config


def _choose_size(config: Any, own: int, asked: int | None, usual_side: int) -> int:
    """Return the image size to train at, given the model's `own` size and the one that was `asked` for.

    By default, smaller images get a smaller size where the model allows, which is much faster.
    """
    if config.model_type not in _WITH_POSITIONS | _CONVOLUTIONAL:
        if asked not in (None, own):
            raise UsageError(f"This model is trained only at its own size, {own}. Leave --recipe.image_size out.")
        return own
    step = config.patch_size if config.model_type in _WITH_POSITIONS else 32
    if asked is None:
        return min(own, step * math.ceil(max(usual_side, _MIN_DEFAULT_SIZE) / step))
    if not step <= asked <= LARGEST or (asked % step and config.model_type in _WITH_POSITIONS):
        near = min(max(round(asked / step), 1), LARGEST // step) * step
        raise UsageError(f"--recipe.image_size is {asked}. Give a multiple of {step} up to {LARGEST}, such as {near}.")
    return asked


def _fit_to_size(model: Any, size: int) -> None:
    """Resample the position embeddings once. DINOv2 would do it in every pass, and in a pipeline ViT would refuse."""
    config = model.config
    if config.model_type not in _WITH_POSITIONS or config.image_size == size:
        return
    embeddings = load_weights(model.base_model.embeddings)
    patches = embeddings.patch_embeddings
    table = embeddings.position_embeddings
    count = (size // config.patch_size) ** 2
    tokens = torch.empty(1, table.shape[1] - patches.num_patches + count, table.shape[2])
    with torch.no_grad():
        table.data = embeddings.interpolate_pos_encoding(tokens, size, size).contiguous()
    config.image_size = size
    patches.image_size = (size, size)
    patches.num_patches = count
    if hasattr(embeddings, "image_size"):
        embeddings.image_size = patches.image_size

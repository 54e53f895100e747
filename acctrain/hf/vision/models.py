"""What a Hugging Face model expects of its pictures, and fitting it to their size."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

# In transformers 5.17, the name at the top level asks for torchvision, which the class does not need.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from acctrain import UsageError
from acctrain.hf.loading import load, quietly
from acctrain.hf.stored import fill
from acctrain.files.pixels.decoding import BICUBIC, pillow

_WITH_POSITIONS = {"deit", "dinov2", "dinov2_with_registers", "vit"}  # a table of them, which can be resampled
_CONVOLUTIONAL = {"bit", "convnext", "convnextv2", "mobilenet_v1", "mobilenet_v2", "regnet", "resnet"}
_SMALLEST_UNASKED, LARGEST = 112, 1024  # pretrained features fade in a smaller picture, however little it shows


@dataclass(frozen=True)
class Inputs:
    """The whole picture is resized to a square, and normalized."""

    size: int
    mean: list[float]
    std: list[float]

    @staticmethod
    def of(name: str) -> "Inputs":
        """From what the model's own processor makes of plain colours, since processors spell their steps variously."""
        colours = [pillow().new("RGB", (64, 48), colour) for colour in ("black", "white", "red")]
        processor = load(AutoImageProcessor, name)
        values = processor(images=colours, return_tensors="np").get("pixel_values", np.empty(0))
        if values.ndim == 4 and values.shape[1] == 3 and values.shape[2] == values.shape[3]:
            black, white, red = values[:, :, values.shape[2] // 2, values.shape[2] // 2].astype(float)
            if np.allclose(red, [white[0], *black[1:]]) and (white > black).all():
                std = 1 / (white - black)
                return Inputs(values.shape[2], (0 - black * std).round(6).tolist(), std.round(6).tolist())
        raise UsageError(f"{name} does not take square RGB pictures. Choose another model.")

    def save(self, path: Path) -> None:
        """As the processor that does just this."""
        size = {"height": self.size, "width": self.size}
        with quietly():
            transformers.ViTImageProcessorPil(
                size=size, resample=BICUBIC, image_mean=self.mean, image_std=self.std, do_convert_rgb=True
            ).save_pretrained(path)


def load_config(name: str) -> Any:
    try:
        config = load(transformers.AutoConfig, name)
    except ImportError:  # timm's
        config = None
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING or config.model_type == "timm_wrapper":
        raise UsageError(
            f"{name} is not one of transformers' own models for pictures. Choose one, such as microsoft/resnet-50 "
            "or facebook/dinov2-small."
        )
    return config


def choose_size(config: Any, own: int, asked: int | None, usual_side: int) -> int:
    """`own` is the model's size. Smaller pictures get a smaller one where the model allows, which is much faster."""
    if config.model_type not in _WITH_POSITIONS | _CONVOLUTIONAL:
        if asked not in (None, own):
            raise UsageError(f"This model is trained only at its own size, {own}. Leave --recipe.image_size out.")
        return own
    step = config.patch_size if config.model_type in _WITH_POSITIONS else 32
    if asked is None:
        return min(own, step * math.ceil(max(usual_side, _SMALLEST_UNASKED) / step))
    if not step <= asked <= LARGEST or (asked % step and config.model_type in _WITH_POSITIONS):
        near = min(max(round(asked / step), 1), LARGEST // step) * step
        raise UsageError(f"--recipe.image_size is {asked}. Give a multiple of {step} up to {LARGEST}, such as {near}.")
    return asked


def fit_to_size(model: Any, size: int) -> None:
    """Resample the positions once. DINOv2 would do it in every pass, and in a pipeline ViT would refuse to."""
    config = model.config
    if config.model_type not in _WITH_POSITIONS or config.image_size == size:
        return
    fill(embeddings := model.base_model.embeddings)
    patches, table = embeddings.patch_embeddings, embeddings.position_embeddings
    count = (size // config.patch_size) ** 2
    tokens = torch.empty(1, table.shape[1] - patches.num_patches + count, table.shape[2])
    with torch.no_grad():
        table.data = embeddings.interpolate_pos_encoding(tokens, size, size).contiguous()
    config.image_size, patches.image_size, patches.num_patches = size, (size, size), count
    if hasattr(embeddings, "image_size"):
        embeddings.image_size = patches.image_size


def usual_rate(config: Any) -> float:
    """For a batch of 32. DINOv2's features are easily lost."""
    return 1e-5 if config.model_type.startswith("dinov2") else 1e-4 if config.model_type in _CONVOLUTIONAL else 5e-5


class FrozenBatchNorm(nn.Module):
    """Keeps its pretrained statistics, so that no picture's result depends on the others in its pass."""

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        for name, buffer in norm.named_buffers():
            self.register_buffer(name, buffer)

    def forward(self, values: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
        """Without values, the scale and the shift that it would apply."""
        mean, variance = self.get_buffer("running_mean"), self.get_buffer("running_var")
        if values is None:
            scale = self.weight * (variance + self.eps).rsqrt()
            return scale, self.bias - mean * scale
        return F.batch_norm(values, mean, variance, self.weight, self.bias, training=False, eps=self.eps)


def freeze_batch_norm(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.track_running_stats:
            model.set_submodule(name, FrozenBatchNorm(module))

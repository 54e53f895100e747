"""Cached pictures become batches of bytes, which are augmented and normalized on the model's device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acctrain.files import ImageDecoding, Split

# Each augmentation goes at most so far, either way.
_ZOOM = 0.15
_STRETCH = 0.1
_TURN = np.radians(10)
_SHIFT = 0.12
_LIGHT = 0.1
_DRAWS = 8


class ImageExample(NamedTuple):
    """This is one picture's pixels, with its class."""

    pixels: np.ndarray
    label: int = 0
    draws: np.ndarray | None = None
    """These numbers from -1 to 1 decide its augmentation."""


@dataclass(frozen=True)
class Pictures:
    """This is a map-style dataset of cached pictures."""

    split: Split
    decoding: ImageDecoding
    augment: bool = False
    mirror: bool = False

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> ImageExample:
        pixels = self.decoding.as_array(self.split.records.extra(self.split.rows[index]))
        label = self.split.labels[index]
        if not (self.augment or self.mirror):
            return ImageExample(pixels, int(label))
        # For data with a `length`, every rank reads the whole batch under the step's seed, and only then cuts it.
        # So what is drawn here, unlike in `collate`, does not depend on the processes or the micro-batches.
        draws = np.random.uniform(-1, 1, _DRAWS) * [*[self.augment] * (_DRAWS - 1), self.mirror]
        return ImageExample(pixels, int(label), draws)


@dataclass(frozen=True)
class ImageCollator:
    """This stacks pictures as bytes, with the warps, gains and offsets that `pixel_values` applies."""

    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, examples: list[ImageExample]) -> dict[str, Tensor]:
        pixels = np.empty((len(examples), *examples[0].pixels.shape[:2], 3), np.uint8)
        for place, example in enumerate(examples):
            pixels[place] = example.pixels
        batch: dict[str, Any] = {"pixels": pixels, "labels": np.array([example.label for example in examples])}
        gain = np.ones((len(examples), 1))
        offset = np.zeros((len(examples), 1))
        if examples[0].draws is not None:
            *placing, contrast, brightness, side = np.array([example.draws for example in examples]).T
            batch["warps"] = _warps(*placing, mirrored=side < 0)
            gain = 1 + _LIGHT * contrast[:, None]
            offset = (1 - gain) / 2 + _LIGHT / 2 * brightness[:, None]
        batch["gain"] = (gain / 255 / self.std).astype(np.float32)
        batch["offset"] = ((offset - self.mean) / self.std).astype(np.float32)
        return {name: torch.from_numpy(values) for name, values in batch.items()}


def count_patches(example: ImageExample) -> int:
    return len(example.pixels) ** 2 // 16**2


def pixel_values(batch: dict[str, Tensor]) -> Tensor:
    """Return the model's input, with the channels last in memory."""
    with torch.autocast(batch["pixels"].device.type, enabled=False):
        values = batch["pixels"].permute(0, 3, 1, 2).float()
        if "warps" in batch:
            grid = F.affine_grid(batch["warps"], list(values.shape), align_corners=False)
            # Reflection would show a mirrored strip.
            values = F.grid_sample(values, grid, padding_mode="border", align_corners=False)
        values = torch.addcmul(batch["offset"][..., None, None], values, batch["gain"][..., None, None])
        return values.contiguous(memory_format=torch.channels_last)


def _warps(*draws: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    """Return each picture's matrix from a place in the result to its place in the picture, both from -1 to 1."""
    zoom, stretch, turn, right, down = draws
    wide = np.exp(_ZOOM * zoom + _STRETCH / 2 * stretch) * np.where(mirrored, -1, 1)
    high = np.exp(_ZOOM * zoom - _STRETCH / 2 * stretch)
    cos = np.cos(_TURN * turn)
    sin = np.sin(_TURN * turn)
    rows = [[wide * cos, -high * sin, _SHIFT * right], [wide * sin, high * cos, _SHIFT * down]]
    return np.ascontiguousarray(np.array(rows, np.float32).transpose(2, 0, 1))

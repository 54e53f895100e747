"""A small GPT, trained from scratch to predict the next character of a text file.

acctrain train recipes/char_lm.py --recipe.path input.txt
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from acctrain import Data, Mean, Recipe, TrainConfig, UsageError


class Block(nn.Module):
    """Causal attention and a feed-forward layer, each of which also sees the previous position."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        for layer in (self.mix, self.down):
            nn.init.zeros_(layer.weight)  # A block starts as the identity, which tolerates a high rate.

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(shift(norm(x))).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(shift(norm(x)))))


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def shift(x: Tensor) -> Tensor:
    """Take half the channels from the position before. Attention needs many steps to learn to look there."""
    own, handed_on = x.chunk(2, dim=-1)
    return torch.cat([own, F.pad(handed_on, (0, 0, 1, -1))], dim=-1)


class GPT(nn.Module):
    def __init__(self, characters: int, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(characters, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Linear(width, characters, bias=False)
        nn.init.normal_(self.characters.weight, std=0.3)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.characters(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(norm(x))


@dataclass
class CharLM(Recipe):
    """A character-level language model."""

    path: Path
    """A UTF-8 text file. The first 90% is trained on, and the last 10% is for validation."""
    context: int = 64
    """Characters that the model sees at once."""
    width: int = 128
    """Channels of each layer."""
    layers: int = 2
    """Transformer blocks."""
    heads: int = 4
    """Attention heads. They must divide the width."""

    defaults: ClassVar[dict[str, Any]] = {
        "steps": 300,
        "batch_size": 32,
        "lr": 0.01,
        "warmup": 0.03,
        "max_grad_norm": 0.0,  # Muon sets the size of each update itself.
        "precision": "auto",
    }

    def __post_init__(self) -> None:
        if min(self.context, self.width, self.layers, self.heads) < 1 or self.width % self.heads:
            raise UsageError("context, width, layers and heads must be positive, and heads must divide width.")

    def build_data(self) -> Data:
        try:
            text = Path(self.path).read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read {self.path}: {error}. Give --recipe.path a UTF-8 text file.") from None
        cut = len(text) * 9 // 10
        if len(text) - cut <= self.context:
            raise UsageError(
                f"{self.path} has {len(text)} characters, and a context of {self.context} needs "
                f"{10 * self.context + 1}. Give more text, or a smaller --recipe.context."
            )
        codes = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
        known = np.flatnonzero(np.bincount(codes))
        self.vocabulary = [chr(code) for code in known]
        ids = torch.from_numpy(known.searchsorted(codes))
        # A window holds one character more than the context: the target of its last position.
        train, valid = (part.unfold(0, self.context + 1, self.context) for part in (ids[:cut], ids[cut:]))
        return Data(train, eval=valid, fingerprint=hashlib.sha256(codes.tobytes()).hexdigest())

    def build_model(self) -> nn.Module:
        return GPT(len(self.vocabulary), self.context, self.width, self.layers, self.heads)

    def build_optimizer(self, model: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
        """Muon, which learns far more from a step than AdamW here. It takes only matrices: hence no biases or gains."""
        return torch.optim.Muon(
            model.parameters(), config.lr, config.weight_decay, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        )

    def loss(self, model: nn.Module, batch: Tensor) -> Mean:
        logits, targets = model(batch[:, :-1]), batch[:, 1:]
        return Mean(F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum"), targets.numel())

    def export(self, model: nn.Module, path: Path) -> None:
        """The weights, and `vocabulary.json`: the characters in the order of their ids."""
        super().export(model, path)
        (path / "vocabulary.json").write_text(json.dumps(self.vocabulary))

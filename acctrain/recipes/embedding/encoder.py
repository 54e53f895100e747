"""Give a transformer the pooler that makes one vector of each text."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import normalizers
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding

from acctrain import UsageError, hf
from acctrain.recipes.embedding.sentence_config import Module, SentenceConfig, find_file, folder_of, refusal

_POOLER = "sentence_head"


def auto_class(name: str, config: Any) -> Any:
    if config.model_type in ("t5", "mt5", "umt5"):
        return AutoModelForTextEncoding
    if config.is_encoder_decoder or config.get_text_config() is not config:
        raise refusal(name, f"is a {config.model_type}, and so more than one text encoder")
    return AutoModel


def lower_case(tokenizer: Any) -> None:
    backend = tokenizer.backend_tokenizer
    others = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


def add_pooler(model: Any, sentence_config: SentenceConfig) -> Any:
    """Put the pooler inside the transformer, whose weights so keep the names that they have in an export."""
    pooler = getattr(model, "pooler", None)
    if isinstance(pooler, nn.Module):
        pooler.requires_grad_(False)  # BERT's own has no part in the vector
    model.add_module(_POOLER, SentencePooler(sentence_config))
    return model


def embed(model: Any, part: dict[str, Any]) -> Tensor:
    """Return a vector in fp32 for each text of what `TextCollator` made."""
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    output = model(**part["inputs"], **options)
    if not hasattr(output, "last_hidden_state"):
        raise refusal(model.name_or_path, f"is a {type(model).__name__} and gives no states of its tokens")
    states = output.last_hidden_state.flatten(0, 1)
    with torch.autocast(states.device.type, enabled=False):
        return getattr(model, _POOLER)(partial(_pool, states=states.float(), part=part))


def save_encoder(model: Any, path: Path) -> None:
    hf.save_model(model, path, replacing=dict.fromkeys(getattr(model, _POOLER).state_dict(keep_vars=True).values()))
    for folder, layer in getattr(model, _POOLER).layers.items():
        if isinstance(layer, Dense):
            (path / folder).mkdir()
            save_file(layer.state_dict(), path / folder / "model.safetensors")


class SentencePooler(nn.Module):
    """This module pools each text's states into a vector, and passes that through the model's further layers."""

    def __init__(self, sentence_config: SentenceConfig) -> None:
        super().__init__()
        self._pooling = sentence_config.pooling
        self._width = sentence_config.settings.get("truncate_dim")
        self.layers = nn.ModuleDict(
            {
                folder_of(number, module.kind): Dense(sentence_config.source, module)
                if module.kind == "Dense"
                else Normalize()
                for number, module in enumerate(sentence_config.modules[2:], 2)
            }
        )

    def forward(self, pool: Callable[[str], Tensor]) -> Tensor:
        """Return the vectors, given the function that pools the texts' states in one mode."""
        vectors = torch.cat([pool(mode) for mode in self._pooling], 1)
        for layer in self.layers.values():
            vectors = layer(vectors)
        return vectors[:, : self._width]


def _pool(mode: str, states: Tensor, part: dict[str, Any]) -> Tensor:
    starts = part["starts"]
    skipped = part["skipped"]
    lengths = part["lengths"]
    if mode in ("cls", "lasttoken"):
        return states.index_select(0, starts + (skipped if mode == "cls" else lengths - 1))
    # Padding and skipped tokens go to a row after the last text's.
    owners = part["pooled_into"]
    pooled = states.new_zeros(len(starts) + 1, states.shape[1])
    if mode == "max":
        return pooled.scatter_reduce(0, owners[:, None].expand_as(states), states, "amax", include_self=False)[:-1]
    totals = lengths - skipped
    if mode == "weightedmean":
        ranks = torch.arange(1, len(states) + 1, device=states.device) - F.pad(starts, (0, 1)).index_select(0, owners)
        states = states * ranks[:, None]
        totals = totals * (lengths + skipped + 1) / 2
    return (
        pooled.index_add(0, owners, states)[:-1]
        / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)[:, None]
    )


class PaddedEncoder(nn.Module):
    """This module gives `sentence_embedding` for texts that are padded on the right, in operations that ONNX has."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @property
    def device(self) -> torch.device:
        return self.model.device

    def forward(self, pooled: Tensor | None = None, **inputs: Tensor) -> SimpleNamespace:
        """Return the vectors of the tokens that are `pooled`, which by default are all but the padding."""
        options = {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
        states = self.model(**inputs, **options).last_hidden_state
        mask = (inputs["attention_mask"] if pooled is None else pooled).to(states.dtype)[..., None]
        return SimpleNamespace(sentence_embedding=getattr(self.model, _POOLER)(partial(_pool_padded, states, mask)))


def _pool_padded(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    if mode == "max":
        return states.masked_fill(mask == 0, torch.finfo(states.dtype).min).amax(1)
    ranks = mask.cumsum(1)
    count = ranks[:, -1:]
    if mode in ("cls", "lasttoken"):
        mask = mask * (ranks == (1 if mode == "cls" else count))
    elif mode == "weightedmean":
        mask = mask * torch.ones_like(mask).cumsum(1)
    total = mask.sum(1)
    return (states * mask).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Normalize(nn.Module):
    """This layer scales each vector to unit length."""

    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1)


class Dense(nn.Module):
    """This layer is sentence-transformers' Dense module, with the weights that the model's files have for it."""

    def __init__(self, source: str, module: Module) -> None:
        super().__init__()
        name = module.config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
        if not isinstance(activation, type):
            raise refusal(source, f"has the activation {name} in its Dense module")
        try:
            sizes = module.config["in_features"], module.config["out_features"]
            self.linear = nn.Linear(*sizes, bias=module.config.get("bias", True))
            self.activation_function = activation()
            self.load_state_dict(_weights_of(source, module.path))
        except (KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise UsageError(f"Cannot load {module.path} of the model {source!r}: {error}") from error

    def forward(self, vectors: Tensor) -> Tensor:
        return self.activation_function(self.linear(vectors))


def _weights_of(source: str, folder: str) -> dict[str, Tensor]:
    if path := find_file(source, f"{folder}/model.safetensors"):
        return load_file(path)
    if path := find_file(source, f"{folder}/pytorch_model.bin"):
        return torch.load(path, map_location="cpu", weights_only=True)
    raise UsageError(f"The model {source!r} lacks {folder}/model.safetensors. Download or save it again.")

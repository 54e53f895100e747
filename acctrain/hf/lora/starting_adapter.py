"""This module reads the adapter that `init_from` names, from any tool, and fits its tensors to this run's model."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from acctrain import UsageError
from acctrain.errors import first_few, first_line, require
from acctrain.hf.exporting.saving import whole
from acctrain.hf.lora import adapters as lora
from acctrain.hf.lora.adapter_files import CONFIG_FILE, ROWS_KEY
from acctrain.hf.lora.token_rows import rows_of, tables_of
from acctrain.recipe import Origin

# These keys of peft's config say which layers are adapted, and how strongly.
_SUPPORTED_KEYS = {
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "fan_in_fan_out",
    "exclude_modules",
    "target_modules",
    "target_parameters",
    "layers_to_transform",
    "layers_pattern",
}
# These have no lasting effect, or are read separately.
_IGNORED_KEYS = {
    "task_type",
    "auto_mapping",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "lora_dropout",
    "eva_config",
    "qalora_group_size",
    "ensure_weight_tying",
    "trainable_token_indices",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# Named by these halves, the experts' fused tensor gets twice the rank from peft. Each family knows one of the pairs.
_FUSED = "gate_up_proj"
_HALVES = (["w1", "w3"], ["gate_proj", "up_proj"])
_MERGE_IT = "Merge it into its base, and give the merged model as --recipe.model."


@dataclass(frozen=True)
class StartingAdapter:
    """A starting adapter says what the tensors of `init_from` mean, from their config or their run's fields."""

    shown: str
    rank: int
    alpha: float
    """With this alpha, plain LoRA of the same rank has the adapter's scale."""
    targets: list[str] | None
    layers: Mapping[str, tuple[str, float]]
    """Each adapted weight maps to the prefix of its adapter's tensor names and to the adapter's scale."""
    rows: Mapping[str, list[int]]
    """Each tensor of token rows maps to the ids of its tokens."""
    is_run: bool

    @staticmethod
    def find(origin: Origin, config: Any, tokenizer: Any) -> "StartingAdapter | None":
        """Return the adapter that `origin` holds, or None if it is not known to be one. `config` is the base's."""
        if origin.fields:
            return _from_run(origin, config, tokenizer) if origin.fields.get("lora_rank") else None
        file = origin.export_folder() / CONFIG_FILE
        if not file.is_file():
            return None
        try:
            return _from_export(origin.shown, json.loads(file.read_text()), config)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(
                f"The {CONFIG_FILE} of {origin.shown} cannot be applied to --recipe.model: {first_line(error)} "
                "Give the base model that the adapter was trained on."
            ) from None

    @property
    def token_ids(self) -> set[int]:
        return {token for ids in self.rows.values() for token in ids}

    def fit(self, adapted: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tensors under the names of `adapted`, and scaled so that they change the base as they did."""
        remaining = {name.replace(f".{lora.ADAPTER}.", "."): value for name, value in tensors.items()}
        ours = lora.adapters_of(adapted)
        paths = _module_paths(adapted)
        fitted = {}
        for weight, (prefix, scale) in self.layers.items():
            names = [f"{prefix}.lora_{half}.weight" for half in "AB"]
            if not all(name in remaining for name in names):
                continue
            if weight not in ours:
                raise UsageError(
                    f"{self.shown} adapts {weight}, and this run does not. Leave out --recipe.lora_targets."
                )
            layer = ours[weight]
            down, up = (whole(remaining.pop(name)).float() for name in names)
            down_fits = down.shape == layer.lora_A[lora.ADAPTER].weight.shape
            up_fits = up.shape == layer.lora_B[lora.ADAPTER].weight.shape
            if not (down_fits and up_fits):
                raise UsageError(
                    f"The adapter of {weight} in {self.shown} has another rank or size than this run's. Give the base "
                    f"model that it was trained on. If its ranks differ from layer to layer: {_MERGE_IT}"
                )
            fitted[f"{paths[layer]}.lora_A.{lora.ADAPTER}.weight"] = down
            fitted[f"{paths[layer]}.lora_B.{lora.ADAPTER}.weight"] = up * (scale / layer.scaling[lora.ADAPTER])
        for name in self.rows.keys() & remaining.keys():
            table = name.removesuffix(f".{ROWS_KEY}").removesuffix(".token_rows.weight")
            values = remaining.pop(name)
            fitted[f"{table}.token_rows.weight"] = self._with_rows(adapted.get_submodule(table), name, values)
        if remaining and not self.is_run:  # A run's other tensors are buffers, or weights that a subclass has unfrozen.
            raise UsageError(
                f"{self.shown} holds tensors that plain LoRA on this model has no place for: "
                f"{first_few(remaining, 3)}. {_MERGE_IT}"
            )
        return remaining | fitted

    def _with_rows(self, table: Any, name: str, values: Any) -> Tensor:
        rows = rows_of(table)
        ids = rows.ids.tolist() if rows else []
        if not rows or not set(self.rows[name]) <= set(ids):
            raise UsageError(f"{self.shown} trains the rows of other tokens too. Leave out --recipe.lora_tokens.")
        places = torch.tensor([ids.index(token) for token in self.rows[name]])
        return rows.weight.detach().cpu().index_copy(0, places, whole(values).float())


def _from_run(origin: Origin, config: Any, tokenizer: Any) -> StartingAdapter:
    fields = origin.fields
    rank = fields["lora_rank"]
    alpha = fields.get("lora_alpha")
    targets = fields.get("lora_targets")
    vocabulary = tokenizer.get_vocab()
    tokens = fields.get("lora_tokens") or []
    if lacking := [token for token in tokens if token not in vocabulary]:
        raise UsageError(
            f"{origin.shown} has trained the token {lacking[0]}, which this run lacks. Give it the same "
            "--recipe.model and --recipe.chat_template."
        )
    adapted = _with_adapters(config, rank, alpha=alpha, targets=targets)
    ids = sorted({vocabulary[token] for token in tokens})
    rows = {f"{name}.token_rows.weight": ids for name in _table_names(adapted) if ids}
    return StartingAdapter(origin.shown, rank, alpha or 2 * rank, targets, _layers(adapted), rows, is_run=True)


def _from_export(shown: str, saved: dict[str, Any], config: Any) -> StartingAdapter:
    peft = require("peft", "lora")
    plain = peft.LoraConfig().to_dict()
    for key in sorted(plain.keys() - _SUPPORTED_KEYS - _IGNORED_KEYS):
        usual = _INITS_THAT_KEEP_THE_BASE if key == "init_lora_weights" else (plain[key],)
        if saved.get(key) and saved[key] not in usual:
            raise UsageError(f"{shown} has {key} {saved[key]} in its {CONFIG_FILE}, and is not plain LoRA. {_MERGE_IT}")
    saved_config = peft.LoraConfig(**{key: saved[key] for key in saved.keys() & _SUPPORTED_KEYS})
    model = lora.skeleton(config)
    with torch.device("meta"):
        adapted = peft.get_peft_model(model, saved_config)
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    if set(tables) & set(lora.adapters_of(model).values()):
        raise UsageError(f"{shown} adapts a token table, which this recipe's LoRA cannot. {_MERGE_IT}")

    names = _table_names(adapted)
    indices = saved.get("trainable_token_indices") or {}
    if not isinstance(indices, dict):  # A plain list is for the input table.
        indices = {names[0]: indices}
    rows = {f"{name}.{ROWS_KEY}": ids for name in names for end, ids in indices.items() if name.endswith(end)}
    targets = _targets_for(_ranks(adapted), config, saved_config.r)
    alpha = saved_config.lora_alpha * (math.sqrt(saved_config.r) if saved_config.use_rslora else 1)
    return StartingAdapter(shown, saved_config.r, alpha, targets, _layers(adapted), rows, is_run=False)


def _with_adapters(config: Any, rank: int, **options: Any) -> Any:
    with torch.device("meta"):
        return lora.add_lora(lora.skeleton(config), rank, **options)


def _module_paths(adapted: Any) -> dict[Any, str]:
    return {module: name for name, module in adapted.named_modules()}


def _layers(adapted: Any) -> dict[str, tuple[str, float]]:
    paths = _module_paths(adapted)
    return {name: (paths[layer], layer.scaling[lora.ADAPTER]) for name, layer in lora.adapters_of(adapted).items()}


def _ranks(adapted: Any) -> dict[str, int]:
    return {name: layer.r[lora.ADAPTER] for name, layer in lora.adapters_of(adapted).items()}


def _table_names(adapted: Any) -> list[str]:
    paths = _module_paths(adapted)
    return [paths[table] for table in tables_of(adapted.get_base_model())]


def _targets_for(ranks: dict[str, int], config: Any, rank: int) -> list[str] | None:
    """Return LoRA targets under which the weights get these `ranks`, or None if the usual targets do that."""
    usual = _ranks(_with_adapters(config, rank))
    if ranks == usual:
        return None
    targets = _short_targets(set(ranks), set(usual))
    if any(name.endswith(f".{_FUSED}") and own == 2 * rank for name, own in ranks.items()):
        others = [target for target in targets if not target.endswith(_FUSED)]
        for halves in _HALVES:
            by_halves = sorted({*others, *halves})
            with suppress(UsageError):
                if ranks.items() <= _ranks(_with_adapters(config, rank, targets=by_halves)).items():
                    return by_halves
    return targets


def _short_targets(weights: set[str], usual: set[str]) -> list[str]:
    """Return LoRA targets for `weights`: the last part of each name, unless that also matches another usual layer."""
    others = {name.removesuffix(".weight") for name in usual - weights}
    ambiguous = {name.rpartition(".")[2] for name in others}
    targets = set()
    for weight in weights:
        name = weight.removesuffix(".weight")
        last = name.rpartition(".")[2]
        targets.add(name if last in ambiguous else last)
    return sorted(targets)

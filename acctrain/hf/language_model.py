"""What the recipes that train a language model have in common: its template, LoRA, its types and its export."""

import datetime
import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, cast, get_args

import torch
from torch import nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from acctrain import Data, UsageError
from acctrain.errors import Refusal, first_few
from acctrain.files import Table
from acctrain.recipe import Origin
from acctrain.hf.loading import fp32_for_evaluation, is_quantized, quietly
from acctrain.hf.stored import source_of, store_narrow
from acctrain.hf.lora import adapters as lora
from acctrain.hf.lora import nf4
from acctrain.hf.lora.adapter_files import CONFIG_FILE, save_adapter
from acctrain.recipes.text.base import TextRecipe
from acctrain.hf.chat.template import PLAIN_TEMPLATE, Chat, Template, read_template, stop_ids
from acctrain.files.roles.columns import BESIDES, Columns, texts_within
from acctrain.hf.exporting.exported import Export
from acctrain.hf.packing.families import packs_for_generating
from acctrain.hf.lora.frozen import FrozenType, hold_frozen, narrowed
from acctrain.hf.chat.markers import (
    NewRows,
    add_markers,
    added_tokens_in,
    fitted_tables,
    grow_tables,
    has_learnt_as_text,
    missing_markers,
)
from acctrain.hf.text_model import load_for_training
from acctrain.hf.lora.starting_adapter import StartingAdapter
from acctrain.hf.packing.token_cap import longest_example, token_cap
from acctrain.hf.lora.token_rows import add_token_rows, untrained

log = logging.getLogger(__name__)

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXPORT_TYPES = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_LORA_FIELDS = ("lora_alpha", "lora_dropout", "lora_targets", "lora_tokens")


@dataclass(kw_only=True)
class LanguageModelRecipe(TextRecipe):
    """The base of `causal-lm` and `preference`."""

    model: str = _DEFAULT_MODEL
    """A Hugging Face model's name, or a folder."""
    context_column: str | int | None = None
    """The column with what the prompt is about, which follows it in the user's turn. none leaves a usual one out."""
    system_column: str | int | None = None
    """The column with the system prompt."""
    history_column: str | int | None = None
    """The column with the turns before the prompt, as messages or as pairs."""
    tools_column: str | int | None = None
    """The column with the tools' JSON schemas."""
    chat_template: str | None = None
    """A template in place of the model's: a Jinja file, a model that has one, or the template itself."""
    add_tokens: bool = True
    """Whether the markers of chat_template, such as <|im_end|>, are added to a tokenizer that lacks them."""
    control_tokens: bool | None = None
    """Whether text that spells a control token, such as <|im_end|>, is that token. In a conversation it is not."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank, such as 16, and freeze the model. 0 trains every weight."""
    lora_alpha: float | None = None
    """The adapters' change is scaled by alpha over the rank. Unset, twice the rank, or that of --init-from's."""
    lora_dropout: float = 0.0
    """The dropout rate of the adapters' inputs."""
    lora_targets: list[str] | None = None
    """The layers to adapt, such as q_proj,v_proj. Unset, the blocks' linear layers and the experts."""
    lora_tokens: list[str] | None = None
    """The tokens whose embeddings and output rows LoRA trains. Unset, the data's markers that were never trained."""
    merge_lora: bool = True
    """Whether the export is the model with the adapters merged in, or the adapters alone."""
    frozen_dtype: Literal["auto", "fp32", "bf16", "nf4"] = "auto"
    """How LoRA holds the frozen weights: auto (as in the model's files), fp32, bf16, or nf4 (4 bits)."""
    export_dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The exported weights' type: auto (for each, the narrowest that is exact), fp32, bf16 or fp16."""
    activation_checkpointing: bool | None = None
    """Recompute each block in the backward pass: less memory for a third more time. Unset, if an example needs it."""
    date: str | None = None
    """What a chat template takes for today, such as 2026-03-01. Unset, the day on which the run began."""

    _USUAL_LENGTH = 1024
    _USUAL_HELD_OUT = 100
    _USUAL_CAP = 512  # tokens in a pass
    _DEFAULT_MODELS = _DEFAULT_MODEL, "Qwen/Qwen2.5-0.5B-Instruct"
    _KEPT_FIELDS: ClassVar[tuple[str, ...]] = (
        *TextRecipe._KEPT_FIELDS,
        *_LORA_FIELDS,
        *("frozen_dtype", "add_tokens", "activation_checkpointing", "date"),
    )
    _export = Export()
    _new_rows = NewRows()
    _origin = cast("Origin | None", None)  # Annotated, it would be a field.
    _has_added_tokens = False  # in the run that this job resumes, if its template needed any
    _inherited_rows = frozenset[int]()  # those that the adapter of `init_from` has trained

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank < 0:
            raise UsageError(f"--recipe.lora_rank is {self.lora_rank}. Give a rank such as 16, or 0 for no LoRA.")
        for name, known in (("frozen_dtype", get_args(FrozenType)), ("export_dtype", _EXPORT_TYPES)):
            if getattr(self, name) not in known:
                raise UsageError(f"--recipe.{name} is {getattr(self, name)!r}. Give one of {', '.join(known)}.")
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise UsageError(f"--recipe.lora_alpha is {self.lora_alpha}. Give a number above 0, such as the rank.")
        if not 0 <= self.lora_dropout < 1:
            raise UsageError(f"--recipe.lora_dropout is {self.lora_dropout}. Give a rate from 0 to under 1.")
        for_lora = [name for name in _LORA_FIELDS if getattr(self, name)]
        for_lora += ["frozen_dtype"] if self.frozen_dtype not in ("auto", "fp32") else []
        if for_lora and not self.lora_rank:
            raise UsageError(
                f"--recipe.{for_lora[0]} is for LoRA. Give --recipe.lora_rank, such as 16, or leave it out."
            )
        if self.export_dtype not in ("auto", "fp32") and self.lora_rank and not self.merge_lora:
            raise UsageError("Adapters are exported in fp32. Leave out --recipe.export_dtype, or merge them.")
        try:
            self.date = self.date and datetime.date.fromisoformat(str(self.date)).isoformat()
        except ValueError:
            raise UsageError(f"--recipe.date is {self.date!r}. Give a day such as 2026-03-01.") from None

    def before_resume(self, began_with: Mapping[str, Any]) -> None:
        super().before_resume(began_with)
        self._has_added_tokens = bool(began_with.get("add_tokens"))
        usual_alpha = 2 * self.lora_rank
        then = {"lora_alpha": began_with.get("lora_alpha") or usual_alpha, "lora_tokens": began_with.get("lora_tokens")}
        for name, old in then.items():  # With another value the saved tensors would still fit, and mean something else.
            if old and (new := getattr(self, name)) and new != old:
                raise Refusal(
                    f"--recipe.{name} has changed since the checkpoint ({old} then, {new} now). Change it back, or "
                    "give this run as --init-from to a new one."
                )

    def before_init_from(self, origin: Origin) -> None:
        super().before_init_from(origin)
        if self.frozen_dtype == "auto" and origin.fields.get("frozen_dtype") == "fp32":
            self.frozen_dtype = "fp32"
        self._origin = origin

    def build_data(self) -> Data:
        if self.frozen_dtype == "nf4":  # No sooner: importing it starts CUDA, and notebook_launcher then refuses.
            nf4.functional()
        data = super().build_data()
        if self._origin:
            self._follow_adapter(self._origin)
        return data

    def _follow_adapter(self, origin: Origin) -> None:
        """Give this run's adapters the shape of those that it starts from, if it starts from any."""
        if not (adapter := StartingAdapter.find(origin, self._config, self._tokenizer)):
            return
        if adapter.rank != self.lora_rank:
            raise UsageError(
                f"{origin.shown} holds LoRA adapters of rank {adapter.rank}. Give --recipe.lora_rank {adapter.rank}, "
                "or give a model that has them merged in as --recipe.model."
            )
        if max(adapter.token_ids, default=0) >= len(self._tokenizer):
            raise UsageError(
                f"{origin.shown} has trained tokens that this run lacks. Give it the same --recipe.model and "
                "--recipe.chat_template."
            )
        if self.lora_alpha is None and adapter.alpha != 2 * adapter.rank:
            self.lora_alpha = adapter.alpha
        self.lora_targets = self.lora_targets or adapter.targets
        self._inherited_rows = frozenset(adapter.token_ids)

    def fit_initial_weights(self, model: nn.Module, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        if adapter := StartingAdapter.find(origin, self._config, self._tokenizer):
            return adapter.fit(model, tensors)
        if self.lora_rank and any(".lora_A." in name for name in tensors):
            raise UsageError(
                f"{origin.shown} holds adapters, but nothing says their alpha. Give --init-from a folder that has them "
                f"beside their {CONFIG_FILE}."
            )
        tensors = super().fit_initial_weights(model, tensors, origin)
        return tensors | fitted_tables(self._stock(model), tensors, self._new_rows, origin.shown)

    def _stored_model(self) -> nn.Module:
        model = self._load_model()
        if self._new_rows.size > len(model.get_input_embeddings().weight):
            if self._exports_adapter:
                raise UsageError(
                    f"This run has added tokens to {self.model}, so its adapters do not fit that model. "
                    "Leave out --recipe.merge_lora false."
                )
            grow_tables(model, self._new_rows)
        named = model.named_parameters(remove_duplicate=False)
        sources = {name: source for name, weight in named if (source := source_of(weight))}
        dequantizes = bool(_quantization(model) and self.lora_rank and self.merge_lora)
        self._export = Export({name: source.dtype for name, source in sources.items()}, dequantizes=dequantizes)
        if dequantizes and _quantization(model) != "bitsandbytes":
            raise UsageError(
                f"Adapters cannot be merged into the quantized weights of {self.model}. "
                "Give --recipe.merge_lora false, or the unquantized model."
            )
        if not self.lora_rank:
            return model
        adapted = self._with_adapters(model)
        if self._exports_adapter:
            self._export = self._export.onto(sources, model)
        return adapted

    def _load_model(self) -> Any:
        lazily, packed = not is_quantized(self._config), packs_for_generating(self._config)
        if not lazily and self.frozen_dtype not in ("auto", "fp32"):
            raise UsageError(f"{self.model} is quantized already. Leave out --recipe.frozen_dtype.")
        if not lazily and self.export_dtype != "auto" and not self.lora_rank:
            raise UsageError(f"{self.model} is quantized already. Leave out --recipe.export_dtype.")
        model = load_for_training(AutoModelForCausalLM, self.model, packed=packed, lazily=lazily)
        if not lazily and _quantization(model) in (None, "bitsandbytes"):
            store_narrow(model)  # transformers leaves a quantized model's other weights in the files' types.
        ends = stop_ids(model, self._tokenizer, Chat(self._tokenizer) if self._is_chat else None)
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # transformers loads such settings, but would refuse to save them after the training
            log.warning(
                "The generation settings of %s contradict each other, so the export gets plain ones.", self.model
            )
            model.generation_config = GenerationConfig.from_model_config(model.config)
        model.generation_config.eos_token_id = ends
        if self.activation_checkpointing or (self._recomputes and model.supports_gradient_checkpointing):
            # Newer releases of transformers have renamed it, and warn about the old name.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        return model

    def _with_adapters(self, model: Any) -> Any:
        if self.frozen_dtype == "nf4" and self._config.model_type == "rwkv":
            raise UsageError(
                "RWKV rescales its weights in place, so they cannot be nf4. Leave --recipe.frozen_dtype out."
            )
        options = lora.Options(self.lora_rank, self.lora_alpha, self.lora_dropout, self.lora_targets)
        adapted = lora.add_adapters(model, options)
        if ids := self._rows_to_train(model):
            add_token_rows(model, ids, torch.bfloat16 if self.frozen_dtype == "bf16" else None)
        hold_frozen(model, self.frozen_dtype)
        return adapted

    def _rows_to_train(self, model: Any) -> list[int]:
        """Return the ids of `lora_tokens`. If that is unset, choose them, and set it so that the run keeps them."""
        tokenizer = self._tokenizer
        if self.lora_tokens is not None:
            vocabulary = tokenizer.get_vocab()
            if unknown := [token for token in self.lora_tokens if token not in vocabulary]:
                raise UsageError(f"--recipe.lora_tokens names {unknown[0]!r}, which is not a token of {self.model}.")
            return sorted({vocabulary[token] for token in self.lora_tokens})
        used = added_tokens_in(self._train, tokenizer)
        ids = sorted({*untrained(model, used), *self._new_rows.ids.intersection(used), *self._inherited_rows})
        if ids:
            self.lora_tokens = tokenizer.convert_ids_to_tokens(ids)
            log.info("LoRA also trains the token rows of %s.", first_few(self.lora_tokens, 5))
        return ids

    def _stock(self, model: Any) -> Any:
        """Return the model as transformers has it, without peft's wrapper."""
        return model.get_base_model() if self.lora_rank else model

    @contextmanager
    def _computing(self, model: Any, batch: dict[str, Any], *, training: bool, rounded: bool = True) -> Iterator[None]:
        """Let a pass that is not for `training` compute in fp32, with the weights that the export will have.

        Unless `rounded`, they are not rounded to `export_dtype`.
        """
        export = self._rounded_export if rounded else self._export
        weights = nullcontext() if training else export.evaluating(self._stock(model))
        with fp32_for_evaluation(batch["starts"].device, training=training), weights:
            yield

    def checkpoints_frozen_weights(self) -> bool:
        return not self.lora_rank

    def export(self, model: Any, path: Path) -> None:
        with quietly():
            if self._exports_adapter:
                save_adapter(model, self.model, path)
            else:
                self._rounded_export.write(self._stock(model), path)
        self._export_tokenizer(path, self._exported_facts())

    @property
    def _rounded_export(self) -> Export:
        return self._export if self._exports_adapter else replace(self._export, dtype=_EXPORT_TYPES[self.export_dtype])

    @property
    def _exports_adapter(self) -> bool:
        return bool(self.lora_rank) and not self.merge_lora

    def _exported_facts(self) -> dict[str, Any]:
        return {
            "control_tokens": self.control_tokens,
            "left_out": self._left_out(),
            "always_filled": self._always_filled,
        }

    def narrowed_parameters(self, model: nn.Module) -> set[nn.Parameter]:
        return narrowed(model)

    def memory_savers(self) -> list[dict[str, Any]]:
        steps: list[dict[str, Any]] = [{"activation_checkpointing": True}, {"lora_rank": self.lora_rank or 16}]
        return steps if is_quantized(self._config) else [*steps, {"frozen_dtype": "bf16"}, {"frozen_dtype": "nf4"}]

    def _left_out(self) -> list[str]:
        return [role for role in BESIDES if getattr(self, f"{role}_column") is not None and role not in self._columns]

    def _reading_options(self) -> list[Any]:
        return [self.control_tokens]

    @property
    def _is_chat(self) -> bool:
        """Whether the examples go through a chat template."""
        raise NotImplementedError

    @property
    def _given_template(self) -> str | None:
        return self.chat_template

    def _load_preprocessor(self, files: list[tuple[Table, Columns]]) -> tuple[list[Any], list[Any]]:
        options, code = super()._load_preprocessor(files)
        if self.date is None and self._is_chat and "strftime_now" in str(self._tokenizer.chat_template):
            self.date = datetime.datetime.now(datetime.UTC).date().isoformat()  # The run keeps it.
        table, columns = files[0]
        besides = [role for role in BESIDES if role in columns]
        self._always_filled = [
            role for role in besides if all(texts_within(columns[role].value(row)) for row in table.sample)
        ]
        return options, [*code, self.date]

    def _default_model(self, files: list[tuple[Table, Columns]]) -> str:
        """Its tokenizer spells every script, and the multilingual models are several times its size."""
        return _DEFAULT_MODEL

    def _may_recompute(self) -> bool:
        return self.activation_checkpointing is not False

    def _prepare(self) -> list[Any]:
        room = longest_example(self._config, checkpointed=False, sharers=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        longest = int(self._train.records.lengths[self._train.rows].max())
        self._recomputes = bool(self.activation_checkpointing)
        if self.activation_checkpointing is None and longest > max(room, self._USUAL_LENGTH):
            log.info("Activations are recomputed, so that the longest example, of %d tokens, fits in memory.", longest)
            self._recomputes = True
        return []

    def _load_tokenizer(self) -> None:
        super()._load_tokenizer()
        # transformers would load an encoder here too, and it would see each token that it is to predict.
        encoder = type(self._config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self._config, "is_decoder", False)
        if encoder or self._tokenizer.eos_token is None:
            raise UsageError(f"{self.model} is not a causal language model. Choose one such as {_DEFAULT_MODEL}.")
        if self._given_template is not None:
            self._use_template(read_template(self._given_template))
        if self._tokenizer.chat_template is None and self._is_chat:
            self._tokenizer.chat_template = PLAIN_TEMPLATE

    def _use_template(self, template: Template) -> None:
        own, self._tokenizer.chat_template = self._tokenizer.chat_template, template.text
        markers = missing_markers(self._tokenizer, template, own) if self.add_tokens and self._is_chat else []
        if not markers:
            return
        names = first_few((marker.content for marker in markers), 5)
        if self._origin and has_learnt_as_text(self._origin, markers):
            log.info("%s has learnt %s as text, so they stay text.", self._origin.shown, names)
            self.add_tokens = False
            return
        has_room = len(self._tokenizer) + len(markers) <= self._config.get_text_config().vocab_size
        if self._exports_adapter and not has_room and not self._has_added_tokens:
            log.info("%s has no spare rows, and an adapter alone cannot add any. So %s stay text.", self.model, names)
            self.add_tokens = False
            return
        log.info("Adding the template's markers as tokens: %s.", names)
        self._new_rows = add_markers(self._tokenizer, markers)

    def _max_tokens(self) -> int:
        checkpointed, trains_all = self._recomputes, not self.lora_rank
        options = {"checkpointed": checkpointed, "trains_all": trains_all}
        return token_cap(self._config, usual=self._USUAL_CAP, state_bytes=self._state_bytes, **options)

    def _state_bytes(self) -> float:
        """Return about what the weights take, with the gradients and the optimizer's state of those that train."""
        is_narrow = self.frozen_dtype != "fp32" and getattr(self._config.dtype, "itemsize", 4) == 2
        held = 1 if self.frozen_dtype == "nf4" else 2 if is_narrow or self.frozen_dtype == "bf16" else 4
        return lora.skeleton(self._config).num_parameters() * (held + 0.5 if self.lora_rank else 20)


def _quantization(model: Any) -> str | None:
    """Return the method by which a loaded model is quantized. transformers dequantizes some as it loads them."""
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer.quantization_config.quant_method if quantizer else None

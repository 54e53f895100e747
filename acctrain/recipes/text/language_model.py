"""What the recipes that train a language model have in common: its template, LoRA, its types and its export."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from acctrain import UsageError
from acctrain.recipes.common.models import is_quantized, quietly
from acctrain.recipes.common.saving import Pending, save_model
from acctrain.recipes.common.stored import source_of
from acctrain.recipes.text import lora, nf4
from acctrain.recipes.text.base import TextRecipe
from acctrain.recipes.text.chat import PLAIN_TEMPLATE, Chat, read_template, stop_ids
from acctrain.recipes.text.columns import BESIDES
from acctrain.recipes.text.families import packs_for_generating
from acctrain.recipes.text.frozen import FrozenType, hold_frozen, narrowed
from acctrain.recipes.text.models import load_for_training
from acctrain.recipes.text.token_cap import token_cap

log = logging.getLogger(__name__)

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXPORT_TYPES = {"auto": None, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    control_tokens: bool | None = None
    """Whether text that spells a control token, such as <|im_end|>, is that token. In a conversation it is not."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank, such as 16, and freeze the model. 0 trains every weight."""
    merge_lora: bool = True
    """Whether the export is the model with the adapters merged in, or the adapters alone."""
    frozen_dtype: Literal["auto", "fp32", "bf16", "nf4"] = "auto"
    """How LoRA holds the frozen weights: auto (as in the model's files), fp32, bf16, or nf4 (4 bits)."""
    export_dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The exported weights' type: auto (as they are held, and nf4 as in the model's files), fp32, bf16 or fp16."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: less memory for about a third more time."""

    _USUAL_LENGTH = 1024
    _USUAL_HELD_OUT = 100
    _USUAL_CAP = 512  # tokens in a pass
    _keeps_fp32 = False  # a run keeps the type that it began with

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank < 0:
            raise UsageError(f"--recipe.lora_rank is {self.lora_rank}. Give a rank such as 16, or 0 for no LoRA.")
        for name, known in (("frozen_dtype", get_args(FrozenType)), ("export_dtype", _EXPORT_TYPES)):
            if getattr(self, name) not in known:
                raise UsageError(f"--recipe.{name} is {getattr(self, name)!r}. Give one of {', '.join(known)}.")
        if self.frozen_dtype not in ("auto", "fp32") and not self.lora_rank:
            raise UsageError("--recipe.frozen_dtype is for LoRA. Give --recipe.lora_rank, such as 16, or leave it out.")
        if self.export_dtype not in ("auto", "fp32") and self.lora_rank and not self.merge_lora:
            raise UsageError("Adapters are exported in fp32. Leave out --recipe.export_dtype, or merge them.")
        if self.frozen_dtype == "nf4":
            nf4.functional()

    def _stored_model(self) -> nn.Module:
        lazily, packed = not is_quantized(self._config), packs_for_generating(self._config)
        if not lazily and (self.frozen_dtype, self.export_dtype) != ("auto", "auto"):
            raise UsageError(f"{self.model} is quantized already. Leave out --recipe.frozen_dtype and export_dtype.")
        model = load_for_training(AutoModelForCausalLM, self.model, packed=packed, lazily=lazily)
        named = model.named_parameters(remove_duplicate=False)
        self._file_types = {name: source.dtype for name, weight in named if (source := source_of(weight))}
        ends = stop_ids(model, self._tokenizer, Chat(self._tokenizer) if self._is_chat else None)
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # transformers loads such settings, but would refuse to save them after the training
            log.warning(
                "The generation settings of %s contradict each other, so the export gets plain ones.", self.model
            )
            model.generation_config = GenerationConfig.from_model_config(model.config)
        model.generation_config.eos_token_id = ends
        if self.activation_checkpointing:
            # Newer releases of transformers have renamed it, and warn about the old name.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        if not self.lora_rank:
            return model
        if self._frozen_type == "nf4" and self._config.model_type == "rwkv":
            raise UsageError(
                "RWKV rescales its weights in place, so they cannot be nf4. Leave --recipe.frozen_dtype out."
            )
        adapted = lora.add_adapters(model, self.lora_rank)
        hold_frozen(model, self._frozen_type)
        return adapted

    def _stock(self, model: Any) -> Any:
        """The model as transformers has it, without peft's wrapper."""
        return model.get_base_model() if self.lora_rank else model

    def checkpoints_frozen_weights(self) -> bool:
        return not self.lora_rank

    def export(self, model: Any, path: Path) -> None:
        with quietly():
            if self.lora_rank and not self.merge_lora:
                model.save_pretrained(path, save_embedding_layers=False)
                (path / "README.md").unlink(missing_ok=True)  # peft's blank form, in the model card's place.
            elif self.lora_rank and is_quantized(self._config):
                lora.merged(model, self.model).save_pretrained(path)
            elif self.lora_rank:
                base = model.get_base_model()
                save_model(base, lora.merged_tensors(base, self._export_type), path)
            else:
                tensors = {name: Pending.of(tensor) for name, tensor in model.state_dict().items()}
                for name, _ in model.named_parameters(remove_duplicate=False) if self.export_dtype != "auto" else ():
                    tensors[name] = tensors[name]._replace(dtype=self._export_type(name))
                save_model(model, tensors, path)
        self._export_tokenizer(path, self._exported_facts())

    def _exported_facts(self) -> dict[str, Any]:
        return {"control_tokens": self.control_tokens, "left_out": self._left_out()}

    @property
    def _frozen_type(self) -> FrozenType:
        return "fp32" if self.frozen_dtype == "auto" and self._keeps_fp32 else self.frozen_dtype

    def _export_type(self, name: str) -> torch.dtype:
        asked = _EXPORT_TYPES[self.export_dtype] or _EXPORT_TYPES.get(self._frozen_type)
        return asked or getattr(self, "_file_types", {}).get(name, torch.float32)

    def _carry_on_holding(self, frozen_types: list[str] | None) -> None:
        self._keeps_fp32 = frozen_types is not None and set(frozen_types) <= {"float32"}

    def _narrowed(self, model: nn.Module) -> set[nn.Parameter]:
        return narrowed(model)

    def _leaner_settings(self) -> list[dict[str, Any]]:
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

    def _load_tokenizer(self) -> None:
        super()._load_tokenizer()
        # transformers would load an encoder here too, and it would see each token that it is to predict.
        encoder = type(self._config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(self._config, "is_decoder", False)
        if encoder or self._tokenizer.eos_token is None:
            raise UsageError(f"{self.model} is not a causal language model. Choose one such as {_DEFAULT_MODEL}.")
        if self._given_template is not None:
            self._tokenizer.chat_template = read_template(self._given_template)
        if self._tokenizer.chat_template is None and self._is_chat:
            self._tokenizer.chat_template = PLAIN_TEMPLATE

    def _max_tokens(self) -> int:
        checkpointed, trains_all = self.activation_checkpointing, not self.lora_rank
        return token_cap(self._config, usual=self._USUAL_CAP, checkpointed=checkpointed, trains_all=trains_all)

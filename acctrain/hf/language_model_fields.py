"""Define the flags of a recipe that fine-tunes a language model."""

import datetime
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from acctrain.errors import Refusal, UsageError
from acctrain.files.roles.columns import BESIDES

FrozenType = Literal["auto", "fp32", "bf16", "nf4"]

_LORA_FIELDS = ("lora_alpha", "lora_dropout", "lora_targets", "lora_tokens")


@dataclass(kw_only=True)
class LanguageModelFields:
    """These fields say how conversations are read, and how a language model is adapted and exported."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model's name, or a folder."""
    max_length: int | None = None
    """The most tokens in an example. Unset, as many as the model and the memory take."""
    long_texts: Literal["fit", "cut"] = "fit"
    """fit keeps as much of a long text as it can, and each answer whole. cut keeps the first 1,024 tokens."""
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
    lora_dropout: float | None = None
    """The dropout rate of the adapters' inputs. Unset, 0, or that of the run that is resumed."""
    lora_targets: list[str] | None = None
    """The layers to adapt, such as q_proj,v_proj. Unset, the blocks' linear layers and the experts."""
    lora_tokens: list[str] | None = None
    """The tokens whose embeddings and output rows LoRA trains. Unset, the data's markers that were never trained."""
    merge_lora: bool = True
    """Whether the export is the model with the adapters merged in, or the adapters alone."""
    frozen_dtype: FrozenType = "auto"
    """How LoRA holds the frozen weights: auto (as in the model's files), fp32, bf16, or nf4 (4 bits)."""
    export_dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The exported weights' type: auto (for each, the narrowest that is exact), fp32, bf16 or fp16."""
    activation_checkpointing: bool | None = None
    """Recompute each block in the backward pass: less memory for a third more time. Unset, if an example needs it."""
    date: str | None = None
    """What a chat template takes for today, such as 2026-03-01. Unset, the day on which the run began."""

    extra_roles: ClassVar[tuple[str, ...]] = tuple(BESIDES)
    """These roles may add to a conversation, and each has a field `ROLE_column` above."""
    kept_fields: ClassVar[tuple[str, ...]] = (
        *("max_length", "long_texts", "add_tokens", "date"),
        *(*_LORA_FIELDS, "frozen_dtype", "activation_checkpointing"),
    )

    def check_fields(self) -> None:
        """Refuse values that make no sense, alone or together."""
        if self.lora_rank < 0:
            raise UsageError(f"--recipe.lora_rank is {self.lora_rank}. Give a rank such as 16, or 0 for no LoRA.")
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise UsageError(f"--recipe.lora_alpha is {self.lora_alpha}. Give a number above 0, such as the rank.")
        if self.lora_dropout is not None and not 0 <= self.lora_dropout < 1:
            raise UsageError(f"--recipe.lora_dropout is {self.lora_dropout}. Give a rate from 0 to under 1.")
        for_lora = [name for name in _LORA_FIELDS if getattr(self, name)]
        if self.frozen_dtype not in ("auto", "fp32"):
            for_lora.append("frozen_dtype")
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

    def refuse_changed_adapters(self, began_with: Mapping[str, Any]) -> None:
        """Refuse to resume with a value under which the saved tensors would still fit, and mean something else."""
        then = {
            "lora_alpha": began_with.get("lora_alpha") or 2 * self.lora_rank,
            "lora_tokens": began_with.get("lora_tokens"),
        }
        for name, old in then.items():
            new = getattr(self, name)
            if old and new and new != old:
                raise Refusal(
                    f"--recipe.{name} has changed since the checkpoint ({old} then, {new} now). Change it back, or "
                    "give this run as --init-from to a new one."
                )

    @property
    def exports_adapter(self) -> bool:
        return bool(self.lora_rank) and not self.merge_lora

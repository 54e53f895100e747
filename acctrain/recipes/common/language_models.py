"""These are the steps that the recipes for language models share: reading, and then the model and its exports."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import nn
from transformers import AutoModelForCausalLM

from acctrain import Origin
from acctrain.files import Encoder, Request, Table
from acctrain.hf import BaseFiles, LanguageModel, LanguageModelExports, LanguageModelFields, load_export
from acctrain.recipes.base import FileRecipe, Reading
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.default_models import Candidate, DefaultModels
from acctrain.recipes.common.sources import Sources
from acctrain.recipes.common.text import (
    Tokenized,
    check_unused_columns,
    describe_lengths,
    export_facts,
    open_text_model,
    tokenize,
)

USUAL_HELD_OUT = 100

_USUAL_LENGTH = 1024
_LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LANGUAGE_MODELS = DefaultModels(
    LanguageModelFields.model,
    "Qwen/Qwen2.5-0.5B-Instruct",
    (Candidate(LanguageModelFields.model, 135e6, cost=860e6), Candidate(_LARGER, 362e6, cost=3200e6, updates=50)),
)


@dataclass(frozen=True, kw_only=True)
class LanguageModelReading(Reading):
    """This is the reading of a recipe that fine-tunes a language model."""

    language_model: LanguageModel
    facts: dict[str, Any]
    """The export notes these for `predict`."""


def goes_without_template(recipe: FileRecipe[Any], chat_template: str | None) -> bool:
    """Return whether texts are taken as they are: by `chat_template` none, or as the scored model was trained."""
    if recipe.scored:
        return not recipe.scored.facts["chat"]
    return chat_template is not None and str(chat_template).lower() == "none"


def open_language_model(
    sources: Sources, fields: LanguageModelFields, *, is_chat: bool, template: str | None, fits_length: bool = True
) -> LanguageModel:
    """Return the model with its tokenizer and its template. With `fits_length`, an unset `max_length` is chosen."""
    recipe = sources.recipe
    check_unused_columns(sources, _left_out(sources))
    recipe.choose_model()  # The usual model spells every script, and the multilingual one is much larger.
    text = open_text_model(sources, "generation", fields.max_length, _USUAL_LENGTH)
    model = LanguageModel.open(
        text, fields, is_chat=is_chat, template=template, origin=recipe.origin, began_with=recipe.began_with
    )
    if fits_length and fields.max_length is None and fields.long_texts == "fit":
        text = text.with_longest_length(checkpointed=fields.activation_checkpointing is not False)
        fields.max_length = text.max_length
    return replace(model, text=text)


def tokenize_for_language_model(
    sources: Sources,
    model: LanguageModel,
    make_encoder: Callable[[LanguageModel, Table, Columns], Encoder],
    options: Collection[Any] = (),
    cache_key: Collection[Any] = (),
) -> Tokenized:
    fields = model.fields
    return tokenize(
        sources,
        model.text,
        partial(make_encoder, model),
        options=[fields.control_tokens, *options],
        cache_key=[fields.long_texts, fields.date, *cache_key],
    )


def language_model_facts(sources: Sources, model: LanguageModel) -> dict[str, Any]:
    """Return what `predict` needs to know of how the conversations were read."""
    table, columns = sources.train
    always_filled = [
        role
        for role in LanguageModelFields.extra_roles
        if role in columns and all(columns[role].all_texts(row) for row in table.sample)
    ]
    return {
        **export_facts(model.text, model.fields.long_texts),
        "control_tokens": model.fields.control_tokens,
        "left_out": _left_out(sources),
        "always_filled": always_filled,
    }


def _left_out(sources: Sources) -> list[str]:
    """Return the roles whose usual columns the user has turned off."""
    named = [role for role in LanguageModelFields.extra_roles if getattr(sources.recipe, f"{role}_column") is not None]
    return [role for role in named if role not in sources.train.columns]


R = TypeVar("R", bound=LanguageModelReading)

if TYPE_CHECKING:
    _Host = FileRecipe
else:
    _Host = Generic


class LanguageModelMixin(_Host[R]):
    """This mixin hands a file recipe's weights and exports over to its reading's language model."""

    export_formats = ("gguf", "adapter")
    default_models = replace(LANGUAGE_MODELS, candidates=(), inherited=(_LARGER,))

    @property
    def tokenizer(self) -> Any:
        return self.reading.language_model.text.tokenizer

    def describe(self) -> Mapping[str, Any]:
        lengths = describe_lengths(self.reading.examples.lengths, self.reading.language_model.text.max_length)
        return {**lengths, **super().describe()}

    def answered_examples(self, model: Any) -> Any:
        """Return a dataset of `Example`s with marked answers, on which another runtime is compared with the model."""
        raise NotImplementedError

    # The model

    def load_model(self) -> nn.Module:
        return self.reading.language_model.load_lazily()

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        return self.reading.language_model.fit_initial_weights(model, tensors, origin)

    def checkpoints_frozen_weights(self) -> bool:
        return not self.reading.language_model.fields.lora_rank

    def narrowed_parameters(self, model: Any) -> set[nn.Parameter]:
        return LanguageModel.narrowed_parameters(model)

    def sparse_embedding(self, model: Any) -> nn.Embedding | None:
        return self.reading.language_model.text.token_table(model)

    def memory_savers(self) -> list[dict[str, Any]]:
        return self.reading.language_model.memory_savers()

    # Exports

    def export(self, model: Any, path: Path) -> None:
        self.reading.language_model.save(model, path)
        self.finish_export(path, **self.reading.facts)

    def export_as(self, model: Any, path: Path, format: str, quantize: str | None) -> None:
        language_model = self.reading.language_model
        if format == "adapter":
            language_model.save_adapter(model, path)
            self.finish_export(path, **self.reading.facts)
        else:
            LanguageModelExports(language_model).save_gguf(model, path, quantize=quantize)
            BaseFiles.of(self.model, preprocessors=False).write(path)
            Request.write_facts(path, {"task": self.command_name, "format": format})

    def check_export(self, model: Any, path: Path, format: str, quantize: str | None) -> dict[str, tuple[float, float]]:
        exports = LanguageModelExports(self.reading.language_model)
        if format != "gguf":
            return super().check_export(model, path, format, quantize) if exports.has_room_for_a_copy() else {}
        with self.evaluation_context(model):
            return exports.check_gguf(model, path, self.answered_examples(model), quantize=quantize)

    def check_inputs(self, model: Any, path: Path) -> None:
        LanguageModelExports(self.reading.language_model).check_chat_files(model, path)

    def is_lossy(self, format: str, quantize: str | None) -> bool:
        """Return whether the run was scored on rounded weights, which an adapter on the base's own files lacks."""
        fields = self.reading.language_model.fields
        is_rounded = fields.frozen_dtype in ("bf16", "nf4") or fields.export_dtype in ("bf16", "fp16")
        return format == "adapter" and is_rounded and not fields.exports_adapter

    def load_export(self, path: Path) -> Any:
        """Load an export plainly. One that is to be compared with its run is in fp32, on the run's own base."""
        if self.scored:
            return load_export(AutoModelForCausalLM, path)
        return load_export(AutoModelForCausalLM, path, self.model, dtype="float32")

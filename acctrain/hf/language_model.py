"""Take a causal language model through fine-tuning: its template, its adapters, its types and its export."""

import datetime
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from acctrain.errors import UsageError, first_few
from acctrain.files.prepared.encoding import Encoder
from acctrain.files.prepared.splits import Split
from acctrain.files.roles.columns import Columns
from acctrain.files.table import Table
from acctrain.hf.chat.control import ControlTokens
from acctrain.hf.chat.documents import document_encoder
from acctrain.hf.chat.markers import (
    NewRows,
    add_markers,
    fitted_tables,
    grow_tables,
    has_learnt_as_text,
    missing_markers,
)
from acctrain.hf.chat.pair_texts import ChatReader, PlainReader
from acctrain.hf.chat.pairs import PairCollator, encode_pairs, padded_size
from acctrain.hf.chat.prompts import PromptEncoder
from acctrain.hf.chat.sequences import ChatEncoder
from acctrain.hf.chat.template import PLAIN_TEMPLATE, Chat, Template, read_template
from acctrain.hf.exporting.exported import Export, plan_export, save_model
from acctrain.hf.exporting.saving import in_model_layout
from acctrain.hf.generation.responder import Responder
from acctrain.hf.generation.scoring import evaluation_scores, sample_answers, sampled_places
from acctrain.hf.language_model_fields import LanguageModelFields
from acctrain.hf.language_model_weights import follow_adapter, load_base, state_bytes, with_adapters
from acctrain.hf.loading import is_quantized, quantization_of, quietly
from acctrain.hf.lora import adapters, nf4
from acctrain.hf.lora.adapter_files import CONFIG_FILE, save_adapter
from acctrain.hf.lora.frozen import narrowed
from acctrain.hf.lora.starting_adapter import StartingAdapter
from acctrain.hf.losses.passes import language_model_loss
from acctrain.hf.packing.token_cap import longest_example, token_cap
from acctrain.hf.stored import source_of
from acctrain.hf.text_model import TextModel
from acctrain.recipe import Origin
from acctrain.update.precision import DTYPES
from acctrain.weights import unwrap

logger = logging.getLogger(__name__)

_LONG_EXAMPLE = 1024  # tokens, up to which activations are never recomputed unasked
_RESPONDERS: WeakKeyDictionary[nn.Module, Responder] = WeakKeyDictionary()  # Probing a template takes a while.


@dataclass(frozen=True)
class LanguageModel:
    """A language model is opened before the data is read, is fitted to that data, and then loads its weights.

    Where it chooses the value of one of its `fields`, it sets that field, so that the run keeps it.
    """

    text: TextModel
    fields: LanguageModelFields
    is_chat: bool
    """The examples go through the chat template."""
    new_rows: NewRows = field(default_factory=NewRows)
    """These are the rows of the tokens that a borrowed template has added."""
    train: Split | None = None
    inherited_rows: frozenset[int] = frozenset()
    """The adapter that the run starts from has trained these tokens."""
    has_long_examples: bool = False
    """The longest example fits in memory only if activations are recomputed."""

    @staticmethod
    def open(
        text: TextModel,
        fields: LanguageModelFields,
        *,
        is_chat: bool,
        template: str | None = None,
        origin: Origin | None = None,
        began_with: Mapping[str, Any] | None = None,
    ) -> "LanguageModel":
        """Check that the model is causal, and give its tokenizer the chat template.

        `origin` is what `init_from` names, and `began_with` has the fields of the run that is resumed.
        """
        config = text.config
        tokenizer = text.tokenizer
        # transformers would load an encoder here too, and it would see each token that it is to predict.
        is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if is_encoder or tokenizer.eos_token is None:
            raise UsageError(
                f"{text.name} is not a causal language model. Choose one such as {LanguageModelFields.model}."
            )
        if began_with is not None:
            fields.refuse_changed_adapters(began_with)
        fields.lora_dropout = fields.lora_dropout or 0.0
        if origin and fields.frozen_dtype == "auto" and origin.fields.get("frozen_dtype") == "fp32":
            fields.frozen_dtype = "fp32"
        if fields.frozen_dtype == "nf4":  # No sooner: importing it starts CUDA, and notebook_launcher then refuses.
            nf4.functional()
        model = LanguageModel(text, fields, is_chat)
        if template is not None:
            has_added_tokens = bool(began_with and began_with.get("add_tokens"))
            model = replace(model, new_rows=model._use_template(read_template(template), origin, has_added_tokens))
        if tokenizer.chat_template is None and is_chat:
            tokenizer.chat_template = PLAIN_TEMPLATE
        if fields.date is None and is_chat and "strftime_now" in str(tokenizer.chat_template):
            fields.date = datetime.datetime.now(datetime.UTC).date().isoformat()
        return model

    # The data

    def encoder(self, table: Table, columns: Columns) -> Encoder:
        """Return the encoder of a table of conversations, of prompts and responses, or of plain text."""
        text = self.text
        fields = self.fields
        if "text" in columns:
            return document_encoder(
                table, columns, text.tokenizer, text.max_length, control_tokens=fields.control_tokens
            )
        encode = ChatEncoder(
            columns,
            Chat(text.tokenizer, fields.date),
            text.max_length,
            whole_answers=fields.long_texts == "fit",
            control_tokens=bool(fields.control_tokens),
        )
        return Encoder(encode)

    def pair_encoder(self, table: Table, columns: Columns) -> Encoder:
        """Return the encoder of a table of chosen and rejected answers. A `PairSplit` reads its records."""
        tokenizer = self.text.tokenizer
        reader: ChatReader | PlainReader
        if self.is_chat:
            reader = ChatReader(tokenizer, self.fields.control_tokens, self.fields.date)
        else:
            reader = PlainReader(tokenizer, self.fields.control_tokens)
        encode = partial(
            encode_pairs,
            columns=columns,
            reader=reader,
            max_length=self.text.max_length,
            whole_answers=self.fields.long_texts == "fit",
            end_id=tokenizer.eos_token_id,
        )
        return Encoder(encode)

    def prompt_encoder(self, table: Table, columns: Columns) -> Encoder:
        """Return the encoder of a table of prompts, which may have reference answers."""
        tokenizer = self.text.tokenizer
        chat = Chat(tokenizer, self.fields.date) if self.is_chat else None
        control = chat.control if chat else ControlTokens(tokenizer)
        max_length = self.text.max_length
        return Encoder(
            PromptEncoder(list(table.columns), columns, control, chat, max_length, self.fields.control_tokens)
        )

    def pair_batching(self) -> dict[str, Any]:
        """Return the arguments `collate`, `length` and `packed` of `Data`, for a `PairSplit`."""
        packed = self.text.packed
        collate = PairCollator(packed=packed, pad_id=self.text.tokenizer.pad_token_id)
        return {"collate": collate, "length": self.text.token_count if packed else padded_size, "packed": packed}

    def fitted_to(self, train: Split, origin: Origin | None = None, *, generated: int = 0) -> "LanguageModel":
        """Return the model for this training data, with the adapters' shape of the run that it starts from.

        Each example may grow by `generated` tokens.
        """
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        room = longest_example(self.text.config, checkpointed=False, sharers=sharers)
        longest = int(train.records.lengths[train.rows].max()) + generated
        is_long = self.fields.activation_checkpointing is None and longest > max(room, _LONG_EXAMPLE)
        if is_long:
            logger.info(
                "Activations are recomputed, so that the longest example, of %d tokens, fits in memory.", longest
            )
        inherited = follow_adapter(origin, self.text, self.fields) if origin else frozenset()
        return replace(self, train=train, inherited_rows=inherited, has_long_examples=is_long)

    @property
    def recomputes(self) -> bool:
        """Return whether each block is run again in the backward pass."""
        return bool(self.fields.activation_checkpointing) or self.has_long_examples

    @property
    def width(self) -> int:
        return getattr(self.text.config.get_text_config(), "hidden_size", 4096)

    def token_cap(self, on_cpu: int) -> int:
        """Return the most tokens for one forward pass. A GPU's cap follows what the weights leave of its memory."""
        return token_cap(
            self.text.config,
            usual=on_cpu,
            checkpointed=self.recomputes,
            trains_all=not self.fields.lora_rank,
            state_bytes=partial(state_bytes, self.text.config, self.fields),
        )

    # The weights

    def load_lazily(self) -> nn.Module:
        """Return the model with its adapters, and with its pretrained weights still in their files."""
        fields = self.fields
        name = self.text.name
        model = load_base(self.text, fields, is_chat=self.is_chat, recomputes=self.recomputes)
        if self.new_rows.size > len(model.get_input_embeddings().weight):
            if fields.exports_adapter:
                raise UsageError(
                    f"This run has added tokens to {name}, so its adapters do not fit that model. "
                    "Leave out --recipe.merge_lora false."
                )
            grow_tables(model, self.new_rows)
        dequantizes = bool(quantization_of(model) and fields.lora_rank and fields.merge_lora)
        if dequantizes and quantization_of(model) != "bitsandbytes":
            raise UsageError(
                f"Adapters cannot be merged into the quantized weights of {name}. "
                "Give --recipe.merge_lora false, or the unquantized model."
            )
        named = model.named_parameters(remove_duplicate=False)
        sources = {key: source for key, weight in named if (source := source_of(weight))}
        export = Export({key: source.dtype for key, source in sources.items()}, dequantizes=dequantizes)
        trained = model
        if fields.lora_rank:
            trained = with_adapters(model, self.text, fields, self.train, self.new_rows.ids, self.inherited_rows)
        if fields.exports_adapter:
            plan_export(model, export.onto(sources, model))
        else:
            plan_export(model, replace(export, dtype=DTYPES.get(fields.export_dtype)))
        return trained

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        """Return the tensors of `init_from` as this model names and sizes them."""
        if adapter := StartingAdapter.find(origin, self.text.config, self.text.tokenizer):
            return adapter.fit(model, tensors)
        if self.fields.lora_rank and any(".lora_A." in name for name in tensors):
            raise UsageError(
                f"{origin.shown} holds adapters, but nothing says their alpha. Give --init-from a folder that has them "
                f"beside their {CONFIG_FILE}."
            )
        tensors = in_model_layout(model, tensors, origin)
        return tensors | fitted_tables(adapters.base_of(model), tensors, self.new_rows, origin.shown)

    @staticmethod
    def narrowed_parameters(model: nn.Module) -> set[nn.Parameter]:
        """Return the frozen weights that are held in 16 or 4 bits."""
        return narrowed(model)

    @staticmethod
    def unwrap(model: Any) -> Any:
        """Return a loaded model without peft's wrapper. Any adapters are still in its layers."""
        return adapters.base_of(model)

    def memory_savers(self) -> list[dict[str, Any]]:
        """Return values of the fields that would save memory, the mildest first."""
        savers: list[dict[str, Any]] = [{"activation_checkpointing": True}, {"lora_rank": self.fields.lora_rank or 16}]
        if is_quantized(self.text.config):
            return savers
        return [*savers, {"frozen_dtype": "bf16"}, {"frozen_dtype": "nf4"}]

    def save(self, model: Any, path: Path) -> None:
        """Write the merged model or the adapters alone, with the tokenizer."""
        if self.fields.exports_adapter:
            self.save_adapter(model, path)
        else:
            save_model(model, path)
            self.text.save_tokenizer(path, truncating=False)

    # Evaluation and adapters

    def scores(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """Return a batch's `loss`. An evaluation also gets `token_accuracy` and, for chats, `exact_match`."""
        if model.training or torch.is_grad_enabled():
            return language_model_loss(model, batch)
        return evaluation_scores(model, batch, self.responder(model))

    def sample_answers(self, model: Any, examples: Any) -> list[dict[str, Any]]:
        """Return the model's answers to a few of a dataset's `Example`s, which are the same ones each time."""
        chosen = [examples[place] for place in sampled_places(len(examples))]
        return sample_answers(model, chosen, self.responder(model))

    def save_adapter(self, model: Any, path: Path) -> None:
        """Write the adapters alone, with the tokenizer, whether or not the run's own export merges them."""
        if not self.fields.lora_rank:
            raise UsageError("This run trained all weights, so it has no adapter. Use --format transformers.")
        if self.new_rows.size > self.text.config.get_text_config().vocab_size:
            raise UsageError(
                f"This run has added rows to the tables of {self.text.name}, so its adapters do not fit that model. "
                "Use --format transformers."
            )
        with quietly():
            save_adapter(model, self.text.name, path)
        self.text.save_tokenizer(path, truncating=False)

    def responder(self, model: Any) -> Responder:
        """Return what prompts a loaded model and reads its answers."""
        model = adapters.base_of(unwrap(model))
        if model not in _RESPONDERS:
            _RESPONDERS[model] = Responder(model, self.text.tokenizer, is_chat=self.is_chat)
        return _RESPONDERS[model]

    def _use_template(self, template: Template, origin: Origin | None, has_added_tokens: bool) -> NewRows:
        """Give the tokenizer a borrowed template, and return the rows of the markers that it lacked."""
        tokenizer = self.text.tokenizer
        fields = self.fields
        own_template = tokenizer.chat_template
        tokenizer.chat_template = template.text
        markers = missing_markers(tokenizer, template, own_template) if fields.add_tokens and self.is_chat else []
        if not markers:
            return NewRows()
        names = first_few((marker.content for marker in markers), 5)
        has_room = len(tokenizer) + len(markers) <= self.text.config.get_text_config().vocab_size
        if origin and has_learnt_as_text(origin, markers):
            logger.info("%s has learnt %s as text, so they stay text.", origin.shown, names)
        elif fields.exports_adapter and not has_room and not has_added_tokens:
            logger.info(
                "%s has no spare rows, and an adapter alone cannot add any. So %s stay text.", self.text.name, names
            )
        else:
            logger.info("Adding the template's markers as tokens: %s.", names)
            return add_markers(tokenizer, markers)
        fields.add_tokens = False
        return NewRows()

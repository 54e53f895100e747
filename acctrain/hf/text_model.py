"""Define a pretrained text model before its weights are loaded, which is all that reading the data needs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer

from acctrain.errors import RunFailed, UsageError
from acctrain.files.predicting import Request
from acctrain.files.prepared.encoding import Encoder
from acctrain.files.prepared.records import Record
from acctrain.files.prepared.splits import Example, Split
from acctrain.files.roles.columns import Columns
from acctrain.files.roles.conversation import conversation_of
from acctrain.files.table import Table
from acctrain.hf.chat.sequences import encode_conversation, show_scored
from acctrain.hf.exporting.exported import save_model
from acctrain.hf.exporting.portable import save_tokenizer
from acctrain.hf.heads import clear_loaded_head, is_classifier
from acctrain.hf.labelled import Tokens, classifier_collator, encode_labelled, plain_backend, tokenize
from acctrain.hf.lengths import CHARACTERS_A_TOKEN, context_length
from acctrain.hf.loading import is_quantized, load, load_exported, load_pretrained, pretrained_within, quietly
from acctrain.hf.lora.adapter_files import CONFIG_FILE, find_base
from acctrain.hf.losses.passes import class_logits, logits_by_batch
from acctrain.hf.packing.batches import Collator
from acctrain.hf.packing.families import packs_for_classifying, packs_for_embedding, packs_for_generating
from acctrain.hf.packing.fitting import fit_out
from acctrain.hf.packing.token_cap import longest_example, token_cap
from acctrain.hf.spelling import refuse_unspelt, refuse_unspelt_input, why_not_english
from acctrain.hf.stored import load_weights

Purpose = Literal["classification", "embedding", "generation"]

_PROBE = " Where's my  CARD (no. 12345)?\n\tIt's naïve: e-mail a@b.org, 日本 🙂"
_PACKS = {"classification": packs_for_classifying, "embedding": packs_for_embedding, "generation": packs_for_generating}


@dataclass(frozen=True)
class TextModel:
    """A text model has a config and a tokenizer, and loads its weights to match the batches of its `collator`."""

    name: str
    config: Any
    tokenizer: Any
    max_length: int
    """An example has at most this many tokens."""
    purpose: Purpose | None = None
    """With a purpose, examples are packed only for the families in which the built-in recipes pack them."""
    pads: bool = False
    """Examples are padded whatever the family, as any runtime but ours needs them."""

    @staticmethod
    def open(name: str | Path, max_length: int | None = None, purpose: Purpose | None = None) -> "TextModel":
        """Read a model's config and tokenizer. `max_length` is by default the tokenizer's, and at most the model's."""
        config = load(AutoConfig, find_base(Path(name)) if _holds_adapters(name) else str(name))
        tokenizer = load(AutoTokenizer, str(name))
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UsageError(f"{name} has no tokenizer.json. Save its tokenizer there, or choose another model.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        max_length = min(max_length or int(tokenizer.model_max_length), context_length(config, tokenizer))
        return TextModel(str(name), config, tokenizer, max_length, purpose)

    # Sizes

    @property
    def context_length(self) -> int:
        """Return the most tokens that the model can take."""
        return context_length(self.config, self.tokenizer)

    @property
    def size(self) -> int:
        """Return the layers times the width, or BERT-base's where the config does not say."""
        return getattr(self.config, "num_hidden_layers", 12) * getattr(self.config, "hidden_size", 768)

    @property
    def max_characters(self) -> int:
        """Return the most characters of a text that `max_length` tokens are taken to hold."""
        return CHARACTERS_A_TOKEN * self.max_length

    @property
    def is_classifier(self) -> bool:
        """Return whether the model was saved with an output layer for classes or a score."""
        return is_classifier(self.config)

    def with_longest_length(self, *, checkpointed: bool = False) -> "TextModel":
        """Return this model with `max_length` raised as far as the model and the memory allow."""
        room = longest_example(self.config, checkpointed=checkpointed)
        return replace(self, max_length=min(self.context_length, max(room, self.max_length)))

    def padded(self) -> "TextModel":
        """Return this model with a collator that pads, for a model that was loaded plainly."""
        return replace(self, pads=True)

    def token_cap(self, on_cpu: int = 2048) -> int:
        """Return the most tokens for one forward pass, as `Data(max_tokens=...)` takes it. A GPU may get more."""
        return token_cap(self.config, usual=on_cpu)

    # From texts to batches

    @property
    def packed(self) -> bool:
        """Return whether a batch's examples are laid end to end, without padding."""
        if self.pads:
            return False
        if self.purpose:
            return _PACKS[self.purpose](self.config)
        return packs_for_classifying(self.config) or packs_for_generating(self.config)

    @property
    def collator(self) -> Collator:
        """Return the function that makes a batch from a list of `Example`s."""
        if self.purpose == "generation":
            return Collator(packed=self.packed, pad_id=self.tokenizer.pad_token_id, causal=True)
        collator = replace(classifier_collator(self.config, self.tokenizer), packed=self.packed)
        if self.purpose == "embedding":
            return replace(collator, pad_left=False)
        return replace(collator, token_types=False) if self.packed and packs_for_generating(self.config) else collator

    def batching(self) -> dict[str, Any]:
        """Return the arguments of `Data` for a dataset whose items are `Example`s, or lists of them that stay together.

        A batch has the examples of its lists one after the other.
        """
        collate = partial(_collate_lists, self.collator)
        length = partial(_length_of_list, self.packed)
        return {"collate": collate, "length": length, "packed": self.packed, "max_tokens": self.token_cap()}

    def encode_chat(self, messages: Sequence[Mapping[str, Any] | str]) -> Example:
        """Render a conversation with the chat template, and mark the assistant's tokens. It keeps its last tokens.

        Plain texts take turns, from the user's on. Text that spells a control token stays text.
        """
        ids, marks = encode_conversation(conversation_of(messages), self.tokenizer)
        marks = marks[-self.max_length :]
        marks[0] = 0  # Nothing predicts the first token.
        return Example(np.array(ids[-self.max_length :]), np.zeros_like(marks) if self.collator.token_types else marks)

    def tokenize(self, texts: Sequence[tuple[str, ...]]) -> list[Tokens]:
        """Return the `ids`, `types` and `is_truncated` of each text or pair, cut to `max_length`."""
        return tokenize(self.tokenizer, texts, self.max_length)

    def labelled_encoder(self, table: Table, columns: Columns, *, both_ends: bool = False) -> Encoder:
        """Return the encoder of a table of labelled texts. With `both_ends`, a long text loses its middle."""
        encode = partial(
            encode_labelled, columns=columns, tokenizer=self.tokenizer, max_length=self.max_length, both_ends=both_ends
        )
        return Encoder(encode)

    @staticmethod
    def token_count(example: Example) -> int:
        """Return an example's length, as `Data(length=...)` takes it."""
        return len(example.ids)

    def show_scored(self, example: Example) -> str:
        """Return an example's text, with the marked tokens between double brackets."""
        return show_scored(example, self.tokenizer)

    def tokenizer_digest(self) -> int:
        """Return a number that changes whenever the tokenizer would give other tokens."""
        return Record.digest_of(self.tokenizer.truncation_side, plain_backend(self.tokenizer).to_str())

    def refuse_unspelt(self, table: Table, columns: Columns, max_lost: float | None, advice: str) -> None:
        """Refuse a table of which the tokenizer would turn too many rows into unknown tokens."""
        refuse_unspelt(self.tokenizer, self.name, table, columns, max_lost, advice, "--recipe.max_lost")

    @staticmethod
    def refuse_unspelt_input(request: Request, table: Table, columns: Columns) -> None:
        """Refuse to predict for texts that the exported model cannot spell."""
        refuse_unspelt_input(request, table, columns)

    @staticmethod
    def why_not_english(name: str, files: Iterable[tuple[Table, Columns]]) -> str | None:
        """Return why the English model of this name does not suit the files, if it does not."""
        return why_not_english(load(AutoTokenizer, name), list(files))

    # The model

    def load(self, kind: Any, **options: Any) -> Any:
        """Load the model in fp32, for training. `kind` is a class such as `AutoModelForCausalLM`.

        `options` go to its `from_pretrained`. With `labels`, it gets a new output layer of those outputs.
        """
        model = self.load_lazily(kind, **options)
        if "labels" in options:
            self.reset_output_layer(model)
        return load_weights(model)

    def load_lazily(self, kind: Any, **options: Any) -> Any:
        """Load the model as `load` does, but leave its weights in their files unless it is quantized."""
        if _holds_adapters(self.name):
            raise UsageError(f"{self.name} holds only adapters. Give their base as the model, and them to --init-from.")
        if "labels" in options:
            options["pad_token_id"] = self.tokenizer.pad_token_id
        model = load_pretrained(kind, self.name, lazily=not is_quantized(self.config), **options)
        return fit_out(model, packed=self.packed)

    def load_for_prediction(self, kind: Any) -> Any:
        """Load an exported model onto the GPU if there is one, in evaluation mode."""
        return fit_out(load_exported(kind, Path(self.name)), packed=self.packed)

    def build_empty(self, kind: Any) -> Any:
        """Return the model on the meta device, to look at its layers without loading any weight."""
        with torch.device("meta"), quietly():
            return kind.from_config(deepcopy(self.config))

    def reset_output_layer(self, model: Any) -> None:
        """Start the output layer anew if it came from the files, as one of the same size does for any labels."""
        clear_loaded_head(model, self.config)

    def logits_by_batch(self, model: Any, examples: Split) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield a classifier's logits and the labels, for batches of examples of like lengths."""
        return logits_by_batch(model, examples, self.collator)

    def classify(self, model: Any, chats: Iterable[Sequence[Mapping[str, Any] | str]]) -> Tensor:
        """Return a sequence classifier's logits for a few conversations, on the CPU."""
        batch = self.collator([self.encode_chat(chat) for chat in chats])
        return class_logits(model, send_to_device(batch, model.device)).cpu()

    def save(self, model: Any, path: Path) -> None:
        """Write the model, with any adapters merged in, and the tokenizer."""
        save_model(model, path)
        self.save_tokenizer(path)

    def token_table(self, model: nn.Module) -> nn.Embedding | None:
        """Return the table that tokens are looked up in, for a packed model. What others do with theirs is unknown."""
        inner = pretrained_within(model)
        table = inner.get_input_embeddings() if inner and self.packed else None
        return table if type(table) is nn.Embedding else None

    def check_tokenizer(self, path: Path) -> Any:
        """Return an export's tokenizer, or raise `RunFailed` unless it reads texts as this one does."""
        theirs = load(AutoTokenizer, str(path))
        probes = [_PROBE, " ".join(self.tokenizer.get_added_vocab())]
        is_same = theirs.get_vocab() == self.tokenizer.get_vocab() and all(
            plain_backend(theirs).encode(*texts).ids == plain_backend(self.tokenizer).encode(*texts).ids
            for texts in (probes[:1], probes)
        )
        if not is_same:
            raise RunFailed("The export disagrees with the run: its tokenizer gives other tokens.")
        return theirs

    def save_tokenizer(self, path: Path, *, truncating: bool = True) -> None:
        """Write the tokenizer into an export. If it is `truncating`, `truncation=True` cuts at `max_length`."""
        if truncating:
            self.tokenizer.model_max_length = self.max_length
        save_tokenizer(self.tokenizer, path)


def _holds_adapters(name: str | Path) -> bool:
    return Path(name, CONFIG_FILE).is_file() and not Path(name, "config.json").is_file()


def _as_list(item: Example | Sequence[Example]) -> Sequence[Example]:
    return [item] if isinstance(item, Example) else item


def _collate_lists(collator: Collator, items: list[Example | Sequence[Example]]) -> dict[str, Any]:
    return collator([example for item in items for example in _as_list(item)])


def _length_of_list(packed: bool, item: Example | Sequence[Example]) -> int:
    lengths = [len(example.ids) for example in _as_list(item)]
    return sum(lengths) if packed else len(lengths) * max(lengths)

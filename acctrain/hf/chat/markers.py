"""Add the markers of a borrowed chat template, such as <|im_end|>, as tokens of a model that lacks them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tokenizers import AddedToken
from torch import Tensor, nn
from transformers import AutoTokenizer

from acctrain import UsageError
from acctrain.files.prepared.splits import Split
from acctrain.files.roles.conversation import Conversation, Message
from acctrain.hf.chat.template import Chat, Template, TemplateRefuses
from acctrain.hf.exporting.saving import whole
from acctrain.hf.loading import load
from acctrain.hf.stored import Source, source_of, store
from acctrain.recipe import Origin

_BRACKETED = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_UNMISTAKABLE = re.compile(r"<[|\uff5c][^<>\s'\"{}]+[|\uff5c]>|<(?:start|end)_of_turn>")
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class NewRows:
    """These are the tokens that were added to a tokenizer, and how their rows start if a table has none to spare."""

    ids: frozenset[int] = frozenset()
    stops: frozenset[int] = frozenset()
    """These tokens end a turn."""
    end: int = 0
    """This is the model's own end token."""

    @property
    def size(self) -> int:
        """Return the number of rows that a table needs for them."""
        return max(self.ids, default=-1) + 1

    def appended_to(self, table: Tensor) -> Tensor:
        """Return the table with the rows that it lacks, each the mean of its own.

        A token that ends a turn starts as the end token instead, which the model already writes where a text is over.
        """
        # In 64 bits, so that the rounded mean is the same on every machine, as a resume needs.
        total = torch.stack([part.double().sum(0) for part in table.split(_ROWS_AT_ONCE)]).sum(0)
        mean = (total / len(table)).to(table.dtype)
        rows = [table[self.end] if token in self.stops else mean for token in range(len(table), self.size)]
        return torch.cat([table, torch.stack(rows)])


def missing_markers(tokenizer: Any, template: Template, own_template: Any) -> list[AddedToken]:
    """Return the markers that the tokenizer would split, once it has been given `template`.

    A marker that the model's own template spells too is one that the model has learnt as text.
    """
    text = str(template.text)
    chat = Chat(tokenizer)
    exchange = (Message("user", "a"), Message("assistant", "b"))
    for turns in (exchange, (Message("system", "c"), *exchange)):  # A template may put a marker together from the role.
        with suppress(TemplateRefuses):
            text += chat.render(Conversation(turns))
    if template.tokens is None:
        tokens = [AddedToken(name, special=True, normalized=False) for name in sorted({*_UNMISTAKABLE.findall(text)})]
    else:
        tokens = [token for token in template.tokens if token.special or _BRACKETED.fullmatch(token.content)]
    known = tokenizer.get_added_vocab()
    return [
        token
        for token in tokens
        if token.content in text and token.content not in known and token.content not in str(own_template)
    ]


def has_learnt_as_text(origin: Origin, markers: list[AddedToken]) -> bool:
    """Return whether the weights of `init_from` were trained with a template whose markers were not tokens."""
    if origin.fields:
        return bool(origin.fields.get("chat_template")) and not origin.fields.get("add_tokens")
    if not (origin.export_folder() / "tokenizer_config.json").is_file():
        return False
    theirs = load(AutoTokenizer, str(origin.export_folder()))
    known = theirs.get_added_vocab()
    return any(one.content in str(theirs.chat_template) and one.content not in known for one in markers)


def add_markers(tokenizer: Any, markers: list[AddedToken]) -> NewRows:
    tokenizer.add_tokens(markers)
    ids = tokenizer.convert_tokens_to_ids([marker.content for marker in markers])
    stops = tokenizer.convert_tokens_to_ids(Chat(tokenizer).stop_tokens())
    return NewRows(frozenset(ids), frozenset(stops), tokenizer.eos_token_id)


def added_tokens_in(examples: Split, tokenizer: Any) -> list[int]:
    """Return the ids of the tokenizer's added tokens, such as markers, that occur in the examples."""
    occurs = np.zeros(max(tokenizer.get_vocab().values()) + 1, bool)
    for row in examples.rows:
        occurs[examples.records[row][0]] = True
    return [token for token in sorted(tokenizer.added_tokens_decoder) if occurs[token]]


def grow_tables(model: Any, new: NewRows) -> None:
    """Give the input table and the head the new rows. Stored weights stay in their files."""
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    others = [module for module in model.modules() if isinstance(module, nn.Embedding) and module is not table]
    if any(other.num_embeddings == table.num_embeddings for other in others):
        raise UsageError(
            "This model has several token tables, so the template's markers cannot be added to it. "
            "Give --recipe.add_tokens false, which leaves them as text."
        )
    for weight in _by_token(model):
        if source := source_of(weight):
            larger = Source(source.dtype, partial(_read_grown, source, new))
            store(weight, larger, (new.size, *weight.shape[1:]), weight.dtype)
        else:
            weight.data = new.appended_to(weight.detach())
    table.num_embeddings = head.out_features = model.config.get_text_config().vocab_size = new.size


def fitted_tables(model: Any, tensors: Mapping[str, Any], new: NewRows, shown: str) -> dict[str, Tensor]:
    """Return those tables among the `tensors` of `init_from` that lack the new rows, with them."""
    fitted = {}
    tables = _by_token(model)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight not in tables or name not in tensors:
            continue
        theirs = whole(tensors[name])
        if len(theirs) == len(weight) or theirs.shape[1:] != weight.shape[1:]:
            continue
        if {*range(len(theirs), len(weight))} - new.ids or len(theirs) > len(weight):
            raise UsageError(
                f"{shown} has {len(theirs):,} tokens, and this run has {len(weight):,}. Give it the same "
                "--recipe.model and --recipe.chat_template, or give its export as --recipe.model."
            )
        fitted[name] = new.appended_to(theirs)
    return fitted


def _by_token(model: Any) -> set[nn.Parameter]:
    """Return the parameters that have a row for each token."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return {weight for table in tables for weight in table.parameters(recurse=False)}


def _read_grown(source: Source, new: NewRows) -> Tensor:
    return new.appended_to(source.read())

"""Find a table's prompts and reference answers, and read them back from the cache."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from acctrain import UsageError
from acctrain.files import CHAT_SCHEMA, Encoder, Field, Notes, Record, Row, Split, Table, find_verdicts
from acctrain.hf import LanguageModel
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.grpo.answers import final_number, is_numeric

logger = logging.getLogger(__name__)

# These names count only where a table has none of those that `causal-lm` knows.
_OTHER_PROMPTS = ("problem",)
_OTHER_REFERENCES = ("ground_truth", "final_answer", "solution", "reference", "target")
_STORIES = ("body", "passage")  # As in SVAMP, a question may be about the story before it.
NAMES = (*CHAT_SCHEMA.names, *_OTHER_PROMPTS, *_OTHER_REFERENCES)


class Question(NamedTuple):
    """A question is one row: the prompt in each form that is needed, and what the rewards go by."""

    ids: np.ndarray
    text: str
    """This is the prompt's last turn."""
    reference: str
    prompt: str | list[dict[str, Any]]
    """This is a text or messages, as the file has it."""
    place: str
    columns: dict[str, Any]


@dataclass(frozen=True)
class Questions:
    """This dataset has a question for each record of a split."""

    split: Split

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> Question:
        records = self.split.records
        row = self.split.rows[index]
        return Question(records[row][0], records.text(row), records.label(row), **json.loads(records.extra(row)))


def find_columns(table: Table, given: Mapping[str, str | int | None], *, needs_reference: bool) -> Columns:
    """Find the prompts as `causal-lm` does. A plain text is a prompt too, and the reference answer is optional."""
    shown = {role: name for role, name in given.items() if role not in ("response", "label")}
    if given["prompt"] is None and given["messages"] is None:
        shown["prompt"] = _unusual_prompt(table)
    columns = CHAT_SCHEMA.find(table, shown | {"text": None})
    if "text" in columns:
        columns = {"prompt": columns["text"]}
    if not needs_reference and given["response"] is None and given["label"] is None:
        return columns
    if "prompt" in columns or given["response"] is not None:
        usual = next(filter(table.matching, [CHAT_SCHEMA.usual["response"], *zip(_OTHER_REFERENCES)]), ())
        if reference := Field.find_optional(table, "response", usual, given["response"]):
            columns["response"] = reference
        elif needs_reference and not any(isinstance(columns["prompt"].value(row), list) for row in table.sample):
            raise UsageError(
                f"{table.name} has no column of reference answers. Name one with {table.column_flag('response')}, or "
                "give a function of your own as --recipe.reward file.py:function."
            )
    return columns | find_verdicts(table, columns, given["label"])


def _unusual_prompt(table: Table) -> str | None:
    """Return the column or the template of the prompts, where `causal-lm`'s names would miss some of them."""
    usual = table.matching(CHAT_SCHEMA.usual["prompt"])
    if table.matching(CHAT_SCHEMA.usual["messages"]):
        return None
    if not usual:
        return next((table.columns[column] for column in table.matching(_OTHER_PROMPTS)), None)
    stories = table.matching(_STORIES)
    if len(usual) == len(stories) == 1:
        template = f"{{{table.columns[stories[0]]}}}\\n{{{table.columns[usual[0]]}}}"
        logger.info("The prompts of %s are '%s'. See %s.", table.name, template, table.column_flag("prompt"))
        return template
    return None


def encoder_for(rewards: Collection[Any], model: LanguageModel, table: Table, columns: Columns) -> Encoder:
    """Return the encoder of a table's prompts. It loses a row whose reference a built-in reward cannot use."""
    encode_prompts = model.prompt_encoder(table, columns).encode

    def encode(rows: list[Row], notes: Notes) -> Iterator[Record]:
        for record in encode_prompts(rows, notes):
            assert record.row is not None
            if rewards and not record.label.strip():
                notes.lose("without a reference answer", record.row.where)
            elif "number" in rewards and final_number(record.label) is None:
                notes.lose("whose reference answer has no number", record.row.where)
            else:
                yield record

    return Encoder(encode)


def choose_reward(model: LanguageModel, table: Table, columns: Columns) -> str:
    """Return the built-in reward that suits a table's first reference answers."""
    records = model.prompt_encoder(table, columns).encode(list(table.sample), Notes())
    references = [record.label for record in records if record.label.strip()]
    is_number = bool(references) and sum(map(is_numeric, references)) >= 0.9 * len(references)
    rule = "ends on the reference's number" if is_number else "is the reference, letter for letter"
    logger.info("An answer is rewarded if it %s. See --recipe.reward.", rule)
    return "number" if is_number else "exact"

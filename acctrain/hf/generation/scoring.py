"""Score a language model on held-out examples: its loss, its tokens and its whole answers, and show a few of those."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from acctrain.errors import first_line
from acctrain.files.prepared.splits import Example, fixed_permutation
from acctrain.hf.generation.decoding import Prompt, complete, is_sharded
from acctrain.hf.generation.responder import Responder
from acctrain.hf.losses.passes import token_predictions
from acctrain.metrics import Mean

logger = logging.getLogger(__name__)
_warn_once = cache(logger.warning)

MOST_SAMPLED_TOKENS = 96
_SAMPLES = 3
_ROWS = 8  # An evaluation has little memory to spare for a cache.
_TEXT_BEGINNING = 32  # So many tokens of a plain text are its prompt.
_SILENT_TOKENS = 8  # So many may add nothing to an answer, as blank lines before it do.
_CHARACTERS_SHOWN = 500


class Exchange(NamedTuple):
    """An exchange is the last answer of an example, and all the tokens before it."""

    prompt: list[int]
    answer: list[int]

    @staticmethod
    def of(example: Example, *, is_chat: bool) -> "Exchange":
        """Split an example. A plain text's beginning stands for the prompt."""
        ids = example.ids.tolist()
        if not is_chat:
            start = min(max(len(ids) // 2, 1), _TEXT_BEGINNING)
            return Exchange(ids[:start], ids[start : start + _TEXT_BEGINNING])
        end = int(np.flatnonzero(example.marks)[-1]) + 1
        start = int(np.flatnonzero(example.marks[:end] == 0)[-1]) + 1
        return Exchange(ids[:start], ids[start:end])

    def as_prompt(self, responder: Responder) -> Prompt:
        """Return the prompt, with room for a longer answer than the right one, but not for an essay."""
        wanted = min(2 * len(self.answer) + 16, MOST_SAMPLED_TOKENS) if responder.chat else len(self.answer)
        return Prompt(self.prompt, responder.room(self.prompt, wanted))


def evaluation_scores(model: Any, batch: dict[str, Any], responder: Responder) -> dict[str, Any]:
    """Return a batch's loss and token accuracy and, for chats, whether each last answer would be generated."""
    losses, guesses = (values.cpu() for values in token_predictions(model, batch))
    examples = _examples_in(batch)
    counts = [int(example.marks.sum()) for example in examples]
    targets = torch.from_numpy(np.concatenate([example.ids[example.marks > 0] for example in examples]))

    def by_example(values: torch.Tensor) -> Mean:
        return Mean.of(torch.stack([own.sum() for own in values.split(counts)]), torch.tensor(counts))

    scores = {"loss": by_example(losses.double()), "token_accuracy": by_example(guesses == targets)}
    if responder.chat:
        exchanges = [Exchange.of(example, is_chat=True) for example in examples]
        matches = _exact_matches(model, responder, exchanges, [own.tolist() for own in guesses.split(counts)])
        scores["exact_match"] = Mean.of(torch.tensor(matches))
    return scores


def sample_answers(model: Any, examples: Sequence[Example], responder: Responder) -> list[dict[str, Any]]:
    """Return a row for each example: its prompt, the model's greedy answer, and the right one."""
    exchanges = [Exchange.of(example, is_chat=responder.chat is not None) for example in examples]
    generated = _completed(model, [exchange.as_prompt(responder) for exchange in exchanges], responder)
    return [
        {
            "prompt": responder.question_in(exchange.prompt)[-_CHARACTERS_SHOWN:],
            "answer": responder.answer_in(tokens) + ("" if responder.has_ended(tokens) else " ..."),
            "reference": responder.answer_in(exchange.answer)[:_CHARACTERS_SHOWN],
        }
        for exchange, tokens in zip(exchanges, generated, strict=True)
    ]


def sampled_places(size: int, count: int = _SAMPLES) -> list[int]:
    """Return the places of a few examples, which are the same in every evaluation."""
    return sorted(fixed_permutation(size)[:count].tolist()) if size else []


def _examples_in(batch: dict[str, Any]) -> list[Example]:
    """Return a `Collator`'s examples again."""
    ids = batch["inputs"]["input_ids"].flatten()
    if copies := getattr(batch["inputs"]["attention_mask"], "copies", None):
        ids = ids[copies.spread]
    ids, marks, owners = (values.cpu().numpy() for values in (ids, batch["marks"], batch["owners"]))
    return [Example(ids[owners == number], marks[owners == number]) for number in range(len(batch["starts"]))]


def _exact_matches(model: Any, responder: Responder, exchanges: list[Exchange], guesses: list[list[int]]) -> list[bool]:
    """Return whether greedy generation gives each answer's text. `guesses` are the likeliest marked tokens.

    Generation follows the right tokens up to the first wrong guess, so the pass for the loss has settled most answers.
    Only one whose text may still come out right, in other tokens, is generated on from there.
    """
    matches = []
    unsettled: dict[int, tuple[list[int], list[int], list[int]]] = {}
    for number, ((prompt, answer), own) in enumerate(zip(exchanges, guesses, strict=True)):
        own = own[-len(answer) :]
        wrong = next((place for place, token in enumerate(answer) if own[place] != token), None)
        matches.append(wrong is None or _is_answer(responder, own[: wrong + 1], answer))
        if wrong is not None and _may_become(responder, answer, own[: wrong + 1], []):
            unsettled[number] = prompt, own[: wrong + 1], answer
    work, first = _of_all_ranks(list(unsettled.values())) if is_sharded(model) else (list(unsettled.values()), 0)
    prompts = [
        Prompt(
            prompt + begun,
            responder.room(prompt + begun, 2 * len(answer) + 8),
            watch=partial(_may_become, responder, answer, begun),
        )
        for prompt, begun, answer in work
    ]
    generated = _completed(model, prompts, responder)[first:] if prompts else []
    for (number, (_, begun, answer)), rest in zip(unsettled.items(), generated, strict=False):
        matches[number] = _is_answer(responder, begun + rest, answer)
    return matches


def _is_answer(responder: Responder, tokens: list[int], answer: list[int]) -> bool:
    return responder.has_ended(tokens) and responder.answer_in(tokens) == responder.answer_in(answer)


def _may_become(responder: Responder, answer: list[int], begun: list[int], rest: list[int]) -> bool:
    """Return whether more tokens could still spell the answer. The last one may hold half of a character."""
    tokens = begun + rest
    so_far = responder.answer_in(tokens).rstrip("\ufffd")
    is_moving = len(tokens) <= len(so_far.encode()) + _SILENT_TOKENS
    return is_moving and not responder.has_ended(tokens) and responder.answer_in(answer).startswith(so_far)


def _of_all_ranks(own: list[Any]) -> tuple[list[Any], int]:
    """Return every rank's items, and where this rank's start among them. Every rank must call it."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return list(chain(*everyone)), sum(map(len, everyone[: dist.get_rank()]))


def _completed(model: Any, prompts: list[Prompt], responder: Responder) -> list[list[int]]:
    """Return the greedy continuations, or empty ones for a family that transformers can train and cannot generate."""
    try:
        return complete(model, prompts, responder.ends, rows=_ROWS)
    except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError) as error:
        _warn_once("The model fails to generate, so no answers are shown: %s", first_line(error))
        return [[] for _ in prompts]

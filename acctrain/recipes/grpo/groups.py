"""Turn a prompt's rewarded answers into samples: their advantages, and the passes that they are trained in."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from acctrain.files import Example

_STD_EPSILON = 1e-4


class Answer(NamedTuple):
    """An answer is a completion with its reward, which is None if no function applies to it."""

    tokens: list[int]
    log_prob: float
    text: str
    has_ended: bool
    reward: float | None


class Sample(TypedDict):
    """A sample holds answers to one prompt that go through the model together, behind one copy of that prompt.

    It has only plain values, so that a checkpoint can hold it without pickle.
    """

    prompt: np.ndarray
    answers: list[np.ndarray]
    """These are the answers that have a gradient. There may be none."""
    advantages: list[float]
    tokens: int
    """The loss is averaged over these, which include the tokens of answers whose gradient is 0."""
    metrics: dict[str, tuple[float, float]]
    """Each has its total and its count."""
    old_log_probs: NotRequired[np.ndarray]
    reference_log_probs: NotRequired[np.ndarray]
    shown: NotRequired[tuple[str, float | None]]
    """In evaluation, this is the answer's text and its reward."""


def advantages_of(rewards: Sequence[float | None]) -> list[float]:
    """Return how far each reward is above its group's mean, in standard deviations. Without a reward, that is 0."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(known)
    scale = float(np.std(known, ddof=1)) + _STD_EPSILON
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def training_samples(
    prompt: np.ndarray, answers: list[Answer], metrics: dict[str, float], *, max_tokens: int, trains_all: bool
) -> list[Sample]:
    """Return a group as one sample, or as several if it has more than `max_tokens`. The first has the metrics.

    Answers that were cut off are left out. So are those without an advantage, unless the loss `trains_all`.
    """
    advantages = advantages_of([answer.reward for answer in answers])
    ended = [(answer, advantage) for answer, advantage in zip(answers, advantages, strict=True) if answer.has_ended]
    has_signal = any(advantage for _, advantage in ended)
    trained = [(answer, advantage) for answer, advantage in ended if advantage or trains_all]
    samples = [
        Sample(
            prompt=np.array(prompt),
            answers=[np.array(answer.tokens) for answer, _ in part],
            advantages=[advantage for _, advantage in part],
            tokens=sum(len(answer.tokens) for answer, _ in part),
            metrics={},
        )
        for part in _parts(trained, max_tokens - len(prompt))
    ]
    samples[0]["tokens"] += sum(len(answer.tokens) for answer, advantage in ended if not (advantage or trains_all))
    samples[0]["metrics"] = _metrics(answers, metrics) | {
        # A sampled token's surprise is an unbiased estimate of the entropy at its place.
        "entropy": (-sum(answer.log_prob for answer in answers), sum(len(answer.tokens) for answer in answers)),
        "no_signal": (float(not has_signal), 1),
    }
    return samples


def evaluation_sample(prompt: np.ndarray, answer: Answer, metrics: dict[str, float]) -> Sample:
    """Return the sample of an evaluation's one answer, which needs no pass."""
    shown = answer.text if answer.has_ended else f"{answer.text} ...", answer.reward
    return Sample(prompt=prompt, answers=[], advantages=[], tokens=0, metrics=_metrics([answer], metrics), shown=shown)


def examples_of(prompt: np.ndarray, answers: Sequence[Sequence[int] | np.ndarray]) -> list[Example]:
    """Return each answer behind its prompt, with the answer's tokens marked."""
    return [
        Example(np.append(prompt, answer), np.repeat(np.array([0, 1], np.uint8), [len(prompt), len(answer)]))
        for answer in answers
    ]


def why_useless(samples: list[Sample]) -> str | None:
    """Return why a round has nothing to learn from, or None if some group has a signal."""

    def mean(name: str) -> float:
        total, count = np.sum([sample["metrics"].get(name, (0, 0)) for sample in samples], axis=0)
        return total / count if count else 0.0

    if mean("no_signal") < 1:
        return None
    if mean("cut_off") > 0.5:
        return "The task is too hard within the limit, as most answers are cut off. Raise --recipe.max_new_tokens."
    same = f"All answers to a prompt get the same reward, {mean('reward'):.3g} on average, so the task is"
    if mean("reward") <= 0:
        return (
            f"{same} too hard for this model. Check the reward, reward partial success, teach the form of the answers "
            "with causal-lm first, or choose a larger model."
        )
    return f"{same} too easy, or else too hard to get further in. Give harder prompts, or a finer reward."


def _metrics(answers: list[Answer], of_rewards: dict[str, float]) -> dict[str, tuple[float, float]]:
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    return {
        "reward": (sum(rewards), len(rewards)),
        **{name: (value, 1) for name, value in of_rewards.items()},
        "answer_length": (sum(len(answer.tokens) for answer in answers), len(answers)),
        "cut_off": (sum(not answer.has_ended for answer in answers), len(answers)),
    }


def _parts(trained: list[tuple[Answer, float]], room: int) -> Iterator[list[tuple[Answer, float]]]:
    """Yield the answers in parts of at most `room` tokens, or of one answer. Without answers, there is one part."""
    part: list[tuple[Answer, float]] = []
    for answer, advantage in trained:
        if part and sum(len(other.tokens) for other, _ in part) + len(answer.tokens) > room:
            yield part
            part = []
        part.append((answer, advantage))
    yield part

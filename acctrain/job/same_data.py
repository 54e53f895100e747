"""Whether every rank has the same data, and whether it is the data that the run has had so far.

A fork does the looking, so that no file is opened, no cache filled and no generator advanced in the real datasets.
"""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from acctrain.checkpoint.identity import TRUST_DATA, changed_data
from acctrain.checkpoint.upgrade import differs_from_unsampled_data
from acctrain.data import sample
from acctrain.data.datasets import is_stream, size_of
from acctrain.errors import Refusal, UsageError
from acctrain.job.numbering import find_numberings, order_matters, reordered
from acctrain.launching.fork import ForkFailed, in_a_fork, without_a_mark
from acctrain.position import Position, move_to
from acctrain.update.state import TrainState

logger = logging.getLogger(__name__)

_TRAIN_SECONDS = 0.2
_EVAL_SECONDS = 0.1
_STREAM_TIMEOUT = 1.0
_NUMBERING = (
    "labels or words numbered in the order of a set, which differs in each Python process (use sorted(set(...)))"
)
_SPLITTING = (
    "a split, a shuffle or data made by an unseeded generator (give it a seed or a random_state); "
    "files in the order of os.listdir or glob (sort them)"
)


class DataCheck:
    """Takes samples of the data, and compares them with the other ranks' and with the checkpoint's."""

    def __init__(self, state: TrainState, *, callbacks_have_state: bool = False) -> None:
        self._state = state
        self._saved: Mapping[str, Any] | None = None
        self._then: dict[str, Any] = {}  # These are the checkpoint's samples, and `_now` has this job's.
        self._now: dict[str, Any] = {}
        self._strict = state.config.check_data is not False
        # State that a resume has restored may steer the collate function, as a curriculum's does.
        self._collate_may_change = callbacks_have_state or state.user_state.exists()
        self.same_eval_data: bool | None = True  # None where that cannot be told

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self._now}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._saved = saved
        self._then = saved["samples"]

    def run(self, examples: Any, seconds: float, *, training: bool) -> bool:
        """Check the data, and return False if a signal or `seconds` cut that short. Every rank must call it.

        `examples` are training examples that can be looked at by index.
        """
        group = self._state.group
        move_to(Position(0, 0.0))  # Data that follows `progress()` then looks the same to every job.
        look = partial(self._look, examples, training=training)
        everyone = group.all_gather(group.interrupts.attempt(look, seconds=seconds, grace=0.0))
        move_to(self._state.position)
        if None in everyone:
            return False
        self._now, *others = filter(None, everyone)
        skips = self._state.config.max_skipped_examples
        if training and not skips and self._now["train"] and sample.is_partly_unread(self._now["train"]["examples"]):
            logger.warning(
                "Some training examples raise an error when they are read, and the job will fail when it gets to "
                "them. Mend the data, or set max_skipped_examples."
            )
        if self._strict:
            for rank, theirs in enumerate(others, 1):
                self._compare_ranks(rank, theirs)
                self._compare_numberings(theirs, f"between ranks 0 and {rank}", examples)
        if self._saved:
            self.same_eval_data = self._compare_eval_data()
            if self._strict and self._state.data.fingerprint is None:
                group.on_main(partial(self._compare_training_data, self._saved, training=training))
            if self._strict and self._then:
                self._compare_numberings(self._then, "from the checkpoint's", examples)
        return True

    def _look(self, examples: Any, *, training: bool) -> dict[str, Any]:
        """Return this rank's samples of the training and evaluation data, and the recipe's numberings."""
        state = self._state
        sets = self._state.eval_sets
        unknown: dict[str, Any] = {"size": None, "examples": {}, "batches": {}}

        def describe(dataset: Any, seconds: float, then: dict[str, Any]) -> dict[str, Any]:
            blocks: list[sample.Readings] = []
            try:
                at_least = sample.length(then.get("examples", {}))
                # Training names the examples that it cannot read, and saves or skips.
                found = sample.sample_examples(dataset, seconds, at_least, blocks, tolerant=dataset is examples)
            except Exception:
                if training:
                    raise
                return unknown  # To score or export a model, not all of its data need be there.
            collate = None if state.rounds else state.data.collate  # With rounds, it takes samples.
            is_plain = getattr(collate, "only_lays_out", False)
            batches = sample.sample_batches(blocks, collate, seconds / 8) if collate and not is_plain else {}
            return {"size": size_of(dataset), "examples": found, "batches": batches}

        def describe_eval(name: str) -> dict[str, Any]:
            return describe(sets[name], _EVAL_SECONDS / len(sets), self._then.get("eval", {}).get(name, {}))

        def indexed() -> dict[str, Any]:
            is_known = state.group.size == 1 and (state.data.fingerprint or is_stream(state.data.train))
            needed = self._strict and size_of(examples) and not is_known
            return {
                "train": describe(examples, _TRAIN_SECONDS, self._then.get("train") or {}) if needed else None,
                "eval": {name: describe_eval(name) for name in sets if size_of(sets[name])},
            }

        found: dict[str, Any] = without_a_mark(indexed) | {"numberings": find_numberings(state.recipe)}
        for name in sets.keys() - found["eval"].keys():
            found["eval"][name] = unknown
            with suppress(ForkFailed):  # A stream that is slow to start is not worth starting twice.
                found["eval"][name] = in_a_fork(partial(describe_eval, name), _STREAM_TIMEOUT)
        return found

    def _compare_ranks(self, rank: int, theirs: dict[str, Any]) -> None:
        ours = self._now
        where = f"between ranks 0 and {rank}"
        pairs = {"training data": (ours["train"], theirs["train"])}
        for name, own in ours["eval"].items():
            pairs[f"evaluation data {name!r}" if name else "evaluation data"] = own, theirs["eval"].get(name)
        for role, (one, other) in pairs.items():
            if not (one and other):
                continue
            for kind in ("examples", "batches"):
                if causes := _explain(kind, one[kind], other[kind]):
                    raise UsageError(
                        f"The {role} differs {where}. {causes}Every process must build the same, whole data; the "
                        f"trainer shares it out. If the difference is harmless, pass {TRUST_DATA}."
                    )

    def _compare_numberings(self, theirs: dict[str, Any], where: str, examples: Any) -> None:
        for attribute in reordered(self._now["numberings"], theirs["numberings"]):
            difference = f"The order of the recipe's {attribute} differs {where}"
            if order_matters(self._state, attribute, examples):
                raise Refusal(
                    f"{difference}, so labels or words would get other numbers. Use sorted(set(...)), not "
                    f"list(set(...)), and start a new run. If the order is harmless, pass {TRUST_DATA}."
                )
            logger.warning("%s, though the loss does not change with it. Use sorted(set(...)).", difference)

    def _compare_training_data(self, saved: Mapping[str, Any], *, training: bool) -> None:
        train = self._state.data.train
        now = self._now["train"]
        then = self._then.get("train")
        if now is None or is_stream(train):  # Its loader knows a stream by the batch at its place.
            return
        if not then:
            if training and differs_from_unsampled_data(saved, train):
                raise changed_data()
            return
        # A script that only scores may bring any training data, but not the same with other labels.
        if not training and now["size"] != then["size"]:
            return
        for kind in ("examples", "batches"):
            if causes := _explain(kind, now[kind], then[kind]):
                is_excused = kind == "batches" and self._collate_may_change
                if not is_excused and (training or _differ_in_some_fields(now[kind], then[kind])):
                    raise changed_data(causes)
                logger.warning(
                    "The training data is not what the checkpoint's weights were trained on. %s", causes.strip()
                )
                return

    def _compare_eval_data(self) -> bool | None:
        """Return whether the evaluation data is the checkpoint's, or None if that cannot be told."""
        if not self._then:
            return None
        now = self._now["eval"]
        then = self._then["eval"]
        if now.keys() != then.keys() or any(now[name]["size"] != then[name]["size"] for name in now):
            return False
        if any(
            sample.differences(now[name][kind], then[name][kind]) for name in now for kind in ("examples", "batches")
        ):
            return False
        sets = [*now.values(), *then.values()]
        is_whole = all(sample.length(found["examples"]) >= (found["size"] or math.inf) for found in sets)
        return True if is_whole and all(sample.is_telling(found["examples"]) for found in sets) else None


def _differ_in_some_fields(ours: sample.Sample, theirs: sample.Sample) -> bool:
    return sample.differences(ours, theirs).keys() < ours.keys() - sample.random_fields(ours)


def _explain(kind: str, ours: sample.Sample, theirs: sample.Sample) -> str:
    """Return sentences on how two samples differ and why they might, or "" if they do not."""
    shares = sample.differences(ours, theirs)
    if not shares:
        return ""
    some = _differ_in_some_fields(ours, theirs)
    what = f"In a sample of its {kind if kind == 'examples' else 'collated batches'}, {max(shares.values()):.0%} differ"
    if some:
        noun = "fields" if len(shares) > 1 else "field"
        what += f", in the {noun} {', '.join(shares)} alone"
    causes = (_NUMBERING, _SPLITTING) if some or kind == "batches" else (_SPLITTING, _NUMBERING)
    return f"{what}. Likely causes: {'; '.join(causes)}. "

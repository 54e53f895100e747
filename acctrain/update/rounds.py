"""Make the rounds of samples that `Data(rounds=...)` asks for, and keep one for as long as updates need it.

An example's seed follows from its place in the run, and every rank ends up with all of a round's samples. So neither
the number of processes nor a pause changes what is trained on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from time import monotonic
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from acctrain.data.batches import Batch, read
from acctrain.data.loaders import IndexedLoader, Loader
from acctrain.data.order import derive, seed_generators
from acctrain.data.rounds import Rounds
from acctrain.deadline.costs import SIGNAL_GRACE
from acctrain.errors import Refusal, UsageError
from acctrain.weights import evaluating

if TYPE_CHECKING:
    from acctrain.update.state import TrainState


class RoundMaker:
    """Samples each round, and owns what a checkpoint needs of that."""

    def __init__(self, state: "TrainState", rounds: Rounds) -> None:
        self._state = state
        self.rounds = rounds
        self.start()

    def start(self) -> None:
        """Forget the rounds of any earlier run."""
        self.samples: list[Any] = []
        self._number: int | None = None  # The samples are of this round.
        self._useless_since = 0  # No round from this one on has had anything to learn from.
        self._why_useless: str | None = None
        self.starting_weights: dict[str, Tensor] = {}  # With `with_reference`, it has a copy of each that trains.

    @property
    def reason_to_stop(self) -> str | None:
        """Why the run is to finish early, if too many rounds in a row have been useless."""
        useless = self._state.progress.step // self.rounds.updates - self._useless_since
        if not self._why_useless or not 0 < self.rounds.patience <= useless:
            return None
        return f"The last {useless} rounds of samples had nothing to learn from. {self._why_useless}"

    def make(self, number: int, indices: Sequence[int], seconds: float) -> bool:
        """Have `samples` be those of a round, or return False if a signal or `seconds` cuts that short.

        Every rank must call it before each update.
        """
        state = self._state
        if self.rounds.with_reference:
            state.weights.copy_trained_into(self.starting_weights)
        if number == self._number:
            return True
        end = monotonic() + seconds
        state.weights.free_gradients()  # They are spent, and make room for sampling.
        places = self._own_places(len(indices))
        own = [indices[place] for place in places]
        seeds = [derive(state.config.seed, "round", number, place, indices[place]) for place in places]
        samples = self._attempt(partial(self._sample, state.data.train, own, seeds, training=True), end)
        if self.rounds.with_reference:
            with state.swapped(self.starting_weights):
                completed = self._attempt(partial(self._with_reference, samples or []), end)
            samples = None if samples is None else completed
        everyone = state.group.all_gather(samples)
        if any(part is None for part in everyone):
            return False
        self.samples = list(chain.from_iterable(part or () for part in everyone))
        self._number = number
        self._why_useless = self.rounds.why_useless(self.samples) if self.rounds.why_useless else None
        if not self._why_useless:
            self._useless_since = number + 1
        return True

    def evaluation_batch(self, dataset: Any, indices: Sequence[int], seed: int) -> Batch:
        """Sample this rank's share of some evaluation examples, and return it as a batch."""
        own = [indices[place] for place in self._own_places(len(indices))]
        samples = self._sample(dataset, own, [derive(seed, index) for index in own], training=False)
        if len(samples) != len(own):
            raise UsageError(f"In evaluation, sample returned {len(samples)} samples for {len(own)} examples.")
        alone = replace(self._state.batcher, rank=0, processes=1)
        return alone.cut(dict(zip(own, samples, strict=True)), own, derive(seed, "passes", indices[0]))

    def trial_samples(self, indices: Sequence[int]) -> list[Any]:
        """Return samples of a few training examples for a check, in this process alone and with the current weights."""
        with evaluating(self._state.model):
            return self._with_reference(self._sample(self._state.data.train, indices, list(indices), training=True))

    def state_dict(self) -> dict[str, Any]:
        """Return the samples only between two updates of a round. At its start, a resume makes the same ones again."""
        is_under_way = self._state.progress.step % self.rounds.updates > 0
        return {
            "starting weights": self.starting_weights,
            "round": {
                "updates": self.rounds.updates,
                "number": self._number if is_under_way else None,
                "samples": self.samples if is_under_way else [],
                "useless since": self._useless_since,
                "why useless": self._why_useless,
            },
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state = self._state
        own = saved["round"]
        advice = "Change it back, or give this run as --init-from to a new one."
        if own["updates"] != self.rounds.updates:
            raise Refusal(f"This run began with {own['updates']} updates a round, not {self.rounds.updates}. {advice}")
        if self.rounds.with_reference and not saved["starting weights"] and saved["run/step"]:
            raise Refusal(f"This run began without a reference, so it has not kept its starting weights. {advice}")
        self.samples = own["samples"]
        self._number = own["number"]
        self._useless_since = own["useless since"]
        self._why_useless = own["why useless"]
        copies = saved["starting weights"].items()
        self.starting_weights = {name: copy.to(state.group.device, copy=True) for name, copy in copies}

    def _own_places(self, size: int) -> range:
        """Return this rank's places in a batch. They follow each other, so the ranks' samples join up in order."""
        group = self._state.group
        return range(-(-size * group.rank // group.size), -(-size * (group.rank + 1) // group.size))

    def _attempt(self, work: Callable[[], list[Any]], end: float) -> list[Any] | None:
        with evaluating(self._state.model):
            return self._state.group.interrupts.attempt(work, seconds=end - monotonic(), grace=SIGNAL_GRACE)

    def _sample(self, dataset: Any, indices: Sequence[int], seeds: list[int], *, training: bool) -> list[Any]:
        if not indices:
            return []
        state = self._state
        examples = []
        with state.loading:
            for index, seed in zip(indices, seeds, strict=True):
                seed_generators(seed)  # A dataset may draw random numbers too.
                examples += read(dataset, [index])

        def sample(model: nn.Module) -> list[Any]:
            return list(self.rounds.sample(model, examples, seeds, training=training))

        return state.call(sample, as_evaluated=not training)

    def _with_reference(self, samples: list[Any]) -> list[Any]:
        add = self.rounds.with_reference
        if not (add and samples):
            return samples
        return self._state.call(lambda model: list(add(model, samples)), as_evaluated=False)


class RoundLoader(Loader):
    """This loader takes a batch of examples for each round, and gives that round's updates all of its samples."""

    def __init__(self, state: "TrainState", maker: RoundMaker) -> None:
        assert state.sampler is not None
        super().__init__(state.batcher, state.config, state.group)
        self._maker = maker
        self._updates = maker.rounds.updates
        self._examples = IndexedLoader(state.batcher, state.config, state.group, state.sampler)
        self.steps_per_epoch = self._examples.steps_per_epoch * self._updates

    def prepare(self, step: int, seconds: float) -> bool:
        return self._maker.make(step // self._updates, self._indices(step), seconds)

    def close(self) -> None:
        self._last = None

    def _indices(self, step: int) -> Sequence[int]:
        return self._examples.indices(step // self._updates)

    def _load(self, step: int) -> Batch:
        samples = self._maker.samples
        batch = self._batcher.cut(samples, range(len(samples)), derive(self._config.seed, "step", step))
        return replace(batch, examples=len(self._indices(step)))

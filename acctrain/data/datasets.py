"""Describe and check the datasets of a run, and how their examples become batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from acctrain.data.rounds import Rounds
from acctrain.data.sampling import Mix
from acctrain.errors import UsageError

_MIX_STREAMS = "To mix streams, use datasets.interleave_datasets."


@dataclass(frozen=True)
class Data:
    """Data holds the datasets that `Recipe.build_data` returns.

    It takes datasets, never loaders: the trainer orders the examples, batches them and shares them out.
    """

    train: Any
    """The training data is a map-style dataset (a list, torch's, Hugging Face's), an iterable one, or with `weights` a
    dict of map-style ones. It is None for a recipe with `rollouts`."""
    _: KW_ONLY
    eval: Any = None
    """The evaluation data is one dataset, or a dict of them.

    A set `name` reports `eval/name/loss`; the set "" reports `eval/loss`.
    """
    collate: Callable[[list[Any]], Any] | None = None
    """This function makes a batch from a list of examples. The default is torch's `default_collate`."""
    length: Callable[[Any], int] | None = None
    """This function returns an example's size in tokens.

    With it, each batch is cut so that little is padded and no process waits.
    """
    packed: bool = False
    """Set this if `collate` does not pad, so that a micro-batch costs the sum of its lengths."""
    max_tokens: int | None = None
    """This caps the tokens of a forward pass, padding included. A longer example gets a pass to itself."""
    fingerprint: str | None = None
    """A fingerprint is any text that changes when the training data does.

    Without it, a resume compares a sample of the examples.
    """
    weights: Any = None
    """Weights say how often to draw: a number for each training example, or a dict with each dataset's share."""
    drop_last: bool = False
    """Set this to leave out an epoch's last training batch when it is short."""
    rounds: Rounds | None = None
    """With rounds, the model turns each batch of examples into samples, and the loss gets those."""
    eval_batch_size: int | None = None
    """Each process evaluates so many examples at once, whatever `max_tokens` is. That suits a loss that generates."""
    example: str = ""
    """This text shows one example as the model sees it. A job prints it when it starts."""

    def __post_init__(self) -> None:
        if isinstance(self.train, Mapping) and isinstance(self.weights, Mapping):
            object.__setattr__(self, "train", _mixed(self.train))
        if self.weights is not None and (self.train is None or is_stream(self.train)):
            raise UsageError(f"Data(weights=...) needs training data with an index. {_MIX_STREAMS}")
        if self.train is not None:
            _validate(self.train, "training")
        for name, dataset in eval_sets(self).items():
            _validate(dataset, f"evaluation {name!r}" if name else "evaluation")
            if isinstance(dataset, Iterator):
                raise UsageError("The evaluation data is an iterator, which can be read only once. Pass list(...).")
        if self.rounds and not all(map(size_of, [self.train, *eval_sets(self).values()])):
            raise UsageError("Data(rounds=...) needs datasets with an index, such as lists.")
        if self.eval_batch_size is not None and self.eval_batch_size < 1:
            raise UsageError(f"Data(eval_batch_size={self.eval_batch_size}) must be 1 or more.")
        if self.length is None and (self.packed or self.max_tokens):
            raise UsageError("Data(packed=..., max_tokens=...) needs length=, a function from an example to its size.")


def eval_sets(data: Data) -> dict[str, Any]:
    """Return the evaluation sets by name. A lone one has the name ""."""
    if isinstance(data.eval, Mapping):
        return {str(name): dataset for name, dataset in data.eval.items()}
    return {} if data.eval is None else {"": data.eval}


def count_evaluated(data: Data) -> int | None:
    """Return the number of evaluation examples, if there is one set and it has an index."""
    sets = list(eval_sets(data).values())
    return getattr(sets[0], "example_count", size_of(sets[0])) if len(sets) == 1 else None


def is_stream(dataset: Any) -> bool:
    """Return whether a dataset can only be read from its start."""
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))


def is_seekable(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def size_of(dataset: Any) -> int | None:
    """Return the number of examples, or None for a stream, whose `len` is at best a hint."""
    return None if dataset is None or is_stream(dataset) else len(dataset)


def _mixed(parts: Mapping[str, Any]) -> Mix:
    if not parts:
        raise UsageError("The training data is an empty dict. Give it a dataset for each name.")
    for name, part in parts.items():
        _validate(part, f"training {name!r}")
        if is_stream(part):
            raise UsageError(f"The training data {name!r} is a stream, and a mix needs an index. {_MIX_STREAMS}")
    return Mix(parts)


def _validate(dataset: Any, role: str) -> None:
    if isinstance(dataset, DataLoader):
        raise UsageError(f"The {role} data is a DataLoader. Pass loader.dataset, and its collate_fn as collate=.")
    if isinstance(dataset, str | bytes) or (is_stream(dataset) and not isinstance(dataset, Iterable)):
        raise UsageError(f"The {role} data is a {type(dataset).__name__}. Pass a list of examples or a dataset.")
    if isinstance(dataset, Mapping) and 0 not in dataset:
        mix = " To mix several, give weights= as a dict too." if role == "training" else ""
        raise UsageError(
            f"The {role} data is a dict with the keys {list(dataset)[:8]}. Pass one dataset of examples.{mix}"
        )
    if hasattr(dataset, "iloc"):
        raise UsageError(
            f'The {role} data is a pandas table, which is indexed by column. Pass table.to_dict("records").'
        )
    if getattr(dataset, "_distributed", None):
        raise UsageError(f"The {role} data is already split by node. Pass the whole stream: the trainer shares it out.")
    if size_of(dataset) == 0:
        raise UsageError(f"The {role} dataset is empty. Check the file or the filter that build_data uses.")

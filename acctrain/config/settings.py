"""Every setting of a run."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import yaml

from acctrain.config.fields import check_names, coerce
from acctrain.config.units import Duration, Interval, parse_duration
from acctrain.config.url import locate
from acctrain.errors import UsageError

UNSET = "unset"
"""As a value, it cancels what a lower level gave. None cannot do that, since it means not given."""
ACCEPT_SPLITTING = "--check-splitting false (check_splitting=False in Python)"
LENGTHS = ("epochs", "steps", "time_budget")
_QUICK_DECAY = 0.9  # Up to this, a moving average forgets the initial weights within a few dozen updates.


class _Default:
    """Marks a default of the trainer's, so that a recipe's default can beat it but not an equal, given value."""


class _Int(_Default, int):
    """A default that is a whole number."""


class _Float(_Default, float):
    """A default that is a real number."""


class _Str(_Default, str):
    """A default that is a text."""


def _unmarked(value: Any) -> Any:
    return type(value).__bases__[-1](value) if isinstance(value, _Default) else value


for _kind in (_Int, _Float, _Str):  # This lets `yaml.safe_dump` take a config's values.
    yaml.add_representer(_kind, lambda dumper, value: dumper.represent_data(_unmarked(value)), yaml.SafeDumper)


@dataclass(frozen=True, kw_only=True)
class HogwildConfig:
    """Asynchronous training of one model in shared memory."""

    workers: int = _Int(0)
    """Processes that update the shared model, each on its own clock. 0 trains synchronously."""
    lock: bool | None = None
    """Guard each update and each read of the weights with a lock. The default is no lock."""

    def __post_init__(self) -> None:
        for name, default in (("workers", 0), ("lock", False)):
            if _cancels(name, getattr(self, name)):
                object.__setattr__(self, name, default)
        if not isinstance(self.workers, _Default):
            object.__setattr__(self, "workers", coerce("hogwild.workers", self.workers, int))
        object.__setattr__(self, "lock", coerce("hogwild.lock", self.lock, bool | None))
        if self.workers < 0:
            raise UsageError(f"hogwild.workers cannot be {self.workers}: it must be 0 or more.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The settings of a run. Those that you leave out take the recipe's default, or else the one shown here."""

    output_dir: Path | str | None = None
    """The run folder, or a URL such as s3://bucket/run. The default is runs/RECIPE."""
    seed: int = _Int(0)
    """Decides the initial weights, the order of the data and dropout."""

    epochs: float | None = None
    """Passes over the data. Of epochs, steps and time_budget, the first reached ends the run. With none, 1 epoch."""
    steps: int | None = None
    """The number of updates."""
    time_limit: Duration | None = None
    """This job has exited by then, from the launcher's start: 90s, 1h30m, 02:00:00. The same command resumes."""
    time_budget: Duration | None = None
    """The whole run, over all its jobs, is finished in this time, with the learning rate annealed to fit."""
    max_epochs: float | None = None
    """Where only time_budget gives the length, the run ends early after this many epochs, which are all it can use."""

    batch_size: int = _Int(32)
    """Examples an update, over all processes."""
    micro_batch_size: int | None = None
    """A cap on the examples of a forward pass. Set it to get the same dropout on any number of processes."""
    lr: float = _Float(1e-3)
    """The peak learning rate."""
    weight_decay: float = _Float(0.0)
    """AdamW's decay of weight matrices."""
    max_grad_norm: float = _Float(1.0)
    """Clip the gradient to this norm. 0 turns clipping off."""
    schedule: Literal["linear", "cosine", "constant", "wsd"] = _Str("linear")  # type: ignore[assignment]
    """How the rate falls: linear, cosine, constant, or wsd (constant, then linear over the last fifth)."""
    warmup: float = _Float(0.0)
    """The fraction of the run over which the rate rises."""
    ema_decay: float | None = None
    """Keep a moving average of the weights, for evaluation and the export. 0 turns it off."""
    ema_warmup: bool | None = None
    """Cap the decay of update t at (1 + t) / (10 + t), so that the initial weights fade. On above a decay of 0.9."""

    log_every: int | str = _Int(10)
    """How often to write metrics: steps (500), epochs (1epoch), time (10m) or never."""
    eval_every: int | str | None = None
    """How often to evaluate, besides at the end. With best_metric the default is 1epoch."""
    eval_at_start: bool | None = None
    """Score the weights that the run begins with, as its baseline. They compete for best_metric too."""
    save_every: int | str = _Str("10m")
    """How often to write a checkpoint, besides at every stop."""
    keep_checkpoints: int = _Int(2)
    """How many checkpoints to keep. With one, there is none to fall back on."""
    best_metric: str | None = None
    """Export the weights that were best by this metric, as in max:eval/accuracy or min:eval/loss. none turns it off."""
    patience: int | None = None
    """Finish after this many evaluations without a better best_metric. 0 turns it off."""

    precision: Literal["fp32", "bf16", "fp16", "auto"] | None = None
    """fp32, bf16, fp16, or auto (16 bits where they are faster). The default follows Accelerate's mixed_precision."""
    compile: bool | None = None
    """Compile the model's repeated layers with torch.compile. The default follows Accelerate's dynamo_config."""
    loader_workers: int = _Int(0)
    """Processes that load batches ahead, for each training process."""
    log_with: tuple[str, ...] | list[str] | str | None = None
    """Accelerate trackers, such as tensorboard or wandb."""
    hang_timeout: Duration = _Str("10m")
    """Fail when one process spends this long on one batch or callback, or a save or an export writes nothing."""
    max_restarts: int = _Int(0)
    """With acctrain train and launch: restart the job this often after a killed or hung worker, in the same time."""
    max_skipped_examples: int = _Int(0)
    """Leave out this many training examples that raise an error when they are read, with a warning for each."""
    max_skipped_updates: float = _Float(0.05)
    """The share of updates that may be skipped for a non-finite loss or gradient before the run fails."""
    resume: bool = True
    """Carry on from the folder's newest checkpoint. false starts afresh, and moves the old run into a subfolder."""
    init_from: Path | str | None = None
    """A run folder or an export whose weights start a new run. A run that resumes does not need it any more."""
    trust_checkpoint: bool | None = None
    """true runs the code that a copied run folder, or one at a URL, names or holds: its recipe and its pickles."""
    check_data: bool | None = None
    """false takes your word that the data is the same on every process, and as it was at the checkpoint."""
    check_splitting: bool | None = None
    """false accepts a loss or a buffer that changes with the way in which a batch is split among passes."""
    exact_resume: bool | None = None
    """false never reads a stream again up to its place. One without a state_dict then starts over in each job."""
    background_saves: bool | None = None
    """Whether training goes on while a copy of the state is written. By default it does, unless the copy is large."""
    hogwild: HogwildConfig = field(default_factory=HogwildConfig)

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            name = setting.name
            value = getattr(self, setting.name)
            if value is None:
                value = setting.default if name != "hogwild" else HogwildConfig()
            elif name == "hogwild":
                value = _hogwild(value)
            elif not isinstance(value, _Default) and not _cancels(name, value):
                value = _validated(name, coerce(name, value, setting.type))
            object.__setattr__(self, name, setting.default if value is None else value)


def make_config(values: Mapping[str, Any]) -> TrainConfig:
    """Return the settings with these values, and refuse a name that is not known."""
    check_names(values, [setting.name for setting in dataclasses.fields(TrainConfig)], "setting")
    return TrainConfig(**values)


def given(config: TrainConfig | HogwildConfig) -> dict[str, Any]:
    """Return the settings that somebody chose."""
    values = {name: given(value) if name == "hogwild" else value for name, value in vars(config).items()}
    return {name: value for name, value in values.items() if value is not None and not isinstance(value, _Default)}


def layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Return `upper` laid over `lower`, where any length in `upper` replaces every length in `lower`."""
    replaced = LENGTHS if any(upper.get(name) not in (None, UNSET) for name in LENGTHS) else ()
    return {name: value for name, value in lower.items() if name not in replaced} | dict(upper)


def resolve(config: TrainConfig, recipe_defaults: Mapping[str, Any], kept: Mapping[str, Any] = {}) -> TrainConfig:
    """Return a job's settings: the given ones, over those that its run has `kept`, the recipe's and the trainer's."""
    trainers = {name: value for name, value in plain(TrainConfig()).items() if value is not None} | {"epochs": 1}
    recipes = given(make_config(recipe_defaults))
    own = given(config)
    lower = recipes | {name: UNSET if value is None else value for name, value in kept.items()}
    chosen = {name: value for name, value in layered(lower, own).items() if not _cancels(name, value)}
    values = layered(trainers, chosen)
    values["hogwild"] = {"workers": 0, "lock": False} | recipes["hogwild"] | own["hogwild"]
    if values.get("ema_decay", 0) > _QUICK_DECAY:
        values.setdefault("ema_warmup", True)
    if values.get("best_metric", "none") != "none":
        values.setdefault("eval_every", "1epoch")
    elif config.patience not in (None, 0, UNSET):
        raise UsageError("patience needs a metric to watch. Add best_metric, such as min:eval/loss.")
    return TrainConfig(**values)


def cancelled(resolved: TrainConfig, recipe_defaults: Mapping[str, Any]) -> dict[str, str]:
    """Return what `config.yaml` has to say in place of null, so that the recipe's default does not come back."""
    again = resolve(resolved, recipe_defaults)
    return {name: UNSET for name, value in vars(resolved).items() if value is None and vars(again)[name] is not None}


def plain(config: TrainConfig) -> dict[str, Any]:
    """Return the settings as YAML and JSON can hold them."""

    def simplify(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: simplify(inner) for name, inner in value.items()}
        if isinstance(value, Path):
            return str(value)
        return list(value) if isinstance(value, tuple) else _unmarked(value)

    return {name: simplify(value) for name, value in dataclasses.asdict(config).items()}


def _cancels(name: str, value: Any) -> bool:
    return isinstance(value, str) and value == UNSET and name != "output_dir"  # A folder may be called anything.


def _hogwild(value: Any) -> HogwildConfig:
    if _cancels("hogwild", value):
        return HogwildConfig(workers=0, lock=False)
    if isinstance(value, Mapping):
        check_names(value, ["workers", "lock"], "setting", "hogwild.")
        return HogwildConfig(**value)
    if not isinstance(value, HogwildConfig):
        raise UsageError(f"hogwild cannot be {value!r}: set hogwild.workers, as in hogwild={{'workers': 2}}.")
    return value


_RANGES: dict[tuple[str, ...], tuple[Callable[[Any], Any], str]] = {
    ("epochs", "max_epochs", "steps", "batch_size", "micro_batch_size", "keep_checkpoints"): (
        lambda value: 0 < value < math.inf,
        "it must be more than 0",
    ),
    (
        "lr",
        "weight_decay",
        "max_grad_norm",
        "patience",
        "loader_workers",
        "seed",
        "max_restarts",
        "max_skipped_examples",
    ): (
        lambda value: 0 <= value < math.inf,
        "it must be 0 or more",
    ),
    ("warmup",): (lambda value: 0 <= value < 1, "it is a fraction of the run, such as 0.05"),
    ("max_skipped_updates",): (lambda value: 0 <= value <= 1, "it is a share of the updates, such as 0.05"),
    ("ema_decay",): (lambda value: 0 <= value < 1, "it must be below 1, such as 0.999"),
    ("best_metric",): (
        re.compile(r"none$|(max|min):eval/.+").match,
        "give a direction and an evaluation metric, such as max:eval/accuracy or min:eval/loss",
    ),
}


def _validated(name: str, value: Any) -> Any:
    """Return a setting's value in its usual form, and refuse one that is out of range."""
    if value is None:
        return None
    if name in ("output_dir", "init_from") and ":/" in str(value):
        return str(locate(value))
    try:
        if name in ("time_limit", "time_budget", "hang_timeout"):
            seconds = parse_duration(value)
            return seconds if isinstance(value, timedelta) else value
        if name.endswith("_every"):
            Interval.parse(value)
            return int(value) if str(value).isdigit() else value
        for names, (holds, advice) in _RANGES.items():
            if name in names and not holds(value):
                raise ValueError(advice)
    except ValueError as error:
        raise UsageError(f"{name} cannot be {value!r}: {error}.") from None
    if name == "log_with":
        return tuple(re.findall(r"\w+", value) if isinstance(value, str) else value)
    return value

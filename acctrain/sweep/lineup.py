"""This module gives each trial its recipe and its settings, and checks that the trials can be compared."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from acctrain.config.recipes import recorded_recipe
from acctrain.config.settings import UNSET, TrainConfig, resolve
from acctrain.config.units import parse_duration
from acctrain.data.datasets import Data, eval_sets
from acctrain.errors import UsageError
from acctrain.folder.sweep import Sweep, Trial
from acctrain.recipe import Recipe
from acctrain.sweep.candidates import Candidate, config_of, fields_of, rates_around
from acctrain.sweep.sharing import SharedRecipe

Reader = Callable[[Recipe, TrainConfig], tuple[Data, TrainConfig]]


class Lineup:
    """A lineup holds a sweep's candidates, with the data that they have read."""

    def __init__(
        self,
        make_recipe: Callable[[Mapping[str, Any]], Recipe],
        config: TrainConfig,
        tried: list[Candidate],
        *,
        names_a_model: bool,
    ) -> None:
        """`make_recipe` gets the fields that a candidate sets.

        Without any `tried`, the sweep chooses its own rates, and its own models unless the user `names_a_model`.
        """
        self._make_recipe = make_recipe
        self._tried = tried
        self._own_choices = () if tried else ("lr",) if names_a_model else ("lr", "recipe.model")
        self._unread = [make_recipe(fields_of(candidate)) for candidate in tried or [{}]]
        self._shared: dict[str, SharedRecipe] = {}
        self.recipe = self._unread[0]
        self.config = config

    def new_sweep(self, folder: Path) -> Sweep:
        """Return the record that the command asks for. Fields are as in `config.yaml`: typed, and without secrets."""
        recipes = [recorded_recipe(recipe, folder) for recipe in self._unread]
        budget = resolve(self.config, self.recipe.defaults).time_budget
        metric = self.config.best_metric
        return Sweep(
            recipe=recipes[0],
            tried=[
                candidate | {f"recipe.{name}": fields[name] for name in fields_of(candidate)}
                for candidate, fields in zip(self._tried, recipes, strict=False)
            ],
            metric="" if metric in (None, "none", UNSET) else str(metric),
            time_budget=parse_duration(budget) if budget else None,
        )

    def enter(self, sweep: Sweep, read: Reader) -> None:
        """Read the data of each candidate that has yet to train, so that a bad one is refused before any has.

        That gives a new sweep its trials and its metric.
        """
        if not sweep.has_scores:
            sweep.metric = ""
        if sweep.trials:  # A larger model is read in its leg, where a failure costs only that trial.
            waiting = [self._candidate(trial) for trial in sweep.ranking() if not trial.scores]
            candidates = [candidate for candidate in waiting if self._tried or not fields_of(candidate)]
        else:
            candidates = self._tried or [{}]
        bases = []
        for candidate in {_data_key(candidate): candidate for candidate in candidates}.values():
            with self._lending(candidate) as recipe:
                data, config = read(recipe, config_of(candidate, self.config))
                sweep.metric = sweep.metric or _metric_of(data, config)
                bases.append(recipe.score_basis(sweep.metric_name))
                _refuse_unlike_scores(bases[0], bases[-1], sweep.metric_name)
                if not sweep.trials:
                    settings = sweep.tried or rates_around(config.lr)
                    sweep.trials = [Trial(number=number, settings=own) for number, own in enumerate(settings, 1)]
                    sweep.larger_models = dict(recipe.larger_models()) if "recipe.model" in self._own_choices else {}

    @contextmanager
    def lending(self, trial: Trial, **settings: Any) -> Iterator[tuple[Recipe, TrainConfig]]:
        """Yield the recipe and the settings for one job of a trial."""
        candidate = self._candidate(trial)
        with self._lending(candidate) as recipe:
            yield recipe, config_of(candidate, self.config, resume=True, **settings)

    def keep_data_of(self, trials: Iterable[Trial]) -> None:
        """Let go of the data that none of these trials needs."""
        keys = {_data_key(self._candidate(trial)) for trial in trials}
        self._shared = {key: shared for key, shared in self._shared.items() if key in keys}

    @contextmanager
    def _lending(self, candidate: Candidate) -> Iterator[Recipe]:
        make = partial(self._make_recipe, fields_of(candidate))
        shared = self._shared.setdefault(_data_key(candidate), SharedRecipe(make))
        try:
            yield shared.lend()
        finally:
            shared.take_back()

    def _candidate(self, trial: Trial) -> Candidate:
        """Return a trial's settings. The folder may be anybody's, so it has a say only in what the sweep chooses."""
        if self._tried:
            return self._tried[trial.number - 1]
        return {name: value for name, value in trial.settings.items() if name in self._own_choices}


def _data_key(candidate: Candidate) -> str:
    """Return a text that is the same for the candidates whose `build_data` has to give the same."""
    return repr([fields_of(candidate), candidate.get("seed"), candidate.get("init_from")])


def _metric_of(data: Data, config: TrainConfig) -> str:
    """Return the metric that the trials are compared by, or refuse data on which they cannot be."""
    if not (names := list(eval_sets(data))):
        raise UsageError(
            "A sweep compares its candidates on evaluation data, and there is none. Give a built-in recipe "
            "--recipe.eval, or return Data(train, eval=...) from build_data."
        )
    if config.best_metric not in (None, "none"):
        return str(config.best_metric)
    if "" not in names:
        raise UsageError(f"Say what to compare the candidates by, as in --best-metric min:eval/{names[0]}/loss.")
    return "min:eval/loss"


def _refuse_unlike_scores(first: Mapping[str, Any], other: Mapping[str, Any], metric: str) -> None:
    if differing := [name for name in {**first, **other} if first.get(name) != other.get(name)]:
        raise UsageError(
            f"The candidates differ in their {differing[0]}, so their {metric} would not measure "
            "the same thing. Keep that the same, or compare them by a --best-metric that does not depend on it."
        )

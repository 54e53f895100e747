"""Score a model that was loaded plainly from its files: on a user's file, or beside the run that exported it."""

import logging
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acctrain import UsageError, hf
from acctrain.files import Request, Table

if TYPE_CHECKING:
    from acctrain.recipes.base import FileRecipe

logger = logging.getLogger(__name__)

_RUNTIMES = {"onnx": "ONNX Runtime", "adapter": "peft"}
_CHECKED_WITHOUT_EVAL = 64  # training examples


def score_file(kind: "type[FileRecipe[Any]]", request: Request) -> dict[str, Any]:
    """Return the metrics and the tables of a request's model on its file."""
    recipe = _recipe_for(kind, request)
    recipe.scored = request
    examples = recipe.build_data().eval
    scores = _scores(recipe, recipe.load_export(request.model_dir), examples, of_export=True)
    means = {name: value for name, value in scores.items() if isinstance(value, float)}
    return {**means, **recipe.summarize(scores)}


def compare_with_export(
    recipe: "FileRecipe[Any]", model: Any, path: Path, format: str, *, lossy: bool
) -> dict[str, tuple[float, float]]:
    """Return each score of the run's model beside its export's, or raise `RunFailed` if the two disagree."""
    data = recipe.reading.data
    examples = data.eval or [data.train[place] for place in range(min(len(data.train), _CHECKED_WITHOUT_EVAL))]
    with recipe.evaluation_context(model):
        own = _scores(recipe, model, examples, of_export=False)
    theirs = _scores(recipe, recipe.load_export(path), examples, of_export=True)
    count = getattr(examples, "example_count", len(examples))
    hf.compare_scores(own, theirs, count, lossy=lossy)
    if data.eval:  # A subclass's `summarize` may need values that only its own loss returns.
        scorer: Any = next(kind for kind in type(recipe).__mro__ if "plain_scoring" in vars(kind))
        own, theirs = ({**scores, **scorer.summarize(recipe, scores)} for scores in (own, theirs))
    which = "held-out" if data.eval else "training"
    logger.info("The export was run in %s, on %d %s examples.", _RUNTIMES.get(format, format), count, which)
    return {name: (value, theirs[name]) for name, value in own.items() if isinstance(value, float)}


def _recipe_for(kind: "type[FileRecipe[Any]]", request: Request) -> "FileRecipe[Any]":
    """Return the recipe that reads a file as the model's training data was read, where the file has those columns."""
    declared = {one.name for one in fields(kind) if one.init}
    if foreign := {role for role in request.given if f"{role}_column" not in declared}:
        raise UsageError(f"{kind.command_name} has no use for --recipe.{min(foreign)}_column. Leave it out.")
    noted = {name: value for name, value in request.facts.items() if name in kind.noted_fields and name in declared}
    noted |= {"encoding": request.encoding, "header": request.header, "max_lost": request.max_lost}

    def with_columns(columns: Mapping[str, str]) -> "FileRecipe[Any]":
        named: dict[str, Any] = {f"{role}_column": name for role, name in columns.items()}
        return kind(train=request.source, model=str(request.model_dir), **noted | named)

    given = dict.fromkeys(request.facts.get("left_out", ()), "none") | request.given
    with Table.quietly():
        table = with_columns(given).open_file(request.source, "test")
    roles = [role for role in request.trained_columns if f"{role}_column" in declared]
    return with_columns(replace(request, given={}).as_trained(table, roles) | given)


def _scores(recipe: "FileRecipe[Any]", model: Any, examples: Any, *, of_export: bool) -> dict[str, Any]:
    collate, loss, length = recipe.plain_scoring(of_export=of_export)
    data = recipe.reading.data
    batch_size = None if data.rounds else data.eval_batch_size
    return hf.score_examples(model, examples, collate, loss, length or data.length, batch_size)

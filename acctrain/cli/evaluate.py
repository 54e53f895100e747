"""Score a model on a labelled file, or a run's on its own evaluation data. The run folder is not changed."""

import argparse
import dataclasses
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acctrain.bucket.folder import existing_folder
from acctrain.checkpoint.catalog import Catalog
from acctrain.cli.models import MODEL_HELP, find_model, open_folder
from acctrain.cli.parser import add_trust
from acctrain.cli.predict import INPUT_ROLES, boolean, make_request
from acctrain.cli.recipes import BUILT_IN, flag
from acctrain.cli.stored import parse_with_fields, stored_recipe
from acctrain.errors import Refusal, UsageError
from acctrain.files import check_source
from acctrain.folder.atomic import to_json
from acctrain.folder.comparison import format_interval, with_interval
from acctrain.folder.layout import RunFolder
from acctrain.folder.result import format_value
from acctrain.monitor.console import format_rows, show

if TYPE_CHECKING:
    from acctrain.metrics import Evaluation

logger = logging.getLogger(__name__)

_ROLES = (*INPUT_ROLES, "label", "response", "target", "tags", "spans", "negative", "chosen", "rejected")
_READER_OPTIONS = [*(f"{role}_column" for role in _ROLES), "encoding", "header", "max_lost"]
_TABLES_SHOWN = ("Scores by", "Coverage")
_TYPES: dict[str, Any] = {"header": boolean, "max_lost": float}

parse_arguments = parse_with_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=MODEL_HELP)
    add_trust(parser)
    parser.add_argument("file", metavar="FILE", nargs="?", help="labelled rows, in any format that training reads")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    reading = parser.add_argument_group("how to read FILE", "By default, as the training data was read.")
    for name in _READER_OPTIONS:
        spellings = dict.fromkeys([flag(f"recipe.{name}"), f"--recipe.{name}", flag(name)])
        reading.add_argument(*spellings, dest=name, metavar="X", type=_TYPES.get(name, str))


def run(args: argparse.Namespace) -> None:
    reading = {name: value for name in _READER_OPTIONS if (value := vars(args)[name]) is not None}
    reading |= {name: args.fields.pop(name) for name in list(args.fields) if name.endswith("_column")}
    if reading and args.file is None:
        raise UsageError(f"{flag(f'recipe.{min(reading)}')} says how to read FILE. Give one, or leave it out.")
    if args.file is None:
        folder = existing_folder(args.run, trusted=args.trust_checkpoint)
    else:
        folder = open_folder(args.run, trusted=args.trust_checkpoint)
    with redirect_stdout(sys.stderr):  # Whatever the recipe prints must not spoil the JSON.
        evaluation = _evaluate(folder, args, reading)
    if args.json:
        print(to_json(evaluation.metrics, indent=2))
    else:
        _show(evaluation)


def _evaluate(folder: RunFolder, args: argparse.Namespace, reading: dict[str, Any]) -> "Evaluation":
    if args.file is not None and not _can_be_rebuilt(folder):
        return _evaluate_export(folder, args, reading)
    try:
        return _evaluate_run(folder, args, reading)
    except Refusal:
        if args.file is None or not folder.has_model() or folder.read_config()["recipe"]["class"] not in BUILT_IN:
            raise
    logger.info("The run's data or base model has changed since, so its export is scored on its own.")
    return _evaluate_export(folder, args, reading)


def _can_be_rebuilt(folder: RunFolder) -> bool:
    """Return whether a folder is to be scored as a run. That also finds the rows that were trained on."""
    if not folder.holds_a_run():
        return False
    recorded = folder.read_config().get("recipe", {})
    if not folder.has_model() or (recorded and recorded["class"] not in BUILT_IN):
        return True
    try:
        check_source(str(recorded.get("train", "")))
    except UsageError:
        return False
    model = Path(str(recorded.get("model")))
    return bool(recorded and Catalog(folder).names()) and (model.exists() or not model.is_absolute())


def _evaluate_run(folder: RunFolder, args: argparse.Namespace, reading: dict[str, Any]) -> "Evaluation":
    if not Catalog(folder).names():
        raise UsageError(f"{folder.shown} has no checkpoint, so there is no model to score.")
    if not folder.config.exists():
        raise UsageError(f"{folder.shown} has lost its config.yaml, which names the recipe.")
    recipe, config = stored_recipe(folder, folder.read_config(), args)
    from acctrain.trainer import Trainer

    if args.file is not None:
        recipe = recipe.with_eval_file(args.file, **reading)
    config = dataclasses.replace(config, output_dir=folder.shown, resume=True)
    trainer = Trainer(recipe, config)
    trainer._folder.trusted = folder.trusted  # A script trusts its output_dir, but RUN may be anybody's.
    if not trainer._built().eval_sets:
        raise UsageError(
            f"{folder.shown} has no evaluation data. Give a labelled FILE or, in a recipe of your own, "
            "return Data(train, eval=...)."
        )
    return trainer._evaluation()


def _evaluate_export(folder: RunFolder, args: argparse.Namespace, reading: dict[str, Any]) -> "Evaluation":
    if args.fields:
        raise UsageError(f"{flag(f'recipe.{min(args.fields)}')} is for a run's recipe, and a model has none.")
    check_source(args.file)
    model = find_model(folder, trusted=args.trust_checkpoint)
    from acctrain.metrics import Evaluation

    evaluation = Evaluation(0, {}, {}, {})
    evaluation.add("", model.recipe.evaluate_file(make_request(model, args.file, None, reading)))
    return evaluation


def _show(evaluation: "Evaluation") -> None:
    """Print each metric with its interval, and then the tables that hold only labels and numbers."""
    width = max(map(len, evaluation.metrics), default=0)
    for name, value in evaluation.metrics.items():
        show(f"{name:<{width}}  {with_interval(format_value(value), format_interval(evaluation.intervals, name))}")
    for title, rows in evaluation.tables.items():
        if rows and title.startswith(_TABLES_SHOWN):
            # A calibration on this file is not the export's, so only the model's own confidence is shown.
            rows = [{name: cell for name, cell in row.items() if "calibrated" not in name} for row in rows]
            show(f"\n{title}\n{format_rows(rows)}")

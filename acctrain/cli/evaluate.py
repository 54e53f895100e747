"""Score a run's model: on its own evaluation data or, if its recipe reads files, on another labelled file.

The run's recipe and data must still be there. The run folder is not changed.
"""

import argparse
import dataclasses
import sys
from contextlib import redirect_stdout
from typing import Any

from acctrain.bucket.folder import existing_folder
from acctrain.checkpoint.catalog import Catalog
from acctrain.cli.parser import add_trust
from acctrain.cli.predict import INPUT_ROLES, boolean
from acctrain.cli.recipes import flag
from acctrain.cli.stored import parse_with_fields, stored_recipe
from acctrain.errors import UsageError
from acctrain.folder.atomic import to_json
from acctrain.folder.layout import RunFolder
from acctrain.folder.result import format_value
from acctrain.monitor.console import show

_ROLES = (*INPUT_ROLES, "label", "response", "tags", "spans", "negative", "chosen", "rejected")
_READER_OPTIONS = [*(f"{role}_column" for role in _ROLES), "encoding", "header", "max_lost"]
_TYPES: dict[str, Any] = {"header": boolean, "max_lost": float}

parse_arguments = parse_with_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or URL")
    add_trust(parser)
    parser.add_argument("file", metavar="FILE", nargs="?", help="labelled rows, in any format that training reads")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    reading = parser.add_argument_group("how to read FILE", "By default, as the training data was read.")
    for name in _READER_OPTIONS:
        spellings = dict.fromkeys([flag(f"recipe.{name}"), f"--recipe.{name}", flag(name)])
        reading.add_argument(*spellings, dest=name, metavar="X", type=_TYPES.get(name, str))


def run(args: argparse.Namespace) -> None:
    folder = existing_folder(args.run, trusted=args.trust_checkpoint)
    if not Catalog(folder).names():
        raise UsageError(f"{folder.shown} has no checkpoint, so there is no model to score.")
    if not folder.config.exists():
        raise UsageError(f"{folder.shown} has lost its config.yaml, which names the recipe.")
    reading = {name: value for name in _READER_OPTIONS if (value := vars(args)[name]) is not None}
    reading |= {name: args.fields.pop(name) for name in list(args.fields) if name.endswith("_column")}
    if reading and args.file is None:
        raise UsageError(f"{flag(f'recipe.{min(reading)}')} says how to read FILE. Give one, or leave it out.")
    with redirect_stdout(sys.stderr):  # Whatever the recipe prints must not spoil the JSON.
        metrics = _evaluate(folder, args, reading)
    if args.json:
        print(to_json(metrics, indent=2))
    else:
        for name, value in metrics.items():
            show(f"{name:<{max(map(len, metrics))}}  {format_value(value)}")


def _evaluate(folder: RunFolder, args: argparse.Namespace, reading: dict[str, Any]) -> dict[str, float]:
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
    return trainer.evaluate()

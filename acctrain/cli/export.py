"""Write the model of a run's newest checkpoint, in a format for the place where it will run.

The run's recipe and data must still be there. The export is run on held-out examples, and is kept only if it agrees.
"""

import argparse
import dataclasses
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acctrain.bucket.folder import existing_folder
from acctrain.checkpoint.catalog import Catalog
from acctrain.cli.parser import add_overwrite, add_trust
from acctrain.cli.stored import load_run, parse_with_fields
from acctrain.config.recipes import recipe_name
from acctrain.config.url import local_path
from acctrain.errors import RunFailed, UsageError, require
from acctrain.folder.layout import RunFolder
from acctrain.folder.replacing import merged_into, swapped_in
from acctrain.folder.result import Result, write_result
from acctrain.monitor.console import format_rows, say, show

if TYPE_CHECKING:
    from acctrain.update.state import TrainState

# Each format has the modules that it needs, which the extra of its name installs, and its narrower type.
_FORMATS = {
    "transformers": ((), None),
    "adapter": ((), None),
    "gguf": (("gguf",), "q8_0"),
    "onnx": (("onnx", "onnxruntime", "onnxscript"), "int8"),
}

parse_arguments = parse_with_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or URL")
    add_trust(parser)
    parser.add_argument("--output", metavar="FOLDER", help="where to write it (default: RUN/model)")
    parser.add_argument("--format", choices=_FORMATS, default="transformers", help="(default: %(default)s)")
    parser.add_argument(
        "--quantize", choices=["q8_0", "int8"], help="8-bit weights: q8_0 for gguf (default f16), int8 for onnx (fp32)"
    )
    parser.add_argument("--no-check", action="store_true", help="keep the export without running it")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    output = local_path(args.output, "--output").expanduser() if args.output else None
    _check_format(args, output)
    folder = existing_folder(args.run, trusted=args.trust_checkpoint)
    writes_own_model = output is None or output.resolve() == folder.model.resolve()
    if writes_own_model and folder.status() == "running":
        raise UsageError(
            f"{folder.shown} is running, and its model/ is that job's. Give --output FOLDER, or stop the run."
        )
    if not Catalog(folder).names():
        raise UsageError(f"{folder.shown} has no checkpoint yet, so there is nothing to export.")
    result = folder.read_result()
    if args.output is None and result and result.model_step is not None and folder.has_model():
        show(f"{folder.shown / 'model'} already holds the run's model, of step {result.model_step}.")
        return
    with folder.claimed() if writes_own_model else nullcontext():
        step = _export(folder, output, args)
        if not output and not folder.send_model():
            raise RunFailed(f"Could not upload the model to {folder.shown}. Try again, or give --output FOLDER.")
        if result and not args.output:
            dropped = [name for name in result.dropped if name != "export"]
            write_result(folder.result, dataclasses.replace(result, model_step=step, dropped=dropped))
    show(f"Exported the weights of step {step} to {args.output or folder.shown / 'model'}.")


def _check_format(args: argparse.Namespace, output: Path | None) -> None:
    """Refuse flags that do not go together, and a format whose packages are missing."""
    modules, narrower = _FORMATS[args.format]
    if args.quantize and args.quantize != narrower:
        suited = next(name for name, (_, own) in _FORMATS.items() if own == args.quantize)
        raise UsageError(f"--quantize {args.quantize} is for --format {suited}.")
    is_a_run_s = output is None or (
        output.resolve().name == "model" and RunFolder(output.resolve().parent).holds_a_run()
    )
    if args.format != "transformers" and is_a_run_s:
        raise UsageError(
            f"A run's model/ stays as it is. Give --format {args.format} a folder of its own, with --output."
        )
    for module in modules:
        if not find_spec(module):
            require(module, args.format)


def _export(folder: RunFolder, output: Path | None, args: argparse.Namespace) -> int:
    """Write and check the newest checkpoint's model, add its card, and return the step of the weights."""

    def refuse_other_format(recipe: Any) -> None:
        if args.format not in (formats := ["transformers", *recipe.export_formats]):
            raise UsageError(
                f"{recipe_name(recipe)} has no export as {args.format}. Choose from: {', '.join(formats)}."
            )

    say(f"Loading {folder.shown}, its model and its data.")
    state, settings = load_run(folder, args, refuse_other_format)

    from acctrain.data.datasets import size_of
    from acctrain.export.card import write_card
    from acctrain.export.model import export_model

    recipe = state.recipe

    def write_and_check(model: Any, path: Path) -> None:
        if args.format == "transformers":
            recipe.export(model, path)
        else:
            recipe.export_as(model, path, args.format, args.quantize)
        try:
            scores = {} if args.no_check else recipe.check_export(model, path, args.format, args.quantize)
        except Exception as error:
            error.add_note("Nothing was kept. To write it unchecked, add --no-check.")
            raise
        if scores:
            show(format_rows([{"": name, "run": own, "export": theirs} for name, (own, theirs) in scores.items()]))

    path = output or folder.model
    staging = partial(merged_into, run=folder, overwrite=args.overwrite) if output else swapped_in
    export_model(state, path, staging, export=write_and_check)
    scored = _scores_of(state)
    write_card(path, settings, size_of(state.data.train), scored.step, scored, overwrite=args.overwrite)
    return scored.step


def _scores_of(state: "TrainState") -> Result:
    """Return the step of the exported weights, with what the checkpoint knows of their scores."""
    from acctrain.data.datasets import count_evaluated

    best = state.best
    result = Result(status="paused", stop_reason="", step=(best.chosen or state.progress).step, num_processes=1)
    if not best.chosen or best.is_stale:
        return result
    return dataclasses.replace(
        result,
        metrics=best.chosen.metrics,
        intervals=best.chosen.intervals,
        baseline=best.baseline or {},
        baseline_intervals=best.baseline_intervals,
        eval_examples=count_evaluated(state.data),
    )

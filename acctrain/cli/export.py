"""Write the model of a paused or killed run's newest checkpoint. The run's recipe and data must still be there."""

import argparse
import dataclasses
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from acctrain.bucket.folder import existing_folder
from acctrain.checkpoint.catalog import Catalog
from acctrain.cli.parser import add_overwrite, add_trust
from acctrain.cli.stored import parse_with_fields, stored_recipe
from acctrain.config.recipes import recorded_recipe
from acctrain.config.url import local_path
from acctrain.errors import RunFailed, UsageError
from acctrain.folder.layout import RunFolder
from acctrain.folder.replacing import merged_into, swapped_in
from acctrain.folder.result import write_result
from acctrain.monitor.console import show

parse_arguments = parse_with_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or URL")
    add_trust(parser)
    parser.add_argument("--output", metavar="FOLDER", help="where to write it (default: RUN/model)")
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    output = local_path(args.output, "--output").expanduser() if args.output else None
    folder = existing_folder(args.run, trusted=args.trust_checkpoint)
    if args.output is None and folder.status() == "running":
        raise UsageError(
            f"{folder.shown} is running, and its model/ is that job's. Give --output FOLDER, or stop the run."
        )
    if not Catalog(folder).names():
        raise UsageError(f"{folder.shown} has no checkpoint yet, so there is nothing to export.")
    result = folder.read_result()
    if args.output is None and result and result.model_step is not None and folder.has_model():
        show(f"{folder.shown / 'model'} already holds the run's model, of step {result.model_step}.")
        return
    with nullcontext() if args.output else folder.claimed():
        step = _export(folder, output, args)
        if not output and not folder.send_model():
            raise RunFailed(f"Could not upload the model to {folder.shown}. Try again, or give --output FOLDER.")
        if result and not args.output:
            dropped = [name for name in result.dropped if name != "export"]
            write_result(folder.result, dataclasses.replace(result, model_step=step, dropped=dropped))
    show(f"Exported the weights of step {step} to {args.output or folder.shown / 'model'}.")


def _export(folder: RunFolder, output: Path | None, args: argparse.Namespace) -> int:
    """Rebuild the recipe, write the newest checkpoint's model and its card, and return the step of the weights."""
    from acctrain.data.datasets import size_of
    from acctrain.export.card import write_card
    from acctrain.export.model import export_model
    from acctrain.job.building import build
    from acctrain.job.state import load_for_use, read_newest
    from acctrain.parallel.connect import connect
    from acctrain.parallel.group import ProcessGroup

    catalog = Catalog(folder)
    group = ProcessGroup(connect(None))
    saved = read_newest(catalog, group)
    assert saved is not None
    recipe, config = stored_recipe(folder, folder.read_config() or saved["settings"], args)
    state = build(recipe, config, group, saved)
    assert state is not None
    load_for_use(saved, state)
    export_model(
        state, output or folder.model, partial(merged_into, overwrite=args.overwrite) if output else swapped_in
    )
    best = state.best.chosen
    step = (best or state.progress).step
    metrics = best.metrics if best and not state.best.is_stale else {}
    # Only the recipe itself knows which of its fields are secret: an older checkpoint holds them all.
    settings = saved["settings"] | {"recipe": recorded_recipe(recipe, folder.path)}
    write_card(output or folder.model, settings, size_of(state.data.train), step, metrics, overwrite=args.overwrite)
    return step

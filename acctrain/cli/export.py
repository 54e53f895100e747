"""Write the model of a paused or killed run's newest checkpoint. The run's recipe and data must still be there."""

import argparse
import dataclasses
from contextlib import nullcontext
from pathlib import Path

from acctrain.cli.settings import from_values
from acctrain.errors import UsageError
from acctrain.folder import atomic
from acctrain.folder.result import write_result
from acctrain.folder.run import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="where to write it (default: RUN/model)")


def run(args: argparse.Namespace) -> None:
    folder = RunFolder.existing(args.run)
    if args.output is None and folder.status() == "running":
        raise UsageError(
            f"{folder.shown} is running, and its model/ is that job's. Give --output FOLDER, or stop the run."
        )
    if not folder.list_checkpoints():
        raise UsageError(f"{folder.shown} has no checkpoint yet, so there is nothing to export.")
    result = folder.read_result()
    if args.output is None and result and result.model_step is not None and folder.model.exists():
        print(f"{folder.shown / 'model'} already holds the run's model, of step {result.model_step}.")
        return
    with nullcontext() if args.output else folder.claimed():
        step = _export(folder, args.output, args)
        if result and not args.output:
            write_result(folder.result, dataclasses.replace(result, model_step=step))
    print(f"Exported the weights of step {step} to {args.output or folder.shown / 'model'}.")


def _export(folder: RunFolder, output: Path | None, args: argparse.Namespace) -> int:
    from acctrain.core.data import size_of
    from acctrain.runtime.connect import connect
    from acctrain.runtime.team import Team
    from acctrain.saving.card import write_card
    from acctrain.saving.export import export_model, merged_into
    from acctrain.saving.restore import load_checkpoint, read_settings
    from acctrain.training.building import build

    checkpoint = folder.newest_whole_checkpoint()
    assert checkpoint is not None
    settings = read_settings(checkpoint)
    command = from_values(folder.read_config() or settings, args)
    team = Team(connect(None))
    learner = build(*command.build(), team)
    assert learner is not None
    state, _ = load_checkpoint(checkpoint, learner, training=False)
    export_model(learner, team, output or folder.model, merged_into if output else atomic.new_folder)
    step, metrics = (state.best.step, state.best.metrics) if state.best else (state.step, {})
    write_card(output or folder.model, settings, size_of(learner.data.train), step, metrics)
    return step

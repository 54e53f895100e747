"""Pause a running run with a checkpoint, from any machine that sees its folder."""

import argparse

from acctrain.errors import UsageError
from acctrain.folder.layout import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")


def run(args: argparse.Namespace) -> None:
    folder = RunFolder.existing(args.run)
    if (status := folder.status()) != "running":
        print(f"{folder.shown} is not running ({status}), so there is nothing to stop.")
        return
    try:
        folder.stop.touch()
    except OSError as error:
        raise UsageError(f"Cannot create {folder.stop}: {error.strerror}. Send the job SIGTERM instead.") from None
    print(f"Asked {folder.shown} to pause. Its training command resumes it.")

"""Pause a running run with a checkpoint, from any machine that sees its folder."""

import argparse

from acctrain.bucket.folder import existing_folder
from acctrain.monitor.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or URL")


def run(args: argparse.Namespace) -> None:
    folder = existing_folder(args.run)
    if (status := folder.status()) != "running":
        show(f"{folder.shown} is not running ({status}), so there is nothing to stop.")
        return
    folder.request_stop()
    show(f"Asked {folder.shown} to pause. Its training command resumes it.")

"""Show where a run stands: running, paused, finished, failed or killed."""

import argparse

from acctrain.bucket.folder import existing_folder
from acctrain.monitor.console import show
from acctrain.monitor.status import describe_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or URL")


def run(args: argparse.Namespace) -> None:
    show(describe_run(existing_folder(args.run)))

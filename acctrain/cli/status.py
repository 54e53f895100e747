"""Show where a run stands: running, paused, finished, failed or killed."""

import argparse

from acctrain.folder.layout import RunFolder
from acctrain.monitor.status import describe_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")


def run(args: argparse.Namespace) -> None:
    print(describe_run(RunFolder.existing(args.run)))

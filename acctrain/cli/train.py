"""Train a recipe. The same command resumes a run that was paused or killed."""

import argparse
import time

from acctrain.cli.settings import CommandLine, add_recipe_arguments, read_command_line
from acctrain.launching.launcher import job_start

TAKES_A_RECIPE = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--processes", type=int, metavar="N", help="start this many processes on this machine")


def run(args: argparse.Namespace) -> None:
    command = read_command_line(args.parser, args.words)
    if command.options.processes in (None, 1):
        _train(command)
    else:
        from acctrain.launching.elastic import run_on_processes

        run_on_processes(_train, (command,), command.options.processes, job_start() or time.monotonic())


def _train(command: CommandLine) -> None:
    from acctrain.trainer import Trainer

    Trainer(*command.build()).fit()

"""Train a recipe. The same command resumes a run that was paused or killed."""

import argparse
import os
import time
from collections.abc import Callable
from importlib import import_module

from acctrain.cli.settings import CommandLine, add_recipe_arguments, read_command_line
from acctrain.config.settings import UNSET
from acctrain.launching.cluster import adopt_cluster_ranks
from acctrain.launching.imports import importing_libraries
from acctrain.launching.launcher import job_start


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--processes", type=int, metavar="N", help="start this many processes on this machine")


def parse_arguments(parser: argparse.ArgumentParser, words: list[str]) -> CommandLine:
    adopt_cluster_ranks()  # Even an error in the command line is reported by rank.
    return read_command_line(parser, words)


def run(command: CommandLine) -> None:
    command.announce("Starting")
    start(_train, command, restarts_of(command))


def restarts_of(command: CommandLine) -> int:
    return 0 if str(command.config.max_restarts) == UNSET else int(command.config.max_restarts)


def start(job: Callable[[CommandLine], None], command: CommandLine, restarts: int) -> None:
    """Run a job in this process, or on new ones if there are to be several, or `restarts`."""
    processes = 1 if command.options.processes is None else command.options.processes
    if processes == 1 and (not restarts or "LOCAL_RANK" in os.environ):
        job(command)
    else:
        with importing_libraries():
            from acctrain.launching.elastic import run_on_processes

        run_on_processes(job, (command,), processes, job_start() or time.monotonic(), restarts)


def _train(command: CommandLine) -> None:
    with importing_libraries():
        from acctrain.trainer import Trainer

        import_module("torch._dynamo")  # Any optimizer would import it later, and more slowly.

    Trainer(*command.build()).fit()

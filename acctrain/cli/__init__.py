"""This package is the `acctrain` command. Each subcommand imports torch late, so that the quick ones stay quick."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from acctrain import __version__
from acctrain.cli.parser import Parser
from acctrain.errors import RunFailed, UsageError, with_notes
from acctrain.launching.launcher import declare_job, follow_launcher, launch_time
from acctrain.launching.reporting import print_tracebacks_safely, stay_quiet
from acctrain.monitor.console import say, showing_warnings

_COMMANDS = {
    "train": "train a recipe, or resume its run",
    "sweep": "find the best of several settings within one time budget",
    "check": "try a recipe and its data before queueing a job",
    "evaluate": "score a run's model, or any model on a labelled file",
    "predict": "add a model's predictions to a file",
    "chat": "talk to a language model",
    "audit": "list the training rows that are likely mislabelled",
    "status": "show where a run stands",
    "stop": "pause a running run",
    "export": "write a run's model for transformers, peft, llama.cpp or ONNX Runtime",
    "push": "upload a model to the Hugging Face Hub",
    "report": "draw runs on one HTML page",
}


def main(words: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 when finished or paused, 2 for bad usage or input, 1 for a failure and 130 for Ctrl-C."""
    if words is None:
        words = sys.argv[1:]
        declare_job(launch_time())
        follow_launcher()
        print_tracebacks_safely()
    try:
        with showing_warnings(int(os.environ.get("RANK", 0))):
            _dispatch(list(words))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has gone, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, RunFailed) as error:
        if not stay_quiet(error):
            say(f"error: {with_notes(error)}")
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _dispatch(words: list[str]) -> None:
    listing = "\n".join(f"  {name:<9} {summary}" for name, summary in _COMMANDS.items())
    parser = Parser("acctrain", description=f"Training on borrowed time.\n\ncommands:\n{listing}")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see acctrain COMMAND --help")
    name = parser.parse_args(words[:1] or ["--help"]).command

    command = import_module(f"acctrain.cli.{name}")
    parser = Parser(f"acctrain {name}", description=command.__doc__)
    command.add_arguments(parser)
    parse = getattr(command, "parse_arguments", Parser.parse_args)  # Some commands' flags depend on a recipe.
    command.run(parse(parser, words[1:]))

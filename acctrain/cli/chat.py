"""Talk to a language model, with the template that it was trained with.

Each line is a question. /clear starts a new conversation, and Ctrl-D or /exit ends it.
"""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress

from acctrain.cli.models import MODEL_HELP, find_model, open_folder
from acctrain.cli.parser import add_generation
from acctrain.errors import UsageError
from acctrain.monitor.console import say
from acctrain.redaction import printable

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=MODEL_HELP)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    add_generation(parser, max_new_tokens=1024)


def run(args: argparse.Namespace) -> None:
    folder = open_folder(args.run)
    say(f"Loading {folder.shown}.")
    found = find_model(folder)
    facts = found.facts
    if "control_tokens" not in facts or found.recipe.command_name not in ("causal-lm", "preference", "grpo"):
        raise UsageError(f"{args.run} is no language model from causal-lm, preference or grpo. Use acctrain predict.")
    if "text" in facts["columns"] or facts.get("chat") is False:
        raise UsageError(f"{args.run} was trained on plain text, and has no chat template. Use acctrain predict.")
    if "system" in facts["always_filled"] and args.system is None:
        raise UsageError("Every training row had a system prompt. Give one with --system, or --system '' for none.")

    from acctrain.hf.answers import load_responder
    from acctrain.hf.generation.conversing import Dialogue
    from acctrain.hf.generation.sampling import Sampling

    sampling = Sampling(args.temperature, args.top_p, args.seed)
    model, responder = load_responder(found.folder, facts, is_chat=True)
    dialogue = Dialogue(model, responder, args.system or "", sampling, args.max_new_tokens)
    for question in _questions():
        if question == "/clear":
            dialogue.clear()
            continue
        try:
            has_ended = dialogue.answer(question, lambda text: print(printable(text), end="", flush=True))
            print()
            if not has_ended:
                logger.warning("The answer was cut off by --max-new-tokens or the model's limit.")
        except (KeyboardInterrupt, UsageError) as error:
            if not sys.stdin.isatty():
                raise
            say(f"\n{str(error) or 'Stopped.'}")  # At a terminal, only this turn is given up.


def _questions() -> Iterator[str]:
    """Yield the lines that are not blank, until the input ends."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        say("Ask something. /clear starts anew, and Ctrl-D ends.")
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` its editing keys.
    with suppress(EOFError):
        while (line := input("> " if is_typed else "").strip()) != "/exit":
            if line:
                yield line

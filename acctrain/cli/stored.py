"""This module rebuilds a recipe from a run folder, without running untrusted code or guessing a secret."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from acctrain.checkpoint.catalog import Catalog
from acctrain.cli.recipes import BUILT_IN, flag
from acctrain.cli.settings import from_values, split_words
from acctrain.config.recipes import SCRIPT, recorded_recipe
from acctrain.config.recording import DEFAULT, is_left_out
from acctrain.config.settings import TrainConfig
from acctrain.errors import UsageError
from acctrain.folder.layout import RunFolder
from acctrain.folder.provenance import is_own_run
from acctrain.launching.imports import importing_libraries
from acctrain.redaction import is_secret

if TYPE_CHECKING:
    from acctrain.update.state import TrainState

FIELDS_HELP = (
    "A recipe's field that config.yaml leaves out, such as a secret, is given as\n--recipe.FIELD VALUE, or in the "
    "variable ACCTRAIN_RECIPE_FIELD."
)


def parse_with_fields(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse a command's words. Each `--recipe.FIELD` that the parser does not know goes into `fields`."""
    command_words: list[str] = []
    field_words: list[str] = []
    awaits_value = False
    for word in words:
        is_field = word.startswith("--recipe.") and word.partition("=")[0] not in parser._option_string_actions
        if is_field or (awaits_value and not word.startswith("--")):
            field_words.append(word)
        else:
            command_words.append(word)
        awaits_value = is_field and "=" not in word
    parser.epilog = FIELDS_HELP
    _, flags = split_words(field_words)
    fields = {name.removeprefix("recipe."): value for name, value in flags.items()}
    return parser.parse_args(command_words, argparse.Namespace(fields=fields))


def stored_recipe(folder: RunFolder, settings: dict[str, Any], args: argparse.Namespace) -> tuple[Any, TrainConfig]:
    """Return the recipe and the settings of a run, with the fields in `args` in the place of those left out."""
    command = from_values(settings, args)
    if not args.trust_checkpoint:
        refuse_untrusted_recipe(folder, command.reference)
    for name in args.fields:
        recorded = command.recipe_values.get(name)
        if not (is_left_out(recorded) or recorded == DEFAULT or is_secret(name, recorded)):
            raise UsageError(
                f"{flag(f'recipe.{name}')} cannot be given here: the recipe is built as {folder.shown} recorded it, "
                "and only a field that its config.yaml leaves out takes a flag."
            )
    recipe, config = dataclasses.replace(command, recipe_values=command.recipe_values | args.fields).build()
    for reference in () if args.trust_checkpoint else recipe.named_code():
        _refuse_unless_own(folder, "the function", reference)
    return recipe, dataclasses.replace(config, trust_checkpoint=args.trust_checkpoint)


def load_run(
    folder: RunFolder, args: argparse.Namespace, check: Callable[[Any], None] = lambda recipe: None
) -> tuple["TrainState", dict[str, Any]]:
    """Rebuild a run's recipe with its newest checkpoint, and return that with the settings, less any secrets.

    `check` may refuse the recipe before its data and its model are read.
    """
    if not Catalog(folder).names():
        raise UsageError(f"{folder.shown} has no checkpoint yet, so it has no model.")
    with importing_libraries():
        from acctrain.job.building import build
        from acctrain.job.state import load_for_use, read_newest
        from acctrain.parallel.connect import connect
        from acctrain.parallel.group import ProcessGroup

    group = ProcessGroup(connect(None))
    saved = read_newest(Catalog(folder), group)
    assert saved is not None
    recipe, config = stored_recipe(folder, folder.read_config() or saved["settings"], args)
    check(recipe)
    state = build(recipe, config, group, saved)
    assert state is not None
    load_for_use(saved, state)
    # Only the recipe itself knows which of its fields are secret: an older checkpoint holds them all.
    return state, saved["settings"] | {"recipe": recorded_recipe(recipe, folder.path)}


def refuse_untrusted_recipe(folder: RunFolder, reference: str) -> None:
    """Refuse to import what a run folder names, unless it is built in or the user has trained that run with it."""
    runs_nothing = reference.replace("_", "-") in BUILT_IN or reference.startswith(("__main__:", SCRIPT))
    if not runs_nothing:
        _refuse_unless_own(folder, "the recipe", reference)


def _refuse_unless_own(folder: RunFolder, kind: str, reference: str) -> None:
    if not is_own_run(folder, reference):
        raise UsageError(
            f"{folder.shown} names {kind} {reference}, and loading that runs its code. There is no record that you "
            f"trained this folder with it, so it may be a copy. If you trust it, pass --trust-checkpoint."
        )

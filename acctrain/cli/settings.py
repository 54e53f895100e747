"""This module reads a recipe and a `TrainConfig` from flags, which override `--config`, which overrides defaults."""

import argparse
import dataclasses
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from acctrain.cli.recipes import BUILT_IN, flag, load_fields_class, load_recipe_class, make_recipe
from acctrain.config.fields import check_names, field_help
from acctrain.config.recipes import recipe_fields
from acctrain.config.recording import is_required
from acctrain.config.settings import HogwildConfig, TrainConfig, layered, make_config, plain, resolve
from acctrain.config.url import local_path, locate
from acctrain.errors import UsageError
from acctrain.folder.layout import RunFolder
from acctrain.monitor.console import say
from acctrain.redaction import is_secret, remember_secrets

_GROUPS = ("recipe", "hogwild")


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE] [--config FILE] [--recipe.FIELD VALUE] [--SETTING VALUE]"
    parser.description = f"{parser.description}\n\nRECIPE is {', '.join(BUILT_IN)}, file.py[:Class] or module:Class.\n"
    parser.description += "The default is digits. Name a recipe before --help to see its own fields and defaults."
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of settings; flags beat it")


@dataclasses.dataclass
class CommandLine:
    """A command line holds the parsed settings, and names a recipe that has not been imported yet."""

    options: argparse.Namespace  # These are the command's own flags, such as --json.
    reference: str
    recipe_values: dict[str, Any]
    config: TrainConfig

    def check_fields(self) -> Any:
        """Check a built-in recipe's fields and paths with no slow import, and return the fields, or else None."""
        if not (kind := load_fields_class(self.reference)):
            return None
        fields = make_recipe(kind, self.recipe_values)
        folder = locate(self.config.output_dir or Path("runs", self.reference.replace("_", "-")))
        if isinstance(folder, Path) and not RunFolder(folder).holds_a_run():  # A finished run needs no files.
            fields.check_paths()
        return fields

    def announce(self, doing: str) -> None:
        """Check the fields, and say what happens next."""
        fields = self.check_fields()
        reads = f", then reading {fields.train} and loading the model" if fields else ""
        if not sys.modules.get("torch") and not int(os.environ.get("RANK", 0)):
            say(f"{doing} {self.reference}: importing its libraries{reads}.")

    def build(self) -> tuple[Any, TrainConfig]:
        return make_recipe(load_recipe_class(self.reference), self.recipe_values), self.config


def read_command_line(parser: argparse.ArgumentParser, words: list[str]) -> CommandLine:
    """Parse a command line, and check all that can be checked without importing the recipe."""
    wants_help = any(word in ("-h", "--help") for word in words)
    options, rest = parser.parse_known_args([word for word in words if word not in ("-h", "--help")])
    positional, flags = split_words(rest)
    remember_secrets(flags)
    if wants_help:
        _show_help(parser, positional[0] if positional else None)
    if len(positional) > 1:
        parser.error(f"'{positional[1]}' stands alone. A file or a value goes after a flag, such as --recipe.train")
    known = [*plain(TrainConfig()), *(f"hogwild.{name}" for name in vars(HogwildConfig())), *vars(options)]
    check_names(
        [flag(name)[2:] for name in flags if not name.startswith("recipe.")],
        [flag(name)[2:] for name in known],
        "flag",
        "--",
    )
    values = _read_file(options.config) if options.config else {}
    return from_values(layered(values, flags), options, *positional)


def from_values(values: Mapping[str, Any], options: argparse.Namespace, reference: str | None = None) -> CommandLine:
    """Split settings into the recipe's name, its fields and a `TrainConfig`. `reference` overrides the name."""
    values = dict(flatten(values))
    remember_secrets(values)
    groups = {
        group: {key.partition(".")[2]: values.pop(key) for key in list(values) if key.startswith(f"{group}.")}
        for group in _GROUPS
    }
    named = groups["recipe"].pop("class", None) or values.pop("recipe", None)
    config = make_config({"hogwild": groups["hogwild"]} | values)
    return CommandLine(options, str(reference or named or "digits"), groups["recipe"], config)


def flatten(values: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield settings under dotted keys with underscores: `recipe: {max-length: 8}` gives `recipe.max_length`."""
    for key, value in values.items():
        if key in _GROUPS and isinstance(value, Mapping):
            yield from ((f"{key}.{inner}".replace("-", "_"), item) for inner, item in value.items())
        else:
            yield str(key).replace("-", "_"), value


def split_words(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the positional words, and the flags with their values. A flag without a value is true."""
    flags: dict[str, Any] = {}
    positional = []
    waiting = None  # This is the flag whose value the next word may be.
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            flags[name] = value if equals else True
            waiting = None if equals else name
        elif waiting:
            flags[waiting] = word
            waiting = None
        else:
            positional.append(word)
    return positional, flags


class _UniqueKeyLoader(yaml.SafeLoader):
    """A unique-key loader refuses a YAML key that is set twice, where PyYAML would keep the last value."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"'{twice[0]}' is set twice")
        return super().construct_mapping(node, deep)


def _read_file(path: Path) -> dict[str, Any]:
    file = local_path(path, "--config").expanduser()
    try:
        values = yaml.load(file.read_bytes(), _UniqueKeyLoader) or {}
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        line = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path} is not valid YAML: {error.problem or error.context}{line}.") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold settings, one a line, such as `batch_size: 64`.")
    if "distributed_type" in values:
        raise UsageError(
            f"{path} is a launcher's config. Give it to `accelerate launch --config_file`, before the script."
        )
    values = dict(flatten(values))
    folder = RunFolder(file.parent)
    if file == folder.shown / folder.config.name and folder.holds_a_run():
        values.pop("trust_checkpoint", None)  # A run folder must not vouch for itself.
    return values


def _shown_default(field: dataclasses.Field[Any]) -> Any:
    """Return a field's default for the help: `...` if it is required, and None if there is none to show."""
    if is_required(field):
        return ...
    is_hidden = field.default is dataclasses.MISSING or not field.repr or is_secret(field.name, field.default)
    return None if is_hidden else field.default


def _show_help(parser: argparse.ArgumentParser, reference: str | None) -> None:
    def describe(title: str, rows: Mapping[str, tuple[str, Any]], about: str | None = None) -> None:
        group = parser.add_argument_group(title, about and about.replace("%", "%%"))
        for name, (text, default) in rows.items():
            if default is None:
                note = ""
            elif default is ...:
                note = " (required)"
            else:
                note = f" (default: {default})"
            group.add_argument(flag(name), metavar="X", help=f"{text}{note}".replace("%", "%%"))

    defaults: Any = {}
    fitted: Mapping[str, str] = {}
    if reference:
        cls = load_recipe_class(reference)
        fields = recipe_fields(cls)
        texts = field_help(cls) if fields else {}
        values = {field.name: _shown_default(field) for field in fields}
        describe(
            reference, {f"recipe.{name}": (texts[name], value) for name, value in values.items()}, inspect.getdoc(cls)
        )
        defaults = cls.defaults
        fitted = getattr(cls, "fitted_help", {})
        if isinstance(defaults, property):
            defaults = cls(**{name: "" for name, value in values.items() if value is ...}).defaults
    settings: dict[str, Any] = plain(resolve(TrainConfig(), defaults)) | {**fitted}
    rows = {name: (text, settings[name]) for name, text in field_help(TrainConfig).items() if name != "hogwild"}
    for name, text in field_help(HogwildConfig).items():
        rows[f"hogwild.{name}"] = (text, settings["hogwild"][name])
    describe("settings", rows)
    parser.print_help()
    parser.exit()

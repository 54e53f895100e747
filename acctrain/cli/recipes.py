"""This module builds a `Recipe` from its name and its field values as the user typed them."""

import dataclasses
import importlib
import importlib.util
import inspect
import logging
import os
from collections.abc import Mapping
from typing import Any, get_type_hints

from acctrain import recipes
from acctrain.config.fields import check_names, coerce
from acctrain.config.importing import import_source
from acctrain.config.recipes import SCRIPT, hyphenated, recipe_fields
from acctrain.config.recording import DEFAULT, is_left_out, is_required
from acctrain.errors import UsageError
from acctrain.launching.imports import importing_libraries
from acctrain.redaction import SECRET, names_a_credential, remember_secrets

logger = logging.getLogger(__name__)

BUILT_IN = {hyphenated(name): name for name in recipes.__all__}
"""Commands know each built-in recipe by a key here, and its value is the name of the class."""


@importing_libraries()
def load_recipe_class(reference: str) -> Any:
    """Return the recipe class that a built-in name, `file.py[:Class]` or `module:Class` refers to."""
    if reference.startswith(("__main__:", SCRIPT)):
        raise UsageError(
            "This run's recipe lives in a notebook, or in a script that importing would run. "
            "Use a Trainer there: it has fit() and save_model(path)."
        )
    if built_in := BUILT_IN.get(reference.replace("_", "-")):
        return getattr(recipes, built_in)
    source, _, name = reference.partition(":")
    if not (name or source.endswith(".py")):
        raise UsageError(
            f"Unknown recipe '{reference}'. Give one of {', '.join(BUILT_IN)}, file.py[:Class] or module:Class."
        )
    module = import_source(source)

    from acctrain.recipe import Recipe

    found = {
        key: cls
        for key, cls in vars(module).items()
        if inspect.isclass(cls) and issubclass(cls, Recipe) and cls is not Recipe
    }
    if name:
        check_names([name], found, f"recipe class in {source},")
        return found[name]
    own = [key for key, cls in found.items() if cls.__module__ == module.__name__]
    if len(own) != 1:
        choices = ", ".join(f"{source}:{key}" for key in own)
        advice = f"Choose one: {choices}." if own else "Subclass acctrain.Recipe in it."
        raise UsageError(f"{source} defines {len(own)} recipes. {advice}")
    return found[own[0]]


def load_fields_class(reference: str) -> Any:
    """Return the class that has just a built-in recipe's fields, and imports no torch, or None if there is none."""
    name = BUILT_IN.get(reference.replace("_", "-"))
    module = f"acctrain.recipes.{reference.replace('-', '_')}.fields"
    if name is None or importlib.util.find_spec(module) is None:
        return None
    return getattr(importlib.import_module(module), f"{name}Fields")


def make_recipe(cls: Any, values: Mapping[str, Any]) -> Any:
    """Build a recipe from unparsed field values, after checking their names and converting their types."""
    fields = {field.name: field for field in recipe_fields(cls)}
    check_names(values, fields, "setting", "recipe.")
    types = get_type_hints(cls) if values else {}
    values = {name: _fill_in_omitted(fields[name], value, types[name]) for name, value in values.items()}
    values = {name: value for name, value in values.items() if value != DEFAULT}
    remember_secrets({"secret": [value for name, value in values.items() if not fields[name].repr]})
    missing = [flag(f"recipe.{name}") for name, field in fields.items() if is_required(field) and name not in values]
    if missing:
        name = cls.__name__.removesuffix("Fields")
        raise UsageError(f"{name} needs {' and '.join(missing)}. Add --help to see what it takes.")
    recipe = cls(**{name: coerce(f"recipe.{name}", value, types[name]) for name, value in values.items()})
    remember_secrets(recipe)
    return recipe


def _fill_in_omitted(field: dataclasses.Field[Any], value: Any, annotation: Any) -> Any:
    """Return the value to use for one that `config.yaml` may have left out."""
    if value != DEFAULT and not is_left_out(value, annotation):
        return value
    variable = f"ACCTRAIN_RECIPE_{field.name.upper()}"
    if variable in os.environ:
        return os.environ[variable]
    if value == DEFAULT:
        return DEFAULT
    how = f"{flag(f'recipe.{field.name}')}, or set {variable}"
    # An optional credential only grants access, so the results are the same without it.
    is_optional = field.default in (None, "") or field.default_factory is not dataclasses.MISSING
    if value == SECRET and is_optional and names_a_credential(field.name):
        logger.info(
            "config.yaml leaves out recipe.%s, so it has its default. If it is needed, pass %s.", field.name, how
        )
        return DEFAULT
    raise UsageError(
        f"The run's config.yaml does not hold recipe.{field.name} whole: it has {value!r:.100}. Pass {how}. "
        "If no text can spell it, build the recipe in Python and use a Trainer, which has evaluate() and "
        "save_model(path)."
    )


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

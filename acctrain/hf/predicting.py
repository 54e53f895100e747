"""`acctrain predict` for classifiers and language models."""

import logging
from collections.abc import Callable
from functools import partial

from transformers import AutoConfig

from acctrain import UsageError
from acctrain.files.fields import Field
from acctrain.files.predicting import FLAG, Request
from acctrain.files.roles.columns import (
    BESIDES,
    CLASSIFYING,
    GENERATING,
    Columns,
    for_classifying,
    for_generating,
    known_names,
)
from acctrain.files.roles.unused import warn_of_unused
from acctrain.files.table import Table
from acctrain.hf.answers import ADDED, classifier, generator
from acctrain.hf.loading import load
from acctrain.hf.spelling import refuse_unspelt_input

log = logging.getLogger(__name__)


def predict_labels(request: Request) -> None:
    task = request.task
    forms = {"labelled": request.header, "documents": task["documents"]}
    table = request.open(known_names(CLASSIFYING), **forms)
    columns = _find_columns(table, request, classifying=True)
    added = ADDED[load(AutoConfig, str(request.model_dir)).problem_type]
    request.write(table, added, lambda: classifier(request.model_dir, columns, task))


def predict_responses(request: Request, adapt: Callable[[Table, Columns], Columns] = lambda _, found: found) -> None:
    """`adapt` is for a recipe that reads the columns in a way of its own."""
    table = request.open(known_names(GENERATING))
    columns = adapt(table, _find_columns(table, request, classifying=False))
    answerer = partial(generator, request.model_dir, columns, request.task, request.max_new_tokens)
    request.write(table, ["generated_response"], answerer)


def _find_columns(table: Table, request: Request, *, classifying: bool) -> Columns:
    """A column comes from its flag, or else has the name that it had in training, or else a usual one."""
    task, given, trained = request.task, request.given, request.task["columns"]
    besides = [] if classifying else list(BESIDES)
    roles = [role for role in trained if role != "label"] if classifying else ["messages", "prompt", "text", *besides]
    as_trained = {
        role: name
        for role, name in request.as_trained(table, roles).items()
        if classifying or role in besides or given.keys() <= {*besides}
    }
    if not classifying and not (given | as_trained).keys() & {"prompt"}:  # they go with the form that was trained on
        as_trained = {role: name for role, name in as_trained.items() if role not in ("context", "history")}
    as_trained |= dict.fromkeys(task.get("left_out", ()), "none")
    names = {role: given.get(role, as_trained.get(role)) for role in roles}
    if classifying:
        columns = for_classifying(table, names, FLAG, pairs="pair" in roles)
    else:
        columns = for_generating(table, names, FLAG)
        if "text" in columns and "text" not in trained:  # it is asked a question even by a line of a text file
            columns = {"prompt": columns["text"]}
    request.refuse_other_input(table, columns)
    for role in ("system", "context", "tools") if "prompt" in columns else ("tools",):
        # In OpenAI's files, the prompt's own column has a place for tools, which may well be empty.
        is_within = "prompt" in columns and trained.get(role) == f"{columns['prompt'].name}.tools"
        if role in trained and role not in columns and role not in given and not is_within:
            if role in task["always_filled"]:
                raise UsageError(
                    f"Every training row had a {role}, in the column {trained[role]!r}, and {table.name} has none. "
                    f"Add the column, or name it with {FLAG.format(role)}. To do without, add {FLAG.format(role)} none."
                )
            log.info("Some training rows had a %s, and %s has none. See %s.", role, table.name, FLAG.format(role))
    answers = {
        role: Field.of(table, table.find_named(name, ""))
        for role in ("response", "label")
        if table.has(name := trained.get(role, ""))
    }
    warn_of_unused(table, columns | answers, FLAG, left_out=task.get("left_out", ()), known=True)
    refuse_unspelt_input(request, table, columns)
    return columns

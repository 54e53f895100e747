"""Run `acctrain predict` for classifiers and language models."""

import logging
from dataclasses import replace
from functools import partial

from transformers import AutoConfig

from acctrain import UsageError
from acctrain.files.fields import Field
from acctrain.files.predicting import Request
from acctrain.files.roles.columns import BESIDES, GENERATING, Columns, for_classifying, for_generating
from acctrain.files.roles.preferences import ConversationField, is_whole
from acctrain.files.roles.schemas import CHAT_SCHEMA, CLASSIFICATION_SCHEMA
from acctrain.files.roles.unused import warn_of_unused
from acctrain.files.table import Table
from acctrain.hf.answers import classifier, generator
from acctrain.hf.loading import load
from acctrain.hf.read_off import ReadOff
from acctrain.hf.spelling import refuse_unspelt_input

log = logging.getLogger(__name__)


def predict_labels(request: Request) -> None:
    """Write the file with the labels or the score of a model that `text-classification` has exported."""
    facts = request.facts
    forms = {"labelled": request.header, "documents": facts["documents"]}
    table = request.open(CLASSIFICATION_SCHEMA.names, **forms)
    columns = _find_columns(table, request, classifying=True)
    read_off = ReadOff(load(AutoConfig, str(request.model_dir)), request)
    request.write(table, read_off.columns, partial(classifier, request, columns, read_off))


def predict_responses(request: Request) -> None:
    """Write the file with the response of a language model that a built-in recipe has exported."""
    if request.top_k:
        raise UsageError("--top-k lists a classifier's labels. To sample answers, give --temperature and --top-p.")
    has_learnt_pairs = "chosen" in request.trained_columns
    if has_learnt_pairs:
        request = _with_prompts_of_pairs(request)
    table = request.open(CHAT_SCHEMA.names)
    columns = _find_columns(table, request, classifying=False)
    if has_learnt_pairs:
        columns = _as_pairs_were_read(request, table, columns)
    elif request.facts.get("chat") is False:
        columns = _as_plain_text(columns)
    request.write(table, ["generated_response"], partial(generator, request, columns))


def _with_prompts_of_pairs(request: Request) -> Request:
    """Return the request to a model that has learnt preferences, which answers each pair's prompt."""
    trained = dict(request.facts["columns"])
    given = dict(request.given)
    # A chosen conversation holds its prompt, and its last answer is not shown to the model.
    if request.facts["chat"] and "prompt" not in trained:
        trained["messages"] = trained["chosen"]
    if request.facts["chat"] and "chosen" in given:
        given["messages"] = given.pop("chosen")
    return replace(request, facts=request.facts | {"columns": trained}, given=given)


def _as_plain_text(columns: Columns) -> Columns:
    """Return the prompt as a text to continue, for a model that was trained without a chat template."""
    if "prompt" not in columns:
        raise UsageError("This model was trained on plain text, and takes no messages. Give --prompt-column.")
    return {"text": columns["prompt"]}


def _as_pairs_were_read(request: Request, table: Table, columns: Columns) -> Columns:
    """Return the columns as they were read from the pairs of training."""
    if not request.facts["chat"]:
        return _as_plain_text(columns)
    name = request.facts["columns"]["chosen"]
    if "prompt" in columns.keys() - request.given.keys() and table.has(name):
        chosen = ConversationField.within(Field.of(table, table.find_named(name, "")))
        if all(is_whole(chosen, row) for row in table.sample):  # The prompt may be just one of its turns.
            return {"messages": chosen} | {role: columns[role] for role in columns.keys() & {"system", "tools"}}
    return columns | {role: ConversationField.within(columns[role]) for role in columns.keys() & {*GENERATING}}


def _find_columns(table: Table, request: Request, *, classifying: bool) -> Columns:
    """Find each column by its flag, or else by the name that it had in training, or else by a usual one."""
    facts = request.facts
    given = request.given
    trained = request.facts["columns"]
    besides = [] if classifying else list(BESIDES)
    roles = ["messages", "prompt", "text", *besides]
    if classifying:  # Of a model that was trained elsewhere, only the file can tell whether it takes pairs.
        has_pairs = "pair" in given or bool(table.matching(CLASSIFICATION_SCHEMA.usual["pair"]))
        roles = [role for role in trained if role != "label"] or ["text", "pair"][: 1 + has_pairs]
    as_trained = {
        role: name
        for role, name in request.as_trained(table, roles).items()
        if classifying or role in besides or given.keys() <= {*besides}
    }
    if not classifying and not (given | as_trained).keys() & {"prompt"}:  # they go with the form that was trained on
        as_trained = {role: name for role, name in as_trained.items() if role not in ("context", "history")}
    as_trained |= dict.fromkeys(facts.get("left_out", ()), "none")
    names = {role: given.get(role, as_trained.get(role)) for role in roles}
    if classifying:
        columns = for_classifying(table, names, pairs="pair" in roles)
    else:
        columns = for_generating(table, names)
        if "text" in columns and "text" not in trained:  # it is asked a question even by a line of a text file
            columns = {"prompt": columns["text"]}
    request.refuse_other_input(table, columns)
    for role in ("system", "context", "tools") if "prompt" in columns else ("tools",):
        # In OpenAI's files, the prompt's own column has a place for tools, which may well be empty.
        is_within = "prompt" in columns and trained.get(role) == f"{columns['prompt'].name}.tools"
        if role in trained and role not in columns and role not in given and not is_within:
            flag = table.column_flag(role)
            if role in facts["always_filled"]:
                raise UsageError(
                    f"Every training row had a {role}, in the column {trained[role]!r}, and {table.name} has none. "
                    f"Add the column, or name it with {flag}. To do without, add {flag} none."
                )
            log.info("Some training rows had a %s, and %s has none. See %s.", role, table.name, flag)
    answers = {
        role: Field.of(table, table.find_named(name, ""))
        for role in ("response", "label")
        if table.has(name := trained.get(role, ""))
    }
    warn_of_unused(table, columns | answers, left_out=facts.get("left_out", ()), known=True)
    refuse_unspelt_input(request, table, columns)
    return columns

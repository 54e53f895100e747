"""`acctrain predict` for a model that has learnt preferences. It answers each pair's prompt."""

from dataclasses import replace
from functools import partial

from acctrain import UsageError, hf
from acctrain.files import GENERATING, Columns, Field, Request, Table
from acctrain.recipes.preference.columns import Messages, is_whole


def predict_answers(request: Request) -> None:
    trained = dict(request.task["columns"])
    given = dict(request.given)
    # A chosen conversation holds its prompt, and its last answer is not shown to the model.
    if request.task["chat"] and "prompt" not in trained:
        trained["messages"] = trained["chosen"]
    if request.task["chat"] and "chosen" in given:
        given["messages"] = given.pop("chosen")
    request = replace(request, task=request.task | {"columns": trained}, given=given)
    hf.predict_responses(request, partial(_as_trained, request))


def _as_trained(request: Request, table: Table, columns: Columns) -> Columns:
    """Return the columns as this recipe reads them."""
    if not request.task["chat"]:
        if "prompt" not in columns:
            raise UsageError("This model was trained on plain text, and takes no messages. Give --prompt-column.")
        return {"text": columns["prompt"]}
    name = request.task["columns"]["chosen"]
    if "prompt" in columns.keys() - request.given.keys() and table.has(name):
        chosen = Messages.within(Field.of(table, table.find_named(name, "")))
        if all(is_whole(chosen, row) for row in table.sample):  # The prompt may be just one of its turns.
            return {"messages": chosen} | {role: columns[role] for role in columns.keys() & {"system", "tools"}}
    return columns | {role: Messages.within(columns[role]) for role in columns.keys() & {*GENERATING}}

"""Write Ollama's Modelfile. Its template is in Go's language, so it is put together from what the Jinja one renders."""

import json
from contextlib import suppress

from acctrain.errors import UsageError
from acctrain.files.roles.conversation import Conversation, Message
from acctrain.hf.chat.template import STAND_IN, Chat, TemplateRefuses, stand_in
from acctrain.hf.generation.responder import Responder


def modelfile(responder: Responder, weights: str, *, adds_bos: bool) -> str:
    """Return the Modelfile for the file `weights`. With `adds_bos`, the runtime supplies the first token itself."""
    tokenizer = responder.tokenizer
    first = tokenizer.bos_token if adds_bos else ""
    template = _go_template(responder.chat, first) if responder.chat else "{{ .Prompt }}"
    stops = [
        f'PARAMETER stop "{token}"' for token in tokenizer.convert_ids_to_tokens(responder.ends) if _is_plain(token)
    ]
    # Ollama's own defaults sample, and penalize repeats. These give the answers that the run was scored on.
    greedy = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join([f"FROM ./{weights}", f'TEMPLATE """{template}"""', *stops, *greedy, ""])


def _go_template(chat: Chat, first: str) -> str:
    """Return a template for a system prompt and for turns of the user and the assistant."""
    turns = tuple(Message(role, stand_in(role, n)) for n, role in enumerate(["user", "assistant", "user"]))
    pieces = _between(chat, turns)
    if pieces is None:
        raise UsageError("The chat template does not keep a conversation's turns, so no Modelfile can follow it.")
    start, to_answer, to_question, to_last_answer = pieces
    system = Message("system", stand_in("system"))
    opening = _literal(start.removeprefix(first))
    first_turn = opening + "{{ .System }}\n\n"  # A template without system turns gets the text in its first question.
    last_turn = ""
    if found := _between(chat, (system, *turns)):
        first_turn = _literal(found[0].removeprefix(first)) + "{{ .System }}" + _literal(found[1])
    elif found := _between(chat, (system, *turns), order=(*turns[:2], system, turns[2])):  # as Mistral's do
        first_turn = opening
        last_turn = _literal(found[2].removeprefix(to_question)) + "{{ $.System }}" + _literal(found[3])
    return "".join(
        [
            "{{ if .System }}" + first_turn + "{{ else }}" + opening + "{{ end }}",
            '{{ range $i, $message := .Messages }}{{ if eq .Role "user" }}{{ if eq (len (slice $.Messages $i)) 1 }}',
            "{{ if $.System }}" + last_turn + "{{ end }}" if last_turn else "",
            "{{ .Content }}"
            + _literal(to_last_answer)
            + "{{ else }}{{ .Content }}"
            + _literal(to_answer)
            + "{{ end }}",
            '{{ else if eq .Role "assistant" }}{{ .Content }}' + _literal(to_question) + "{{ end }}{{ end }}",
        ]
    )


def _between(chat: Chat, turns: tuple[Message, ...], order: tuple[Message, ...] = ()) -> list[str] | None:
    """Return what the template writes around the turns of a prompt, or None unless it has them all in `order`."""
    with suppress(TemplateRefuses):
        text = chat.render(Conversation(turns), prompt=True)
        if STAND_IN.findall(text) == [turn.content for turn in order or turns]:
            return STAND_IN.split(text)
    return None


def _literal(text: str) -> str:
    """Return text that stays text, in a template and in the quotes around it."""
    if "{{" not in text and '""' not in text and not text.endswith("{"):
        return text
    return "{{ " + json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22") + " }}"


def _is_plain(token: str) -> bool:
    return token.isprintable() and '"' not in token

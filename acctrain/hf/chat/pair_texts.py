"""A row becomes two texts, each with the spans that are scored."""

from dataclasses import replace
from typing import Any, NamedTuple

from acctrain import UsageError
from acctrain.files.fields import Field
from acctrain.files.roles.columns import Columns
from acctrain.files.roles.conversation import Conversation, Message, read_conversation
from acctrain.files.roles.preferences import ANSWERS, begun_answer, common_start, has_turns, is_transcript, is_whole
from acctrain.files.rows import Row
from acctrain.hf.chat.control import ControlTokens
from acctrain.hf.chat.documents import prepared_document
from acctrain.hf.chat.scoring import Exchanges, Scorer
from acctrain.hf.chat.sequences import Dropped, rendered, speakers_of
from acctrain.hf.chat.template import Chat

EQUAL = "whose two answers are the same"
NO_PROMPT = "without a prompt"
_QUESTION_CHARACTERS = 100  # Where a prompt is what two texts begin with, each pair has its own end of it.
_BLANK = "with a blank answer"
_TEMPLATED = "whose prompt seems to be in a chat template already (--recipe.chat_template none adds no second one)"


class PairTexts(NamedTuple):
    """These are a pair's chosen and rejected text, before they are tokenised."""

    sides: list[Exchanges]
    prompt: list[str]
    """This is what is said in the prompt, turn by turn."""
    question: str
    """This is the user's first turn, which pairs from one conversation share."""
    remarks: list[str]


class ChatReader:
    """This reader renders both answers with the chat template, as `causal-lm` would each."""

    is_plain = False

    def __init__(self, tokenizer: Any, control_tokens: bool | None, date: str | None = None) -> None:
        self._chat = Chat(tokenizer, date)
        self._control_tokens = bool(control_tokens)
        self._scorer = Scorer(self._chat)
        self.control = self._chat.control

    def read(self, row: Row, columns: Columns) -> PairTexts:
        remarks: list[str] = []
        chosen, rejected = (self._chat.adapted(_conversation(row, columns, role, remarks)) for role in ANSWERS)
        prompt = _shared_prompt(chosen, rejected)
        fork = len(prompt)
        sides = []
        if "prompt" in columns and prompt[-1].role == "assistant":
            if _said(prompt[-1]) in (_said(chosen.turns[fork]), _said(rejected.turns[fork])):
                prompt = prompt[:-1]  # as in a column for supervised training, it has one of the answers
            else:
                remarks.append("whose prompt ends with a turn of the assistant, which each answer follows as another")
        if any(turn.role == "user" and self.control.pattern.match(turn.content.lstrip()) for turn in prompt):
            remarks.append(_TEMPLATED)
        for own in (chosen, rejected):
            turns = (*(replace(turn, scored=False) for turn in prompt), *own.turns[fork:])
            examples, said = rendered(
                replace(own, turns=turns), self._scorer, row.where, control_tokens=self._control_tokens
            )
            if len(examples) > 1:
                raise Dropped("whose answer has several turns, which the chat template cannot show in one text")
            sides.append(self._with_trailer(examples[0], turns))
            remarks += said
        question = next((turn.content for turn in prompt if turn.role == "user"), "")
        return PairTexts(sides, [turn.content for turn in prompt], question, remarks)

    def _with_trailer(self, example: Exchanges, turns: tuple[Message, ...]) -> Exchanges:
        """Score what the template puts behind the last end token too, as TRL does. It is mostly a line break."""
        ending = self._chat.ending(bool(turns[example.turns - 1].calls))
        if ending.added or not example.text.endswith(ending.closing):
            return example
        *earlier, (start, _) = example.scored
        text = example.text + ending.trailer
        return Exchanges(text, example.turns, [*earlier, (start, len(text))])


class PlainReader:
    """This reader joins the prompt and an answer with nothing between them, as TRL does."""

    is_plain = True

    def __init__(self, tokenizer: Any, control_tokens: bool | None) -> None:
        self.control = ControlTokens(tokenizer)
        self._control_tokens = control_tokens

    def read(self, row: Row, columns: Columns) -> PairTexts:
        given = _plain(row, columns.get("prompt"))
        answers = [_plain(row, columns[role]) for role in ANSWERS]
        prompt = given if "prompt" in columns else common_start(*answers)
        if not all(answer.strip() for answer in answers):
            raise Dropped(_BLANK)
        if answers[0].strip() == answers[1].strip():
            raise Dropped(EQUAL)
        if not prompt.strip():
            raise Dropped(NO_PROMPT)
        wholes = [given + answer for answer in answers]
        prepared = [prepared_document(text, self.control, self._control_tokens) for text in wholes]
        # Control tokens count in both or in neither, or the two prompts would differ.
        if meant := [remark for text, remark in prepared if remark and text in wholes]:
            prepared = [(whole, meant[0]) for whole in wholes]
        sides = [Exchanges(text, 0, [(len(prompt), len(text))]) for text, _ in prepared]
        return PairTexts(sides, [prompt], prompt[:_QUESTION_CHARACTERS], [remark for _, remark in prepared if remark])


def _plain(row: Row, field: Field | None) -> str:
    if field and has_turns(field, row) and not is_transcript(field.value(row)):
        raise UsageError(
            f"{row.where}: the column {field.name!r} holds messages, which need a chat template, and this file is read "
            "as plain text. Give every row the same form, and leave out --recipe.chat_template none."
        )
    return field.text(row) if field else ""


def _conversation(row: Row, columns: Columns, role: str, remarks: list[str]) -> Conversation:
    """Return the prompt with one of its answers, which may be a whole conversation already."""
    others = {name: field for name, field in columns.items() if name not in ANSWERS}
    as_a_whole = {"messages": columns[role]} | {name: others[name] for name in others.keys() & {"system", "tools"}}
    if "prompt" not in columns:
        return read_conversation(row, as_a_whole)
    if is_whole(columns[role], row):
        whole = read_conversation(row, as_a_whole)
        asked = read_conversation(row, others).turns
        is_answered = asked[-1].role == "assistant"
        wanted = {_said(turn) for turn in (asked[:-1] if is_answered else asked) if turn.says_something}
        if wanted <= {*map(_said, whole.turns)} and (wanted or not is_answered):
            return whole
        if not is_answered:  # else the answers carry the prompt on
            remarks.append("whose answers are whole conversations, used without a prompt that they lack")
            return whole
    conversation = read_conversation(row, others | {"response": columns[role]})
    transcript = Field.value(columns["prompt"], row)
    if not is_transcript(transcript):
        return conversation
    *earlier, last = conversation.turns  # an answer goes on where the transcript stops, if only with a space
    begun = begun_answer(transcript)
    if begun.strip() and earlier[-1].role == "assistant":
        earlier = earlier[:-1]
        last = replace(last, content=begun + last.content)
    return replace(conversation, turns=(*earlier, replace(last, content=last.content.strip())))


def _said(turn: Message) -> tuple[str, ...]:
    calls = repr([(call.name, call.arguments) for call in turn.calls])
    return turn.role, turn.content.strip(), turn.thought.strip(), calls


def _shared_prompt(chosen: Conversation, rejected: Conversation) -> tuple[Message, ...]:
    """Return the turns before the first that differs, which has to be the assistant's."""
    pairs = enumerate(zip(chosen.turns, rejected.turns, strict=False))
    fork = next((number for number, (one, other) in pairs if _said(one) != _said(other)), None)
    if fork is None:
        shorter = min(chosen.turns, rejected.turns, key=len)
        if not (shorter and shorter[-1].role == "assistant" and shorter[-1].says_something):
            raise Dropped(_BLANK)
        raise Dropped(EQUAL if len(chosen.turns) == len(rejected.turns) else f"{EQUAL} until one conversation ends")
    answers = chosen.turns[fork], rejected.turns[fork]
    if any(turn.role != "assistant" for turn in answers):
        raise Dropped("whose two conversations have different prompts")
    if not all(turn.says_something for turn in answers):
        raise Dropped(_BLANK)
    if all(speaker == "assistant" for speaker in speakers_of(chosen.before(fork))):
        raise Dropped(NO_PROMPT)
    return chosen.turns[:fork]

"""Scoring under each model maker's template that TRL ships. Its twins with generation marks are the oracle."""

import re
from importlib.metadata import distribution
from pathlib import Path

import pytest
from tiny_models import _tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from acctrain.files.roles.conversation import Call, Conversation, Message
from acctrain.hf.chat.scoring import Scorer
from acctrain.hf.chat.template import Chat, TemplateRefuses

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
TOKENS = (
    r"""<\|[^<>\s'"+]*\|?>|<[\w/]+\|>|<\uff5c[^<>]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</s>|</assistant>"""
)
WORD = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": ["word"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "SCHEMA", "parameters": WORD}}]


def user(number):
    return Message("user", f"USER{number}")


def answer(number, **fields):
    return Message("assistant", f"ANSWER{number}", **fields)


def call(number):
    return Call("look_up", {"word": f"ARGUMENT{number}"}, f"call0000{number}")


def result(number):
    return Message("tool", f"RESULT{number}", extras={"tool_call_id": f"call0000{number}", "name": "look_up"})


def inline(number):
    return Message("assistant", f"<think>\nTHOUGHT{number}\n</think>\n\nANSWER{number}")


CONVERSATIONS = {
    "turns": Conversation((user(1), answer(1), user(2), answer(2), user(3), answer(3))),
    "system": Conversation((Message("system", "SYSTEM1"), user(1), answer(1), user(2), answer(2))),
    "thoughts": Conversation((user(1), answer(1, thought="THOUGHT1"), user(2), answer(2, thought="THOUGHT2"))),
    "inline thoughts": Conversation((user(1), inline(1), user(2), inline(2))),
    "tools": Conversation(
        (user(1), Message("assistant", calls=(call(1),)), result(1), answer(1), user(2), answer(2)), TOOLS
    ),
    "two calls": Conversation((user(1), answer(0, calls=(call(1), call(2))), result(1), result(2), answer(1)), TOOLS),
    "weight 0": Conversation((user(1), Message("assistant", "WRONG1", scored=False), user(2), answer(2))),
}
# Where a twin renders otherwise than its original, on purpose: what it has, and what the original has in its place.
TWINS_DIFFER = {
    "gemma4_v10": ("<\\|channel>thought", ""),
    "nemotron": ("^<think>(?=</think>)", ""),
    "olmo3_instruct": ("<\\|im_end\\|>$", "<eos>"),
    "phi3": ("<eos>$", ""),
    "phi4_mini": ("<eos>$", ""),
}


def chat_of(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = _tokenizer(chat_template=template, bos_token="<start>")
    tokenizer.add_tokens(sorted(set(re.findall(TOKENS, template))), special_tokens=True)
    tokenizer.add_tokens([tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in template])
    return Chat(tokenizer)


def said(text):
    return sorted(re.findall(r"(?:USER|SYSTEM|RESULT|WRONG|ANSWER|ARGUMENT|THOUGHT)\d|SCHEMA", text))


def can_show(chat, conversation):
    """Whether the template, given each answer as the last turn, shows it with what it answers."""
    for number, turn in enumerate(conversation.turns):
        try:
            text = chat.render(conversation.before(number + 1)) if turn.role == "assistant" else None
        except TemplateRefuses:
            return False
        if text and not set(said(f"{turn.content} {turn.calls} {conversation.turns[number - 1].content}")) <= {
            *said(text),
            *(f"THOUGHT{n}" for n in (1, 2)),
        }:
            return False
    return True


def test_there_are_about_a_hundred():
    assert len(NAMES) > 90


@pytest.mark.parametrize("name", NAMES)
def test_every_answer_is_scored_once_behind_its_prompt_and_nothing_else_is(name):
    scorer = Scorer(chat := chat_of(name))
    for kind, conversation in CONVERSATIONS.items():
        if not can_show(chat, conversation):
            assert kind in ("system", "tools", "two calls")
            with pytest.raises(TemplateRefuses):
                scorer.examples(conversation)
            continue
        examples, remarks = scorer.examples(conversation)
        spans = [
            (example.text[:start], example.text[start:stop]) for example in examples for start, stop in example.scored
        ]
        turns = [(n, turn) for n, turn in enumerate(conversation.turns) if turn.role == "assistant" and turn.scored]
        for (number, turn), (before, scored) in zip(turns, spans, strict=True):
            expected = said(f"{turn.content} {turn.thought} {turn.calls}")
            if "whose thoughts the chat template leaves out" in remarks:
                expected = [text for text in expected if "THOUGHT" not in text]
            assert said(scored) == expected, kind
            assert chat.render(conversation.before(number), prompt=True).startswith(before), kind
            assert said(conversation.turns[number - 1].content)[-1] in before, kind
            assert scored.endswith(tuple(chat.stop_tokens())), kind


@pytest.mark.parametrize("name", [name for name in NAMES if (FOLDER / f"{name}_training.jinja").exists()])
def test_the_scored_text_is_what_the_twin_marks(name):
    chat, twin = chat_of(name), (FOLDER / f"{name}_training.jinja").read_text()

    def marked(conversation):
        messages = [chat._message(turn) for turn in conversation.turns]
        if chat.style.arguments_as_text:  # the twins all take an object
            for message, turn in zip(messages, conversation.turns, strict=True):
                for written, own in zip(message.get("tool_calls", ()), turn.calls, strict=True):
                    written["function"]["arguments"] = own.arguments
        (text,), (spans,) = render_jinja_template(
            [messages],
            conversation.tools,
            chat_template=twin,
            return_assistant_tokens_mask=True,
            **chat.tokenizer.special_tokens_map,
        )
        return ["".join(text[start:stop].split()) for start, stop in spans]

    for kind in ("turns", "system", "tools", "thoughts"):
        if not can_show(chat, conversation := CONVERSATIONS[kind]):
            continue
        examples, _ = Scorer(chat).examples(conversation)
        ours = ["".join(example.text[start:stop].split()) for example in examples for start, stop in example.scored]
        numbers = [number for number, turn in enumerate(conversation.turns) if turn.role == "assistant"]
        for number, scored in zip(numbers, ours, strict=True):
            expected = "".join(marked(conversation.before(number + 1))[len(marked(conversation.before(number))) :])
            if "THOUGHT" in scored and "THOUGHT" not in expected:  # the twin has no place for one, and we make one
                scored = scored.partition("</think>")[2]
            for family, (theirs, original) in TWINS_DIFFER.items():
                expected = re.sub(theirs, original, expected) if name.startswith(family) else expected
            if (name, kind, number) == ("diffusion_gemma", "tools", 3):
                expected = f"<|turn>model{expected}"
            assert scored == expected, kind


@pytest.mark.parametrize(
    ("name", "count"), [("qwen2_5", 1), ("llama3_1", 1), ("glm4moe", 1), ("gptoss", 3), ("qwen3", 3)]
)
def test_a_conversation_is_split_only_where_its_template_rewrites_earlier_turns(name, count):
    assert len(Scorer(chat_of(name)).examples(CONVERSATIONS["turns"])[0]) == count


@pytest.mark.parametrize("name", NAMES)
def test_an_answer_that_repeats_the_question_or_the_template_s_words_is_found_in_its_place(name):
    texts = ["assistant", "assistant", "Say it: user\nassistant\nmodel, final", "Say it: user\nassistant\nmodel, final"]
    turns = tuple(Message(("user", "assistant")[number % 2], text) for number, text in enumerate(texts))
    scorer = Scorer(chat_of(name))
    ours, plain = (
        [example.text[start:stop] for example in scorer.examples(conversation)[0] for start, stop in example.scored]
        for conversation in (Conversation(turns), CONVERSATIONS["turns"].before(4))
    )
    assert ours == [plain[0].replace("ANSWER1", texts[1]), plain[1].replace("ANSWER2", texts[3])]


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "deepseek_r1_distill", "qwen3"])
def test_a_thought_in_the_content_is_the_same_as_one_beside_it(name):
    scorer = Scorer(chat := chat_of(name))
    assert scorer.examples(chat.adapted(CONVERSATIONS["inline thoughts"]).before(2)) == scorer.examples(
        CONVERSATIONS["thoughts"].before(2)
    )

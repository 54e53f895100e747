"""Turn conversations into prompts, and generated tokens into answers, as training has taught the model to."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from acctrain.files.roles.conversation import Conversation, Message, conversation_of
from acctrain.hf.chat.control import ControlTokens
from acctrain.hf.chat.documents import prepared_document
from acctrain.hf.chat.scoring import Scorer
from acctrain.hf.chat.sequences import render_prompt
from acctrain.hf.chat.template import PLAIN_TEMPLATE, Chat, stand_in, stop_ids
from acctrain.hf.generation.decoding import Prompt, complete
from acctrain.hf.lengths import CHARACTERS_A_TOKEN, context_length
from acctrain.hf.lora.adapters import base_of
from acctrain.weights import unwrap


class Responder:
    """A responder knows a model's template, the tokens that end its answers, and how long a sequence may be."""

    def __init__(self, model: Any, tokenizer: Any, *, is_chat: bool, control_tokens: bool | None = None) -> None:
        """Probe the template. With `control_tokens`, text that spells such a token is that token."""
        model = base_of(unwrap(model))
        if is_chat and tokenizer.chat_template is None:
            tokenizer.chat_template = PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        self.chat = Chat(tokenizer) if is_chat else None
        self.ends = stop_ids(model, tokenizer, self.chat)
        self.limit = context_length(model.config, tokenizer)
        self._control = self.chat.control if self.chat else ControlTokens(tokenizer)
        self._control_tokens = control_tokens

    def encode_chat(self, conversation: Conversation) -> list[int]:
        """Return the prompt for a conversation's next answer. One that is far too long has no tokens."""
        assert self.chat is not None
        return self._encode(render_prompt(conversation, self.chat, control_tokens=self._control_tokens))

    def encode_text(self, text: str) -> list[int]:
        """Return the prompt that continues a plain text."""
        text, _ = prepared_document(text, self._control, self._control_tokens)
        return self._encode(text, add_special_tokens=True) if text.strip() else []

    def room(self, prompt: Sequence[int], wanted: int) -> int:
        """Return how many of the `wanted` tokens fit after a prompt."""
        return min(wanted, self.limit - len(prompt))

    def has_ended(self, tokens: Sequence[int]) -> bool:
        return bool(tokens) and tokens[-1] in self.ends

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return the text of generated tokens, with the space around it."""
        said = list(takewhile(lambda token: token not in self.ends, tokens))
        if said[: len(self._opening)] == self._opening:
            said = said[len(self._opening) :]
        return self.tokenizer.decode(said, skip_special_tokens=True)

    def answer_in(self, tokens: Sequence[int]) -> str:
        """Return the text of generated tokens, without what the template puts around an answer."""
        text = self.text_of(tokens)
        return text.strip().removesuffix(self.chat.ending(False).closing).strip() if self.chat else text

    def question_in(self, prompt: Sequence[int]) -> str:
        """Return what was said last in a prompt, without the template around it."""
        text = self.tokenizer.decode(prompt)
        if self.chat is None:
            return text
        question = Conversation((Message("user", stand_in("user")),))
        before, _, after = self.chat.render(question, prompt=True).partition(stand_in("user"))
        marks = [found.start() for found in self._control.pattern.finditer(before)]
        opening = before[marks[-1] :] if marks else before.rpartition("\n")[2]
        text = text.removesuffix(after)
        return (text.rpartition(opening)[2] if opening else text).strip()

    @cached_property
    def _opening(self) -> list[int]:
        """The tokens that the model writes before each answer, such as the name of a channel."""
        opening = Scorer(self.chat).opening() if self.chat else ""
        return self._encode(opening) if opening.strip() else []

    def _encode(self, text: str, **options: bool) -> list[int]:
        return [] if len(text) > CHARACTERS_A_TOKEN * self.limit else self._control.encode([text], **options)[0][0]


def generate(
    model: Any, tokenizer: Any, prompt: str | Sequence[Mapping[str, Any] | str], max_new_tokens: int = 64
) -> str:
    """Return the model's greedy answer to a question, or to a conversation so far. It leaves training undisturbed.

    Without a chat template, the model continues the text.
    """
    responder = Responder(model, tokenizer, is_chat=bool(tokenizer.chat_template))
    if responder.chat:
        ids = responder.encode_chat(conversation_of([prompt] if isinstance(prompt, str) else prompt))
    else:
        ids = responder.encode_text(str(prompt))
    room = responder.room(ids, max_new_tokens) if ids else 0
    (tokens,) = complete(model, [Prompt(ids, room)], responder.ends)
    return responder.answer_in(tokens).strip()

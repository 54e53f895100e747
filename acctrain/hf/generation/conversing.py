"""Hold a conversation with an exported language model, for `acctrain chat`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from acctrain.errors import UsageError
from acctrain.files.roles.conversation import Conversation, Message
from acctrain.hf.chat.template import TemplateRefuses
from acctrain.hf.generation.decoding import Prompt, complete
from acctrain.hf.generation.responder import Responder
from acctrain.hf.generation.sampling import Sampling

logger = logging.getLogger(__name__)


class Dialogue:
    """A dialogue remembers its turns, and forgets the earliest when the model has no room for them."""

    def __init__(self, model: Any, responder: Responder, system: str, sampling: Sampling, max_new_tokens: int) -> None:
        self._model = model
        self._responder = responder
        self._system = (Message("system", system),) if system else ()
        self._sampling = sampling
        self._max_new_tokens = max_new_tokens
        self._turns: list[Message] = []
        self._answers = 0

    def clear(self) -> None:
        self._turns = []

    def answer(self, question: str, write: Callable[[str], None]) -> bool:
        """Hand the answer to `write` piece by piece, and return whether it ended by itself."""
        responder = self._responder
        turns, ids = self._fitting([*self._turns, Message("user", question)])
        written = ""

        def show(tokens: list[int]) -> bool:
            nonlocal written
            text = responder.answer_in(tokens).rstrip("\ufffd")  # The rest of that character is still to come.
            if text.startswith(written):
                write(text[len(written) :])
                written = text
            return True

        self._answers += 1
        prompt = Prompt(ids, responder.room(ids, self._max_new_tokens), self._answers, show)
        (tokens,) = complete(self._model, [prompt], responder.ends, self._sampling)
        self._turns = [*turns, replace(turns[-1], role="assistant", content=responder.answer_in(tokens))]
        return responder.has_ended(tokens)

    def _fitting(self, turns: list[Message]) -> tuple[list[Message], list[int]]:
        """Return the latest turns that leave room for an answer, and their prompt."""
        limit = self._responder.limit
        for start in range(0, len(turns), 2):
            try:
                ids = self._responder.encode_chat(Conversation((*self._system, *turns[start:])))
            except TemplateRefuses as error:
                raise UsageError(f"The model cannot answer, since {error}.") from None
            is_last = start == len(turns) - 1
            if 0 < len(ids) <= limit - (1 if is_last else min(self._max_new_tokens, limit // 4)):
                if start:
                    logger.info("The model has no room for the first %d turns, so it no longer sees them.", start)
                return turns[start:], ids
        raise UsageError(f"That is beyond the model's {limit} tokens. Ask something shorter.")

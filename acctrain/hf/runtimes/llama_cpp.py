"""Run a GGUF file in llama.cpp, and compare its tokens and its greedy answers with those of the run's model."""

import json
import logging
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from acctrain.errors import RunFailed
from acctrain.files.prepared.splits import Example
from acctrain.files.roles.conversation import conversation_of
from acctrain.hf.generation.decoding import Prompt, complete
from acctrain.hf.generation.responder import Responder
from acctrain.hf.generation.scoring import Exchange
from acctrain.hf.losses.passes import token_logits
from acctrain.hf.packing.batches import Collator

logger = logging.getLogger(__name__)

Ask = Callable[..., dict[str, Any]]

_SERVER = "llama-server"
_SECONDS = 600  # to load the model, or to answer once
_COMPARED_TOKENS = 5  # The likeliest ones at each place of an answer.
# Their log-probabilities may be off by this much on average, which rounding explains. It may also turn a near-tie.
_ROUNDING = {None: 0.05, "q8_0": 0.3}


def check_gguf(
    file: Path, model: Any, responder: Responder, examples: Sequence[Example], *, quantize: str | None
) -> dict[str, tuple[float, float]]:
    """Return the scores of the run's model and of the file on the examples, or raise `RunFailed` if they disagree."""
    if not shutil.which(_SERVER):
        logger.warning("llama.cpp is not installed, so the file has not been run. With %s on PATH, it is.", _SERVER)
        return {}
    exchanges = [Exchange.of(example, is_chat=responder.chat is not None) for example in examples]
    prompts = [exchange.as_prompt(responder) for exchange in exchanges]
    with _serving(file, max(len(prompt.ids) + prompt.room for prompt in prompts)) as ask:
        _check_tokens(ask, responder, examples)
        answers = [_answer(ask, prompt) for prompt in prompts]
    theirs = [answer["tokens"] for answer in answers]
    if any(token in responder.ends for tokens in theirs for token in tokens[:-1]):
        raise RunFailed("The export disagrees with the run: llama.cpp does not stop at the end of an answer.")
    error = float(torch.cat([_errors(model, *pair) for pair in zip(prompts, answers, strict=True)]).mean())
    if not error <= _ROUNDING[quantize]:
        raise RunFailed(f"The export disagrees with the run: llama.cpp's log-probabilities are off by {error:.2g}.")
    ours = complete(model, prompts, responder.ends)

    def scores(generated: list[list[int]]) -> dict[str, float]:
        texts = [responder.answer_in(tokens) for tokens in generated]
        stops = [responder.has_ended(tokens) for tokens in generated]
        is_right = [text == responder.answer_in(one.answer) for text, one in zip(texts, exchanges, strict=True)]
        is_same = [text == responder.answer_in(own) for text, own in zip(texts, ours, strict=True)]
        shares = {"exact_match": np.logical_and(is_right, stops), "stops": stops} if responder.chat else {}
        return {name: float(np.mean(values)) for name, values in (shares | {"same_answer": is_same}).items()}

    message = "The export was run in llama.cpp, on %d examples. Its log-probabilities are off by %.2g on average."
    logger.info(message, len(examples), error)
    theirs_scores = scores(theirs)
    return {name: (value, theirs_scores[name]) for name, value in scores(ours).items()}


def _check_tokens(ask: Ask, responder: Responder, examples: Sequence[Example]) -> None:
    """Compare the tokens of the examples' texts, and those of a chat that each side has rendered."""
    tokenizer = responder.tokenizer
    for example in examples:
        text = tokenizer.decode(example.ids.tolist())
        expected = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        _compare(tokenizer, expected, ask("tokenize", content=text, add_special=False)["tokens"], "an example")
    if responder.chat:
        turns = [("user", "What is 12 + 30?"), ("assistant", "It is 42."), ("user", "And twice that?")]
        messages = [{"role": role, "content": content} for role, content in turns]
        rendered = ask("apply-template", messages=messages)["prompt"]
        tokens = ask("tokenize", content=rendered, add_special=True)["tokens"]
        _compare(tokenizer, responder.encode_chat(conversation_of(messages)), tokens, "a chat")


def _compare(tokenizer: Any, ours: list[int], theirs: list[int], what: str) -> None:
    if ours != theirs:
        place = next(place for place, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
        own, other = (tokenizer.convert_ids_to_tokens(ids[place : place + 3]) for ids in (ours, theirs))
        raise RunFailed(f"The export disagrees with the run: in {what}, llama.cpp has the tokens {other} for {own}.")


def _answer(ask: Ask, prompt: Prompt) -> dict[str, Any]:
    """Return llama.cpp's greedy answer, as far as it is valid text: the server fails on a weak model's stray bytes."""
    greedy = {"temperature": 0, "top_k": 1, "repeat_penalty": 1, "cache_prompt": False}
    wanted = {"n_probs": _COMPARED_TOKENS, "return_tokens": True}
    room = prompt.room
    while room:
        with suppress(urllib.error.HTTPError):
            return ask("completion", prompt=list(prompt.ids), n_predict=room, **greedy, **wanted)
        room //= 2
    return {"tokens": []}


@torch.no_grad()
def _errors(model: Any, prompt: Prompt, answer: dict[str, Any]) -> torch.Tensor:
    """Return how far llama.cpp's log-probabilities along its answer are from those of the run's model."""
    tokens = answer["tokens"]
    if not tokens:
        return torch.zeros(0)
    ids = np.array([*prompt.ids, *tokens])
    batch = Collator(packed=False, pad_id=0)([Example(ids, np.arange(len(ids)) >= len(prompt.ids))])
    ours = token_logits(model, send_to_device(batch, model.device)).log_softmax(1).cpu()
    errors = []
    place = -1
    for entry in answer.get("completion_probabilities", ()):  # A token that ends within a character has no entry.
        place = tokens.index(entry["id"], place + 1)
        errors += [abs(ours[place, one["id"]].item() - one["logprob"]) for one in entry["top_logprobs"]]
    return torch.tensor(errors)


@contextmanager
def _serving(file: Path, context: int) -> Iterator[Ask]:
    """Serve the file on loopback, to this process alone, and yield the function that posts to an endpoint."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    key = secrets.token_hex()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(endpoint: str, **body: Any) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{endpoint}", json.dumps(body).encode(), headers)
        with opener.open(request, timeout=_SECONDS) as response:
            return json.load(response)

    command = [_SERVER, "--model", file, "--host", "127.0.0.1", "--port", port, "--ctx-size", context + 8]
    command += ["--parallel", 1, "--jinja", "--threads", torch.get_num_threads()]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [str(word) for word in command], stdout=log, stderr=log, env=environment | {"LLAMA_API_KEY": key}
        ) as server,
    ):
        try:
            _wait_for(server, ask)
            yield ask
        except OSError as error:
            log.seek(0)
            said = [line.strip() for line in log if "error" in line.lower()]
            raise RunFailed(f"llama.cpp cannot run the export: {said[0] if said else error}") from error
        finally:
            server.kill()


def _wait_for(server: "subprocess.Popen[Any]", ask: Ask) -> None:
    deadline = time.monotonic() + _SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            ask("tokenize", content="")
            return
        time.sleep(0.05)
    raise ConnectionError(f"{_SERVER} has not started")

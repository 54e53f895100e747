"""Continue many prompts at once. Finished ones leave the batch to waiting ones, and shared beginnings run once."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from acctrain.deadline.lockstep import should_stop
from acctrain.errors import UsageError
from acctrain.files.prepared.splits import Example
from acctrain.hf.generation.cache import Attention, KeyValueCache
from acctrain.hf.generation.sampling import Sampling
from acctrain.hf.loading import quietly
from acctrain.hf.lora.adapters import base_of
from acctrain.hf.losses.passes import token_logits
from acctrain.hf.packing.attention import IMPLEMENTATION
from acctrain.hf.packing.batches import Collator
from acctrain.hf.packing.stream import stream_of
from acctrain.launching.heartbeat import heartbeat
from acctrain.memory import free_bytes
from acctrain.patching import replaced
from acctrain.shards import is_distributed
from acctrain.weights import evaluating, unwrap

USUAL_NEW_TOKENS = 256

_PREFILL_TOKENS = 2048  # in one pass
_PADDED_ROWS = 8
_MOST_ROWS = {"cpu": 256, "gpu": 512}
_CPU_CACHE_SHARE = 0.25  # of the free memory
_MOST_CPU_CACHE_BYTES = 5e9
_GPU_CACHE_SHARE = 0.15
_REFILL_BELOW = 0.875  # A pass over new prompts is worth it once the batch has shrunk to this share.


@dataclass(frozen=True)
class Prompt:
    """A prompt is some tokens, of which at most `room` more are generated."""

    ids: Sequence[int]
    room: int
    number: int = 0
    """Its random numbers come from this and from the seed."""
    watch: Callable[[list[int]], bool] | None = None
    """This gets the tokens so far after each new one, and returns whether to go on."""


class Completion(NamedTuple):
    """A completion is what was generated after a prompt."""

    tokens: list[int]
    """These include the token that ended it, unless it was cut off."""
    log_prob: float
    """This is the sum of the tokens' log-probabilities."""


class _Sequence:
    """A prompt that is being continued."""

    def __init__(self, prompt: Prompt, seed: int) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []
        self.log_prob = 0.0
        self.random = np.random.default_rng([seed, prompt.number])
        self.is_done = prompt.room < 1

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    @property
    def longest(self) -> int:
        return len(self.prompt.ids) + self.prompt.room

    def append(self, token: int, log_prob: float, ends: Collection[int]) -> None:
        self.tokens.append(token)
        self.log_prob += log_prob
        goes_on = self.prompt.watch is None or self.prompt.watch(self.tokens)
        self.is_done = token in ends or len(self.tokens) == self.prompt.room or not goes_on


def complete(
    model: Any, prompts: Iterable[Prompt], ends: Collection[int], sampling: Sampling | None = None, rows: int = 0
) -> list[list[int]]:
    """Return the tokens that follow each prompt, up to and with the first of `ends`. Training is left undisturbed.

    At most `rows` are generated at once; by default as many as suit the device. With a sharded model, every rank must
    call it with the same prompts.
    """
    return [completion.tokens for completion in _generate(model, prompts, ends, sampling or Sampling(), rows)]


def sample_completions(
    model: Any, prompts: Iterable[Prompt], ends: Collection[int], temperature: float = 1.0
) -> list[Completion]:
    """Draw a completion for each prompt, from its `number` alone. At a temperature of 0 it is the greedy one.

    None of the model's own generation settings applies. With a sharded model, every rank must call it with the same
    prompts.
    """
    return _generate(model, prompts, ends, Sampling(temperature), 0)


def _generate(
    model: Any, prompts: Iterable[Prompt], ends: Collection[int], sampling: Sampling, rows: int
) -> list[Completion]:
    decoder = _Decoder(base_of(unwrap(model)), ends, sampling)
    sequences = [_Sequence(prompt, decoder.sampling.seed) for prompt in prompts]
    if not _can_make_a_pass(decoder.model):
        raise UsageError(
            "A sharded model can generate only within the recipe's loss, where its weights are gathered. Generate "
            "there or from the export, or train without sharding."
        )
    if is_sharded(decoder.model):
        _refuse_unequal([sequence.prompt for sequence in sequences], decoder.model.device)
    waiting = sorted((one for one in sequences if not one.is_done), key=lambda one: one.longest)
    uncompiled = torch.compiler.set_stance("force_eager")  # Each step has other shapes, and a cache to write to.
    with evaluating(decoder.model), uncompiled:
        if decoder.model.config._attn_implementation == IMPLEMENTATION:
            # Every row has room for the longest sequence, so those of very different lengths go apart.
            for _, group in groupby(waiting, lambda one: ((one.longest - 1) // 512).bit_length()):
                decoder.run_packed(list(group), rows)
        else:
            # A prompt near the model's limit has less room, and must not be carried past it by its neighbours.
            for _, group in groupby(waiting, lambda one: one.prompt.room):
                alike = list(group)
                for start in range(0, len(alike), _PADDED_ROWS):
                    decoder.run_padded(alike[start : start + _PADDED_ROWS])
    for sequence in waiting:
        if not sequence.tokens:  # Time was up. The caller's work will be dropped, but it may count on a token.
            sequence.tokens.append(min(ends, default=0))
    return [Completion(sequence.tokens, sequence.log_prob) for sequence in sequences]


def is_sharded(model: Any) -> bool:
    """Return whether the model's passes have collectives, which every rank has to join."""
    return dist.is_initialized() and any(hasattr(module, "unshard") for module in model.modules())


def _can_make_a_pass(module: Any) -> bool:
    """Return whether each weight is whole, or belongs to a layer that gathers it."""
    if hasattr(module, "unshard"):
        return True
    is_whole = not any(map(is_distributed, module.parameters(recurse=False)))
    return is_whole and all(map(_can_make_a_pass, module.children()))


class _Decoder:
    """Makes a model's passes, and gives each sequence its next token."""

    def __init__(self, model: Any, ends: Collection[int], sampling: Sampling) -> None:
        self.model = model
        self.sampling = sampling
        self._ends = ends
        self._is_sharded = is_sharded(model)
        self._has_stopped = False  # The ranks have agreed that time is up.

    def run_packed(self, sequences: list[_Sequence], rows: int) -> None:
        """Finish the sequences, with a cache of our own."""
        capacity = max(sequence.longest for sequence in sequences)
        rows = min(rows or self._fitting_rows(capacity), len(sequences))
        if self._is_sharded:  # Each rank sees its own free memory.
            rows = _reduced(rows, dist.ReduceOp.MIN, self.model.device)
        cache = KeyValueCache(rows, capacity, self.model.device)
        # Neighbouring rows then stay of like lengths, and equal prompts go through one pass.
        waiting = deque(sorted(sequences, key=lambda one: (-one.length, list(one.prompt.ids))))
        active: list[_Sequence] = []  # Each is at its row of the cache.
        while (waiting or active) and not self._has_stopped:
            if waiting and len(active) <= _REFILL_BELOW * rows:
                admitted = [waiting.popleft() for _ in range(min(rows - len(active), len(waiting)))]
                for chunk in _in_passes(admitted):
                    logits = self._prefill(chunk, cache, len(active))
                    self._advance([*chain(*chunk)], logits)
                    active += chain(*chunk)
                    if self._has_stopped:
                        return
            else:
                self._advance(active, self._decode(active, cache))
            for row in reversed(range(len(active))):
                if active[row].is_done:
                    last = active.pop()
                    if row < len(active):
                        cache.copy(len(active), slice(row, row + 1), last.length)
                        active[row] = last

    def run_padded(self, sequences: list[_Sequence]) -> None:
        """Finish the sequences through transformers, which knows the state that any other family keeps."""
        if self._has_stopped:
            return
        end = next(iter(self._ends))
        batch = Collator(packed=False, pad_id=end, pad_left=True)([_example(one) for one in sequences])

        def force_choice(_ids: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, one in enumerate(sequences) if not one.is_done]
            self._advance([sequences[row] for row in rows], logits[rows].float())
            chosen = torch.tensor([[end if one.is_done else one.tokens[-1]] for one in sequences], device=logits.device)
            if self._has_stopped:
                chosen.fill_(end)
            return torch.full_like(logits, -torch.inf).scatter(1, chosen, 0.0)

        # transformers takes whatever a call leaves unset from the model's own settings, such as a repetition penalty.
        plain = GenerationConfig(eos_token_id=end, pad_token_id=end)
        with replaced(self.model, "generation_config", plain), quietly():
            self.model.generate(
                **send_to_device(batch["inputs"], self.model.device),
                max_new_tokens=sequences[0].prompt.room,
                logits_processor=LogitsProcessorList([force_choice]),
                synced_gpus=False,
            )

    def _prefill(self, groups: list[list[_Sequence]], cache: KeyValueCache, first_row: int) -> Tensor:
        """Put the prompts into the cache, and return the logits that follow each. A group's sequences have the same."""
        lengths = [group[0].length for group in groups]
        sizes = [len(group) for group in groups]
        rows = list(accumulate(sizes[:-1], initial=first_row))
        inputs = Collator(packed=True, pad_id=0, causal=True)([_example(group[0]) for group in groups])["inputs"]
        last = torch.tensor(lengths).cumsum(0) - 1
        if copies := inputs["attention_mask"].copies:
            last = copies.spread[last]
        logits = self._logits(inputs, last, cache.prefilling(rows, lengths))
        for row, size, length in zip(rows, sizes, lengths, strict=True):
            if size > 1:
                cache.copy(row, slice(row + 1, row + size), length)
        owners = torch.arange(len(groups)).repeat_interleave(torch.tensor(sizes))
        return logits.index_select(0, owners.to(logits.device))

    def _decode(self, sequences: list[_Sequence], cache: KeyValueCache) -> Tensor:
        """Put each sequence's newest token into the cache, and return the logits that follow it."""
        positions = [sequence.length - 1 for sequence in sequences]
        inputs = {
            "input_ids": torch.tensor([[sequence.tokens[-1] for sequence in sequences]]),
            "position_ids": torch.tensor([positions]),
            "attention_mask": stream_of([1] * len(sequences)),
        }
        return self._logits(inputs, torch.arange(len(sequences)), cache.decoding(positions))

    def _logits(self, inputs: dict[str, Any], last: Tensor, attention: Attention) -> Tensor:
        inputs["attention_mask"] = inputs["attention_mask"]._replace(attention=attention)
        batch = {"inputs": inputs, "marked": last, "before": last}
        return token_logits(self.model, send_to_device(batch, self.model.device))

    def _advance(self, sequences: list[_Sequence], logits: Tensor) -> None:
        tokens, log_probs = self.sampling.choose(logits, [sequence.random for sequence in sequences])
        if self._is_sharded:  # Ranks whose devices round a near-tie differently would make different passes.
            dist.broadcast(tokens, 0)
            self._has_stopped = bool(_reduced(should_stop(), dist.ReduceOp.MAX, logits.device))
        drawn = torch.stack([tokens.float(), log_probs], 1).tolist()  # The host waits for a device once.
        for sequence, (token, log_prob) in zip(sequences, drawn, strict=True):
            sequence.append(int(token), log_prob, self._ends)
        heartbeat()

    def _fitting_rows(self, capacity: int) -> int:
        """Return how many sequences of this length the cache may hold."""
        config = self.model.config.get_text_config()
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
        row_bytes = 2 * config.num_hidden_layers * width * capacity * self.model.dtype.itemsize
        device = self.model.device
        if device.type in ("cpu", "mps"):
            room = min(_CPU_CACHE_SHARE * free_bytes(), _MOST_CPU_CACHE_BYTES)
            return max(min(int(room // row_bytes), _MOST_ROWS["cpu"]), 1)
        room = _GPU_CACHE_SHARE * torch.accelerator.get_memory_info(device)[1]
        return max(min(int(room // row_bytes), _MOST_ROWS["gpu"]), 1)


def _refuse_unequal(prompts: list[Prompt], device: torch.device) -> None:
    """Refuse prompts that differ between the ranks, which would all get rank 0's tokens. Every rank must call it."""
    own = hash(tuple((*map(int, prompt.ids), prompt.room, prompt.number) for prompt in prompts))
    if _reduced(own, dist.ReduceOp.MIN, device) != _reduced(own, dist.ReduceOp.MAX, device):
        raise UsageError(
            "The processes of a sharded model generate together, but were given different prompts. Gather the prompts "
            "with torch.distributed.all_gather_object and pass all of them on every process, or do not shard."
        )


def _reduced(own: int, operation: dist.ReduceOp.RedOpType, device: torch.device) -> int:
    """Return the ranks' values, reduced by the operation. Every rank must call it."""
    value = torch.tensor(int(own), device=device)
    dist.all_reduce(value, operation)
    return int(value)


def _example(sequence: _Sequence) -> Example:
    ids = np.array(sequence.prompt.ids)
    return Example(ids, np.zeros_like(ids))


def _in_passes(sequences: list[_Sequence]) -> Iterator[list[list[_Sequence]]]:
    """Yield the sequences for each pass over prompts, in groups of neighbours that have the same one."""
    chunk: list[list[_Sequence]] = []
    for prompt, group in groupby(sequences, lambda one: list(one.prompt.ids)):
        if chunk and sum(other[0].length for other in chunk) + len(prompt) > _PREFILL_TOKENS:
            yield chunk
            chunk = []
        chunk.append(list(group))
    yield chunk

"""Compute the order of the examples and their random seeds from the run's seed and the position alone.

Checkpoints rely on these values, so they follow no library's random stream and must never change.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch

_ROUNDS = 8
_BLOCK = 8192


def derive(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch. It runs for every micro-batch, so it avoids the slow `torch.manual_seed`."""
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(seed)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Restore the CPU's random generators afterwards, as if nothing had been seeded or drawn."""
    python = random.getstate()
    numpy = np.random.get_state()
    cpu = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def shuffled(seed: int, epoch: int, size: int, start: int, stop: int) -> list[int]:
    """Return positions `start` to `stop` of an epoch's permutation of `range(size)`, in constant time and memory."""
    indices: list[int] = []
    for block in range(start // _BLOCK, (stop - 1) // _BLOCK + 1):
        offset = block * _BLOCK
        indices += _block(seed, epoch, size, offset)[max(start - offset, 0) : stop - offset]
    return indices


@lru_cache(maxsize=4)
def _block(seed: int, epoch: int, size: int, offset: int) -> list[int]:
    return permuted(seed, epoch, size, np.arange(offset, min(offset + _BLOCK, size))).tolist()


def permuted(seed: int, epoch: int, size: int, places: np.ndarray) -> np.ndarray:
    """Return the values at `places` of an epoch's permutation of `range(size)`.

    A Feistel network permutes a power of two; applying it again to values beyond `size` keeps it a permutation.
    """
    keys = [np.uint64(derive(seed, "order", epoch, round_)) for round_ in range(_ROUNDS)]
    bits = max((size - 1).bit_length(), 4)
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], keys, bits)
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, keys: list[np.uint64], bits: int) -> np.ndarray:
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    low_mask = np.uint64((1 << bits // 2) - 1)
    for key in keys:
        high, low = values >> low_bits, values & low_mask
        mixed = (low ^ key) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0x94D049BB133111EB)
        values = (low << high_bits) | (high ^ (mixed >> (np.uint64(64) - high_bits)))
    return values

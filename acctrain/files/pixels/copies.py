"""Find the pictures that were saved twice, in another format, quality or size."""

import numpy as np

from acctrain.files.prepared.groups import components

SIDE = 16
"""Pictures are compared as grey squares of this many pixels a side."""

_CORRELATION = 0.98
_ROUNDS = 16
_BITS = 64
_FEW_COPIES = 3  # More that look alike and are most of a class come from a fixed camera, and differ in their details.
_AT_ONCE = 2**14


def find_copies(miniatures: np.ndarray, digests: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return a key for each picture that its copies share, or 0. `digests` are equal for the very same pixels.

    Each round sorts the pictures by the signs of random projections, and compares neighbours. All the arithmetic is on
    whole numbers, so that every machine finds the same copies.
    """
    _, firsts, numbers = np.unique(digests, return_index=True, return_inverse=True)
    pixels = miniatures.reshape(-1, SIDE * SIDE)[firsts]
    random = np.random.RandomState(0)
    links = []
    for _ in range(_ROUNDS):
        # As many signs are negative as positive, so that a picture's brightness cancels out.
        signs = np.stack([random.permutation(SIDE * SIDE) % 2 * 2 - 1 for _ in range(_BITS)], 1).astype(np.float32)
        bits = np.concatenate([some.astype(np.float32) @ signs > 0 for some in _in_parts(pixels)])
        order = np.packbits(bits, axis=1).view(">u8")[:, 0].argsort(kind="stable")
        for pairs in _in_parts(np.stack([order[:-1], order[1:]], 1)):
            links.append(pairs[_look_alike(pixels[pairs[:, 0]], pixels[pairs[:, 1]])])
    groups = components(np.concatenate(links).T, len(pixels))
    most = np.full(groups.max() + 1, len(pixels))
    np.minimum.at(most, groups, np.bincount(classes[firsts])[classes[firsts]] // 2)
    return np.where((np.bincount(groups) <= most.clip(min=_FEW_COPIES))[groups], groups + 1, 0)[numbers]


def _in_parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // _AT_ONCE + 1)


def _look_alike(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    def covariance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        products = np.einsum("ij,ij->i", first, second, dtype=np.int64)
        return SIDE * SIDE * products - first.sum(1, np.int64) * second.sum(1, np.int64)

    spreads = np.sqrt(covariance(ones, ones)) * np.sqrt(covariance(others, others))
    return covariance(ones, others) > _CORRELATION * spreads

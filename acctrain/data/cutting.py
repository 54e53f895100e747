"""Cut a batch into micro-batches, and assign those to ranks. Both work on positions within the batch."""

import heapq
import math
from collections.abc import Sequence

_MIN_PADDING_SAVED = 256  # tokens of padding that a cut must save, for the extra forward pass to pay


def cut_evenly(examples: int, processes: int, cap: int | None) -> list[Sequence[int]]:
    """Cut a batch into pieces of nearly equal size.

    With a cap, the cut does not depend on the number of processes, and so neither does dropout.
    """
    parts = math.ceil(examples / cap) if cap else min(processes, examples)
    return [range(-(-examples * part // parts), -(-examples * (part + 1) // parts)) for part in range(parts)]


def cut_by_length(
    lengths: Sequence[int], processes: int, cap: int | None, max_tokens: int | None, packed: bool
) -> list[Sequence[int]]:
    """Cut a batch into pieces within both caps: of equal cost when packed, and of similar lengths when padded."""
    places = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    limit = max_tokens or math.inf
    if cap:
        processes = 1  # see `cut_evenly`
    if packed:
        for_tokens = sum(min(length, limit) for length in lengths) / limit if max_tokens else 1
        for_examples = len(lengths) / (cap or math.inf)
        fewest = max(for_tokens, for_examples)
        count = max(math.ceil(fewest / processes), 1) * processes
        while True:
            pieces = [piece for piece in _balance(lengths, count, cap) if piece]
            if all(len(piece) == 1 or cost(piece, lengths, packed) <= limit for piece in pieces):
                return [*pieces]
            count += processes
    if processes > 1:  # a piece beyond a fair share would keep the others waiting
        limit = min(limit, 1.25 * sum(lengths) / processes)
    min_saved = max(_MIN_PADDING_SAVED, sum(lengths) // 10)
    return [part for run in _cut_at_gaps(places, lengths, min_saved) for part in _cut_to_fit(run, lengths, cap, limit)]


def cost(piece: Sequence[int], lengths: Sequence[int] | None, packed: bool) -> int:
    if lengths is None:
        return len(piece)
    sizes = [lengths[place] for place in piece]
    return sum(sizes) if packed else len(sizes) * max(sizes)


def assign(costs: Sequence[int], processes: int) -> list[list[int]]:
    """Return the numbers of the micro-batches that each rank runs. Rank 0 always has one."""
    return [sorted(own) for own in _balance(costs, processes, None)]


def _balance(costs: Sequence[int], count: int, cap: int | None) -> list[list[int]]:
    """Share items among `count` bins: the costliest item goes first, each to the lightest bin that has room."""
    bins: list[list[int]] = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, number = heapq.heappop(lightest)
        bins[number].append(item)
        if len(bins[number]) != cap:
            heapq.heappush(lightest, (load + costs[item], number))
    return bins


def _cut_at_gaps(places: list[int], lengths: Sequence[int], min_saved: int) -> list[list[int]]:
    """Cut places, sorted longest first, wherever that saves enough padding."""
    saved, at = max(((len(places) - at) * (lengths[places[0]] - lengths[place]), at) for at, place in enumerate(places))
    if saved < min_saved:
        return [places]
    return _cut_at_gaps(places[:at], lengths, min_saved) + _cut_at_gaps(places[at:], lengths, min_saved)


def _cut_to_fit(places: list[int], lengths: Sequence[int], cap: int | None, limit: float) -> list[list[int]]:
    pieces = []
    while places:
        room = max(int(min(cap or len(places), limit / max(lengths[places[0]], 1))), 1)
        size = math.ceil(len(places) / math.ceil(len(places) / room))  # equal pieces, not full ones and a stub
        pieces.append(places[:size])
        places = places[size:]
    return pieces

"""Turn the codes of sets of labels into their ticks, on any device and without waiting for it."""

from itertools import chain

import torch
from torch import Tensor


class LabelSets:
    """These sets of labels lie end to end, since a table with a column for each label could outgrow the model."""

    def __init__(self, sets: list[list[int]], labels: int) -> None:
        self._labels = labels
        self._largest = max(map(len, sets))
        members = torch.tensor([*chain.from_iterable(sets), labels])  # the last is no label, and fills short sets up
        self._on = {members.device: (members, torch.tensor([0, *map(len, sets)]).cumsum(0))}

    def ticks(self, codes: Tensor) -> Tensor:
        """Return, for each code, whether its set holds each label."""
        if (device := codes.device) not in self._on:
            members, bounds = self._on[torch.device("cpu")]
            self._on[device] = members.to(device), bounds.to(device)
        members, bounds = self._on[device]
        places = bounds[codes, None] + torch.arange(self._largest, device=device)
        labels = members[places.where(places < bounds[codes + 1, None], len(members) - 1)]
        ticks = torch.zeros(len(codes), self._labels + 1, dtype=torch.bool, device=device)
        return ticks.scatter_(1, labels, True)[:, :-1]

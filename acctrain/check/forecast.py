"""The peak memory of each process of a job, and the settings with which it would fit."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from acctrain import memory
from acctrain.check.rehearsal import Parts, rehearse
from acctrain.checkpoint.snapshots import copy_is_modest
from acctrain.config.settings import TrainConfig
from acctrain.config.units import Interval
from acctrain.data.datasets import Data
from acctrain.launching.fork import ForkFailed
from acctrain.memory import format_bytes
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe
from acctrain.update.precision import choose_precision

logger = logging.getLogger(__name__)

_RUNTIME = 10**9  # A GPU's context, kernels and workspaces take about this many bytes.
_HOLES = 0.7  # A heap that is never trimmed loses this share of the activations in the holes between them.
_SHARDS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Topology:
    """How many processes a job has, over how many the model is sharded, and how many share this machine."""

    processes: int = 1
    shards: int = 1
    on_this_machine: int = 1


class Forecast:
    """Forecasts the peak of the memory that training happens in: a GPU's, or else the machine's."""

    def __init__(
        self,
        recipe: Recipe,
        config: TrainConfig,
        data: Data,
        group: ProcessGroup,
        topology: Topology,
        limit: float | None,
    ) -> None:
        """Rehearse the job, which may raise `ForkFailed`.

        `limit` is the memory of each process. Without one, it is what this machine has.
        """
        self._recipe = recipe
        self._config = config
        self._data = data
        self._group = group
        self._topology = topology
        self._on_cpu = group.device.type == "cpu"
        self._precision: Any = choose_precision(config.precision, group.accelerator.mixed_precision, group.device)
        self.limit = int(limit or self._room())
        self.parts = self._rehearse({}, {})
        self.peak = self._peak(self.parts, topology.shards, config)

    def facts(self) -> dict[str, Any]:
        """Return the peak and the limit. If the job would not fit, warn, and add the settings with which it would."""
        facts: dict[str, Any] = {"peak_memory": self.peak, "memory_limit": self.limit}
        if self.peak > self.limit:
            facts["would_fit"] = fitting = dict(self._alternatives())
            ways = "; or ".join(f"{way} ({format_bytes(peak)})" for way, peak in fitting.items())
            logger.warning(
                "Each process would need about %s of memory, and has %s. %s",
                format_bytes(self.peak),
                format_bytes(self.limit),
                f"It would fit with {ways}." if ways else "No setting makes it fit: take a smaller model.",
            )
        return facts

    def peak_within(self, seconds: float, steps: int) -> int:
        """Return the peak of a job of this length. One that ends before its first checkpoint copies nothing."""
        every = Interval.parse(self._config.save_every)
        if every.amount > {"seconds": 2 * seconds, "steps": steps}.get(every.unit, math.inf):
            return self._peak(self.parts, self._topology.shards, replace(self._config, background_saves=False))
        return self.peak

    def whole_job(self) -> int:
        """Return the bytes that one process would take for the job here."""
        return self.parts.peak + self._overhead(self.parts)

    def passes_alone(self) -> int:
        """Return the bytes that one process would take if it kept no gradient, and so no optimizer state."""
        parts = self.parts
        return parts.weights + parts.activations + parts.rest + parts.block + self._overhead(parts)

    def free(self) -> int:
        """Return the bytes that this process could take now."""
        if self._on_cpu:
            return memory.free_bytes() + memory.private_bytes()
        return torch.accelerator.get_memory_info(self._group.device)[0] + _RUNTIME

    def _room(self) -> int:
        if self._on_cpu:
            return min(memory.total_bytes() // self._topology.on_this_machine, memory.process_limit())
        return torch.accelerator.get_memory_info(self._group.device)[1]

    def _alternatives(self) -> Iterator[tuple[str, int]]:
        """Yield the first settings that fit as each is added, and the fewest shards that do, with peaks."""
        settings: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        parts = self.parts
        least = self.peak
        for more_settings, more_fields in self._savings():
            is_new = "background_saves" not in more_settings
            try:
                tried = self._rehearse(settings | more_settings, fields | more_fields) if is_new else parts
            except ForkFailed:  # The setting may need an extra that is not installed.
                continue
            peak = self._peak(tried, self._topology.shards, replace(self._config, **settings | more_settings))
            if peak < 0.97 * least or peak <= self.limit:
                settings |= more_settings
                fields |= more_fields
                parts = tried
                least = peak
                words = [f"--{name.replace('_', '-')} {value}".lower() for name, value in settings.items()]
                words += [f"--recipe.{name} {value}".lower() for name, value in fields.items()]
                if peak <= self.limit:
                    yield " ".join(words), peak
                    break
        for shards in _SHARDS:
            if shards <= self._topology.shards:
                continue
            peak = self._peak(self.parts, shards, self._config)
            if peak <= self.limit:
                yield f"sharding over {shards} {'machines' if self._on_cpu else 'GPUs'}", peak
                break

    def _savings(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Yield settings and fields that save memory. Those that leave the result as it is come first."""
        if self._on_cpu:
            yield {"background_saves": False}, {}
        if self._config.micro_batch_size != 1:
            yield {"micro_batch_size": 1}, {}
        for fields in self._recipe.memory_savers():
            if any(getattr(self._recipe, name) != value for name, value in fields.items()):
                yield {}, fields

    def _rehearse(self, settings: dict[str, Any], fields: dict[str, Any]) -> Parts:
        share = math.ceil(self._config.batch_size / self._topology.processes)
        micro = min(settings.get("micro_batch_size") or self._config.micro_batch_size or share, share)
        config = replace(self._config, batch_size=share, micro_batch_size=micro if micro < share else None)
        return rehearse(self._recipe, replace(config, precision=self._precision), self._data, self._group, fields)

    def _peak(self, parts: Parts, shards: int, config: TrainConfig) -> int:
        tensors: float
        state = parts.weights + parts.gradients + parts.optimizer
        if shards > 1:
            # A block is in use while the next arrives and is copied. The rest's gradient is copied to be reduced.
            in_a_pass = parts.activations - parts.casts + parts.gathered_rest + 3 * parts.gathered_block
            in_evaluation = parts.rest + 3 * parts.block  # It gathers the weights as they are.
            tensors = state / shards + max(in_a_pass, in_evaluation, 3 * parts.rest)
            if self._on_cpu:
                tensors = max(tensors, parts.built_whole)
        else:
            # Replicas keep their gradients' buffer through the forward pass.
            tensors = max(parts.peak, state + parts.activations) if self._topology.processes > 1 else parts.peak
            if self._on_cpu and not parts.is_trimmed:  # Gradients come late, and fill the holes.
                tensors += max(_HOLES * parts.activations - parts.gradients, 0)
        return int(tensors + self._overhead(parts) + self._snapshot(parts.checkpoint // shards, config))

    def _overhead(self, parts: Parts) -> int:
        return parts.program if self._on_cpu else _RUNTIME

    def _snapshot(self, size: int, config: TrainConfig) -> int:
        copies = config.background_saves
        if copies is None:
            copies = copy_is_modest(size, self._group.device, self._topology.on_this_machine)
        return size if copies and self._on_cpu and Interval.parse(config.save_every).unit != "never" else 0

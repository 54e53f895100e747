"""Tell a recipe what a time budget buys on this job's processes, before any model is loaded."""

import statistics
import time

import torch
from torch import nn

from acctrain.config.settings import TrainConfig, given
from acctrain.config.units import parse_duration
from acctrain.memory import total_bytes
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Budget
from acctrain.update.precision import DTYPES, choose_precision

_WIDTH = 512
_ROWS = 16
_LENGTH = 64
_SECONDS = 0.4
_FEWEST_PASSES = 3
_WORTH_OF_A_FURTHER_PROCESS = 0.7  # Each one steps the whole optimizer, and waits for the others.


def budget_of(config: TrainConfig, as_given: TrainConfig, group: ProcessGroup) -> Budget:
    """Return the run's budget, which is the same on every rank. Every rank must call it."""
    memory = total_bytes() // group.local_size
    if group.device.type == "cuda":
        memory = min(memory, torch.cuda.get_device_properties(group.device).total_memory)

    def speed() -> float:
        precision = choose_precision(config.precision, group.accelerator.mixed_precision, group.device)
        group.barrier()  # Processes that share cores have to be timed at once.
        slowest = min(group.all_gather(layer_speed(group.device, precision)))
        return slowest * (1 + _WORTH_OF_A_FURTHER_PROCESS * (group.size - 1))

    assert config.time_budget
    seconds = parse_duration(config.time_budget)
    return Budget(seconds, min(group.all_gather(memory)), frozenset(given(as_given)), speed)


@torch.no_grad()  # After a backward pass on a GPU, no fork of this process could make one.
def layer_speed(device: torch.device, precision: str) -> float:
    """Return the FLOP/s of a transformer layer on a small batch. Unlike a lone product, it has a model's overheads."""
    layer = nn.TransformerEncoderLayer(_WIDTH, 8, 4 * _WIDTH, dropout=0.0, batch_first=True, device=device)
    states = torch.randn(_ROWS, _LENGTH, _WIDTH, device=device)
    seconds: list[float] = []
    with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
        layer(states).sum().item()  # The first pass chooses the kernels.
        while len(seconds) < _FEWEST_PASSES or sum(seconds) < _SECONDS:
            start = time.perf_counter()
            layer(states).sum().item()
            seconds.append(time.perf_counter() - start)
    weights = sum(parameter.numel() for parameter in layer.parameters())
    return 2 * weights * _ROWS * _LENGTH / statistics.median(seconds)

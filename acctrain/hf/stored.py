"""This module loads a model lazily: its weights stay in their files until each is needed.

transformers maps the files, but then casts or stacks every tensor into memory. Those two steps are put off here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading

from acctrain.errors import unsupported_release
from acctrain.patching import replaced
from acctrain.shards import replace_data

M = TypeVar("M", bound=nn.Module)

_SOURCE = "_acctrain_source"


class Source(NamedTuple):
    """A source reads the values of a parameter that is not loaded yet. `dtype` is its type in the file."""

    dtype: torch.dtype
    read: Callable[[], Tensor]


@contextmanager
def reading_lazily() -> Iterator[Callable[[nn.Module], None]]:
    """Keep `from_pretrained` from reading weights, and yield a function that gives a model's parameters their sources.

    Until it is filled, such a parameter is fp32 and on the CPU, as peft needs, but has no memory.
    """
    if not hasattr(loading, "_materialize_copy"):
        raise unsupported_release("transformers", "loads weights")
    converted: dict[int, Source] = {}  # The keys are the addresses of the placeholders.
    placeholders: list[Tensor] = []  # They are kept alive, so that no address is used again.
    mapped: set[int] = set()  # These are the addresses of the memory-mapped tensors.
    convert = loading.WeightConverter.convert

    def keep_mapped(tensor: Any, *_: Any, **__: Any) -> Tensor:
        tensor = tensor[...]
        mapped.add(tensor.data_ptr())
        return tensor

    def convert_later(converter: Any, name: str, **options: Any) -> dict[str, Tensor]:
        inputs = converter.materialize_tensors()

        def run(device: str) -> dict[str, Tensor]:
            fresh = deepcopy(converter)
            fresh.collected_tensors = {key: [part.to(device) for part in parts] for key, parts in inputs.items()}
            results = convert(fresh, name, **options)
            return {key: result[0] if isinstance(result, list) else result for key, result in results.items()}

        def output(key: str) -> Tensor:
            return run("cpu")[key]

        outputs = run("meta")
        if outputs.keys() & dict(options["model"].named_buffers()).keys():
            return run("cpu")
        for key, like in outputs.items():
            outputs[key] = _placeholder(like.shape, like.dtype)
            converted[outputs[key].data_ptr()] = Source(like.dtype, partial(output, key))
        placeholders.extend(outputs.values())
        return outputs

    def attach_sources(model: nn.Module) -> None:
        if not mapped:  # Every process would hold all the weights, in fp32.
            raise unsupported_release("transformers", "loads weights")
        for buffer in model.buffers():
            if buffer.data_ptr() in mapped:
                buffer.data = buffer.to(torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True)
        for parameter in model.parameters():
            address = parameter.data_ptr()
            if address in mapped or address in converted:
                source = converted.get(address) or Source(parameter.dtype, parameter.detach().detach)
                dtype = torch.float32 if parameter.is_floating_point() else source.dtype
                store(parameter, source, parameter.shape, dtype)

    with (
        replaced(loading, "_materialize_copy", keep_mapped),
        replaced(loading.WeightConverter, "convert", convert_later),
    ):
        yield attach_sources


def source_of(parameter: Tensor) -> Source | None:
    """Return the source of a parameter's values, or None if they are already loaded."""
    return vars(parameter).get(_SOURCE)


def values_of(parameter: Tensor) -> Tensor:
    """Return a parameter's values, from its file if it has not been filled yet."""
    source = source_of(parameter)
    return source.read() if source else parameter.detach()


def store(parameter: Tensor, source: Source, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Make a parameter a placeholder of this shape and type, which will be filled from `source`."""
    parameter.data = _placeholder(shape, dtype)
    vars(parameter)[_SOURCE] = source


def store_narrow(model: nn.Module) -> None:
    """Treat a loaded model's 16-bit parameters as not loaded yet, so that they are upcast as any other model's are."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and parameter.dtype in (torch.bfloat16, torch.float16):
            store(parameter, Source(parameter.dtype, parameter.detach().detach), parameter.shape, torch.float32)


def load_weights(module: M) -> M:
    """Read those of a module's weights that are still in their files, and return the module."""
    for name, values in stored_weights(module):
        parameter = module.get_parameter(name)
        parameter.data = values.to(parameter.dtype, copy=True, memory_format=torch.contiguous_format)
    return module


def to_meta(model: nn.Module) -> nn.Module:
    """Move the unloaded parameters to the meta device, for a trainer that will fill them from `stored_weights`."""
    for parameter in filter(source_of, list(model.parameters())):
        replace_data(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    return model


def stored_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the values of each unloaded parameter, and drop its source. The files close with the last."""
    for name, parameter in list(module.named_parameters()):
        if source_of(parameter):
            yield name, vars(parameter).pop(_SOURCE).read()


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)

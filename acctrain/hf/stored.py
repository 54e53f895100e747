"""A model whose weights stay in its files until each is asked for.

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
    dtype: torch.dtype
    read: Callable[[], Tensor]


@contextmanager
def reading_lazily() -> Iterator[Callable[[nn.Module], None]]:
    """Around `from_pretrained`. It yields a function to call on the model, which gives its parameters their sources.

    Until it is filled, such a parameter is fp32 and on the CPU, as peft needs, but has no memory.
    """
    if not hasattr(loading, "_materialize_copy"):
        raise unsupported_release("transformers", "loads weights")
    converted: dict[int, Source] = {}  # by the address of the placeholder
    mapped: set[int] = set()
    convert = loading.WeightConverter.convert

    def as_it_is(tensor: Any, *_: Any, **__: Any) -> Tensor:
        mapped.add((tensor := tensor[...]).data_ptr())
        return tensor

    def convert_later(converter: Any, name: str, **options: Any) -> dict[str, Tensor]:
        inputs = converter.materialize_tensors()

        def run(device: str) -> dict[str, Tensor]:
            again = deepcopy(converter)
            again.collected_tensors = {key: [one.to(device) for one in some] for key, some in inputs.items()}
            return {
                key: one[0] if isinstance(one, list) else one for key, one in convert(again, name, **options).items()
            }

        def output(key: str) -> Tensor:
            return run("cpu")[key]

        outputs = run("meta")
        if outputs.keys() & dict(options["model"].named_buffers()).keys():
            return run("cpu")
        for key, like in outputs.items():
            outputs[key] = _placeholder(like.shape, like.dtype)
            converted[outputs[key].data_ptr()] = Source(like.dtype, partial(output, key))
        kept.extend(outputs.values())
        return outputs

    def adopt(model: nn.Module) -> None:
        if not mapped:  # Every process would hold all the weights, in fp32.
            raise unsupported_release("transformers", "loads weights")
        for buffer in model.buffers():
            if buffer.data_ptr() in mapped:
                buffer.data = buffer.to(torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True)
        for parameter in model.parameters():
            if (address := parameter.data_ptr()) in mapped or address in converted:
                source = converted.get(address) or Source(parameter.dtype, parameter.detach().detach)
                store(
                    parameter, source, parameter.shape, torch.float32 if parameter.is_floating_point() else source.dtype
                )

    kept: list[Tensor] = []  # so that no address is used again
    with replaced(loading, "_materialize_copy", as_it_is), replaced(loading.WeightConverter, "convert", convert_later):
        yield adopt


def source_of(parameter: Tensor) -> Source | None:
    """None for a parameter that has its values."""
    return vars(parameter).get(_SOURCE)


def values_of(parameter: Tensor) -> Tensor:
    """Return a parameter's values, from its file if it has not been filled yet."""
    source = source_of(parameter)
    return source.read() if source else parameter.detach()


def store(parameter: Tensor, source: Source, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """The parameter will have this shape and type, and the source's values."""
    parameter.data = _placeholder(shape, dtype)
    vars(parameter)[_SOURCE] = source


def store_narrow(model: nn.Module) -> None:
    """Treat a loaded model's 16-bit parameters as still stored, so that they are widened as any other model's are."""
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
    """For a trainer that will take the values from `stored_weights`."""
    for parameter in filter(source_of, list(model.parameters())):
        replace_data(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    return model


def stored_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each only once. The files are closed with the last."""
    for name, parameter in list(module.named_parameters()):
        if source_of(parameter):
            yield name, vars(parameter).pop(_SOURCE).read()


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)

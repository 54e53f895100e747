"""Building a recipe's model, whose weights may come a tensor at a time."""

from collections.abc import Iterable, Mapping
from itertools import chain

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn

from acctrain.errors import UsageError
from acctrain.parallel.strategy import Strategy
from acctrain.recipe import Recipe
from acctrain.shards import checksum, is_distributed, joint_checksum
from acctrain.weights import plain_name, unwrap


def build_model(recipe: Recipe) -> nn.Module:
    """Return the recipe's model, whose weights may still be on the meta device."""
    # Under a launcher that shards, transformers would leave the weights of the ranks above 0 without memory.
    with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        model = recipe.build_empty_model()
    if isinstance(model, nn.Module):
        _tie_again(model)
        widen(recipe, model, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return model


def widen(recipe: Recipe, model: nn.Module, parameters: Iterable[nn.Parameter]) -> None:
    """Convert frozen weights that are about to be trained or loaded to fp32.

    In 16 bits, most of a step would be rounded away.
    """
    for parameter in recipe.narrowed_parameters(model).intersection(parameters):
        if is_distributed(parameter) or not parameter.is_floating_point():
            raise UsageError(
                "A frozen weight is being unfrozen or loaded, and is held in too few bits for that. "
                "Give --recipe.frozen_dtype fp32."
            )
        gradient = parameter.grad
        parameter.grad = None
        parameter.data = parameter.data.float()
        parameter.grad = None if gradient is None else gradient.float()


def _tie_again(model: nn.Module) -> None:
    """Tie weights again that Accelerate's `init_empty_weights` has left as two parameters on one storage."""
    first: dict[tuple[object, ...], nn.Parameter] = {}
    for module in model.modules():
        for key, one in module.named_parameters(recurse=False):
            if one.is_meta:
                place = one.untyped_storage()._cdata, one.storage_offset(), one.shape, one.stride()
                module._parameters[key] = first.setdefault(place, one)


def starting_checksum(model: nn.Module, filled: Mapping[Tensor, int]) -> list[int]:
    """Return the checksum of a model as it was built: of the weights that `fill_in` has `filled`, or else of all."""
    named = {plain_name(name): one for name, one in unwrap(model).named_parameters() if not nn.parameter.is_lazy(one)}
    if filled:
        return joint_checksum({name: filled[one] for name, one in named.items() if one in filled})
    return joint_checksum({name: checksum(one) for name, one in named.items()})


@torch.no_grad()
def fill_in(model: nn.Module, recipe: Recipe, strategy: Strategy, *, sums_all: bool) -> dict[Tensor, int]:
    """Hand the strategy the values of all that is on the meta device.

    Return the checksums of the frozen tensors among those or, with `sums_all`, of all of them.
    """
    plain = unwrap(model)
    named = chain(plain.named_parameters(remove_duplicate=False), plain.named_buffers(remove_duplicate=False))
    tensors = {plain_name(name): tensor for name, tensor in named}
    empty = {tensor: name for name, tensor in reversed(tensors.items()) if tensor.is_meta}
    built = set(tensors.values()) - empty.keys()
    checksums: dict[Tensor, int] = {}
    if not empty:
        return checksums
    for name, values in recipe.build_weights(plain):
        tensor = tensors.get(plain_name(name))
        if values.is_meta:
            raise UsageError(f"build_weights yielded {name} on the meta device. Make it on the CPU.")
        if tensor is None or values.shape != tensor.shape:
            fault = "no such tensor" if tensor is None else f"the shape {list(tensor.shape)} there"
            raise UsageError(
                f"build_weights yielded {name} of the shape {list(values.shape)}, but the model has {fault}."
            )
        if tensor in empty:
            if sums_all or not tensor.requires_grad:
                checksums[tensor] = checksum(values.to(tensor.dtype))
            del empty[tensor]
            strategy.take(tensor, values)
        elif tensor in built:
            tensor.copy_(values)
    if empty:
        raise UsageError(
            f"build_weights left {len(empty)} of the model's tensors without values, such as {min(empty.values())}. "
            "Yield each. accelerate.init_empty_weights() builds a model whose buffers keep theirs."
        )
    return checksums

"""Find the blocks of a model that are gathered, recomputed or compiled one at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from torch import nn

from acctrain.errors import UsageError
from acctrain.parallel.options import ShardingOptions
from acctrain.readers import children_read

_CONTAINERS = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict  # they are never called


def choose_blocks(model: nn.Module, options: ShardingOptions) -> list[nn.Module]:
    """Return the blocks to shard under the config's wrapping policy, inner ones first.

    A parameter that is in none of them stays gathered for the whole loss.
    """
    stands_alone = _standing_alone(model)
    match options.policy:
        case "NO_WRAP":
            return []
        case "SIZE_BASED_WRAP":
            return _by_size(model, options.fewest_parameters, stands_alone)
        case "TRANSFORMER_BASED_WRAP" if classes := options.classes or getattr(model, "_no_split_modules", None):
            inside = [module for module in reversed(list(model.modules())) if module is not model]
            if absent := set(options.classes) - {type(module).__name__ for module in inside}:
                raise UsageError(
                    f"fsdp_transformer_layer_cls_to_wrap names {min(absent)}, and the model has no such layer. "
                    "Correct it, or leave it out."
                )
            return [module for module in inside if type(module).__name__ in classes and stands_alone(module)]
    return repeated_layers(model)


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost `ModuleList`s and `Sequential`s."""
    stands_alone = _standing_alone(model)

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if not isinstance(module, nn.ModuleList | nn.Sequential) or isinstance(child, _CONTAINERS):
                yield from search(child)
            elif stands_alone(child):
                yield child

    return list(search(model))


def _by_size(model: nn.Module, fewest: int, stands_alone: Callable[[nn.Module], bool]) -> list[nn.Module]:
    blocks: list[nn.Module] = []

    def left_over(module: nn.Module) -> int:
        # A child that is read and not called would never be gathered. peft's wrapper of experts does that too.
        is_one_piece = bool(children_read(module)) or hasattr(module, "parameter_name")
        size = sum(parameter.numel() for parameter in module.parameters(recurse=is_one_piece))
        if not is_one_piece:
            size += sum(map(left_over, module.children()))
        if size < fewest or module is model or not stands_alone(module):
            return size
        blocks.append(module)
        return 0

    left_over(model)
    return blocks


def _standing_alone(model: nn.Module) -> Callable[[nn.Module], bool]:
    """Return a test of whether a module has weights and is their only user.

    The embeddings never pass it, since a language model's loss may read them directly.
    """
    uses = _uses(model)
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            uses.update(getattr(model, getter)().parameters())

    def stands_alone(module: nn.Module) -> bool:
        own = _uses(module)
        return bool(own) and not isinstance(module, _CONTAINERS) and all(uses[one] == own[one] for one in own)

    return stands_alone


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

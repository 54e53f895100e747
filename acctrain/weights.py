"""Reach a model's tensors by their plain names, whatever wraps or ties them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from acctrain.shards import Blocks, checksum, fill, local, refilled, whole


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def is_compiled(module: nn.Module) -> bool:
    """Return whether this module itself is compiled, in place or by a wrapper."""
    return bool(module._compiled_call_impl) or hasattr(module, "_orig_mod")


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside any `torch.compile` and data-parallel wrappers."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := dict(model._modules.items()).get("_orig_mod")) is not None:
            model = inner
        else:
            return model


class Weights:
    """This gives a model's parameters and persistent buffers by name, each once even when tied."""

    def __init__(self, model: nn.Module, *, keep_frozen: bool = True, known: Mapping[Tensor, int] = {}) -> None:
        """Index the model. `known` has the checksums of parameters that this process does not hold whole."""
        self.model = model
        self._known = known
        parameters = dict(model.named_parameters())
        persistent = model.state_dict(keep_vars=True)
        left_out = {name for name, p in parameters.items() if not (keep_frozen or p.requires_grad)}
        self.checksums = {plain_name(name): self.checksum(parameters[name]) for name in left_out}
        self.left_out = set(self.checksums)  # Checkpoints omit these, since `build_model` brings them back.
        self.modules = {plain_name(f"{path}." if path else ""): module for path, module in model.named_modules()}
        shown = {plain_name(name) for name, _ in model.named_buffers() if name in persistent}
        # These are the second names of tied buffers, and the buffers that `state_dict` leaves out.
        self._hidden = {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)} - shown
        self._built = _shapes(self.buffers())
        self._built_trainable = {plain_name(name): parameter.requires_grad for name, parameter in parameters.items()}

    def note_trainable(self) -> None:
        """Record which parameters are trainable after `build_optimizer`.

        It may freeze or unfreeze some, and will do so again before a checkpoint is loaded.
        """
        self._built_trainable = {name: parameter.requires_grad for name, parameter in self.parameters.items()}

    def checksum(self, parameter: Tensor) -> int:
        """Return a parameter's checksum. Call it before the model is placed."""
        return self._known[parameter] if parameter.is_meta else checksum(parameter)

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters by name. They are looked up on first use, since placing the model may replace them."""
        return {plain_name(name): parameter for name, parameter in self.model.named_parameters()}

    @property
    def kept(self) -> list[str]:
        return [name for name in self.parameters if name not in self.left_out]

    def buffers(self) -> dict[str, Tensor]:
        """Return the persistent buffers by name, looked up afresh: a forward pass may replace, reshape or add one."""
        return {
            prefix + key: buffer
            for prefix, module in self.modules.items()
            for key, buffer in module._buffers.items()
            if buffer is not None and key not in module._non_persistent_buffers_set and prefix + key not in self._hidden
        }

    def set_buffer(self, name: str, value: Tensor | None) -> None:
        path, dot, key = name.rpartition(".")
        self.modules[path + dot]._buffers[key] = value

    def reshaped_buffers(self) -> list[str]:
        """Return the names of the buffers whose shapes training has changed since `build_model`."""
        now = _shapes(self.buffers())
        return [name for name in now | self._built if now.get(name) != self._built.get(name)]

    def remember_buffers(self) -> Callable[[], None]:
        """Return a function that restores the buffers as they are now, with the attributes that may describe them."""
        values = [(buffer, buffer.detach().clone()) for buffer in self.buffers().values()]
        owners = [
            (module, {**vars(module)}, dict(module._buffers.items()))
            for module in self.modules.values()
            if module._buffers
        ]

        def restore() -> None:
            for module, attributes, slots in owners:
                vars(module).update(attributes)
                for key, held in slots.items():
                    module._buffers[key] = held
            for buffer, value in values:
                if buffer.shape == value.shape:
                    buffer.detach().copy_(value)
                else:
                    buffer.data = value.clone()

        return restore

    @contextmanager
    def swapped(self, others: Mapping[str, Tensor]) -> Iterator[None]:
        """Swap in the values of `others`, and restore the exact originals whatever happens, `requires_grad` too."""
        weights = self.all()
        trainable = {name: one.requires_grad for name, one in self.parameters.items()}
        fitting = [name for name, value in others.items() if name in weights and weights[name].shape == value.shape]
        originals = {name: local(weights[name]).to("cpu", copy=True) for name in fitting}
        try:
            for name, value in others.items():
                if name in originals:
                    local(weights[name]).copy_(local(value))
                else:
                    self.set_buffer(name, value.to(self._device, copy=True))
            yield
        finally:
            for name in others.keys() - self.parameters.keys():
                self.set_buffer(name, weights.get(name))
            for name, value in originals.items():
                local(weights[name]).copy_(value)
            for name, wanted in trainable.items():
                self.parameters[name].requires_grad_(wanted)

    @property
    def _device(self) -> torch.device:
        first = next(iter(self.parameters.values()))
        return torch.device(first.device_mesh.device_type) if hasattr(first, "device_mesh") else first.device

    def all(self) -> dict[str, Tensor]:
        return self.parameters | self.buffers()

    def saved(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint holds."""
        return {name: self.parameters[name] for name in self.kept} | self.buffers()

    def free_gradients(self) -> None:
        """Let go of every parameter's gradient."""
        for parameter in self.parameters.values():
            parameter.grad = None

    def copy_trained_into(self, copies: dict[str, Tensor]) -> None:
        """Add a copy of each parameter that trains and has none yet, as one that a callback has just unfrozen."""
        for name, parameter in self.parameters.items():
            if parameter.requires_grad and name not in copies:
                copies[name] = parameter.detach().clone()

    def count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values())

    def count_trained(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values() if parameter.requires_grad)

    def state_dict(self) -> dict[str, Any]:
        trainable = {name: parameter.requires_grad for name, parameter in self.parameters.items()}
        return {"model": self.saved(), "requires_grad": dict(trainable.items() - self._built_trainable.items())}

    def load(self, values: Mapping[str, Tensor | Blocks]) -> None:
        """Copy `values` into the model. They are not what `build_model` made, so checkpoints hold them from now on."""
        tensors = self.all()
        self.left_out -= values.keys()
        for name, value in values.items():
            if name in self.parameters:
                fill(tensors[name], value)
            else:
                buffer = refilled(tensors.get(name), value)
                if buffer is not tensors.get(name):
                    self.set_buffer(name, buffer.to(self._device))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.load(saved["model"])
        for name, trainable in saved["requires_grad"].items():  # what a callback has frozen or unfrozen
            self.parameters[name].requires_grad_(trainable)
            self._built_trainable[name] = not trainable
        for name in saved["identity"]["reshaped buffers"]:
            self._built[name] = None
            if name not in saved["model"]:
                self.set_buffer(name, None)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def sparse_tables(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """Return the embeddings whose gradients are sparse."""
    return [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    ]


def renormed_tables(model: nn.Module) -> dict[str, nn.Embedding | nn.EmbeddingBag]:
    """Return the embeddings whose look-ups scale their rows down to `max_norm`, by the names of their weights."""
    names: dict[Tensor, str] = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    return {
        names[module.weight]: module
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None and module.weight in names
    }


def optimized(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run in evaluation mode without gradients. Afterwards each module has its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def with_parameters(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Put `tensors`, such as casts of a module's parameters, in the place of those parameters for a while."""
    slots: Any = module._parameters
    held = {key: slots[key] for key in tensors}
    slots.update(tensors)
    try:
        yield
    finally:
        slots.update(held)


@contextmanager
def substituted(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Put `tensors` themselves, for a while, in the place of the model's tensors and of whatever is tied to them."""
    weights = Weights(model)
    new: dict[Any, Tensor] = {
        old: nn.Parameter(tensors[name], old.requires_grad) if name in weights.parameters else tensors[name]
        for name, old in weights.all().items()
        if name in tensors
    }
    slots: list[Any] = [slot for module in model.modules() for slot in (module._parameters, module._buffers)]
    before = [dict(slot.items()) for slot in slots]
    try:
        for slot in slots:
            for key, old in list(slot.items()):
                slot[key] = new.get(old, old)
        for name in tensors.keys() - weights.all().keys():  # buffers that training has added
            weights.set_buffer(name, tensors[name])
        yield
    finally:
        for slot, held in zip(slots, before, strict=True):
            for key, old in held.items():
                slot[key] = old


def own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """Return a module's own parameters and buffers, whole and on the CPU. Every rank must call it."""
    tensors = {**dict(module._parameters.items()), **dict(module._buffers.items())}
    return {key: tensor if tensor is None else whole(tensor).cpu() for key, tensor in tensors.items()}


def set_own_tensors(module: nn.Module, tensors: Mapping[str, Tensor | None]) -> None:
    for key, value in tensors.items():
        slots: Any = module._parameters if key in module._parameters else module._buffers
        if value is None:
            slots[key] = None
        else:
            current = slots[key] if key in slots else None  # noqa: SIM401
            slots[key] = refilled(current, value)


def save_weights(model: Any, path: Path) -> None:
    """Write a Hugging Face model in its own format, and any other as `model.safetensors`."""
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(path)
        return
    # Each name of a tied weight gets a copy, so that a strict `load_state_dict` accepts the file.
    tensors = {plain_name(name): tensor for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)}
    save_file(for_safetensors(tensors), path / "model.safetensors", metadata={"format": "pt"})


def for_safetensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors as safetensors takes them: on the CPU, contiguous, and sharing no memory."""
    apart = {}
    seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu()
        address = tensor.untyped_storage().data_ptr()
        apart[name] = (tensor.clone() if address in seen else tensor).resolve_neg().contiguous()
        seen.add(address)
    return apart

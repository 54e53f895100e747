"""Which modules are in training mode. A frozen one that the user has put in evaluation mode stays there."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from acctrain.weights import Weights, plain_name

logger = logging.getLogger(__name__)

_FOLLOWS_THE_MODE = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


class Modes:
    """Keeps the modules' modes through callbacks and resumes."""

    def __init__(self, weights: Weights) -> None:
        """Put the model in training mode, except for its frozen parts that are in evaluation mode."""
        self._model = weights.model
        self._modules = weights.modules
        whole = not self._model.training
        parts = dict(_in_evaluation_mode(self._model))
        self._train(self._frozen_in_evaluation_mode())
        self._explain(whole, {name: module for name, module in parts.items() if module.training})
        self._built: dict[str, bool | None] = dict(self._now())

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Mend the modes after callbacks, which may call `eval()` on the model to sample, and `train()` or not."""
        before = self._now()
        kept = [] if all(before.values()) else self._frozen_in_evaluation_mode()
        yield
        if not self._model.training:
            self._set(before)
        elif kept and all(self._now().values()):
            self._train([module for module in kept if _is_frozen(module)])

    def state_dict(self) -> dict[str, Any]:
        return {"modes": dict(self._now().items() - self._built.items())}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        changed = {path: mode for path, mode in saved["modes"].items() if path in self._modules}
        self._set(changed)
        self._built |= dict.fromkeys(changed)

    def _now(self) -> dict[str, bool]:
        return {path: module.training for path, module in self._modules.items()}

    def _set(self, modes: Mapping[str, bool]) -> None:
        for path, training in modes.items():
            self._modules[path].training = training

    def _train(self, but: list[nn.Module]) -> None:
        self._model.train()
        for module in but:
            module.eval()

    def _frozen_in_evaluation_mode(self) -> list[nn.Module]:
        return [module for _, module in _in_evaluation_mode(self._model) if _is_frozen(module)]

    def _explain(self, whole: bool, switched: dict[str, nn.Module]) -> None:
        """Name each mode that may be a choice, and is not kept. `from_pretrained` sets one that is no choice."""
        if whole:
            for name, child in self._model.named_children():
                if child.training and _is_frozen(child) and [*child.parameters()] and _follows_the_mode(child):
                    logger.info(
                        "The whole model came in evaluation mode, so all of it is put in training mode, the frozen %s "
                        "too. To keep that part as it is, call train() on the model, and then eval() on the part.",
                        plain_name(name),
                    )
        if names := [name for name, module in switched.items() if _follows_the_mode(module)]:
            logger.log(
                logging.INFO if all(hasattr(switched[name], "config") for name in names) else logging.WARNING,
                "Training mode is switched on in %s, which has parameters to train. To keep a part in evaluation mode, "
                "freeze it with requires_grad_(False), or override the model's train().",
                plain_name(", ".join(names[:3])),
            )


def _in_evaluation_mode(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost parts that are in evaluation mode, of a module that is in training mode."""
    for name, child in module.named_children() if module.training else ():
        if child.training:
            yield from _in_evaluation_mode(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _follows_the_mode(module: nn.Module) -> bool:
    return any(isinstance(part, _FOLLOWS_THE_MODE) for part in module.modules())

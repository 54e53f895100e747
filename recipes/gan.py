"""Copy and edit: a GAN that draws 8 by 8 digits. Its two optimizers take turns.

acctrain train recipes/gan.py
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

from acctrain import Data, Gather, Recipe, TrainConfig, Turn


@dataclass
class Gan(Recipe):
    """A generator and a discriminator, with the non-saturating loss."""

    noise: int = 16
    """The size of the generator's input."""
    width: int = 128
    """Units in each hidden layer."""
    ratio: int = 1
    """The discriminator's updates for each of the generator's."""

    # With a micro_batch_size, the noise is the same on any number of processes.
    defaults = {"steps": 4000, "batch_size": 64, "micro_batch_size": 32, "ema_decay": 0.99}  # noqa: RUF012

    def build_data(self) -> Data:
        images = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
        held_out = torch.arange(len(images)) % 5 == 0
        return Data(images[~held_out], eval=images[held_out], drop_last=True)

    def build_model(self) -> nn.Module:
        def network(inputs: int, outputs: int, *last: nn.Module) -> nn.Module:
            hidden = [nn.Linear(inputs, self.width), nn.LeakyReLU(0.2), nn.Linear(self.width, self.width)]
            return nn.Sequential(*hidden, nn.LeakyReLU(0.2), nn.Linear(self.width, outputs), *last)

        return nn.ModuleDict({"generator": network(self.noise, 64, nn.Tanh()), "discriminator": network(64, 1)})

    def build_optimizer(self, model: Any, config: TrainConfig) -> dict[str, Turn]:
        def adam(part: nn.Module) -> torch.optim.Optimizer:
            return torch.optim.Adam(part.parameters(), lr=config.lr, betas=(0.5, 0.999))

        return {
            "discriminator": Turn(adam(model.discriminator), self.loss),
            "generator": Turn(adam(model.generator), self.generator_loss, every=self.ratio),
        }

    def draw(self, model: Any, like: Tensor) -> Tensor:
        return model.generator(torch.randn(len(like), self.noise, device=like.device))

    def loss(self, model: Any, real: Tensor) -> dict[str, Any]:
        fake = self.draw(model, real).detach()
        loss = F.softplus(-model.discriminator(real)).mean() + F.softplus(model.discriminator(fake)).mean()
        return {"loss": loss, "real": Gather(real), "fake": Gather(fake)}

    def generator_loss(self, model: Any, real: Tensor) -> Tensor:
        return F.softplus(-model.discriminator(self.draw(model, real))).mean()

    def summarize(self, metrics: dict[str, Any]) -> dict[str, Tensor]:
        """The Fréchet distance between the pixels of the held-out digits and of as many drawn ones."""
        real, fake = metrics["real"].double().T, metrics["fake"].double().T
        overlap = torch.linalg.eigvals(real.cov() @ fake.cov()).real.clamp(min=0).sqrt().sum()
        shift = (real.mean(1) - fake.mean(1)).square().sum()
        return {"frechet": shift + real.cov().trace() + fake.cov().trace() - 2 * overlap}

    def export(self, model: Any, path: Path) -> None:
        save_file(model.generator.state_dict(), path / "model.safetensors")

from dataclasses import dataclass

import torch
from torch import nn

import acctrain


@dataclass
class Stored(acctrain.Recipe):
    """It draws no random numbers, so that no library's generator can change the result."""

    def build_data(self):
        rows = [(torch.tensor([index % 4 / 4, index % 3 / 2]), torch.tensor([index % 5 / 4])) for index in range(20)]
        return acctrain.Data(rows[:14], eval=rows[14:])

    def build_model(self):
        model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
        for parameter in model.parameters():
            parameter.data = torch.linspace(-0.5, 0.9, parameter.numel()).view_as(parameter)
        return model

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

"""A script that holds its own model, with every hook and method of the trainer."""

from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import nn

import acctrain

torch.manual_seed(0)
rows = [(x, x.sum(0, keepdim=True)) for x in torch.randn(48, 3)]
model = nn.Linear(3, 1)
events = []


def loss(model, batch):
    errors = (model(batch[0]) - batch[1]).square()
    return {"loss": acctrain.Mean(total=errors.sum(), count=len(errors)), "errors": acctrain.Gather(tensor=errors)}


class Watch(acctrain.Callback):
    def on_step(self, trainer, metrics):
        assert {"lr", "train/loss", "train/grad_norm"} <= set(metrics)
        trainer.log(values={"bias": trainer.model.bias.item()})
        if trainer.step == 10:
            trainer.request_stop(reason="a break")

    def on_eval(self, trainer, metrics):
        events.append(metrics["eval/loss"])

    def on_save(self, trainer, path):
        events.append(path.name)


data = acctrain.Data(rows[:40], eval={"": rows[40:], "seen": rows[:8]}, fingerprint="one")
recipe = acctrain.Recipe.from_parts(model=model, data=data, loss=loss)
config = acctrain.TrainConfig(output_dir="run", epochs=20, batch_size=8, lr=0.1, time_limit="1h", eval_every="5epochs")
trainer = acctrain.Trainer(recipe=recipe, config=config, callbacks=[Watch()], accelerator=Accelerator(cpu=True))

paused = trainer.fit()
assert (paused.status, paused.stop_reason, paused.message, paused.dropped) == ("paused", "requested", "a break", [])
result = trainer.fit()
assert (result.status, result.step, result.model_step, trainer.step) == ("finished", 100, 100, 100)
assert result.num_processes == trainer.accelerator.num_processes
assert trainer.evaluate()["eval/seen/loss"] == result.metrics["eval/seen/loss"] < 0.01
assert {"step-00000100", result.metrics["eval/loss"]} <= set(events)

trainer.save_model(path=Path("exported"))
assert torch.equal(load_file("exported/model.safetensors")["weight"], model.weight)
try:
    acctrain.TrainConfig(lr=-1)
except acctrain.UsageError as error:
    assert isinstance(error, ValueError)
else:
    raise AssertionError("a negative rate was taken")

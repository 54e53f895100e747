"""Updates and metrics equal plain PyTorch's, however the work is split."""

import math
from dataclasses import dataclass

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks
from torch import nn
from torch.nn import functional as F
from toys import Recorder, Toy, batches_of, fit, plain_training, points, rank, weights_of

from acctrain import Callback, Data, Gather, Mean, Recipe

LENGTHS = [1, 100, 0, 7, 0, 3, 40, 2, 9, 5, 61]


@dataclass
class Tokens(Recipe):
    """A per-token loss. Only examples of 7 tokens reach the layer `rare`."""

    cutting: str = "even"
    width: int = 4
    sparse: bool = False

    def build_data(self):
        generator = torch.Generator().manual_seed(0)
        examples = [torch.randint(10, (length,), generator=generator) for length in LENGTHS]
        options = (
            {} if self.cutting == "even" else {"length": len, "packed": self.cutting == "packed", "max_tokens": 64}
        )
        return Data(examples, eval=examples, collate=list, **options)

    def build_model(self):
        layers = {"rare": nn.Linear(self.width, self.width), "head": nn.Linear(self.width, 10)}
        return nn.ModuleDict({"embed": nn.Embedding(10, self.width, sparse=self.sparse), **layers})

    def build_optimizer(self, model, config):
        extras = {} if self.sparse else {"momentum": 0.9, "weight_decay": 0.1}
        return torch.optim.SGD(model.parameters(), lr=config.lr, **extras)

    def loss(self, model, batch):
        total = sum(self.nll(model, tokens).sum() for tokens in batch)
        return {"loss": Mean(total, sum(map(len, batch))), "length": Gather(torch.tensor([len(row) for row in batch]))}

    def summarize(self, metrics):
        return {"in_order": metrics["length"].tolist() == LENGTHS}

    def nll(self, model, tokens):
        hidden = model["embed"](tokens)
        logits = model["head"](model["rare"](hidden) if len(tokens) == 7 else hidden)
        return F.cross_entropy(logits, (tokens + 1) % 10, reduction="none")

    def mean_loss(self, model, examples):
        losses = torch.cat([self.nll(model, tokens) for tokens in examples])
        return losses.mean() if len(losses) else None


CASES = {
    "whole batch": (Tokens(), {"batch_size": 4}),
    "micro-batches of 1": (Tokens(), {"batch_size": 4, "micro_batch_size": 1}),
    "micro-batches of 3": (Tokens(), {"batch_size": 10, "micro_batch_size": 3}),
    "fewer examples than processes": (Tokens(), {"batch_size": 1}),
    "sorted": (Tokens("sorted"), {"batch_size": 8}),
    "packed": (Tokens("packed"), {"batch_size": 8}),
    "a wide model": (Tokens(width=600), {"batch_size": 4}),
    "sparse": (Tokens(sparse=True), {"batch_size": 4, "max_grad_norm": 0}),
}


@dataclass
class OwnSeed(Toy):
    def build_model(self):
        torch.manual_seed(rank())
        return super().build_model()


class Thaw(Callback):
    def on_step(self, trainer, metrics):
        trainer.model[0].requires_grad_(trainer.step >= 2)


def scenarios(folder):
    found = {}
    for name, (recipe, settings) in CASES.items():
        trainer = fit(recipe, folder / name, steps=12, lr=0.1, schedule="constant", **settings)
        found[name] = weights_of(trainer.model), trainer.result.metrics
    fit(Toy(), folder / "rates", recorder := Recorder(), steps=10, lr=0.1, schedule="cosine", warmup=0.2)
    found["steps"] = recorder.steps
    found["seeded"] = weights_of(fit(OwnSeed(), folder / "seeded", steps=3, lr=0.01, schedule="constant").model)
    for size in (1, 2, 22, 23):
        found[size] = fit(Toy(eval_size=size), folder / str(size), steps=1, batch_size=4).result.metrics
    found["norm"] = fit(Toy(batch_norm=True, size=48), folder / "norm", steps=6, batch_size=12, ema_decay=0.5).result
    fit(Toy(), folder / "thaw", Thaw(), recorder := Recorder(), steps=3)
    found["thaw"] = recorder.weights
    return found


@pytest.fixture(scope="module", params=[1, 2, 3])
def ran(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    return folder, [scenarios(folder)] if request.param == 1 else on_ranks(request.param, scenarios, folder)


@pytest.mark.parametrize("name", CASES)
def test_updates_equal_plain_pytorch_on_the_whole_batch(ran, name):
    recipe, settings = CASES[name]
    batches = batches_of(len(LENGTHS), settings["batch_size"], 12)
    expected = plain_training(
        recipe, batches, lr=0.1, loss=recipe.mean_loss, max_grad_norm=settings.get("max_grad_norm", 1)
    )
    model = recipe.build_model()
    model.load_state_dict(expected)
    for found in ran[1]:
        weights, metrics = found[name]
        assert_close(weights, expected)
        assert_identical(weights, ran[1][0][name][0])
        assert metrics["eval/loss"] == pytest.approx(recipe.mean_loss(model, recipe.build_data().eval).item(), rel=1e-4)
        assert metrics["eval/in_order"]


def test_rates_follow_the_schedule_and_callbacks_see_the_same_values(ran):
    expected = [0.05, 0.1, *(0.05 * (1 + math.cos(math.pi * step / 8)) for step in range(8))]
    for found in ran[1]:
        assert [metrics["lr"] for metrics in found["steps"]] == pytest.approx(expected)
        assert found["steps"] == ran[1][0]["steps"]


def test_ranks_seeded_differently_start_from_the_main_weights(ran):
    for found in ran[1]:
        assert_close(found["seeded"], plain_training(Toy(), batches_of(50, 32, 3), lr=0.01))


def plain_evaluation(recipe, folder):
    model = recipe.build_model().eval()
    model.load_state_dict(exported(folder))
    features, labels, _ = torch.utils.data.default_collate(points(recipe.eval_size, 2))
    logits = model(features)
    accuracy = (logits.argmax(1) == labels).double().mean().item()
    loss = F.cross_entropy(logits, labels).item()
    return pytest.approx({"eval/loss": loss, "eval/accuracy": accuracy, "eval/count": len(labels), "eval/in_order": 1})


def evaluation_metrics(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("eval/")}


@pytest.mark.parametrize("size", [1, 2, 22, 23])
def test_evaluation_counts_each_example_once(ran, size):
    for found in ran[1]:
        assert evaluation_metrics(found[size]) == plain_evaluation(Toy(eval_size=size), ran[0] / str(size))


def test_metrics_with_batch_norm_are_those_of_the_export(ran):
    assert evaluation_metrics(ran[1][-1]["norm"].metrics) == plain_evaluation(Toy(batch_norm=True), ran[0] / "norm")


def test_a_callback_can_freeze_and_thaw_a_layer(ran):
    first, second, third = (weights["0.weight"] for weights in ran[1][-1]["thaw"].values())
    assert first.equal(second)
    assert not second.equal(third)


def test_every_example_is_trained_once_an_epoch(tmp_path):
    seen = []

    class Watched(Toy):
        def loss(self, model, batch):
            seen.extend(batch[2].tolist())
            return super().loss(model, batch)

    assert fit(Watched(size=23, eval_size=0), tmp_path, epochs=2, batch_size=5).step == 10
    assert sorted(seen[:23]) == sorted(seen[23:]) == list(range(23))
    assert seen[:23] != seen[23:]


def test_each_group_keeps_its_own_rate(tmp_path):
    class Groups(Toy):
        def build_optimizer(self, model, config):
            groups = [{"params": model[0].parameters()}, {"params": model[4].parameters(), "lr": 0.5}]
            self.optimizer = torch.optim.SGD(groups, lr=config.lr)
            return self.optimizer

    fit(recipe := Groups(), tmp_path, steps=4, lr=0.1)
    assert [group["lr"] for group in recipe.optimizer.param_groups] == pytest.approx([0.025, 0.125])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_fp32_and_loses_no_update(tmp_path, precision):
    class Large(Toy):
        def loss(self, model, batch):
            logits = model(batch[0])
            assert logits.dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
            return F.cross_entropy(logits, batch[1]) * 1000  # overflows fp16 at the first loss scale

    trainer = fit(Large(sgd=True, eval_size=0), tmp_path, steps=3, lr=0.1, schedule="constant", precision=precision)

    def scaled(model, examples):
        features, labels, _ = torch.utils.data.default_collate(examples)
        return F.cross_entropy(model(features), labels) * 1000

    expected = plain_training(Toy(sgd=True), batches_of(50, 32, 3), lr=0.1, loss=scaled)
    torch.testing.assert_close(weights_of(trainer.model), expected, atol=0.01, rtol=0)
    assert "train/skipped" not in trainer.result.metrics

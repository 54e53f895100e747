"""A loss may return a transformers output whole, and gets the whole batch's gradient however that is split."""

from dataclasses import dataclass

import pytest
import torch
import transformers
from harness import assert_close, on_ranks
from tiny_models import tiny_config
from torch.nn.utils.rnn import pad_sequence
from toys import StopAt, batches_of, fit, plain_training, told, weights_of
from transformers.modeling_outputs import TokenClassifierOutput

from acctrain import Data, Recipe, UsageError
from acctrain.update.model_output import ModelOutputs

SETTINGS = {"steps": 2, "batch_size": 6, "lr": 0.1, "schedule": "constant", "max_grad_norm": 0}
MODELS = {
    "causal": (transformers.AutoModelForCausalLM, "gpt2"),
    "masked": (transformers.AutoModelForMaskedLM, "bert"),
    "tags": (transformers.AutoModelForTokenClassification, "bert"),
    "classes": (transformers.AutoModelForSequenceClassification, "bert"),
    "unshifted": (transformers.AutoModelForCausalLM, "marian"),
}


@dataclass
class Whole(Recipe):
    kind: str = "causal"
    returns: str = "output"

    def build_data(self):
        rows = [torch.randint(5, 100, (2 + 5 * (number % 4),)) for number in range(12)]
        return Data(rows, eval=rows, collate=self.collate)

    def collate(self, rows):
        ids = pad_sequence(rows, batch_first=True, padding_value=1)
        labels = (ids % 2 if self.kind == "tags" else ids).where(ids != 1, -100)
        labels = ids[:, 0] % 2 if self.kind == "classes" else labels
        return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": labels}

    def build_model(self):
        auto_class, family = MODELS[self.kind]
        sizes = {"decoder_layers": 1, "decoder_ffn_dim": 16, "decoder_attention_heads": 4} if family == "marian" else {}
        return auto_class.from_config(tiny_config(family, **sizes))

    def build_optimizer(self, model, config):
        return torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=config.lr)

    def loss(self, model, batch):
        if self.returns == "unlabelled":
            return model(batch["input_ids"])
        output = model(**batch)
        if self.returns == "dict":
            return {
                "loss": output,
                "first": torch.nn.functional.cross_entropy(output.logits[:, 0], batch["labels"][:, 1]),
            }
        return {"output": output, "scalar": output.loss}[self.returns]


def expected(recipe):
    def loss(model, examples):
        return model(**recipe.collate(examples)).loss

    return plain_training(recipe, batches_of(12, 6, 2), lr=0.1, loss=loss, max_grad_norm=0)


@pytest.mark.parametrize(("kind", "returns"), [*((kind, "output") for kind in MODELS), ("causal", "dict")])
def test_micro_batches_give_the_whole_batch_s_update_and_score(tmp_path, kind, returns):
    trainer = fit(recipe := Whole(kind, returns), tmp_path, micro_batch_size=2, **SETTINGS)
    assert_close(weights_of(trainer.model), expected(recipe))
    torch.manual_seed(0)
    whole = trainer.model.eval()(**recipe.collate(recipe.build_data().eval)).loss.item()
    assert trainer.result.metrics["eval/loss"] == pytest.approx(whole, rel=1e-5)


@pytest.mark.long
def test_a_compiled_model_s_output_is_weighted_alike_or_refused(tmp_path):
    """Whether the cross-entropy can be watched depends on the release of torch."""

    class Compiled(Whole):
        def build_model(self):
            (model := super().build_model()).compile(backend="eager")
            return model

    try:
        trainer = fit(Compiled("tags"), tmp_path, micro_batch_size=2, **SETTINGS)
    except UsageError as error:
        assert "compiled whole" in str(error) and torch.__version__ >= "2.14"
    else:
        assert_close(weights_of(trainer.model), expected(Whole("tags")))


class CrossEntropyLoss:
    """The watcher misses it on any release of torch, as it misses the real one once torch 2.16 has compiled it."""

    def __call__(self, logits, labels):
        return torch._C._nn.cross_entropy_loss(logits, labels)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = transformers.Conv1D(2, 3)

    def forward(self, features, labels):
        logits = self.layer(features)
        return CrossEntropyLoss()(logits.flatten(0, 1), labels.flatten()), logits


class Regressor(Tagger):
    def forward(self, features, labels):
        logits = self.layer(features)
        return logits.square().mean(), logits


def test_compiled_code_is_refused_only_where_it_hides_a_cross_entropy():
    def call(model):
        def loss(model, batch):
            return TokenClassifierOutput(*model(*batch))

        model.compile(backend="eager")
        return ModelOutputs(model).call(loss, model, (torch.ones(1, 2, 3), torch.tensor([[0, -100]])))

    assert call(Regressor()).ndim == 0
    with pytest.raises(UsageError, match="compiled whole"):
        call(Tagger())


def on_two(folder):
    refusal = told(Whole(returns="scalar"), folder / "scalar", **SETTINGS)
    return weights_of(fit(Whole(), folder / "whole", **SETTINGS).model), refusal


def test_two_processes_give_it_too_and_both_refuse_the_bare_mean_over_tokens(tmp_path):
    for weights, refusal in on_ranks(2, on_two, tmp_path):
        assert_close(weights, expected(Whole()))
        assert refusal.startswith("UsageError: The gradient depends on how a batch is split")
        assert "whole output" in refusal


def test_the_bare_mean_trains_where_the_batch_is_whole_or_the_user_accepts_it(tmp_path):
    assert told(Whole(returns="scalar"), tmp_path / "whole", **SETTINGS) == ""
    split = SETTINGS | {"micro_batch_size": 2}
    assert "--check-splitting false" in told(Whole(returns="scalar"), tmp_path / "split", **split)
    assert told(Whole(returns="scalar"), tmp_path / "split", check_splitting=False, **split) == ""


def test_a_later_job_that_begins_to_split_is_refused_too(tmp_path):
    fit(Whole(returns="scalar"), tmp_path, StopAt(1), **SETTINGS)
    assert "UsageError: The gradient depends" in told(Whole(returns="scalar"), tmp_path, micro_batch_size=2)


def test_a_large_model_s_bare_mean_is_found_by_its_last_layers(tmp_path, monkeypatch):
    monkeypatch.setattr("acctrain.job.splitting._QUICK_PARAMETERS", 1000)
    assert "UsageError: The gradient depends" in told(Whole(returns="scalar"), tmp_path, micro_batch_size=2, **SETTINGS)
    assert told(Whole(), tmp_path, micro_batch_size=2, **SETTINGS) == ""


def test_an_output_without_a_loss_asks_for_labels(tmp_path):
    assert "Give the model its labels" in told(Whole(returns="unlabelled"), tmp_path, **SETTINGS)

"""A mixture of experts, trained by the recipe, against transformers' own loss on each whole batch."""

from dataclasses import dataclass

import pytest
import torch
from architectures import stock_loss
from harness import assert_close, exported, on_ranks, rows_of
from tiny_models import save_decoder, write_jsonl
from transformers import AutoModelForCausalLM

import acctrain
from acctrain.hf.packing.batches import Collator
from acctrain.recipes import CausalLM, causal_lm

ROWS = [{"question": f"{a}+{b}" + "?" * 5 * a, "answer": f"is {a + b}" + "!" * b} for a in range(3) for b in range(3)]
STEPS, LR = 3, 0.1


@dataclass(kw_only=True)
class WithSGD(CausalLM):
    """Adam would hide a gradient of the wrong size."""

    def build_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), config.lr)


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    rows = write_jsonl(folder / "rows.jsonl", ROWS)
    return {"model": save_decoder(folder / "model", "mixtral", sliding_window=8), "train": rows, "eval": rows}


def train(fields, folder, callbacks=(), **settings):
    settings |= {"steps": STEPS, "batch_size": len(ROWS), "lr": LR, "schedule": "constant", "warmup": 0}
    settings |= {"precision": "fp32", "max_grad_norm": 0, "log_every": 1}
    config = acctrain.TrainConfig(output_dir=folder, **settings)
    return acctrain.Trainer(WithSGD(**fields), config, callbacks=callbacks).fit().metrics


def assert_as_transformers(fields, folder, *, balanced):
    """Returns the trained model's token loss."""
    data = CausalLM(**fields).build_data().train
    examples = [data[index] for index in range(len(data))]
    model = AutoModelForCausalLM.from_pretrained(fields["model"], attn_implementation="eager").train()
    optimizer, losses = torch.optim.SGD(model.parameters(), LR), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(stock_loss(model, examples, balanced=balanced))
        losses[-1].backward()
        optimizer.step()
    assert_close(AutoModelForCausalLM.from_pretrained(folder / "model").state_dict(), model.state_dict())
    rows = [row for row in rows_of(folder) if "train/loss" in row]
    assert [row["train/loss"] for row in rows] == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert all(("train/balancing_loss" in row) == balanced for row in rows)
    return stock_loss(model, examples, balanced=False).item()


@pytest.mark.parametrize(("micro_batch_size", "checkpointed"), [(None, False), (1, False), (4, True)])
def test_any_micro_batch_size_gives_the_whole_batch_s_update(fields, tmp_path, micro_batch_size, checkpointed):
    metrics = train(fields | {"activation_checkpointing": checkpointed}, tmp_path, micro_batch_size=micro_batch_size)
    assert metrics["eval/loss"] == pytest.approx(assert_as_transformers(fields, tmp_path, balanced=True), rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(("how", "processes", "micro_batch_size"), [("torchrun", 2, None), ("fsdp", 2, 2)])
def test_several_processes_give_it_too(fields, tmp_path, how, processes, micro_batch_size):
    on_ranks(processes, lambda: train(fields, tmp_path, micro_batch_size=micro_batch_size), how=how)
    assert_as_transformers(fields, tmp_path, balanced=True)


@pytest.mark.long
def test_adapters_learn_the_same_from_any_micro_batch_size(fields, tmp_path):
    for size in (2, 9):
        train(fields | {"lora_rank": 2}, tmp_path / str(size), micro_batch_size=size)
    assert_close(exported(tmp_path / "2"), exported(tmp_path / "9"))
    assert "train/balancing_loss" in rows_of(tmp_path / "2")[0] | rows_of(tmp_path / "2")[1]


class Crash(acctrain.Callback):
    def on_step(self, trainer, metrics):
        if trainer.step == 2:
            raise KeyError


def test_a_run_with_another_layout_of_batches_finds_its_evaluation_data_unchanged(fields, tmp_path, monkeypatch, capfd):
    """As that of an earlier release, which padded this model."""
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(Collator, "only_lays_out", False)
        patch.setattr(causal_lm, "packs_for_generating", lambda config: False)
        train(fields, tmp_path, [Crash()], save_every=1, eval_every=1, best_metric="min:eval/loss")
    train(fields, tmp_path, eval_every=1, best_metric="min:eval/loss")
    assert "has changed" not in capfd.readouterr().err
    assert_as_transformers(fields, tmp_path, balanced=True)

"""recipes/gan.py and distillation.py: they learn, on any processes, and their exports score as reported."""

import runpy

import pytest
import torch
from harness import ROOT, exported, on_ranks
from tiny_models import tiny_config, write_jsonl
from toys import fit
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from acctrain import UsageError
from acctrain.errors import collecting_warnings
from acctrain.recipes import CausalLM

WORDS = [f"{first}{second}{third}" for first in "abcd" for second in "abcde" for third in "abcde"]
SHORT = {"steps": 6, "batch_size": 48, "lr": 1e-3, "precision": "fp32", "micro_batch_size": 10}


def recipe(name, *arguments, **fields):
    cls = {"gan": "Gan", "distillation": "Distillation"}[name]
    return runpy.run_path(str(ROOT / "recipes" / f"{name}.py"))[cls](*arguments, **fields)


@pytest.fixture(scope="module")
def arguments(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("files")
    torch.manual_seed(3)
    teacher = AutoModelForSequenceClassification.from_config(tiny_config("bert", 0.5, id2label=dict(enumerate("xyz"))))
    teacher.save_pretrained(folder / "teacher")
    AutoTokenizer.from_pretrained(encoder).save_pretrained(folder / "teacher")
    (folder / "texts.txt").write_text("\n".join(WORDS))
    return {
        "gan": (),
        "distillation": (folder / "texts.txt", str(folder / "teacher"), encoder),
    }


def held_out(built):
    torch.manual_seed(0)
    return list(built.build_data().eval)


def test_the_gan_comes_near_the_real_digits(tmp_path):
    start, end = (fit(recipe("gan"), tmp_path / str(steps), steps=steps).result.metrics for steps in (1, 4000))
    assert end["eval/frechet"] < start["eval/frechet"] / 8
    assert {"train/generator/loss", "train/discriminator/loss", "train/generator/grad_norm"} < end.keys()
    assert exported(tmp_path / "4000")["0.weight"].shape == (128, 16)


def test_the_student_comes_near_its_teacher(tmp_path, arguments):
    built = recipe("distillation", *arguments["distillation"])
    start, end = (fit(built, tmp_path / str(n), steps=n, lr=3e-3, precision="fp32").result.metrics for n in (1, 80))
    assert end["eval/loss"] < start["eval/loss"] / 5

    def probabilities(folder):
        rows = pipeline("text-classification", str(folder), top_k=None)(held_out(built))
        return torch.tensor([[{one["label"]: one["score"] for one in row}[label] for label in "xyz"] for row in rows])

    taught, learnt = probabilities(built.teacher), probabilities(tmp_path / "80/model")
    assert end["eval/loss"] == pytest.approx((taught * (taught / learnt).log()).sum(1).mean().item(), abs=1e-5)


def train_each(arguments, folder):
    with collecting_warnings("acctrain") as warnings:
        found = {
            name: fit(recipe(name, *own), folder / name, ema_decay=0, **SHORT).result.metrics
            for name, own in arguments.items()
        }
    assert not warnings
    return found


@pytest.mark.parametrize(("how", "processes"), [("torchrun", 2), ("fsdp", 3)])
def test_several_processes_get_one_s_result(tmp_path, arguments, how, processes):
    several = on_ranks(processes, train_each, arguments, tmp_path / "several", how=how)[0]
    torch.testing.assert_close(several, train_each(arguments, tmp_path / "one"), rtol=2e-3, atol=1e-4)


def test_a_bad_file_is_named(tmp_path):
    (tmp_path / "given").write_bytes(b"\xff")
    with pytest.raises(UsageError, match="given"):
        recipe("distillation", tmp_path / "given").build_data()


@pytest.mark.parametrize("part", ["", "model"])
def test_lora_adapters_start_a_second_stage(tmp_path, decoder, part):
    def lora(rank):
        return CausalLM(train=str(tmp_path / "rows.jsonl"), model=decoder, lora_rank=rank, merge_lora=False)

    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": word, "response": word[::-1]} for word in WORDS])
    first = fit(lora(2), tmp_path / "first", steps=3, lr=0.01, precision="fp32").result
    settings = {"init_from": tmp_path / "first" / part, "steps": 1, "lr": 0, "precision": "fp32"}
    assert fit(lora(2), tmp_path / "second", **settings).result.metrics["eval/loss"] == first.metrics["eval/loss"]
    with pytest.raises(UsageError, match=r"of rank 2\. Give --recipe.lora_rank 2"):
        fit(lora(4), tmp_path / "third", **settings)

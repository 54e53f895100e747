"""ONNX files and adapters, loaded without acctrain and compared with what the run reported."""

import json
import shutil
import sys
from dataclasses import dataclass

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers
from harness import ROOT
from PIL import Image
from sentence_transformers import SentenceTransformer
from toys import fit
from trained import RECIPES

from acctrain import Gather, hf
from acctrain.cli import main
from acctrain.recipes import TextClassification
from acctrain.recipes.base import FileRecipe
from acctrain.recipes.common.tasks.regression import Regression

TEXTS = ["berry 1", "a much longer text about one apple, 77!", "c"]


def export(trained, folder, *words):
    return main(["export", str(trained.run), f"--output={folder}", *words])


def scores_in(output):
    """The run's and the export's value of each score that the command printed."""
    return {words[0]: words[1:] for words in map(str.split, output.splitlines()) if words[0] in ("loss", "mrr")}


@pytest.mark.parametrize("name", RECIPES)
def test_an_ordinary_export_is_run_and_its_score_printed(run_of, tmp_path, capsys, name):
    trained = run_of(name)
    capsys.readouterr()
    assert export(trained, tmp_path) == 0
    shown = capsys.readouterr()
    assert "run in transformers, on 60 held-out examples" in shown.err
    if name != "preference":
        assert [*map(float, scores_in(shown.out)["loss"])] == pytest.approx(
            [trained.result["metrics"]["eval/loss"]] * 2, rel=2e-3
        )


def test_an_export_that_disagrees_is_a_failure_and_is_not_kept(run_of, tmp_path, monkeypatch, capsys):
    trained = run_of("regression")
    monkeypatch.setattr(Regression, "exported", lambda self, head: {head.bias: head.bias + self.mean})
    assert export(trained, tmp_path / "out") == 1
    assert "The export disagrees with the run" in capsys.readouterr().err and not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "problem"),
    [
        ("single-label", "config.json", '"0": "a"', '"0": "z"', "other labels"),
        ("token-classification", "tokenizer.json", '"W"', '"WW"', "other tokens"),
        ("causal-lm", "chat_template.jinja", "<end>", "<eos>", "another chat template"),
        ("causal-lm", "generation_config.json", "4", "3", "ends an answer"),
        ("image-classification", "preprocessor_config.json", "0.5", "0.4", "other pixels"),
    ],
)
def test_what_goes_with_the_weights_is_checked_too(
    run_of, tmp_path, monkeypatch, capsys, name, file, old, new, problem
):
    trained = run_of(name)
    finish = FileRecipe.finish_export

    def spoiling(self, path, **facts):
        finish(self, path, **facts)
        (path / file).write_text((path / file).read_text().replace(old, new))

    monkeypatch.setattr(FileRecipe, "finish_export", spoiling)
    assert export(trained, tmp_path) == 1 and problem in capsys.readouterr().err
    assert export(trained, tmp_path, "--no-check") == 0


@dataclass(kw_only=True)
class WithTopLogit(TextClassification):
    def loss(self, model, batch):
        return super().loss(model, batch) | {"top": Gather(hf.class_logits(model, batch).amax(1))}

    def summarize(self, metrics):
        return {**super().summarize(metrics), "top": metrics["top"].max()}


def test_a_subclass_with_a_metric_of_its_own_is_checked_as_its_parent_is(run_of, tmp_path, capsys):
    trained = run_of("single-label")
    fit(WithTopLogit(model=trained.base, train=trained.train), tmp_path / "run", steps=1)
    assert main(["export", str(tmp_path / "run"), f"--output={tmp_path / 'out'}"]) == 0
    assert "macro_f1" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["multi-label", "token-classification", "embedding", "image-classification"])
def test_onnx_gives_the_model_s_outputs_for_any_batch_and_length(run_of, tmp_path, capsys, name):
    trained = run_of(name)
    assert export(trained, tmp_path, "--format=onnx") == 0
    assert "run in ONNX Runtime" in capsys.readouterr().err and not list(tmp_path.glob("**/*.safetensors"))
    assert not any(str(folder).encode() in (tmp_path / "model.onnx").read_bytes() for folder in (ROOT, sys.prefix))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    model = trained.run / "model"
    for texts in (TEXTS, TEXTS[:1]):
        if name == "image-classification":
            pictures = [Image.new("RGB", (50, 40), (len(text), 200, 30)) for text in texts]
            inputs = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)(pictures, return_tensors="pt")
        else:
            inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
        (found,) = session.run(None, {key: values.numpy() for key, values in inputs.items()})
        if name == "embedding":
            expected = SentenceTransformer(str(model)).encode(texts)
        else:
            kind = getattr(transformers, json.loads((tmp_path / "config.json").read_text())["architectures"][0])
            expected = kind.from_pretrained(model)(**inputs).logits.detach()
        np.testing.assert_allclose(found, expected, atol=2e-4)
    assert main(["predict", str(tmp_path), trained.eval]) == 2 and "exported as onnx" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["single-label", "image-classification"])
def test_int8_has_8_bit_weights_and_nearly_the_run_s_score(run_of, tmp_path, capsys, name):
    import onnx

    assert export(run_of(name), tmp_path, "--format=onnx", "--quantize=int8") == 0
    own, theirs = map(float, scores_in(capsys.readouterr().out)["loss"])
    assert theirs == pytest.approx(own, abs=0.05)
    assert any(one.data_type == onnx.TensorProto.INT8 for one in onnx.load(tmp_path / "model.onnx").graph.initializer)


@pytest.mark.parametrize("name", ["lora", "preference", "regression"])
def test_a_merged_run_s_adapter_gives_the_merged_model_on_its_base(run_of, tmp_path, name):
    trained = run_of(name)
    assert export(trained, tmp_path, "--format=adapter") == 0 and not (tmp_path / "model.safetensors").exists()
    is_classifier = name == "regression"
    kind = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
    options = json.loads((tmp_path / "acctrain.json").read_text())["classifier"] if is_classifier else {}
    adapted = peft.PeftModel.from_pretrained(kind.from_pretrained(trained.base, **options), tmp_path).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS[1], return_tensors="pt")
    merged = kind.from_pretrained(trained.run / "model")
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_what_cannot_be_exported_gets_one_line(run_of, tmp_path, monkeypatch, capsys):
    for name, words, message in [
        ("causal-lm", ["--format=adapter"], "trained all weights"),
        ("causal-lm", ["--format=onnx"], "Choose from: transformers, gguf, adapter."),
        ("causal-lm", ["--format=gguf"], "BPE tokenizers"),
        ("causal-lm", ["--quantize=q8_0"], "is for --format gguf"),
        ("lora", ["--format=adapter", f"--output={run_of('lora').run / 'model'}"], "a folder of its own"),
    ]:
        assert export(run_of(name), tmp_path, *words) == 2 and message in capsys.readouterr().err.splitlines()[-1]
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert export(run_of("single-label"), tmp_path, "--format=onnx") == 2
    assert 'pip install ".[onnx]"' in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_without_held_out_rows_the_export_is_run_on_training_rows(run_of, tmp_path, capsys):
    trained = run_of("embedding")
    words = [f"--recipe.train={shutil.copy(trained.train, tmp_path)}", f"--recipe.model={trained.base}", "--steps=1"]
    assert main(["train", "embedding", *words, "--recipe.eval_fraction=0", f"--output-dir={tmp_path / 'run'}"]) == 0
    assert main(["export", str(tmp_path / "run"), f"--output={tmp_path / 'out'}"]) == 0
    assert "on 60 training examples" in capsys.readouterr().err

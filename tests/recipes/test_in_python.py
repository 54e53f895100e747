"""The built-in recipes and their parts as docs/python.md shows them, with tiny models in place of the Hub's."""

import csv
import json
import re
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar

import nbformat
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import BIN, ROOT, assert_close, exported, free_port, result_of, run
from nbclient import NotebookClient
from tiny_models import save_decoder, save_encoder, write_csv, write_jsonl
from toys import fit, told

import acctrain.files
import acctrain.recipes
from acctrain import Mean, Recipe, UsageError, hf
from acctrain.cli import main
from acctrain.cli.recipes import load_recipe_class
from acctrain.recipes import CausalLM, TextClassification

NOTEBOOK, DISTILLED, REWARD, WITH_EVAL_FILE = re.findall(
    r"^```py\n(.*?)^```", (ROOT / "docs/python.md").read_text(), re.DOTALL | re.MULTILINE
)
CHATS = [{"question": f"{n}+{n % 3}?", "answer": f"is {n + n % 3}"} for n in range(24)]
PAIRS = [("prompt", "chosen", "rejected"), *((f"{n}?", "yes" + "!" * (n % 3), f"no {n}") for n in range(16))]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_decoder(tmp_path / "135M")
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    return tmp_path


def local(code):
    return re.sub(r"HuggingFaceTB/SmolLM2-(\w+)-Instruct", lambda found: str(Path(found[1]).absolute()), code)


def saved(name, code):
    Path(name).write_text(local(code))
    return name


@pytest.mark.parametrize("example", [NOTEBOOK, DISTILLED, REWARD], ids=["notebook", "distilled", "reward"])
def test_an_example_is_short_and_uses_public_names_only(example):
    assert example.count("\n") < 40
    assert set(re.findall(r"(?:from|import) (acctrain[\w.]*)", example)) <= {"acctrain", "acctrain.recipes"}
    assert not re.search(r"\._", example)


@pytest.mark.parametrize("name", sorted(set(acctrain.recipes.__all__) - {"Digits"}))
def test_a_recipe_is_a_keyword_only_dataclass_one_below_the_shared_base(name):
    kind = getattr(acctrain.recipes, name)
    assert load_recipe_class(kind.command_name) is kind and all(field.kw_only for field in fields(kind) if field.init)
    assert [base.__name__ for base in kind.__mro__ if issubclass(base, Recipe)] == [name, "FileRecipe", "Recipe"]


def test_no_attribute_appears_halfway_through_a_recipe_s_life(here):
    recipe = CausalLM(model="135M", train="chats.jsonl", lora_rank=2)
    declared = {field.name for field in fields(recipe)}
    with pytest.raises(UsageError, match="has not read its files yet"):
        assert recipe.tokenizer
    fit(recipe, "run", steps=1)
    assert vars(recipe).keys() <= declared


def test_a_notebook_trains_with_a_callback_that_prints_a_sample(here, monkeypatch):
    """The second cell hands the same objects to notebook_launcher, and they train to the same weights."""
    forked = (
        "from accelerate import notebook_launcher\n"
        "config = acctrain.TrainConfig(output_dir='forked', epochs=1)\n"
        f"notebook_launcher(acctrain.train, (recipe, config, [Sample()]), num_processes=2, use_port='{free_port()}')"
    )
    monkeypatch.setenv("PATH", str(BIN), prepend=":")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # With it, the kernel does not capture what other processes print.
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (local(NOTEBOOK), forked)])
    NotebookClient(notebook, timeout=100, resources={"metadata": {"path": here}}).execute()
    shown = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert shown.count("step 0 answers: ") == shown.count("step 3 answers: ") == 1, shown
    assert result_of(here / "runs/chat")["num_processes"] == result_of(here / "forked")["num_processes"] == 2
    assert_close(exported(here / "forked"), exported(here / "runs/chat"))


def test_generate_is_greedy_and_leaves_the_model_training(here):
    text = hf.TextModel.open("135M")
    model = text.load(transformers.AutoModelForCausalLM)
    model.generation_config.repetition_penalty = 5.0
    inputs = text.tokenizer.apply_chat_template(
        [{"role": "user", "content": "1+1?"}], add_generation_prompt=True, return_tensors="pt"
    )
    plain = transformers.AutoModelForCausalLM.from_pretrained("135M").generate(**inputs, max_new_tokens=6)
    expected = text.tokenizer.decode(plain[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()
    assert hf.generate(model, text.tokenizer, "1+1?", 6) == expected and model.training


def chat_logits(folder, row):
    """Return plain transformers' logits for the answer's tokens, and those tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = f"<start>user\n{row['question']}<end>\n<start>assistant\n"
    ids = tokenizer(f"{prompt}{row['answer']}<end>", add_special_tokens=False, return_tensors="pt").input_ids
    start = len(tokenizer(prompt, add_special_tokens=False).input_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(ids).logits[0, start - 1 : -1], ids[0, start:]


def test_the_distilled_recipe_scores_as_plain_pytorch_does_on_its_export(here, capsys):
    teacher = transformers.AutoModelForCausalLM.from_pretrained("135M")
    teacher.lm_head.weight.data *= -1
    teacher.save_pretrained("360M")
    transformers.AutoTokenizer.from_pretrained("135M").save_pretrained("360M")
    held_out = write_jsonl(here / "eval.jsonl", CHATS[:3])
    words = ["--recipe.model=135M", "--recipe.train=chats.jsonl", f"--recipe.eval={held_out}", "--recipe.lora_rank=2"]
    words += ["--recipe.export_dtype=bf16", "--precision=bf16", "--steps=3", "--lr=0.01", "--best-metric=none"]
    assert main(["train", saved("distill.py", DISTILLED), *words]) == 0
    own, targets = map(torch.cat, zip(*(chat_logits("runs/distilled/model", row) for row in CHATS[:3]), strict=True))
    theirs = torch.cat([chat_logits("360M", row)[0] for row in CHATS[:3]])
    metrics = result_of(here / "runs/distilled")["metrics"]
    kl = F.kl_div(own.log_softmax(1), theirs.log_softmax(1), reduction="batchmean", log_target=True)
    assert metrics["eval/kl"] == pytest.approx(kl.item(), rel=1e-5)
    assert metrics["eval/nll"] == pytest.approx(F.cross_entropy(own, targets).item(), rel=1e-5)
    assert metrics["eval/perplexity"] == pytest.approx(F.cross_entropy(own, targets).exp().item(), rel=1e-4)
    capsys.readouterr()
    assert main(["predict", "runs/distilled/model", held_out, "--max-new-tokens=2"]) == 0
    assert "generated_response" in capsys.readouterr().out


@dataclass(kw_only=True)
class Rescaled(CausalLM):
    by_pass: bool = False

    def loss(self, model, batch):
        log_probs = hf.token_log_probs(model, batch)
        return -log_probs.mean() if self.by_pass else Mean(-log_probs.sum(), len(log_probs))


def test_a_subclass_s_loss_is_checked_and_may_equal_its_parent_s(here):
    rows = [{"question": "?" * (1 + n % 5), "answer": str(n) * (1 + 9 * (n % 2))} for n in range(16)]
    same = {"model": "135M", "train": write_jsonl(here / "uneven.jsonl", rows)}
    settings = {"steps": 2, "micro_batch_size": 2, "precision": "fp32"}
    assert "UsageError: The gradient depends on how" in told(Rescaled(**same, by_pass=True), "refused", **settings)
    fit(Rescaled(**same), "subclass", **settings)
    fit(CausalLM(**same), "parent", **settings)
    assert_close(exported(here / "subclass"), exported(here / "parent"))


def test_a_subclass_s_defaults_are_laid_over_its_parent_s(here):
    class Shorter(CausalLM):
        defaults: ClassVar = {"steps": 2}

    parent, child = (kind(model="135M", train="chats.jsonl") for kind in (CausalLM, Shorter))
    for recipe in (parent, child):
        recipe.build_data()
    assert child.defaults == {name: value for name, value in parent.defaults.items() if name != "epochs"} | {"steps": 2}


def test_a_classifier_s_subclass_may_add_adapters_and_is_told_what_its_loss_lacks(here):
    class Adapted(TextClassification):
        def build_model(self):
            return hf.add_lora(super().build_model(), rank=2)

    class Bare(TextClassification):
        def loss(self, model, batch):
            return super().loss(model, batch)["loss"]

    rows = [("text", "score"), *((f"number {n}", 1000 + n / 2) for n in range(30))]
    same = {"model": save_encoder(here / "bert"), "train": write_csv(here / "a.csv", rows), "eval": "a.csv"}
    assert "summarize needs 'predicted'" in told(Bare(**same), "bare", steps=1)
    metrics = fit(Adapted(**same), "run", steps=2, precision="fp32").result.metrics
    scorer = transformers.pipeline("text-classification", "run/model", function_to_apply="none")
    errors = [abs(scorer(text)[0]["score"] - score) for text, score in rows[1:]]
    assert sum(errors) / len(errors) == pytest.approx(metrics["eval/mae"], rel=1e-3)


def test_labels_give_a_new_output_layer_and_columns_go_by_position(here):
    text = hf.TextModel.open("135M")
    kind = transformers.AutoModelForSequenceClassification
    text.save(first := text.load(kind, labels=["bad", "good"]), here / "trained")
    assert not hf.TextModel.open("trained").load(kind, labels=["good", "bad"]).score.weight.equal(first.score.weight)
    assert acctrain.files.read_columns(write_csv(here / "pairs.csv", PAIRS), 2)[0] == ("yes",)


def test_a_teacher_that_cannot_take_a_packed_batch_is_refused(here):
    text = hf.TextModel.open("135M")
    batch = text.collator([text.encode_chat(["a", "b"])] * 2)
    with pytest.raises(UsageError, match="cannot keep its examples apart"):
        hf.token_logits(transformers.AutoModelForCausalLM.from_pretrained("135M"), batch)


def test_a_reward_model_trains_evaluates_and_predicts_what_transformers_gives(here, capsys):
    files = [f"--recipe.train={write_csv(here / 'pairs.csv', PAIRS)}", f"--recipe.eval={here / 'pairs.csv'}"]
    words = ["train", saved("reward.py", f"{REWARD}\n{WITH_EVAL_FILE}"), *files, "--steps=8", "--batch-size=4"]
    run(sys.executable, "-m", "acctrain", *words, "--lr=0.01", "--processes=2", "--output-dir=two")
    assert main([*words, "--lr=0.01"]) == 0
    assert_close(exported(here / "two"), exported(here / "runs/reward-model"))
    assert result_of(here / "two")["metrics"]["eval/accuracy"] == 1

    swapped = write_csv(here / "swapped.csv", [PAIRS[0], *((prompt, bad, good) for prompt, good, bad in PAIRS[1:])])
    capsys.readouterr()
    assert main(["evaluate", "runs/reward-model", swapped, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/accuracy"] == 0

    assert main(["predict", "runs/reward-model", "pairs.csv", "--response-column", "chosen", "-o", "out.csv"]) == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained("runs/reward-model/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("runs/reward-model/model")
    rows = list(csv.DictReader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(rows) == len(PAIRS) - 1 and hf.TextModel.open("135M").packed
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]
        expected = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert float(row["reward"]) == pytest.approx(expected, abs=1e-4)

    Path("runs/reward-model").rename("moved")
    Path("moved/run.json").write_text("{}")
    assert main(["predict", "moved", "pairs.csv"]) == 2 and "--trust-checkpoint" in capsys.readouterr().err

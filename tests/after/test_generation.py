"""Our generation against transformers', a prompt at a time, and the commands that use it."""

import csv
import io
import json

import numpy as np
import pytest
import torch
import transformers
from harness import ROOT
from tiny_models import tiny_config

from acctrain.cli import main
from acctrain.hf.generation.decoding import Prompt, complete
from acctrain.hf.generation.sampling import Sampling
from acctrain.hf.packing.families import packs_for_generating
from acctrain.hf.packing.fitting import fit_out

ENDS = list(range(2, 10))
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "qwen3": {},
    "mixtral": {},
    "granite": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0},
    "mistral": {"sliding_window": 7, "num_key_value_heads": 2},
    "diffllama": {"num_key_value_heads": 2},
    "bloom": {},
}


def build(family):
    torch.manual_seed(0)
    config = tiny_config(family, **FAMILIES.get(family, {}))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def prompts_of(seed, count=9):
    random = np.random.default_rng(seed)
    shared = random.integers(10, 100, 6).tolist()
    lists = [
        shared[: random.integers(7)] + random.integers(10, 100, random.integers(1, 12)).tolist() for _ in range(count)
    ]
    return [*lists, lists[0], lists[0][:-1] or [11]]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_are_transformers_however_many_rows_there_are(monkeypatch, family):
    model = build(family)
    prompts = [Prompt(ids, 4 + 3 * (number % 5)) for number, ids in enumerate(prompts_of(len(family)))]
    expected = [
        model.generate(torch.tensor([one.ids]), max_new_tokens=one.room, eos_token_id=ENDS)[0, len(one.ids) :].tolist()
        for one in prompts
    ]
    assert packs_for_generating(model.config) == (family != "bloom") and len(set(map(len, expected))) > 2
    fit_out(model, packed=packs_for_generating(model.config))
    monkeypatch.setattr("acctrain.hf.generation.cache._BLOCK_ROWS", 3)
    for rows in (1, 4, 0):
        assert complete(model, prompts, ENDS, rows=rows) == expected


def test_finished_rows_leave_and_a_shared_prompt_is_computed_once():
    model = fit_out(build("llama"), packed=True)
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    answers = complete(model, [Prompt([20] * 64, 30, number) for number in range(8)], ENDS, Sampling(2.0))
    assert seen[0] == 64 and sum(seen[1:]) == sum(len(answer) - 1 for answer in answers)
    assert len({len(answer) for answer in answers}) > 2


def test_a_sample_depends_on_its_seed_and_number_and_not_on_its_neighbours():
    model = fit_out(build("llama"), packed=True)
    prompts = [Prompt(ids, 12, number) for number, ids in enumerate(prompts_of(0))]
    together = complete(model, prompts, ENDS, Sampling(1.0, 0.9, 3))
    assert [complete(model, [prompt], ENDS, Sampling(1.0, 0.9, 3))[0] for prompt in prompts] == together
    assert complete(model, prompts, ENDS, Sampling(1.0, 0.9, 4)) != together


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 0.8), (2.0, 0.01)])
def test_tokens_are_drawn_as_often_as_transformers_would(temperature, top_p):
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    expected = transformers.TopPLogitsWarper(top_p)(None, logits / temperature).softmax(1)[0]
    spread = torch.full((1, 300), -torch.inf).index_copy(1, places := torch.arange(12) * 27, logits)
    drawn, log_probs = Sampling(temperature, top_p).choose(
        spread.expand(20_000, -1), [np.random.default_rng(0)] * 20_000
    )
    shares = drawn.bincount(minlength=300)[places] / 20_000
    assert shares.sum() == pytest.approx(1)
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / 20_000).sqrt() + 1e-6).all()
    torch.testing.assert_close(log_probs, (spread[0] / temperature).log_softmax(0)[drawn])


def test_rounding_changes_a_drawn_token_only_in_a_near_tie():
    """With one number on the cumulative sum, this much would change a third of these tokens."""
    logits = torch.zeros(200, 50_000)
    logits[:, 0] = 10
    nudged = logits.index_fill(1, torch.tensor(0), 10.00005)
    drawn = (Sampling(1.0).choose(own, [*map(np.random.default_rng, range(200))])[0] for own in (logits, nudged))
    assert torch.equal(*drawn)


def answers(monkeypatch, capsys, text, *words):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    capsys.readouterr()
    assert main([*map(str, words)]) == 0, capsys.readouterr().err
    return capsys.readouterr().out


@pytest.mark.parametrize("form", ["lines", "jsonl", "json", "csv"])
def test_predict_reads_standard_input(run_of, monkeypatch, capsys, form):
    rows = [{"text": "berry, or 1"}, {"text": "citrus, or 2"}]
    text = {
        "lines": "berry, or 1\ncitrus, or 2\n",
        "jsonl": "\n".join(map(json.dumps, rows)),
        "json": json.dumps(rows),
        "csv": 'id,text\n1,"berry, or 1"\n2,"citrus, or 2"\n',
    }[form]
    model = run_of("single-label").run / "model"
    found = csv.DictReader(answers(monkeypatch, capsys, text, "predict", model, "-").splitlines())
    expected = transformers.pipeline("text-classification", model)([row["text"] for row in rows])
    assert [float(row["confidence"]) for row in found] == pytest.approx([one["score"] for one in expected], abs=1e-4)


def test_predict_samples_when_asked_and_again_for_the_same_seed(run_of, monkeypatch, capsys):
    words = ["predict", run_of("lora").run, "-", "--max-new-tokens=6"]
    greedy, first, again, other = (
        answers(monkeypatch, capsys, "apple\n" * 4, *words, *more).splitlines()
        for more in ([], *(["--temperature=1.5", f"--seed={seed}"] for seed in (1, 1, 2)))
    )
    assert len(set(greedy)) == 2 < len(set(first)) and first == again != other
    assert main(["predict", str(words[1]), run_of("lora").eval, "--top-p=0.5"]) == 2


def test_chat_answers_with_the_training_template_and_remembers(run_of, monkeypatch, capsys):
    run = run_of("causal-lm").run
    pipeline = transformers.pipeline("text-generation", run / "model")

    def reply(messages):
        return pipeline(messages, max_new_tokens=9, do_sample=False)[0]["generated_text"]

    first = reply([{"role": "user", "content": "berry 5"}])
    second = reply([*first, {"role": "user", "content": "citrus 7"}])
    said = answers(monkeypatch, capsys, "berry 5\n\ncitrus 7\n/clear\nberry 5\n", "chat", run, "--max-new-tokens=9")
    assert said == "".join(f"{chat[-1]['content'].strip()}\n" for chat in (first, second, first))
    assert (
        len(answers(monkeypatch, capsys, "berry 1234567890\n" * 9, "chat", run).splitlines()) >= 9
    )  # beyond its limit
    assert main(["chat", str(run_of("single-label").run)]) == 2 and "no language model" in capsys.readouterr().err


def test_chat_takes_a_model_that_was_trained_on_rewards(monkeypatch, capsys):
    model = ROOT / "tests/stored/1.2/grpo/model"
    pipeline = transformers.pipeline("text-generation", model)
    reply = pipeline([{"role": "user", "content": "1+1"}], max_new_tokens=5, do_sample=False)[0]["generated_text"][-1]
    assert answers(monkeypatch, capsys, "1+1\n", "chat", model, "--max-new-tokens=5") == f"{reply['content'].strip()}\n"

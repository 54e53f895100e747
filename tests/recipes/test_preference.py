"""The preference recipe: its loss against TRL's, the forms of its files, and the life of its reference scores."""

import copy
import json
import logging
import math
import os
import random
import shutil
import signal
import time
from dataclasses import dataclass

import pytest
import stand_in
import torch
import torch.nn.functional as F
from architectures import small_config, small_model
from harness import assert_close, assert_identical, contents, exported, on_ranks, rows_of
from tiny_models import save_decoder, write_csv, write_jsonl
from toys import StopAt, fit
from transformers import AutoModelForCausalLM, AutoTokenizer

from acctrain import Callback, HogwildConfig, TrainConfig, Trainer, UsageError
from acctrain.cli import main
from acctrain.cli.predict import predict
from acctrain.errors import collecting_warnings
from acctrain.hf.losses import chunked_loss
from acctrain.recipes import CausalLM, Preference
from acctrain.recipes.common.dropout import train_as_evaluated
from acctrain.reference import scoring

PAIRS = [
    {"prompt": f"{a}+{b}" + "?" * a, "chosen": f"is {a + b}", "rejected": ("is " if b % 2 else "") + "no" * (b + 1)}
    for a in range(6)
    for b in range(4)
]
NEW = [{"prompt": f"{a}*2", "chosen": f"is {2 * a}", "rejected": "no" if a % 2 else f"is {a + 11}"} for a in range(6)]
SETTINGS = {"batch_size": 4, "lr": 2e-3, "precision": "fp32", "schedule": "constant", "warmup": 0}
SETTINGS |= {"best_metric": "none"}  # The held-out pairs are unlike the others, so the start could score best.


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def as_chats(rows):
    return [
        {"prompt": chat(row["prompt"])} | {side: chat("", row[side])[1:] for side in ("chosen", "rejected")}
        for row in rows
    ]


@pytest.fixture
def make(decoder, tmp_path):
    files = {"train": write_jsonl(tmp_path / "train.jsonl", PAIRS), "eval": write_jsonl(tmp_path / "eval.jsonl", NEW)}
    return lambda kind=Preference, **fields: kind(**{"model": decoder} | files | fields)


@pytest.fixture
def read(decoder, tmp_path):
    def read(rows, **fields):
        train = write_jsonl(tmp_path / "rows.jsonl", rows)
        recipe = Preference(**{"model": decoder, "train": train, "eval_fraction": 0} | fields)
        recipe.build_data()
        return recipe.describe()

    return read


@pytest.fixture
def short_stretches(monkeypatch):
    """A batch at a time, so that the starting weights have to come back before every update."""
    monkeypatch.setattr(scoring, "_STRETCH_SECONDS", 0)
    monkeypatch.setattr(scoring, "_STRETCH_SWAPS", 0)


def stock_margins(model_dir, reference_dir, rows, beta=0.1):
    """From transformers alone, with a second model."""
    tokenizer = AutoTokenizer.from_pretrained(reference_dir)

    @torch.no_grad()
    def ratios(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)

        def score(prompt, answer):
            ids = torch.tensor([tokenizer.apply_chat_template(chat(prompt, answer), return_dict=False)])
            return -model(ids, labels=ids).loss * (ids.numel() - 1)

        return torch.stack(
            [score(row["prompt"], row["chosen"]) - score(row["prompt"], row["rejected"]) for row in rows]
        )

    return beta * (ratios(model_dir) - ratios(reference_dir))


def assert_scores(metrics, margins):
    expected = {
        "loss": -F.logsigmoid(margins).mean(),
        "accuracy": (margins > 0).float().mean(),
        "margin": margins.mean(),
    }
    assert margins.abs().min() > 1e-3
    for name, value in expected.items():
        assert metrics[f"eval/{name}"] == pytest.approx(value.item(), abs=1e-4)


def command(capsys, *words):
    capsys.readouterr()
    assert not main([*map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


# The loss


@dataclass(kw_only=True)
class Plainly(Preference):
    def build_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), lr=config.lr)


# TRL would count a space before the answers as theirs, and we count all tokens that they share as the prompt.
IMPLIED = [
    {side: f"Say {row['prompt']}:{row[side].replace(' ', '=')}" for side in ("chosen", "rejected")} for row in PAIRS
]


@pytest.mark.parametrize(
    ("kind", "rows", "fields"),
    [
        ("llama", as_chats(PAIRS), {"max_length": 31, "long_texts": "cut"}),
        ("gpt2", PAIRS, {"chat_template": "none"}),
        pytest.param("gemma2", IMPLIED, {}, marks=pytest.mark.long),
        pytest.param("mixtral", as_chats(PAIRS), {}, marks=pytest.mark.long),
        pytest.param("bloom", as_chats(PAIRS), {}, marks=pytest.mark.long),
    ],
    ids=["truncated chats", "texts and dropout", "implied and capped", "experts", "padded"],
)
def test_the_losses_and_the_updates_are_those_of_trl(tmp_path, kind, rows, fields):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    options = {"sliding_window": 8} if kind == "gemma2" else {}
    model, rows = save_decoder(tmp_path / "base", kind, dropout=0.2 * (kind == "gpt2"), **options), rows[:12]
    config = DPOConfig(
        tmp_path / "trl",
        **{"max_steps": 3, "per_device_train_batch_size": 12, "learning_rate": 0.05, "lr_scheduler_type": "constant"},
        **{"optim": "sgd", "max_grad_norm": 1e9, "beta": 0.3, "max_length": fields.get("max_length", 160)},
        **{"bf16": False, "use_cpu": True, "activation_checkpointing": False, "logging_steps": 1},
        **{"save_strategy": "no", "report_to": "none", "model_init_kwargs": {"attn_implementation": "eager"}},
    )
    peer = DPOTrainer(model, args=config, train_dataset=Dataset.from_list(rows))
    start = {name: tensor.clone() for name, tensor in peer.model.named_parameters()}
    peer.train()
    peer.accelerator.state._reset_state(True)

    recipe = Plainly(
        model=model, train=write_jsonl(tmp_path / "train.jsonl", rows), eval_fraction=0, beta=0.3, **fields
    )
    settings = {"batch_size": 12, "micro_batch_size": 5, "lr": 0.05, "max_grad_norm": 1e9, "log_every": 1}
    trainer = fit(recipe, tmp_path / "run", steps=3, **SETTINGS | settings)
    facts, theirs, ours = recipe.describe(), peer.state.log_history[2], trainer.result.metrics
    assert (facts["dropped"], facts["truncated"] > 0) == (0, "max_length" in fields)
    names = {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins", "accuracy": "rewards/accuracies"}
    names["chosen_log_prob"] = "logps/chosen"
    for name, their_name in names.items():
        assert ours[f"train/{name}"] == pytest.approx(theirs[their_name], rel=1e-3)
    moved = [
        torch.cat([(weight - start[name]).flatten() for name, weight in one.named_parameters()])
        for one in (trainer.model, peer.model)
    ]
    assert (moved[0] - moved[1]).norm() < 1e-4 * moved[1].norm()


@pytest.mark.parametrize("seed", range(6))
def test_token_losses_in_chunks_are_torchs_under_any_weights(monkeypatch, seed):
    chance, _ = random.Random(seed), torch.manual_seed(seed)
    monkeypatch.setattr(chunked_loss, "_LOGITS_AT_ONCE", 11 * chance.choice([1, 4, 100]))
    cap, tokens = chance.choice([None, 2.0]), chance.randint(1, 13)
    states, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((tokens, 5), (11, 5), (11,)))
    targets, upstream = torch.randint(11, (tokens,)), torch.randn(tokens)
    learning = (states, weight, bias) if seed % 3 else (states,)
    weight.requires_grad = bias.requires_grad = len(learning) > 1
    shifted, shifts = torch.tensor([2, 7]), torch.randn(tokens, 2, requires_grad=True)
    logits, learning = F.linear(states, weight, bias).index_add(1, shifted, shifts), (*learning, shifts)
    expected = F.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="none")
    found = chunked_loss.chunked_token_losses(states, weight, targets, bias, cap, shifted, shifts)
    torch.testing.assert_close(*([one, *torch.autograd.grad(one, learning, upstream)] for one in (found, expected)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("falcon", {"hidden_dropout": 0.2}),
        ("dbrx", {"resid_pdrop": 0.2}),
        ("phimoe", {"router_jitter_noise": 0.2}),
        ("rwkv", {"rescale_every": 1}),
    ],
)
def test_a_margin_has_no_noise_of_the_models_mode_and_the_export_is_the_same_model(kind, options):
    stock, ids = small_model(small_config(kind, **options)), torch.arange(5, 25)[None]
    train_as_evaluated(ours := copy.deepcopy(stock))
    assert ours.config.to_dict() == stock.config.to_dict()
    with torch.no_grad():
        found = ours.eval()(ids, use_cache=False).logits
        assert_identical(ours.state_dict(), stock.state_dict())
        assert torch.equal(found, stock.train(kind == "rwkv")(ids, use_cache=False).logits)  # its rescaling rounds
        if kind != "phimoe":  # its router samples in training
            assert torch.equal(ours.train()(ids, use_cache=False).logits, found)


# From a file to a model


@pytest.mark.parametrize(
    "fields",
    [
        {"activation_checkpointing": True},
        {"lora_rank": 4},
        pytest.param({"lora_rank": 4, "merge_lora": False}, marks=pytest.mark.long),
    ],
    ids=["full", "merged", "adapter"],
)
def test_the_scores_are_those_of_the_export_beside_a_second_model(make, decoder, tmp_path, capsys, fields):
    run = tmp_path / "run"
    result = fit(make(**fields), run, epochs=2, **SETTINGS | {"precision": "bf16", "lr": 5e-3}).result
    assert result.metrics["train/accuracy"] > 0.8
    assert_scores(result.metrics, margins := stock_margins(run / "model", decoder, NEW))
    table = json.loads((run / "tables.json").read_text())["Most wrongly ranked pairs"]
    wrong = [index for index in margins.argsort().tolist() if margins[index] < 0]
    assert wrong
    assert table == [NEW[index] | {"margin": pytest.approx(margins[index].item(), abs=1e-4)} for index in wrong]

    before, flipped = contents(run), [("q", "good", "bad"), *([*row.values()] for row in PAIRS[::5])]
    columns = ["--prompt-column", "q", "--chosen-column", "bad", "--rejected-column", "good"]
    metrics = command(capsys, "evaluate", run, write_csv(tmp_path / "new.csv", flipped), *columns)
    assert_scores(metrics, -stock_margins(run / "model", decoder, PAIRS[::5]))
    assert contents(run) == before


@pytest.mark.parametrize("form", ["prompt", "transcripts", "plain", "part of the prompt"])
def test_predict_gives_the_model_its_prompt_as_training_did(decoder, tmp_path, form):
    rows = PAIRS[:3]
    if form == "transcripts":
        sides = ("chosen", "rejected")
        rows = [{side: f"\n\nHuman: {row['prompt']}\n\nAssistant: {row[side]}" for side in sides} for row in rows]
    earlier = ("Q", "A") if form == "part of the prompt" else ()
    if earlier:
        rows = [row | {side: chat(*earlier, row["prompt"], row[side]) for side in answers(str)} for row in rows]
    train = write_jsonl(tmp_path / "train.jsonl", rows)
    recipe = Preference(model=decoder, train=train, chat_template="none" if form == "plain" else None)
    fit(recipe, tmp_path / "run", steps=1, **SETTINGS)
    predict(folder := tmp_path / "run/model", train, tmp_path / "out.jsonl", max_new_tokens=5)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row, pair, line in zip(rows, PAIRS, (tmp_path / "out.jsonl").read_text().splitlines(), strict=False):
        text = tokenizer.apply_chat_template(chat(*earlier, pair["prompt"]), tokenize=False, add_generation_prompt=True)
        text = pair["prompt"] if form == "plain" else text
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        said = tokenizer.decode(model.generate(ids, max_new_tokens=5)[0, ids.numel() :], skip_special_tokens=True)
        assert json.loads(line) == row | {"generated_response": said if form == "plain" else said.strip()}


def test_predict_misses_no_tools_in_an_openai_file_without_any(decoder, tmp_path):
    rows = [
        {
            "input": {"messages": row["prompt"]},
            "preferred_output": row["chosen"],
            "non_preferred_output": row["rejected"],
        }
        for row in as_chats(PAIRS[:3])
    ]
    train = write_jsonl(tmp_path / "train.jsonl", rows)
    fit(Preference(model=decoder, train=train), tmp_path / "run", steps=1, **SETTINGS)
    with collecting_warnings("acctrain") as warnings:
        predict(tmp_path / "run/model", train, tmp_path / "out.jsonl", max_new_tokens=1)
    assert not any("tools" in warning.replace(str(tmp_path), "") for warning in warnings)


def test_check_scores_one_batch_and_leaves_nothing(make, decoder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe, calls, real = make(), [], Preference.reference_scores
    monkeypatch.setattr(Preference, "reference_scores", lambda *args, **kw: calls.append(1) or real(*args, **kw))
    facts = command(capsys, "check", "preference", "--recipe.model", decoder, "--recipe.train", recipe.train)
    assert (len(calls), facts["first_loss"]) == (1, pytest.approx(math.log(2)))
    assert (facts["train_examples"], facts["eval_examples"], facts["warnings"]) == (22, 2, [])
    assert facts["peak_memory"] > 0
    assert not (tmp_path / "runs").exists()


# The forms of a file


def sharegpt(*turns):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(turns)]


def answers(form):
    return {"chosen": form("Yes"), "rejected": form("No")}


ONE_TURN = "<start>user\nQ<end>\n"
THREE_TURNS = f"{ONE_TURN}<start>assistant\nA<end>\n<start>user\nR<end>\n"
TRANSCRIPT = "\n\nHuman: Q\n\nAssistant: A\n\nHuman: R\n\nAssistant:"
FORMS = {
    "texts": ({"prompt": "Q", **answers(str)}, ONE_TURN),
    "orca": ({"system": "S", "question": "Q", **answers(str)}, f"<start>system\nS<end>\n{ONE_TURN}"),
    "alpaca": ({"instruction": "Q", "input": "I", **answers(str)}, "<start>user\nQ\n\nI<end>\n"),
    "chats": ({"prompt": chat("Q", "A", "R"), **answers(lambda text: chat("", text)[1:])}, THREE_TURNS),
    "implied": (answers(lambda text: chat("Q", "A", "R", text)), THREE_TURNS),
    "spelt out": (answers(lambda text: str(chat("Q", text))), ONE_TURN),
    "ultrafeedback": (
        {"prompt": "Q ", "messages": chat("Q", "Yes"), "score_chosen": 8, **answers(lambda text: chat("Q", text))},
        ONE_TURN,
    ),
    "last question": ({"prompt": "R", **answers(lambda text: chat("Q", "A", "R", text))}, THREE_TURNS),
    "sharegpt": (
        {"conversations": sharegpt("Q", "A", "R"), **answers(lambda text: sharegpt("", text)[1])},
        THREE_TURNS,
    ),
    "hh-rlhf": (answers(lambda text: f"{TRANSCRIPT} {text}"), THREE_TURNS),
    "split transcript": ({"prompt": TRANSCRIPT, **answers(lambda text: f" {text}")}, THREE_TURNS),
    "answered prompt": ({"messages": chat("Q", "Yes"), **answers(str)}, ONE_TURN),
    "answered prompt and whole": ({"messages": chat("Q", "Yes"), **answers(lambda text: chat("Q", text))}, ONE_TURN),
    "openai": (
        {
            "input": {"messages": chat("Q"), "tools": [], "parallel_tool_calls": True},
            "preferred_output": chat("", "Yes")[1:],
            "non_preferred_output": chat("", "No")[1:],
        },
        ONE_TURN,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_pair(read, caplog, form):
    row, prompt = FORMS[form]
    shown = [f"{side}: {prompt}<start>assistant\n[[{text}<end>\n]]" for side, text in answers(str).items()]
    assert read([row])["example"] == "\n".join(shown)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_only_the_assistant_is_scored_where_conversations_part_early(read):
    example = read([answers(lambda text: chat("Q", text, "R", "A"))])["example"]
    assert "[[Yes<end>]]\n<start>user\nR<end>\n<start>assistant\n[[A<end>\n]]" in example


def test_answers_go_on_with_the_turn_that_a_transcript_has_begun(read):
    example = read([{"prompt": "\n\nHuman: Q\n\nAssistant: I say", **answers(lambda text: f" {text}")}])["example"]
    assert example.startswith(f"chosen: {ONE_TURN}<start>assistant\n[[I say Yes<end>")


@pytest.mark.parametrize("template", [None, "none"])
@pytest.mark.parametrize("text", ['[{"from": "a", "to": "b"}]', '{"role": "admin"}', '{"messages": ["a"]}'])
def test_json_that_holds_no_messages_stays_text(read, text, template):
    facts = read([{"prompt": text, "chosen": text, "rejected": "No"}], chat_template=template)
    assert (facts["example"].count(text), [*facts["columns"]]) == (3, [*PAIRS[0]])


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"prompt": chat("Q", "A"), **answers(str)}, "ends with a turn of the assistant"),
        ({"prompt": f"{ONE_TURN}<start>assistant\n", **answers(str)}, "--recipe.chat_template none"),
        ({"title": "T", **IMPLIED[0]}, "If it is the prompt, add --recipe.prompt_column 'title'."),
        ({"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "A", "R", "B")}, "one conversation ends"),
    ],
)
def test_a_doubtful_prompt_is_named_with_its_remedy(read, caplog, row, warning):
    read([row, row | {"rejected": "Say 0+0 maybe"}])
    assert warning in caplog.text


def test_plain_texts_keep_a_spelt_control_token_as_text(read, caplog):
    facts = read([{"chosen": "The sky is <end> blue", "rejected": "The sky is red"}])
    assert facts["example"] == "chosen: The sky is [[<end> blue<eos>]]\nrejected: The sky is [[red<eos>]]"
    assert facts["lengths"]["max"] == len("The sky is <end> blue") + 1
    assert "spells a control token" in caplog.text


@pytest.mark.parametrize("template", [None, "none"])
def test_pairs_that_teach_nothing_are_dropped_and_named(read, caplog, template):
    bad = {
        "whose two answers are the same:": ("Q", "Yes", "Yes "),
        "with a blank answer": ("Q", "Yes", " "),
        "without a prompt": ("", "Yes", "No"),
        "whose two answers are the same within 40 tokens": ("Q", "y" * 40 + "es", "y" * 40 + "no"),
        "whose prompt alone fills 40 tokens": ("Q" * 40, "Yes", "No"),
    }
    rows = [("Q", "Yes", "No" * 40), *bad.values(), ("Q", "Yes", "No" * 40), ("Q", "Yes", "Oh")]
    rows = [dict(zip(PAIRS[0], row, strict=True)) for row in rows]
    facts = read(rows, max_length=40, chat_template=template, long_texts="cut", max_lost=0.7)
    assert [facts[name] for name in ("dropped", "truncated", "duplicates")] == [5, 2, 1]
    assert facts["lengths"]["max"] == 40
    for line, reason in enumerate(bad, 2):
        assert any(f"1 row {reason}" in text and text.endswith(f"line {line}.") for text in caplog.messages), reason


def test_conversations_that_do_not_go_with_each_other_or_the_prompt_are_named(read, caplog):
    rows = [{"prompt": "P", "chosen": chat("Q", "Yes"), "rejected": chat(asked, "No")} for asked in "QR"]
    assert read(rows)["dropped"] == 1
    assert "have different prompts" in caplog.text
    assert "used without a prompt that they lack" in caplog.text


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        ({"ask": "Q", **answers(str)}, {}, "no prompt column.*--recipe.prompt_column"),
        (FORMS["chats"][0], {"chat_template": "none"}, "rows.jsonl, record 1.*holds messages"),
        (FORMS["orca"][0], {"chat_template": "none", "system_column": "system"}, "needs a chat template"),
        (IMPLIED[0], {"chat_template": "{{ messages }}"}, "cannot be applied"),
        (PAIRS[0], {"rejected_column": "chosen"}, "different columns"),
        (
            {"prompt": "Q", "chosen": [{"role": "judge", "content": "A"}], "rejected": "B"},
            {},
            "rows.jsonl, record 1.*roles",
        ),
        (PAIRS[0], {"beta": 0.0}, "above 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused(read, row, fields, message):
    with pytest.raises(UsageError, match=message):
        read([row], **fields)


def test_the_pairs_of_one_prompt_are_held_out_together(decoder, tmp_path):
    rows = [row | {"rejected": text} for row in PAIRS for text in ("a", "b")]
    recipe = Preference(model=decoder, train=write_jsonl(tmp_path / "train.jsonl", rows))
    assert len(recipe.build_data().eval) == 4
    assert recipe.describe()["overlap"] == 0


# The reference


@dataclass(kw_only=True)
class Counting(Preference):
    """It counts the pairs that get a reference score, and after `alarm` of them sends itself a signal."""

    alarm: int = 0
    delay: float = 0.0
    scored = 0

    def reference_scores(self, model, batch, *, training):
        if self.alarm and self.scored >= self.alarm:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(self.delay)
        self.scored += len(batch["starts"])
        return super().reference_scores(model, batch, training=training)


@pytest.mark.parametrize("rank", [0, 2])
def test_scores_are_made_once_and_are_the_same_whenever_they_are_made(make, tmp_path, cache, request, rank):
    settings = SETTINGS | {"epochs": 1.5, "precision": "bf16", "ema_decay": 0.5}
    fit(whole := make(Counting, lora_rank=rank), tmp_path / "whole", **settings)
    assert whole.scored == len(PAIRS + NEW)

    request.getfixturevalue("short_stretches")
    result = fit(first := make(Counting, lora_rank=rank, alarm=4), tmp_path / "run", **settings).result
    assert (result.status, result.stop_reason, result.step) == ("paused", "signal", 0)
    fit(second := make(Counting, lora_rank=rank), tmp_path / "run", StopAt(3), **settings)
    assert second.scored - 3 * 4 in (0, 2)  # the batch that met the signal may have been given up
    shutil.rmtree(cache)
    fit(
        third := make(Counting, lora_rank=rank, train=shutil.copy(first.train, tmp_path / "moved.jsonl")),
        tmp_path / "run",
        **settings,
    )
    assert third.scored == 3 * 4
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "whole"))


def test_scores_follow_the_precision_and_are_never_those_of_other_weights(make, decoder, tmp_path):
    model = shutil.copytree(decoder, tmp_path / "base")
    fit(recipe := make(Counting, model=str(model)), tmp_path / "run", steps=2, **SETTINGS)
    assert recipe.scored == len(NEW) + 2 * 4
    fit(
        recipe := make(Counting, model=str(model)),
        tmp_path / "run",
        StopAt(3),
        steps=8,
        **SETTINGS | {"precision": "bf16"},
    )
    assert recipe.scored == len(PAIRS)
    shutil.copy(tmp_path / "run/model/model.safetensors", model)
    with pytest.raises(UsageError, match="model now has other weights"):
        fit(make(Counting, model=str(model)), tmp_path / "run", steps=8, **SETTINGS)


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.long)])
def test_the_weights_of_init_from_are_the_reference(make, decoder, tmp_path, capsys, short_stretches, rank):
    first, run = tmp_path / "first", tmp_path / "run"
    tuned = CausalLM(model=decoder, train=make().train, response_column="chosen", lora_rank=rank, eval_fraction=0)
    fit(tuned, first, steps=3, **SETTINGS)
    start, new = shutil.copytree(first / "model", tmp_path / "start"), write_jsonl(tmp_path / "new.jsonl", PAIRS[::5])
    fit(make(lora_rank=rank), run, StopAt(1), steps=4, init_from=first, **SETTINGS)
    away = first.rename(tmp_path / "away")
    result = fit(make(lora_rank=rank), run, steps=4, init_from=first, **SETTINGS).result
    assert_scores(result.metrics, stock_margins(run / "model", start, NEW))
    if not rank:  # adapters are in the checkpoint
        assert main(["evaluate", str(run), new])
        assert "started from are its reference" in capsys.readouterr().err
        away.rename(first)
    assert_scores(command(capsys, "evaluate", run, new), stock_margins(run / "model", start, PAIRS[::5]))


@pytest.mark.long
@pytest.mark.parametrize("fields", [{}, {"lora_rank": 2, "frozen_dtype": "nf4"}], ids=["full", "nf4"])
def test_swapping_disturbs_neither_loader_workers_nor_the_best_weights(make, tmp_path, request, fields):
    settings = SETTINGS | {"steps": 5, "eval_every": 2, "best_metric": "max:eval/margin"}
    fit(make(**fields), tmp_path / "ahead", **settings)
    request.getfixturevalue("short_stretches")
    fit(make(**fields), tmp_path / "run", loader_workers=1, log_every=1, **settings)
    assert next(row for row in rows_of(tmp_path / "run") if row["step"] == 1)["train/margin"] == 0
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "ahead"))


def test_a_failure_in_scoring_leaves_the_last_update_saved(make, tmp_path, short_stretches, monkeypatch):
    def failing(recipe, *args, **options):
        if recipe.scored == len(NEW) + 2 * 4:
            raise OSError("The disk has gone.")
        return real(recipe, *args, **options)

    fit(make(), tmp_path / "whole", steps=3, **SETTINGS)
    real = Counting.reference_scores
    with monkeypatch.context() as patch:
        patch.setattr(Counting, "reference_scores", failing)
        with pytest.raises(OSError, match="disk has gone"):
            fit(make(Counting), tmp_path / "run", steps=3, **SETTINGS)
    fit(recipe := make(Counting), tmp_path / "run", steps=3, **SETTINGS)
    assert recipe.scored == 4
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "whole"))


@pytest.mark.long
def test_a_pause_before_any_score_keeps_where_the_starting_weights_came_from(make, tmp_path, short_stretches):
    fit(make(), first := tmp_path / "first", steps=1, **SETTINGS)
    trainer = Trainer(
        make(eval=None, eval_fraction=0), TrainConfig(output_dir=tmp_path / "run", init_from=first, **SETTINGS)
    )
    trainer.request_stop()
    assert trainer.fit().step == 0
    result = fit(make(), tmp_path / "run", steps=3, **SETTINGS).result
    assert_scores(result.metrics, stock_margins(tmp_path / "run/model", first / "model", NEW))


def test_hogwild_is_refused(make, tmp_path):
    with pytest.raises(UsageError, match="Hogwild"):
        fit(make(), tmp_path / "run", steps=1, hogwild=HogwildConfig(workers=2), **SETTINGS)


@pytest.mark.long
def test_scoring_pauses_for_the_time_limit_and_leaves_a_budget_room_to_train(make, tmp_path):
    settings = SETTINGS | {"batch_size": 1}
    fit(make(), tmp_path / "first", steps=1, **settings)
    settings |= {"epochs": 1, "init_from": tmp_path / "first"}
    fit(make(), tmp_path / "whole", **settings)
    results, scored = [], 0
    while not results or results[-1].status == "paused":
        results.append(fit(recipe := make(Counting, delay=0.3), tmp_path / "run", time_limit=5, **settings).result)
        scored += recipe.scored
    assert (results[0].stop_reason, results[0].step) == ("time_limit", 0)
    assert scored == len(PAIRS + NEW)
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "whole"))

    result = fit(recipe := make(Counting, delay=1.0), tmp_path / "budget", time_budget=16, **settings).result
    assert result.stop_reason == "time_budget"
    assert len(PAIRS) > result.step >= recipe.scored - len(NEW) - 1 > 2


def train_in_two_jobs(fields, folder):
    """With a batch in each stretch. Returns the metrics, and how many pairs this process scored."""
    scoring._STRETCH_SECONDS = scoring._STRETCH_SWAPS = 0
    outcomes = []
    for rank in (0, 2):
        recipes = [Counting(lora_rank=rank, **fields) for _ in range(2)]
        settings = SETTINGS | {"batch_size": 5, "micro_batch_size": 2, "steps": 4}
        fit(recipes[0], folder / str(rank), StopAt(2), **settings)
        metrics = fit(recipes[1], folder / str(rank), **settings).result.metrics
        outcomes.append((metrics, sum(recipe.scored for recipe in recipes)))
    return outcomes


@pytest.mark.long
@pytest.mark.parametrize("how", ["torchrun", "fsdp"])
def test_processes_share_the_scoring_and_give_the_same_model(make, tmp_path, short_stretches, how):
    fields = {name: getattr(make(), name) for name in ("model", "train", "eval")}
    alone = train_in_two_jobs(fields, tmp_path / "alone")
    first, second = on_ranks(2, train_in_two_jobs, fields, tmp_path / how, how=how)
    for rank, (expected, pairs), (metrics, own), (_, others) in zip((0, 2), alone, first, second, strict=True):
        assert metrics == pytest.approx(expected, abs=1e-4)
        assert own + others == pairs or (how == "fsdp" and max(own, others) < pairs)  # sharding adds fillers
        for folder in (tmp_path / how / str(rank), tmp_path / "alone" / str(rank)):  # one process carries both on
            fit(Counting(lora_rank=rank, **fields), folder, **SETTINGS | {"batch_size": 5, "steps": 6})
        assert_close(exported(tmp_path / how / str(rank)), exported(tmp_path / "alone" / str(rank)))


def train_and_count_waits(fields, folder, *, on_device):
    if on_device:
        from built_in import Waits

        stand_in.install()
    outcomes = []
    for rank in (0, 2):
        counter, settings = Waits(stand_in.waits) if on_device else Callback(), SETTINGS | {"micro_batch_size": 2}
        fit(Preference(lora_rank=rank, **fields), folder / str(rank), counter, steps=4, **settings)
        # The longer run scores further batches, with the starting weights swapped in.
        trainer = fit(Preference(lora_rank=rank, **fields), folder / str(rank), steps=6, **settings)
        outcomes.append(
            (trainer.result.metrics, vars(counter).get("by_step"), next(trainer.model.parameters()).device.type)
        )
    return outcomes


@pytest.mark.long
def test_on_a_device_the_result_is_the_cpus_with_one_wait_an_update(make, tmp_path):
    fields = {name: getattr(make(), name) for name in ("model", "train", "eval")}
    expected = train_and_count_waits(fields, tmp_path / "cpu", on_device=False)
    (found,) = on_ranks(1, lambda: train_and_count_waits(fields, tmp_path / "device", on_device=True), how="python")
    for (metrics, waits, device), (on_cpu, _, _) in zip(found, expected, strict=True):
        assert device == stand_in.NAME
        assert metrics == pytest.approx(on_cpu, abs=1e-4)
        assert {step: len(own) for step, own in waits.items()} == {3: 1, 4: 1}, waits

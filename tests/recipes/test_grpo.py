"""The grpo recipe: its updates against TRL's, its promises, its rewards and its files."""

import asyncio
import json
import math
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from statistics import fmean

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks, result_of, rows_of
from tiny_models import save_decoder, write_csv, write_jsonl
from toys import StopAt, fit, told
from transformers import AutoModelForCausalLM, AutoTokenizer

from acctrain import RunFailed, UsageError, hf, progress
from acctrain.cli import main
from acctrain.recipes import GRPO
from acctrain.recipes.grpo.answers import final_number
from acctrain.recipes.grpo.groups import advantages_of

ROWS = [{"question": f"{a}+{b}" + "?" * a, "answer": f"{a + b}", "topic": "sums"} for a in range(4) for b in range(3)]
NEW = [{"question": f"{a}*2", "answer": f"{2 * a}", "topic": "products"} for a in range(5)]
SETTINGS = {"batch_size": 3, "lr": 0.02, "precision": "fp32", "schedule": "constant", "warmup": 0, "log_every": 1}
SETTINGS |= {"best_metric": "none", "eval_every": "never"}
ENDS = [2, 4]


def letters(completion_ids, **_):
    """The share of an answer's tokens that are small letters."""
    return [fmean(15 <= token < 41 for token in ids) for ids in completion_ids]


def brevity(prompts, completion_ids, **_):
    """It does not apply to some answers."""
    return [None if len(ids) % 3 == 0 else -len(ids) / 40 for ids in completion_ids]


def only_sums_with_one(prompts, completion_ids, **_):
    shares = letters(completion_ids)
    return [share if "1" in str(prompt) else 0.1 for prompt, share in zip(prompts, shares, strict=True)]


@dataclass(kw_only=True)
class Plainly(GRPO):
    """It steps by SGD, which does not blow rounding up, and notes what it generates."""

    generated: list = field(default_factory=list, init=False)

    def build_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), lr=config.lr, momentum=0.5)

    def generate(self, model, prompts, temperature):
        completions = super().generate(model, prompts, temperature)
        if temperature:
            self.generated += [(progress().step, a.ids, b.tokens) for a, b in zip(prompts, completions, strict=True)]
        return completions


Plainly.trusted_loss = True  # The check of how batches are split would sample too.


@pytest.fixture
def fields(decoder, tmp_path):
    files = {"train": write_jsonl(tmp_path / "train.jsonl", ROWS), "eval": write_jsonl(tmp_path / "eval.jsonl", NEW)}
    return {"model": decoder, "reward": letters, "samples": 4, "max_new_tokens": 40} | files


@pytest.fixture
def make(fields):
    return lambda kind=GRPO, **others: kind(**fields | others)


def command(capsys, *words, code=0):
    capsys.readouterr()
    found = main([*map(str, words)])
    out, err = capsys.readouterr()
    assert found == code, err
    return err if code else out


# The method


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"reward": only_sums_with_one}),
        ("gemma2", {"reward": [letters, brevity], "reward_weights": [2.0, 0.5], "updates": 2, "beta": 0.3}),
        pytest.param("gpt2", {"updates": 2, "epsilon_high": 0.1}, marks=pytest.mark.long),
        pytest.param("bloom", {"updates": 2, "beta": 0.1}, marks=pytest.mark.long),
    ],
    ids=["groups without a signal", "clipping, KL and two rewards", "dropout", "padded"],
)
def test_on_the_same_samples_the_losses_and_the_updates_are_those_of_trl(tmp_path, kind, options):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = save_decoder(tmp_path / "base", kind, dropout=0.2 * (kind == "gpt2"))
    rows = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in ROWS[:3]]
    options = {"reward": letters, "samples": 4, "max_new_tokens": 60, "temperature": 0.7} | options
    recipe = Plainly(model=model, train=write_jsonl(tmp_path / "train.jsonl", rows), eval_fraction=0, **options)
    lr = 2.0 if kind == "gemma2" else 0.1
    trainer = fit(recipe, tmp_path / "run", steps=4, **SETTINGS | {"lr": lr, "max_grad_norm": 1e9})
    left = list(recipe.generated)
    assert 0 < sum(tokens[-1] not in ENDS for _, _, tokens in left) < len(left)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            found = (next(one for one in left if one[:2] == (self.state.global_step, ids)) for ids in prompt_ids)
            return [left.pop(left.index(one))[2] for one in found], None, None

    config = GRPOConfig(
        tmp_path / "trl",
        **{"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "num_generations": 4},
        **{"lr_scheduler_type": "constant", "max_grad_norm": 1e9, "temperature": 0.7, "beta": recipe.beta},
        **{"num_iterations": recipe.updates, "epsilon_high": recipe.epsilon_high, "mask_truncated_completions": True},
        **{"reward_weights": recipe.reward_weights, "disable_dropout": True, "activation_checkpointing": False},
        **{"bf16": False, "use_cpu": True, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
        model_init_kwargs={"attn_implementation": "eager"},
    )
    peer = Replaying(model, recipe.rewards, args=config, train_dataset=Dataset.from_list(rows))
    peer.optimizer = torch.optim.SGD(peer.model.parameters(), lr=lr, momentum=0.5)
    peer.eos_token_ids = ENDS
    start = {name: tensor.clone() for name, tensor in peer.model.named_parameters()}
    peer.train()
    peer.accelerator.state._reset_state(True)

    ours = rows_of(tmp_path / "run")
    assert not left and len(ours) == 4
    for own, theirs in zip(ours, peer.state.log_history, strict=False):
        if own["train/cut_off"] == 1:  # A mean over no tokens is not logged. TRL logs it as 0.
            own = {"train/loss": 0.0} | own
        for name in ("loss", "grad_norm", *(["reward"] if "reward" in theirs else [])):
            assert own[f"train/{name}"] == pytest.approx(theirs[name], rel=1e-3, abs=1e-6)
    assert recipe.updates == 1 or max(row.get("train/clipped", 0) for row in ours) > 0
    assert recipe.updates > 1 or all(row["train/no_signal"] >= 2 / 3 for row in ours)
    moved = [
        torch.cat([(weight - start[name]).flatten() for name, weight in one.named_parameters()])
        for one in (trainer.model, peer.model)
    ]
    assert (moved[0] - moved[1]).norm() < 2e-4 * moved[1].norm()


@pytest.mark.parametrize("seed", range(5))
def test_advantages_are_standardised_and_equal_rewards_have_none(seed):
    chance = random.Random(seed)
    rewards = [chance.uniform(-3, 3) for _ in range(chance.randint(2, 9))]
    values = torch.tensor(rewards, dtype=torch.float64)
    expected = (values - values.mean()) / (values.std() + 1e-4)
    assert advantages_of([*rewards, None]) == pytest.approx([*expected.tolist(), 0])
    assert advantages_of([rewards[0]] * 7 + [None]) == [0] * 8


def test_a_prompt_is_computed_once_and_a_group_without_a_signal_has_no_backward_pass(make, tmp_path):
    passes = []

    class Watched(Plainly):
        trusted_loss = True

        def load_model(self):
            model = super().load_model()
            note = lambda _, args, kwargs: passes.append((torch.is_grad_enabled(), kwargs["position_ids"][0].tolist()))  # noqa: E731
            model.model.register_forward_pre_hook(note, with_kwargs=True)
            return model

    train = write_jsonl(tmp_path / "two.jsonl", [{"prompt": "1" * 30}, {"prompt": "2" * 30}])
    recipe = make(Watched, train=train, eval=None, eval_fraction=0, reward=only_sums_with_one, samples=8)
    fit(recipe, tmp_path / "run", steps=1, **SETTINGS)
    (_, prefill), *decoding = [one for one in passes if not one[0]]
    (trained,) = [positions for has_gradient, positions in passes if has_gradient]
    assert (prefill.count(20), trained.count(20)) == (2, 1)
    assert sum(len(positions) for _, positions in decoding) == sum(len(one[2]) - 1 for one in recipe.generated)


def test_the_base_model_s_generation_settings_and_dropout_do_not_reach_the_samples(make, tmp_path):
    other = save_decoder(tmp_path / "other", dropout=0.3)
    settings = {"do_sample": True, "top_k": 2, "temperature": 0.1, "repetition_penalty": 3.0, "min_new_tokens": 30}
    file = tmp_path / "other/generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    for name, recipe in {"plain": make(), "set": make(model=other)}.items():
        fit(recipe, tmp_path / name, steps=2, **SETTINGS)
    assert_identical(exported(tmp_path / "set"), exported(tmp_path / "plain"))


def test_it_learns_and_the_export_earns_the_reward_that_was_reported(make, tmp_path, capsys):
    settings = SETTINGS | {"lr": 0.01, "batch_size": 4}
    result = fit(make(samples=8), run := tmp_path / "run", steps=10, **settings).result
    assert result.metrics["eval/reward"] > result.baseline["eval/reward"] + 0.2
    assert {"train/reward", "train/answer_length", "train/entropy", "train/no_signal"} < result.metrics.keys()

    model, tokenizer = (kind.from_pretrained(run / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    answers = []
    for row in NEW:
        chat = [{"role": "user", "content": row["question"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        answers.append(
            model.generate(**ids, max_new_tokens=40, do_sample=False)[0, ids["input_ids"].shape[1] :].tolist()
        )
    assert fmean(letters(answers)) == pytest.approx(result.metrics["eval/reward"])

    tables = json.loads((run / "tables.json").read_text())
    ranked = sorted(letters(answers))
    assert [tables[title][0]["reward"] for title in ("Worst answers", "Best answers")] == [ranked[0], ranked[-1]]
    assert tables["Samples"][0].keys() == {"prompt", "before", "after"}
    command(capsys, "report", run)
    assert "Worst answers" in (run / "report.html").read_text()


def test_lora_s_reference_is_the_base_model_and_no_second_one(make, tmp_path):
    seen = []

    class Watched(GRPO):
        def loss(self, model, batch):
            if "inputs" in batch:
                seen.append(batch)
            return super().loss(model, batch)

    trainer = fit(recipe := make(Watched, lora_rank=2, beta=0.1), tmp_path / "run", steps=3, **SETTINGS)
    base = recipe.reading.language_model.text.load(AutoModelForCausalLM)
    torch.testing.assert_close(seen[-1]["reference_log_probs"], hf.token_log_probs(base, seen[-1]), atol=1e-4, rtol=0)
    assert trainer.result.metrics["train/kl"] > 1e-4
    assert all("lora_" in name for name in trainer._state.rounds.starting_weights)


# The promises


def train_and_tell(fields, folder, *callbacks):
    recipe = Plainly(**fields)
    metrics = fit(recipe, folder, *callbacks, steps=6, **SETTINGS | {"batch_size": 5}).result.metrics
    return recipe.generated, metrics


def jittered(prompts, completion_ids, **_):
    """It draws random numbers, and leaves most rounds without any signal."""
    has_signal = "?" not in prompts[0]
    return [has_signal * (random.random() + reward) for reward in letters(completion_ids)]


@pytest.mark.parametrize(
    ("processes", "options"),
    [
        (2, {"updates": 2, "beta": 0.1}),
        (3, {"reward": jittered}),
        pytest.param(3, {"updates": 3, "beta": 0.1, "lora_rank": 2}, marks=pytest.mark.long),
    ],
)
def test_any_processes_get_the_same_samples_and_weights_and_one_carries_them_on(fields, tmp_path, processes, options):
    fields |= options
    samples, metrics = train_and_tell(fields, tmp_path / "one")
    outcomes = on_ranks(processes, train_and_tell, fields, tmp_path / "several")
    assert sorted(sample for own, _ in outcomes for sample in own) == sorted(samples)
    assert all(own for own, _ in outcomes) and len({str(sample) for sample in samples}) == len(samples)
    assert outcomes[0][1] == pytest.approx(metrics, abs=1e-4)
    assert_close(exported(tmp_path / "several"), exported(tmp_path / "one"))

    on_ranks(processes, train_and_tell, fields, tmp_path / "mixed", StopAt(1))
    train_and_tell(fields, tmp_path / "mixed")
    assert_close(exported(tmp_path / "mixed"), exported(tmp_path / "one"))


@pytest.mark.parametrize(("precision", "rank"), [("fp32", 0), pytest.param("bf16", 2, marks=pytest.mark.long)])
def test_a_resume_is_bit_for_bit_also_between_two_updates_of_a_round(make, tmp_path, precision, rank):
    options, settings = {"updates": 2, "beta": 0.1, "lora_rank": rank}, SETTINGS | {"steps": 6, "precision": precision}
    fit(make(**options), tmp_path / "whole", **settings)
    for step in (2, 3):
        assert fit(make(**options), tmp_path / "run", StopAt(step), **settings).result.step == step
    assert not list((tmp_path / "run").rglob("*.pickle"))
    assert "began with 2 updates a round, not 3" in told(make(**options | {"updates": 3}), tmp_path / "run", **settings)
    fit(make(**options), tmp_path / "run", **settings)
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "whole"))


def train_until_stopped(fields, folder, how):
    """The last rank's third round would take a minute."""

    class Slow(GRPO):
        def load_model(self):
            def dawdle(*_):
                is_last = os.environ["RANK"] == "1"
                if is_last and progress().step == 2 and not torch.is_grad_enabled() and not stalled:
                    stalled.append(time.monotonic())
                    if how == "signal":
                        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
                    time.sleep(60)

            model = super().load_model()
            model.lm_head.register_forward_hook(dawdle)
            return model

    stalled = [] if how else [None]
    limit = {"time_limit": 12} if how == "time_limit" else {}
    result = fit(Slow(**fields), folder, steps=4, **SETTINGS | limit).result
    return result, how and stalled and time.monotonic() - stalled[0]


@pytest.mark.parametrize("how", ["signal", pytest.param("time_limit", marks=pytest.mark.long)])
def test_a_signal_or_the_deadline_ends_generation_and_the_resume_is_exact(fields, tmp_path, how):
    fields |= {"eval": None, "eval_fraction": 0}
    _, (result, seconds) = on_ranks(2, train_until_stopped, fields, tmp_path / "run", how)
    assert (result.status, result.stop_reason, result.step) == ("paused", how, 2) and seconds < 30
    for folder in ("run", "whole"):
        on_ranks(2, train_until_stopped, fields, tmp_path / folder, None)
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "whole"))


def test_sharding_and_hogwild_are_refused_at_start_up(fields, tmp_path):
    assert "cannot be sharded" in on_ranks(2, told, GRPO(**fields), tmp_path / "sharded", how="fsdp")[0]
    assert "neither with Hogwild" in told(GRPO(**fields), tmp_path / "run", hogwild={"workers": 2})
    assert not list(tmp_path.rglob("step-*"))


@pytest.mark.parametrize(
    ("value", "tokens", "verdict"), [(0, 140, "too hard for"), (1, 140, "too easy"), (0, 2, "max_new_tokens")]
)
def test_a_run_without_any_signal_stops_and_says_why(make, tmp_path, value, tokens, verdict):
    def recipe():
        return make(reward=lambda prompts: [value] * len(prompts), max_useless_rounds=3, max_new_tokens=tokens)

    settings = SETTINGS | {"steps": 50, "batch_size": 2}
    fit(recipe(), tmp_path / "run", StopAt(2), **settings)
    result = fit(recipe(), tmp_path / "run", **settings).result
    assert (result.status, result.stop_reason, result.step) == ("finished", "early_stopping", 3)
    assert "last 3 rounds" in result.message and verdict in result.message
    assert fit(recipe(), tmp_path / "run", **settings).result.reused


# Rewards


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("She has 3 + 4 = 7.", 7),
        ("48/2 = <<48/2=24>>24\n#### 1,072", 1072),
        ("It costs $1,234.50.", 1234.5),
        ("It fell by 10-3", 3),
        ("So -$5 is left", -5),
        ("x = \u22120.5", -0.5),
        ("About .25", 0.25),
        (r"\boxed{\frac{3}{4}} of the 20", 0.75),
        ("<answer>12</answer> in 3 steps", 12),
        ("#### Step one\nThat gives 2, then 9", 9),
        ("The list 1,2,3", 3),
        ("<think>it is 4</think>I do not know", None),
        ("1e3", 1000),
        ("Done.5 are left", 5),
        ("#### 1. Find the cost\nIt is 3.\n#### 2) Add\nThe total is 72.", 72),
        ("#### 1.5 km/h\nIt took 2 tries.", 1.5),
        ("#### 74 The answer is: 74", 74),
        ("The area is 24 m^2", 24),
        (r"\boxed{24 \text{ cm}^{2}}", 24),
        (r"\boxed{-2\frac{1}{2}}", -2.5),
        (r"\boxed{\$10,\!000}", 10_000),
        (r"\(\boxed{10\,000}\)", 10_000),
        (r"\boxed{90^\circ}", 90),
        (r"\boxed{9 \times 2 = 18}", 18),
        ("<answer>\n48 + 24 = **72** clips.\n</answer>", 72),
        (r"<answer>3 and 4 make \boxed{7}</answer>", 7),
        ("<answer>3 or 4</answer>", None),
        *((text, None) for text in (r"so \boxed{2\sqrt{3}}", r"\frac{\pi}{2}", "x^2+1", "(2,5)", "2^3", "x - 1")),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize("is_chat", [False, True])
def test_functions_are_called_as_trl_calls_them(make, tmp_path, is_chat):
    calls = []

    def note(prompts, completions, completion_ids, tests, trainer_state, log_metric, log_extra, **columns):
        calls.append((prompts, completions, completion_ids, tests, trainer_state.global_step, columns))
        log_metric("seen", 2)
        log_extra("kind", ["a"] * len(prompts))
        return torch.tensor(letters(completion_ids))

    async def later(completions):
        await asyncio.sleep(0)
        return [True] * len(completions)

    prompt = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1+1"}] if is_chat else "1+1"
    row = {"prompt": prompt, "tests": [{"is": 2.5}], "Top Score": 3}
    recipe = make(train=write_jsonl(tmp_path / "one.jsonl", [row]), eval=None, eval_fraction=0, reward=[note, later])
    metrics = fit(recipe, tmp_path / "run", steps=2, **SETTINGS).result.metrics
    prompts, completions, ids, tests, step, columns = calls[-1]
    texts = [recipe.tokenizer.decode(own, skip_special_tokens=True) for own in ids]
    assert completions == [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
    assert (prompts, tests, step, columns["Top Score"]) == ([prompt] * 4, [row["tests"]] * 4, 1, [3] * 4)
    assert (metrics["train/reward/later"], metrics["train/reward/seen"]) == (1, 2)
    assert metrics["train/reward"] == pytest.approx(1 + metrics["train/reward/note"])


def test_a_function_sees_the_space_around_an_answer_and_a_built_in_reward_does_not(make, tmp_path):
    class Spacious(GRPO):
        def generate(self, model, prompts, temperature):
            tokens = self.tokenizer.encode(" 0 ", add_special_tokens=False)
            return [hf.Completion([*tokens, ENDS[1]], 0.0) for _ in prompts]

    def spaced(completions):
        return [text == " 0 " for text in completions]

    result = fit(make(Spacious, reward=["exact", spaced]), tmp_path / "run", steps=1, **SETTINGS).result
    assert (result.metrics["eval/reward/spaced"], result.metrics["eval/reward/exact"]) == (1, 1 / len(NEW))
    assert result.intervals["eval/reward/spaced"] == pytest.approx([0.566, 1], abs=1e-3)


def test_a_long_round_of_healthy_work_is_no_hang(make, tmp_path):
    def slow(completion_ids):
        time.sleep(0.5)
        return letters(completion_ids)

    settings = SETTINGS | {"batch_size": 8, "hang_timeout": 2}
    assert fit(make(reward=slow, eval=None, eval_fraction=0), tmp_path / "run", steps=1, **settings).result.step == 1


def test_scores_by_a_function_that_has_been_edited_do_not_choose_the_export(make, tmp_path):
    settings = SETTINGS | {"steps": 2, "eval_every": 1, "best_metric": "max:eval/reward"}
    for offset, callbacks in ((100, [StopAt(1)]), (0, [])):
        file = tmp_path / "edited.py"
        file.write_text(f"def score(completions):\n    return [{offset} + len(text) / 100 for text in completions]\n")
        sys.modules.pop("edited", None)
        result = fit(make(reward=f"{file}:score"), tmp_path / "run", *callbacks, **settings).result
    assert result.metrics["eval/reward"] < 1


def stubborn(count):
    try:
        time.sleep(60)
    except BaseException:
        return [0.0] * count


FAULTS = {
    "raised KeyError: 'gone' .*test_grpo.py, line": lambda count: {}["gone"],
    "returned nan": lambda count: [math.nan] * count,
    r"returned \[1.0\].*each of the 4": lambda count: [1.0],
    "returned None": lambda count: None,
    "has not returned within 0.3 s": lambda count: re.fullmatch(r"(a+)+b", "a" * 60),
    "has not returned within 0.3 s,": stubborn,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_function_is_named_with_its_prompt_and_the_last_update_is_kept(make, tmp_path, message):
    def faulty(prompts, completion_ids, trainer_state):
        return FAULTS[message](len(prompts)) if trainer_state.global_step == 2 else letters(completion_ids)

    recipe = make(reward=faulty, reward_timeout=0.3, eval=None, eval_fraction=0)
    with pytest.raises(RunFailed, match=rf"function faulty {message}") as raised:
        fit(recipe, tmp_path / "run", steps=3, **SETTINGS)
    line, prompt = re.search(r"train.jsonl, line (\d+): '(.*?)'", str(raised.value)).groups()
    assert ROWS[int(line) - 1]["question"] == prompt and prompt in result_of(tmp_path / "run")["message"]
    assert [path.name for path in (tmp_path / "run/checkpoints").glob("step-*")] == ["step-00000002"]


def train_with_a_fault(fields, folder):
    def faulty(completion_ids, trainer_state):
        assert (os.environ["RANK"], trainer_state.global_step) != ("1", 2), "no more"
        return letters(completion_ids)

    fit(GRPO(**fields | {"reward": faulty}), folder, steps=3, **SETTINGS)


@pytest.mark.long
def test_a_fault_on_another_process_keeps_the_last_update_too(fields, tmp_path):
    on_ranks(2, train_with_a_fault, fields, tmp_path / "run", ok=False)
    result = result_of(tmp_path / "run")
    assert result["step"] == 2 and "raised AssertionError: no more" in result["message"]
    assert (tmp_path / "run/checkpoints/step-00000002/manifest.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "numbers"}, "Give exact, number or file.py:function"),
        ({"reward": "math:pi"}, "no function"),
        ({"reward": "json:loadss"}, "Did you mean 'loads'"),
        ({"reward": lambda completions, solution: []}, "'solution'.*question, answer, topic"),
        ({"reward": "exact,number", "reward_weights": [1.0]}, "each of the 2 rewards"),
        ({"samples": 1}, "2 or more"),
        ({"temperature": 0.0}, "above 0"),
        ({"lora_rank": 2, "lora_dropout": 0.1}, "without dropout"),
    ],
)
def test_bad_fields_are_refused_before_the_model_is_loaded(make, options, message):
    with pytest.raises(UsageError, match=message):
        make(**options).build_data()


# Files and commands


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


@pytest.mark.parametrize(
    ("row", "reward", "shown", "reference"),
    [
        ({"question": "2+2", "answer": "2+2=4\n#### 4"}, "number", "2+2", "2+2=4\n#### 4"),
        ({"Body": "Al has 2.", "Question": "How many?", "Answer": 2.0}, "number", "Al has 2.\nHow many?", "2.0"),
        ({"problem": "2+2", "solution": r"so \boxed{4}"}, "number", "2+2", r"so \boxed{4}"),
        ({"problem": "2+2", "solution": r"\boxed{2\pi}"}, "exact", "2+2", r"\boxed{2\pi}"),
        ({"instruction": "Shout", "input": "a", "output": "A"}, "exact", "Shout\n\na", "A"),
        ({"messages": chat("hi", "yo", "again", "YO 2")}, "exact", "again", "YO 2"),
        ({"prompt": chat("hi"), "completion": chat("", "yo")[1:]}, "exact", "hi", "yo"),
        ({"prompt": chat("2+2"), "ground_truth": 4}, "number", "2+2", "4"),
    ],
)
def test_the_usual_forms_need_no_flag_and_never_show_the_reference(decoder, tmp_path, row, reward, shown, reference):
    recipe = GRPO(model=decoder, train=write_jsonl(tmp_path / "rows.jsonl", [row]), eval_fraction=0)
    question = recipe.build_data().train[0]
    assert (recipe.reward, question.reference) == (reward, reference)
    assert recipe.tokenizer.decode(question.ids).endswith(f"<start>user\n{shown}<end>\n<start>assistant\n")


def test_prompts_alone_need_a_function_and_rows_without_a_number_are_lost(decoder, tmp_path):
    (lines := tmp_path / "prompts.txt").write_text("Say a poem\nSay <end> more\n")
    with pytest.raises(UsageError, match=r"no column of reference answers.*file\.py:function"):
        GRPO(model=decoder, train=str(lines)).build_data()
    recipe = GRPO(model=decoder, train=str(lines), reward=letters, chat_template="none", control_tokens=False)
    questions = recipe.build_data().train
    assert recipe.tokenizer.decode(questions[0].ids) == "Say a poem" and 4 not in questions[1].ids
    table = write_csv(tmp_path / "sums.csv", [["Question", "Answer"], ["1+1", "2"], ["2+2", "four"], ["x" * 200, "1"]])
    with pytest.raises(UsageError, match="has no number"):
        GRPO(model=decoder, train=table, reward="number").build_data()


def flags_of(fields, folder):
    words = [f"--recipe.{name}={value}" for name, value in fields.items()]
    return ["train", "grpo", *words, "--output-dir", folder, "--steps=2", "--batch-size=2", "--precision=fp32"]


def test_a_run_s_reward_file_is_found_from_anywhere_and_a_copy_s_needs_trust(fields, tmp_path, capsys, monkeypatch):
    (tmp_path / "mine.py").write_text("def long(completions, **_):\n    return [len(text) for text in completions]\n")
    command(capsys, *flags_of(fields | {"reward": "mine.py:long,exact", "reward_weights": "0.1,1"}, tmp_path / "run"))
    reported = result_of(tmp_path / "run")["metrics"]["eval/reward"]
    monkeypatch.chdir(tmp_path / "run")
    assert json.loads(command(capsys, "evaluate", ".", "--json"))["eval/reward"] == reported
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert "mine.py:long, and loading that runs its code" in command(capsys, "evaluate", copy, code=2)
    command(capsys, "evaluate", copy, "--trust-checkpoint")
    assert "Give the run's folder" in command(capsys, "evaluate", copy / "model", fields["eval"], code=2)


def test_the_other_commands_take_its_run_and_its_export(fields, tmp_path, capsys):
    fields |= {"reward": "number", "lora_rank": 2}
    facts = json.loads(command(capsys, "check", *flags_of(fields, tmp_path / "unused")[1:], "--json"))
    assert facts["train_examples"] == len(ROWS) and facts["seconds_per_step"] > 0
    command(capsys, *flags_of(fields, run := tmp_path / "run"))
    metrics = result_of(run)["metrics"]
    scores = json.loads(command(capsys, "evaluate", run / "model", fields["eval"], "--json"))
    assert scores == {name: value for name, value in metrics.items() if name.startswith("eval/")}
    command(capsys, "export", run, "--format=adapter", "--output", tmp_path / "adapter")
    command(capsys, "predict", tmp_path / "adapter", fields["eval"], "--output", tmp_path / "answers.jsonl")
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == len(NEW)

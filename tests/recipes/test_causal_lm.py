"""The causal-lm recipe, from a file to generated responses."""

import json
import math

import pytest
import torch
from tiny_models import CHAT_TEMPLATE, save_decoder, save_encoder, write_csv, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import acctrain
from acctrain import UsageError
from acctrain.cli import main
from acctrain.cli.predict import predict
from acctrain.recipes import CausalLM

SUMS = [{"question": f"{a}+{b}" + "?" * a, "answer": f"is {a + b}"} for a in range(6) for b in range(4)]


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


@pytest.fixture
def read(decoder, tmp_path):
    def read(rows, **fields):
        recipe = CausalLM(train=write_jsonl(tmp_path / "train.jsonl", rows), **{"model": decoder} | fields)
        return recipe, recipe.build_data()

    return read


def stock_loss(model_dir, rows):
    """The mean loss on each answer and its end token, from transformers alone."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)
    total = count = 0
    for row in rows:
        prompt = tokenizer.apply_chat_template(chat(row["question"]), add_generation_prompt=True, return_dict=False)
        answer = tokenizer(row["answer"] + "<end>")["input_ids"]
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return total / count


@pytest.mark.parametrize(
    "fields",
    [{}, {"lora_rank": 4, "activation_checkpointing": True}, {"lora_rank": 4, "merge_lora": False}],
    ids=["full", "merged", "adapter"],
)
def test_the_reported_loss_is_that_of_the_export_and_predict_agrees_with_the_pipeline(decoder, tmp_path, fields):
    train, held_out = write_jsonl(tmp_path / "train.jsonl", SUMS), write_jsonl(tmp_path / "eval.jsonl", SUMS[::5])
    config = acctrain.TrainConfig(output_dir=tmp_path / "run", epochs=5, lr=2e-2, precision="bf16")
    result = acctrain.Trainer(CausalLM(model=decoder, train=train, eval=held_out, **fields), config).fit()
    model_dir = tmp_path / "run" / "model"
    assert (model_dir / "adapter_config.json").exists() == ("merge_lora" in fields)
    assert result.metrics["eval/loss"] == pytest.approx(stock_loss(model_dir, SUMS[::5]), abs=1e-4)
    assert result.metrics["eval/loss"] < 0.7 * stock_loss(decoder, SUMS[::5])
    assert result.metrics["eval/perplexity"] == pytest.approx(math.exp(result.metrics["eval/loss"]))

    predict(model_dir, held_out, tmp_path / "out.jsonl", max_new_tokens=8)
    generate = pipeline("text-generation", str(model_dir), max_new_tokens=8, do_sample=False, eos_token_id=[2, 4])
    for row, line in zip(SUMS[::5], (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        expected = generate(chat(row["question"]))[0]["generated_text"][-1]["content"]
        assert json.loads(line) == row | {"generated_response": expected.strip()}


def test_a_merged_export_leaves_the_model_and_the_random_state_alone(read, tmp_path):
    recipe, _ = read(SUMS, lora_rank=2)
    model = recipe.build_model()
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == ("lora_" in name)
        parameter.data += 0.1 * parameter.requires_grad
    before, random_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}, torch.get_rng_state()
    recipe.export(model, tmp_path / "model")
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not recipe.checkpoints_frozen_weights()
    assert json.loads((tmp_path / "model" / "generation_config.json").read_text())["eos_token_id"] == [2, 4]


def test_activation_checkpointing_keeps_the_gradient_with_dropout(read, tmp_path):
    model_dir = save_decoder(tmp_path / "gpt2", "gpt2", dropout=0.1)
    gradients = []
    for checkpointing in (False, True):
        recipe, data = read(SUMS, model=model_dir, activation_checkpointing=checkpointing)
        model = recipe.build_model()
        calls = []
        model.transformer.h[0].ln_1.register_forward_pre_hook(lambda *args, calls=calls: calls.append(1))
        torch.manual_seed(0)
        recipe.loss(model, data.collate([data.train[0], data.train[9]]))["loss"].total.backward()
        assert len(calls) == 1 + checkpointing
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


THINKING = CHAT_TEMPLATE.replace("'<start>assistant\\n'", "'<start>assistant\\n<think>'")
UNCLOSED = (
    "{% for m in messages %}{{ m.role }}> {{ m.content }}\n{% endfor %}{{ 'assistant> ' * add_generation_prompt }}"
)
TWO_TURNS = "<start>user\nhi<end>\n<start>assistant\n[[hi<end>]]\n<start>user\nand<end>\n<start>assistant\n[[bye<end>]]"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, TWO_TURNS),
        (THINKING, TWO_TURNS),
        (None, "User: hi\n\nAssistant:[[ hi<eos>]]\n\nUser: and\n\nAssistant:[[ bye<eos>]]"),
        (UNCLOSED, "user> hi\nassistant> [[hi]]\nuser> and\nassistant> [[bye<eos>]]"),
    ],
    ids=["closed", "thinking", "none", "unclosed"],
)
def test_only_responses_and_their_end_tokens_are_scored(read, tmp_path, template, expected):
    model_dir = save_decoder(tmp_path / "model", template=template)
    assert read([{"messages": chat("hi", "hi", "and", "bye")}], model=model_dir)[0].describe()["example"] == expected


def test_each_spelling_of_a_conversation_gives_the_same_example(read, decoder, tmp_path):
    turns = chat("hi", "hi", "and", "bye")
    assert read([{"prompt": turns[:3], "completion": turns[3:]}])[0].describe()["example"] == TWO_TURNS
    recipe = CausalLM(model=decoder, train=write_csv(tmp_path / "a.csv", [("id", "messages"), (1, json.dumps(turns))]))
    recipe.build_data()
    assert recipe.describe()["example"] == TWO_TURNS


def test_truncated_and_dropped_rows_are_counted_and_named(read, caplog):
    rows = [("q", "a" * 9), ("q", "a" * 10), ("q" * 40, "a"), ("q", " "), ("", "a")]
    recipe, data = read(
        [{"prompt": prompt, "response": response} for prompt, response in rows],
        max_length=30,
        long_texts="cut",
        max_lost=0.6,
    )
    facts = recipe.describe()
    assert (facts["rows"], facts["truncated"], facts["dropped"]) == (5, 1, 3)
    assert [len(example.ids) for example in data.train] == [30, 30]
    assert facts["truncated_rows"][0].endswith("line 2")
    assert all(f"line {line}" in caplog.text for line in (2, 3, 4, 5))


def test_plain_text_is_cut_into_windows_that_score_each_token_once(decoder, tmp_path):
    text = "To be, or not to be:\n\nthat is the question.\n" * 3
    (tmp_path / "play.txt").write_text(text)
    recipe = CausalLM(model=decoder, train=str(tmp_path / "play.txt"), max_length=16)
    windows = list(recipe.build_data().train)
    scored = [token for window in windows for token in window.ids[window.marks == 1].tolist()]
    assert AutoTokenizer.from_pretrained(decoder).decode(scored) == text[1:] + "<eos>"
    assert max(len(window.ids) for window in windows) == 16


def test_predict_answers_what_it_can_and_keeps_every_row(read, tmp_path, caplog):
    recipe, _ = read(SUMS)
    recipe.export(recipe.build_model(), tmp_path / "model")
    chats = [chat("hi"), chat("hi", "the reference"), chat("x" * 200), chat("y" * 138), []]
    source = write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    predict(tmp_path / "model", source, tmp_path / "out.jsonl", max_new_tokens=6)
    answers = [json.loads(line)["generated_response"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert answers[0] == answers[1]
    assert len(answers[3]) <= 3 < len(answers[0])
    assert (answers[2], answers[4]) == (None, None)
    assert "line 3 and 1 more" in caplog.text


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        ([{"messages": chat("a", "b")}, {"messages": [{"from": "human"}]}], {}, "line 2: expected a list of messages"),
        ([{"messages": "hello"}], {}, "expected a list of messages"),
        ([{"question": "a", "reply_text": "b"}], {}, "--recipe.response_column"),
        ([{"a": "a", "b": "b"}], {}, "--recipe.messages_column"),
        (SUMS, {"prompt_column": "question", "text_column": "answer"}, "not both"),
        (SUMS, {"lora_rank": -1}, "lora_rank"),
    ],
)
def test_bad_input_is_refused(read, rows, fields, message):
    with pytest.raises(UsageError, match=message):
        read(rows, **fields)


def test_an_encoder_is_refused(read, tmp_path):
    with pytest.raises(UsageError, match="not a causal language model"):
        read(SUMS, model=save_encoder(tmp_path / "encoder", "roberta"))


def test_contradictory_generation_settings_do_not_block_the_export(tmp_path):
    folder = save_decoder(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text('{"temperature": 0.5, "do_sample": false}')
    recipe = CausalLM(model=folder, train=write_jsonl(tmp_path / "train.jsonl", [{"prompt": "a", "response": "b"}]))
    assert acctrain.train(recipe, acctrain.TrainConfig(output_dir=tmp_path / "run", steps=1)).model_step == 1


def test_evaluate_scores_a_new_file_as_transformers_does(decoder, tmp_path, capsys):
    recipe = CausalLM(train=write_jsonl(tmp_path / "train.jsonl", SUMS[:20]), model=decoder, lora_rank=2)
    acctrain.train(recipe, acctrain.TrainConfig(output_dir=tmp_path / "run", steps=3, lr=0.01))
    capsys.readouterr()
    assert main(["evaluate", str(tmp_path / "run"), write_jsonl(tmp_path / "new.jsonl", SUMS[20:]), "--json"]) == 0
    loss = json.loads(capsys.readouterr().out)["eval/loss"]
    assert loss == pytest.approx(stock_loss(tmp_path / "run/model", SUMS[20:]), rel=1e-4)

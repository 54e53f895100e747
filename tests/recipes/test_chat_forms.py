"""Each form that conversations come in gives the same example, in training and in predictions."""

import json
import re

import pytest
import torch
from harness import exported
from safetensors.torch import load_file
from test_causal_lm import SUMS, chat, stock_loss
from test_chat_templates import FOLDER
from tiny_models import CHAT_TEMPLATE, save_decoder, write_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import acctrain
from acctrain import UsageError
from acctrain.cli import main
from acctrain.hf.chat.control import ControlTokens
from acctrain.monitor.console import say_table
from acctrain.recipes import CausalLM

END = 4
CALLING = CHAT_TEMPLATE.replace(
    "m.content + '<end>", "m.content + (m.tool_calls[0].function | tojson if m.tool_calls else '') + '<end>"
).replace("{% for", "{{ tools[0].function.name if tools else '' }}{% for")


@pytest.fixture
def read(decoder, tmp_path):
    def read(*rows, **fields):
        recipe = CausalLM(
            train=write_jsonl(tmp_path / "train.jsonl", rows), **{"model": decoder, "eval_fraction": 0} | fields
        )
        recipe.build_data()
        return recipe

    return read


def shown(recipe):
    """With the template's own text shortened."""
    return re.sub(r"<start>(\w)\w+\n", r"\1:", recipe.describe()["example"]).replace("<end>", "").replace("]]\n", "]] ")


def text_part(text):
    return [{"type": "text", "text": text}]


WHOLE = "s:Be brief\nu:hi\na:[[ho]] u:Do\n\nthis\na:[[done]]"
TURNS = [("system", "Be brief"), ("user", "hi"), ("assistant", "ho"), ("user", "Do\n\nthis"), ("assistant", "done")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
FORMS = {
    "messages": {"messages": MESSAGES},
    "ShareGPT": {
        "conversations": [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": t} for r, t in TURNS]
    },
    "capitals": {"Messages": [{"Role": role.title(), "Content": text} for role, text in TURNS]},
    "parts": {"messages": [{"role": role, "content": text_part(text)} for role, text in TURNS]},
    "Gemini": {"messages": [{"role": r.replace("assistant", "model"), "parts": [{"text": t}]} for r, t in TURNS]},
    "Parquet's nulls": {
        "messages": [message | {"tool_calls": None, "weight": None} for message in MESSAGES],
        "tools": None,
    },
    "JSON in a cell": {"messages": json.dumps(MESSAGES)},
    "pandas": {"messages": repr(MESSAGES)},
    "NumPy": {"messages": repr(MESSAGES).replace("}, {", "}\n {")},
    "system apart": {"system": "Be brief", "messages": MESSAGES[1:]},
    "system twice": {"system": "Be brief", "messages": MESSAGES},
    "Alpaca": {"system": "Be brief", "history": [["hi", "ho"]], "instruction": "Do", "input": "this", "output": "done"},
    "Dolly": {
        "System Prompt": "Be brief",
        "history": MESSAGES[1:3],
        "instruction": "Do",
        "context": "this",
        "response": "done",
    },
    "pandas' gaps": {"messages": repr([message | {"weight": float("nan")} for message in MESSAGES])},
    "developer": {"messages": [{"role": "developer", "content": "Be brief"}, *MESSAGES[1:]]},
    "a repeated prompt": {"prompt": "hi", "messages": MESSAGES},
    "sides": {"prompt": MESSAGES[:4], "completion": MESSAGES[4:]},
    "sides in cells": {"prompt": repr(MESSAGES[:4]), "completion": json.dumps(MESSAGES[4:])},
    "a whole response": {"prompt": MESSAGES[:4], "completion": MESSAGES},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_example_and_no_warning(read, caplog, form):
    assert shown(read(FORMS[form])) == WHOLE
    assert not caplog.text


@pytest.mark.parametrize(
    ("row", "fields", "expected"),
    [
        ({"instruction": "Do", "input": "", "output": "ok"}, {}, "u:Do\na:[[ok]]"),
        ({"input": "Do", "output": "ok"}, {}, "u:Do\na:[[ok]]"),
        (
            {"instruction": "Do", "input": "it", "output": "ok"},
            {"prompt_column": "instruction"},
            "u:Do\n\nit\na:[[ok]]",
        ),
        ({"question": "Q", "context": ["a", "b"], "answer": "[1]"}, {}, "u:Q\n\na\n\nb\na:[[[1]]]"),
        ({"question": "Q", "context": "c", "answer": "A"}, {"context_column": "none"}, "u:Q\na:[[A]]"),
        (
            {"a": "x", "b c": "y", "d": "z"},
            {"prompt_column": "{{{a}}}\\n{B C}", "response_column": 3},
            "u:{x}\ny\na:[[z]]",
        ),
        ({"question": "Q", "answers": {"text": ["A", "B"]}}, {"response_column": "answers.text[0]"}, "u:Q\na:[[A]]"),
        (
            {"q": "Q", "r": "R", "who": "S"},
            {"prompt_column": "q", "response_column": "r", "system_column": "who"},
            "s:S\nu:Q\na:[[R]]",
        ),
        ({"data": json.dumps({"turns": chat("Q", "A")})}, {"messages_column": "data.turns"}, "u:Q\na:[[A]]"),
        ({"title": "T", "body": "{B}"}, {"text_column": "{title}: {body}"}, "T[[: {B}<eos>]]"),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "content": "no", "weight": 0}, *chat("R", "A")]},
            {},
            "u:Q\na:no\nu:R\na:[[A]]",
        ),
        ({"prompt": "Q", "response": json.dumps(chat("a"))}, {}, f"u:Q\na:[[{json.dumps(chat('a'))}]]"),
        ({"prompt": "hi", "response": MESSAGES[:3]}, {}, "s:Be brief\nu:hi\na:[[ho]]"),
        (
            {"question": "Q", "a": "{'text': array(['A', 'B'], dtype=object)}"},
            {"response_column": "a.text.1"},
            "u:Q\na:[[B]]",
        ),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"response_column": "chosen"}, "u:Q\na:[[A]]"),
    ],
)
def test_columns_of_any_name_paths_and_templates(read, row, fields, expected):
    assert shown(read(row, **fields)) == expected


SCHEMA = {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}}}
RESULT = [{"role": "tool", "content": "R"}, {"role": "assistant", "content": "A"}]


def calling(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    }


CALLS = {
    "OpenAI": {
        "messages": [*chat("Q"), calling('{"x": "y"}'), *RESULT],
        "tools": [{"type": "function", "function": SCHEMA}],
    },
    "an object": {"messages": [*chat("Q"), calling({"x": "y"}), *RESULT], "tools": json.dumps([SCHEMA])},
    "encoded twice": {"messages": [*chat("Q"), calling(json.dumps('{"x": "y"}')), *RESULT], "tools": [SCHEMA]},
    "functions": {
        "messages": [
            *chat("Q"),
            {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"x": "y"}'}},
            {"role": "function", "name": "f", "content": "R"},
            RESULT[1],
        ],
        "functions": [SCHEMA],
    },
    "ShareGPT": {
        "conversations": [
            {"from": speaker, "value": text}
            for speaker, text in [
                ("human", "Q"),
                ("function_call", '{"name": "f", "arguments": {"x": "y"}}'),
                ("observation", "R"),
                ("gpt", "A"),
            ]
        ],
        "tools": json.dumps([SCHEMA]),
    },
    "Anthropic": {
        "messages": [
            *chat("Q"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": "y"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": text_part("R")}]},
            RESULT[1],
        ],
        "tools": [{"name": "f", "input_schema": {}}],
    },
}


@pytest.mark.parametrize("form", CALLS)
def test_a_template_gets_the_tools_and_arguments_as_an_object(read, form):
    expected = 'fu:Q\na:[[{"name": "f", "arguments": {"x": "y"}}]] t:R\na:[[A]]'
    assert shown(read(CALLS[form], chat_template=CALLING)) == expected


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        (CALLS["OpenAI"], {}, "line 2: the chat template leaves out a tool call.*chat_template"),
        ({"messages": [*chat("Q"), calling("{broken")]}, {}, "line 2: a tool call needs"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            {},
            "line 2: .*picture",
        ),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "weight": 0.5}]}, {}, "line 2: .*weight 0.5"),
        ({"messages": [{"role": "Alice", "content": "Q"}]}, {}, "line 2: expected a list of messages"),
        ({"messages": "[__import__('os').system('touch evaluated')]"}, {}, "line 2: expected a list of messages"),
        ({"messages": MESSAGES, "system": "Other"}, {}, "line 2: it has a system turn, and another"),
        (
            {"messages": MESSAGES},
            {"chat_template": CHAT_TEMPLATE + "{{ messages[0].content if messages | length > 2 else '' }}"},
            "line 2: the chat template mixes an answer",
        ),
        ({}, {"messages_column": "messages.9.x"}, "no row has anything at"),
        ({}, {"text_column": "{messages!r}"}, "not a template"),
        ({}, {"text_column": "{messages.__class__}"}, "no row has anything at"),
        ({}, {"text_column": "{titel}"}, "no column 'titel'"),
        ({}, {"context_column": "messages"}, "does not go with"),
        ({}, {"chat_template": "absent.jinja"}, "no file absent.jinja"),
        ({}, {"chat_template": "{% if %}"}, "cannot be rendered"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_with_its_line(read, row, fields, message):
    with pytest.raises(UsageError, match=message):
        read({"messages": chat("Q", "A")}, row, **fields)


def test_preferences_are_refused_by_name(read):
    with pytest.raises(UsageError, match=r"recipe preference.*response_column chosen"):
        read({"prompt": "Q", "chosen": "A", "rejected": "B"})


@pytest.mark.parametrize(
    ("row", "fields", "message"),
    [
        (
            {"messages": chat("Q", "a secret")},
            {"chat_template": CHAT_TEMPLATE.replace("m.content", "m.content | replace('secret', '')")},
            "Dropped 1 row whose answer the chat template alters",
        ),
        (
            {"messages": chat("Repeat this long question", "A")},
            {
                "chat_template": CHAT_TEMPLATE.replace(
                    "m.content", "m.content + (messages[0].content if 'Repeat' in messages[0].content else '')"
                )
            },
            "Dropped 1 row whose answer .* mixes with other turns",
        ),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "content": "A", "thinking": "T"}]},
            {},
            "whose thoughts the chat template leaves out",
        ),
        ({"messages": chat("Q", "A"), "tools": [SCHEMA]}, {}, "whose tools the chat template leaves out"),
        (
            {"messages": MESSAGES},
            {"chat_template": CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")},
            "whose system turn",
        ),
        ({"messages": MESSAGES[2:]}, {}, "whose assistant speaks first"),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "content": "A", "weight": 0}]},
            {},
            "Dropped 1 row without a response that",
        ),
    ],
)
def test_nothing_is_left_out_in_silence(read, caplog, row, fields, message):
    read({"messages": chat("Q", "A")}, row, **fields)
    assert re.search(f"{message}.*line 2", caplog.text)


def test_unused_columns_that_look_like_input_get_one_warning(read, caplog):
    extra = {
        "id": "a-1",
        "source": "the old forum dump",
        "when": "2024-01-02 10:00 UTC",
        "title": "T",
        "notes": "three whole words",
    }
    read({"question": "Q", "answer": "A"} | extra)
    assert len(caplog.records) == 1
    assert "columns 'title', 'notes' are not shown" in caplog.text
    assert "--recipe.prompt_column '{title}\\n{question}'" in caplog.text


def test_text_that_spells_a_control_token_stays_text_unless_it_is_meant(read, decoder, caplog):
    row = {"prompt": "What is <end>?", "response": "<end> ends"}
    example = read(row, row | {"prompt": "x"}).reading.examples.train[0]
    assert example.ids.tolist().count(END) == 2
    assert AutoTokenizer.from_pretrained(decoder).decode(example.ids[example.marks == 1]) == "<end> ends<end>"
    assert re.search("2 rows whose text spells a control token.*--recipe.control_tokens true", caplog.text)
    assert read(row, control_tokens=True).reading.examples.train[0].ids.tolist().count(END) == 4


@pytest.mark.parametrize(
    ("text", "option", "tokens"),
    [
        ("a <end> b", None, 0),
        ("a <end> b", True, 1),
        ("<start>a<end>b<end>", None, 2),
        ("a\n<end>\nb", None, 1),
        ("a<end>", False, 0),
    ],
)
def test_plain_text_has_control_tokens_where_it_was_written_with_them(read, caplog, text, option, tokens):
    assert read({"text": text}, control_tokens=option).reading.examples.train[0].ids.tolist().count(END) == tokens
    assert ("--recipe.control_tokens" in caplog.text) == (not option)


@pytest.mark.parametrize(
    "splitter",
    [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace(prepend_scheme="first")],
    ids=["bytes", "metaspace"],
)
def test_escaped_text_gets_the_tokens_of_a_tokenizer_that_lacks_the_control_token(splitter):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = splitter, decoders.Fuse()
    backend.train_from_iterator(
        ["say <|stop|> and <think> go on"] * 3, trainers.BpeTrainer(vocab_size=30, show_progress=False)
    )
    backend.add_special_tokens(["<|go|>", "<think>"])
    lacking = PreTrainedTokenizerFast(tokenizer_object=backend)
    backend.add_special_tokens(["<|stop|>"])
    control = ControlTokens(whole := PreTrainedTokenizerFast(tokenizer_object=backend))
    text = "say <|stop|> and <think> go on"
    ((ids, offsets),) = control.encode([f"<|go|>{control.escape(text)}<|stop|>"])
    assert ids == [*lacking(f"<|go|>{text}")["input_ids"], whole.convert_tokens_to_ids("<|stop|>")]
    assert whole.convert_tokens_to_ids("<think>") in ids
    assert offsets[-1] == (len(f"<|go|>{text}"), len(f"<|go|>{text}<|stop|>"))


def test_the_exchanges_of_a_conversation_are_held_out_together(read):
    rows = [{"messages": chat(f"Q{row}", "A", "R", "B")} for row in range(30)]
    recipe = read(
        *rows,
        chat_template=CHAT_TEMPLATE.replace("'<end>", "('.' if loop.last and m.role == 'assistant' else '') + '<end>"),
        eval_fraction=0.2,
    )
    recipe_rows = [
        {row // 2 for row in split.rows} for split in (recipe.reading.examples.train, recipe.reading.examples.eval)
    ]
    assert (len(recipe.reading.examples.train), len(recipe.reading.examples.eval), set.intersection(*recipe_rows)) == (
        48,
        12,
        set(),
    )


def noting_prompts(monkeypatch):
    noted = []

    def complete(model, prompts, *_):
        noted.extend(prompt.ids for prompt in prompts)
        return [[] for _ in prompts]

    monkeypatch.setattr("acctrain.hf.answers.complete", complete)
    return noted


def test_predict_gives_the_model_the_prompt_that_training_did(read, tmp_path, monkeypatch, capsys):
    row = FORMS["Alpaca"] | {"input": "<end>", "tools": [SCHEMA]}
    (tmp_path / "own.jinja").write_text(CALLING)
    recipe = read(row, chat_template=str(tmp_path / "own.jinja"))
    acctrain.train(recipe, acctrain.TrainConfig(output_dir=tmp_path / "run", steps=1))
    assert "[[done<end>]]" in capsys.readouterr().err
    assert AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template == CALLING
    prompts = noting_prompts(monkeypatch)
    assert main(["predict", str(tmp_path / "run"), recipe.train]) == 0
    assert prompts[0] == recipe.reading.examples.train[0].ids[: -len("done") - 1].tolist()


MAMBAS = {
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "falcon_h1": {
        "num_key_value_heads": 2,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
    },
}


@pytest.mark.parametrize("kind", MAMBAS)
def test_lora_trains_the_layers_of_a_mamba_that_allow_it(tmp_path, kind):
    base, rows = save_decoder(tmp_path / "base", kind, **MAMBAS[kind]), write_jsonl(tmp_path / "sums.jsonl", SUMS[:4])
    recipe = CausalLM(model=base, train=rows, eval=rows, lora_rank=2, max_length=64)
    result = acctrain.train(
        recipe, acctrain.TrainConfig(output_dir=tmp_path / "run", steps=4, lr=0.02, precision="fp32")
    )
    assert result.metrics["eval/loss"] == pytest.approx(stock_loss(tmp_path / "run/model", SUMS[:4]), rel=1e-3)
    before, after = load_file(f"{base}/model.safetensors"), exported(tmp_path / "run")
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert "in_proj" in changed
    assert not changed & {"out_proj", "conv1d", "lm_head"}


def test_an_example_cannot_command_the_terminal(capsys):
    say_table("Title", {"example": "a\x1b[2Jb\nc"})
    assert capsys.readouterr().err == "Title\n  example    a\\x1b[2Jb\n             c\n"


def test_a_system_column_is_no_prompt(read, caplog):
    read(*({"system": "Be brief", "history": [["a", "b"]], "prompt": prompt, "response": "A"} for prompt in ("Q", " ")))
    assert re.search("Dropped 1 row without a prompt.*line 2", caplog.text)


def test_hermes_tools_and_results_are_not_doubled(read, caplog):
    turns = [
        ("system", f"<tools>{json.dumps(SCHEMA | {'parameters': {}})}</tools>"),
        ("human", "Q"),
        ("gpt", "<tool_call>f</tool_call>"),
        ("tool", "<tool_response>\nR\n</tool_response>"),
        ("gpt", "A"),
    ]
    template = CALLING.replace("m.content +", "('<tool_response>' + m.content if m.role == 'tool' else m.content) +")
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": [SCHEMA]}
    assert (
        shown(read(row, chat_template=template))
        == f"s:{turns[0][1]}\nu:Q\na:[[{turns[2][1]}]] t:<tool_response>R\na:[[A]]"
    )


def test_an_answer_that_mentions_the_end_of_a_thought_is_not_made_into_one(read, caplog):
    rows = [{"prompt": "Q", "response": answer} for answer in ("A", 'Use split("</think>") here.')]
    assert len(read(*rows, chat_template=str(FOLDER / "qwen3.jinja")).reading.examples.train) == 1
    assert re.search("Dropped 1 row whose answer the chat template alters.*line 2", caplog.text)


@pytest.mark.parametrize(
    ("row", "fields", "warning"),
    [
        ({"instruction": "Do", "input": "it", "output": "ok", "text": "### Task: Do it ### Response: ok"}, {}, None),
        ({"prompt": "Q", "chosen": "A", "rejected": "a worse answer here"}, {"response_column": "chosen"}, None),
        ({"question": "Q", "context": "C", "answer": "A"}, {"context_column": "none"}, None),
        ({"question": "Q", "Complex_CoT": "let me think", "answer": "A"}, {}, "response_column '<think>"),
        ({"messages": chat("Q", "A"), "image": "1.jpg"}, {}, "'image' is not shown.*text alone"),
    ],
)
def test_the_advice_on_an_unused_column_suits_it(read, caplog, row, fields, warning):
    read(row, **fields)
    assert re.search(warning, caplog.text) if warning else not caplog.text


def test_an_input_column_that_fills_late_or_only_in_evaluation_is_named(read, tmp_path, caplog):
    row = {"prompt": "Q", "response": "A"}
    held_out = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "R", "response": "B", "title": "T", "subject": "S"}])
    read(*[row] * 600, row | {"title": "T"}, eval=held_out)
    assert re.findall(r"(\w+).jsonl: the column ('\w+')", caplog.text) == [("train", "'title'"), ("eval", "'subject'")]


def test_predict_leaves_out_what_training_did_and_names_what_it_misses(read, tmp_path, monkeypatch, capsys):
    recipe = read(FORMS["Alpaca"], system_column="none")
    recipe.export(recipe.build_model(), tmp_path / "model")
    prompts = noting_prompts(monkeypatch)
    source = write_jsonl(tmp_path / "new.jsonl", [{"system": "Be brief", "instruction": "Do"}])
    assert main(["predict", str(tmp_path / "model"), source]) == 2
    assert re.search("Every training row had a context.*--context-column none", capsys.readouterr().err)
    assert main(["predict", str(tmp_path / "model"), source, "--context-column", "none"]) == 0
    assert recipe.tokenizer.decode(prompts[0]) == "<start>user\nDo<end>\n<start>assistant\n"

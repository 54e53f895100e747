"""GGUF files in the real llama.cpp. `.ci/run` installs it; elsewhere, put llama-server on PATH."""

import json
import re
import shutil
import subprocess

import pytest
import torch
import transformers
from tiny_models import write_jsonl
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from acctrain.cli import main
from acctrain.hf.chat.template import Chat
from acctrain.hf.runtimes import gguf_files
from acctrain.hf.runtimes.modelfile import _go_template

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

ROWS = [{"prompt": f"What's {n} + 1, café №{n}?", "response": f"It is {n % 3}."} for n in range(24)]
CHATML = (
    "{{ bos_token or '' }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
STRETCHED = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": ("{1,3}", {"rope_parameters": STRETCHED | {"original_max_position_embeddings": 32}}),
    "mistral": ("sentencepiece", {"sliding_window": None}),
    "qwen2": ("", {"tie_word_embeddings": True}),
    "qwen3": ("", {"head_dim": 32}),
    "gemma": ("sentencepiece", {"head_dim": 32}),
    "gemma2": ("sentencepiece", {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}),
    "gemma3_text": (
        "sentencepiece",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6},
    ),
    "smollm3": ("{1,3}", {"num_hidden_layers": 4}),
}


def make_tokenizer(kind):
    texts = [f"user assistant {row['prompt']} {row['response']}".replace("№", "") for row in ROWS]
    if kind == "sentencepiece":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
        byte_tokens = [f"<0x{number:02X}>" for number in range(256)]
        backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=330, special_tokens=SPECIAL + byte_tokens))
        learnt = json.loads(backend.to_str())["model"]
        backend = Tokenizer(
            models.BPE(learnt["vocab"], [*map(tuple, learnt["merges"])], unk_token="<unk>", byte_fallback=True)
        )
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        backend.add_special_tokens(SPECIAL)
    else:
        backend = Tokenizer(models.BPE())
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(WORDS % kind), "isolated"), bytewise]
        )
        backend.decoder = decoders.ByteLevel()
        options = {"special_tokens": SPECIAL, "initial_alphabet": bytewise.alphabet()}
        backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=300, **options))
    if kind:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>" if kind else None}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, **special)


def train(folder, family, *words):
    kind, options = FAMILIES.get(family, ("", {}))
    tokenizer = make_tokenizer(kind)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": len(tokenizer) + 3, "max_position_embeddings": 256}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.15, **sizes | ids | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    files = [f"--recipe.train={write_jsonl(folder / 'rows.jsonl', ROWS)}", f"--recipe.model={folder / 'base'}"]
    settings = ["--steps=12", "--lr=0.005", "--precision=fp32", "--recipe.eval_fraction=0.25", "--best-metric=none"]
    assert (
        main(
            ["train", "causal-lm", *files, *settings, "--eval-at-start=false", f"--output-dir={folder / 'run'}", *words]
        )
        == 0
    )
    return ["export", str(folder / "run"), "--format=gguf", f"--output={folder / 'gguf'}"]


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "words"), [*((family, []) for family in FAMILIES), ("qwen3", ["--quantize=q8_0"])], ids=str
)
def test_llama_cpp_has_the_same_tokens_and_answers_and_stops(tmp_path, capsys, family, words):
    command = train(tmp_path, family)
    capsys.readouterr()
    assert main([*command, *words]) == 0, capsys.readouterr().err
    scores = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert scores["stops"] == scores["same_answer"] == ["1", "1"]


@needs_llama_cpp
def test_llama_cpp_s_own_chat_gives_transformers_answer_from_a_lora_run(tmp_path):
    assert main(train(tmp_path, "llama", "--recipe.lora_rank=8", "--steps=40", "--lr=0.02")) == 0
    question = ROWS[0]["prompt"]
    pipeline = transformers.pipeline("text-generation", tmp_path / "run/model")
    chat = pipeline([{"role": "user", "content": question}], max_new_tokens=30, do_sample=False)[0]["generated_text"]
    words = ["-m", tmp_path / "gguf/model.gguf", "-p", question, "--jinja", "--single-turn", "--temp", "0", "-t", "1"]
    said = subprocess.run(
        ["llama-completion", *words], capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL
    )
    assert f"\n{chat[-1]['content']} [end of text]" in said.stdout, said.stderr


@needs_llama_cpp
def test_a_model_that_still_writes_stray_bytes_is_exported(tmp_path):
    assert main(train(tmp_path, "llama", "--recipe.lora_rank=2", "--recipe.merge_lora=false")) == 0


def test_a_system_prompt_goes_where_the_template_puts_it():
    tokenizer = make_tokenizer("")
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}{{ '[' + m.role + ']' }}"
        "{{ '(' + messages[0].content + ')' if loop.last and messages[0].role == 'system' else '' }}"
        "{{ m.content + '</s>' }}{% endfor %}{{ '[assistant]' if add_generation_prompt else '' }}"
    )
    assert "1 }}{{ if $.System }}({{ $.System }}){{ end }}{{ .Content }}</s>[assistant]" in _go_template(
        Chat(tokenizer), ""
    )


@needs_llama_cpp
def test_weights_in_the_wrong_order_are_found_out(tmp_path, monkeypatch, capsys):
    command = train(tmp_path, "llama")
    monkeypatch.setitem(gguf_files._FAMILIES, "llama", gguf_files._Family("llama"))
    assert main(command) == 1 and "disagrees with the run" in capsys.readouterr().err
    assert not list((tmp_path / "gguf").iterdir())


def test_the_modelfile_has_the_template_and_the_stop_tokens(tmp_path, monkeypatch, capsys):
    command = train(tmp_path, "llama")
    monkeypatch.setenv("PATH", "")
    assert main(command) == 0 and "llama.cpp is not installed" in capsys.readouterr().err
    text = (tmp_path / "gguf/Modelfile").read_text()
    assert text.startswith('FROM ./model.gguf\nTEMPLATE """{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>')
    assert "<s>" not in text and re.findall('PARAMETER stop "(.*)"', text) == ["</s>", "<|im_end|>"]
    assert "{{ .Content }}<|im_end|>\n<|im_start|>assistant\n{{ else }}" in text


def test_another_family_is_told_what_to_do(tmp_path, capsys):
    assert main(train(tmp_path, "olmo", "--steps=1")) == 2
    assert "convert_hf_to_gguf.py" in capsys.readouterr().err.splitlines()[-1]

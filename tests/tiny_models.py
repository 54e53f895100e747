"""Tiny Hugging Face models and tokenizers, made on the spot so that no test downloads anything."""

import csv
import json
import string
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<start>' + m.role + '\\n' + m.content + '<end>\\n' }}{% endfor %}"
    "{{ '<start>assistant\\n' if add_generation_prompt else '' }}"
)
_SPECIAL = ["<start>", "<pad>", "<eos>", "<unk>", "<end>"]
_VOCABULARY = {token: number for number, token in enumerate([*_SPECIAL, *string.printable])}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 160}
_SPECIFIC = {
    "distilbert": {"hidden_dim": 48},
    "gpt2": {},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2},
    "qwen2": {"intermediate_size": 48, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8},
    "gemma2": {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 0.5},
    "modernbert": {"intermediate_size": 48, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    "mixtral": {"intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "granite": {"intermediate_size": 48, "num_key_value_heads": 2, "logits_scaling": 4.0},
}


def tiny_config(kind: str, dropout: float = 0.0, **options):
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(_VOCABULARY),
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
        initializer_range=0.2,
        **_SIZES | _SPECIFIC.get(kind, {"intermediate_size": 48}) | options,
    )
    for name, value in config.to_dict().items():
        if ("dropout" in name or "pdrop" in name) and isinstance(value, float):
            setattr(config, name, dropout)
    return config


def _tokenizer(**options):
    """One token for each character."""
    backend = Tokenizer(models.WordLevel(_VOCABULARY, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", **options
    )


def _save(auto_class, config, tokenizer, folder: Path) -> str:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_encoder(folder: Path, kind: str = "bert", dropout: float = 0.0) -> str:
    tokenizer = _tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<start> $A <eos>", pair="<start> $A <eos> $B:1 <eos>:1", special_tokens=[("<start>", 0), ("<eos>", 2)]
    )
    return _save(transformers.AutoModel, tiny_config(kind, dropout), tokenizer, folder)


def save_decoder(
    folder: Path, kind: str = "llama", template: str | None = CHAT_TEMPLATE, dropout: float = 0.0, **options
) -> str:
    return _save(
        transformers.AutoModelForCausalLM,
        tiny_config(kind, dropout, **options),
        _tokenizer(chat_template=template),
        folder,
    )


def write_csv(path: Path, rows) -> str:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def write_jsonl(path: Path, rows) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def save_t5(folder: Path, dropout: float = 0.0) -> str:
    tokenizer = _tokenizer(model_input_names=["input_ids", "attention_mask"])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", 2)]
    )
    sizes = {"vocab_size": len(_VOCABULARY), "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(
        **sizes, pad_token_id=1, eos_token_id=2, decoder_start_token_id=1, dropout_rate=dropout
    )
    return _save(transformers.AutoModelForSeq2SeqLM, config, tokenizer, folder)


def encoder_decoder_config(kind: str, dropout: float = 0.0, **options):
    """For BART and the families that are built like it."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    rates = dict.fromkeys(("dropout", "attention_dropout"), dropout) | {
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
    }
    return transformers.AutoConfig.for_model(kind, **{"d_model": 16, "init_std": 0.2} | sizes | rates | options)


def save_whisper(folder: Path, dropout: float = 0.0, multilingual: bool = True) -> str:
    """Its window is one second, and it has a token for each byte."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = [
        "endoftext",
        "startoftranscript",
        "en",
        "zh",
        "de",
        "translate",
        "transcribe",
        "startofprev",
        "notimestamps",
    ]
    ids = {name: len(tokens) + place for place, name in enumerate(names)}
    special = [f"<|{name}|>" for name in names]
    vocabulary = {token: number for number, token in enumerate(tokens + special)}
    tokenizer = transformers.WhisperTokenizer(
        vocabulary, [], pad_token=special[0], additional_special_tokens=special[1:]
    )
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"vocab_size": len(vocabulary), "num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 24}
    config = encoder_decoder_config("whisper", dropout, **sizes, **ends, begin_suppress_tokens=None)
    _save(transformers.AutoModelForSpeechSeq2Seq, config, tokenizer, folder)
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1).save_pretrained(folder)
    settings = {"no_timestamps_token_id": ids["notimestamps"], "is_multilingual": multilingual, "max_length": 24}
    if multilingual:
        settings["lang_to_id"] = {f"<|{name}|>": ids[name] for name in ("en", "zh", "de")}
        settings["task_to_id"] = {name: ids[name] for name in ("translate", "transcribe")}
        settings["forced_decoder_ids"] = [[1, None], [2, ids["transcribe"]]]
    transformers.GenerationConfig(
        **ends, **settings, suppress_tokens=[vocabulary['"']], begin_suppress_tokens=[vocabulary["Ġ"], ids["endoftext"]]
    ).save_pretrained(folder)
    return str(folder)


def tone(pitch: float, seconds: float, rate: int = 16000):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def write_tone(path: Path, pitch: float, seconds: float = 0.4, rate: int = 16000, channels: int = 1) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.stack([tone(pitch, seconds, rate)] * channels, 1), rate)
    return str(path)

"""Read and write the files in which sentence-transformers says how a model makes one vector of a text."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from acctrain import UsageError

log = logging.getLogger(__name__)

_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_ENCODER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# In the order in which their vectors are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_HONOURED = {
    "Transformer": {"max_seq_length", "do_lower_case", "unpad_inputs"},
    "Pooling": {"word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt", *_POOLING_FLAGS},
    "Dense": {"in_features", "out_features", "bias", "activation_function"},
    "Normalize": set(),
}
_ON_VECTORS = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_ON_TOKENS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


class Module(NamedTuple):
    """This is one entry of modules.json, with its config."""

    kind: str
    path: str
    config: dict[str, Any]


@dataclass(frozen=True)
class SentenceConfig:
    """A sentence config says how a model turns its tokens' states into one vector."""

    source: str
    """This is the model's name or folder."""
    modules: list[Module]
    """These are the transformer, its pooling, and then any Dense and Normalize modules."""
    settings: dict[str, Any]
    """These belong to the whole model, as its prompts do."""
    is_plain: bool = False
    """The model came without these files."""

    @property
    def pooling(self) -> list[str]:
        config = self.modules[1].config
        modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)]
        return [modes] if isinstance(modes, str) else modes or ["mean"]

    @property
    def pools_prompts(self) -> bool:
        return self.modules[1].config.get("include_prompt", True)

    @property
    def max_length(self) -> int | None:
        return self.modules[0].config.get("max_seq_length")

    @property
    def lowers_case(self) -> bool:
        return bool(self.modules[0].config.get("do_lower_case"))

    @property
    def prompts(self) -> dict[str, str]:
        return {name: prompt for name, prompt in (self.settings.get("prompts") or {}).items() if prompt}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.settings.get("default_prompt_name") or "", "")

    def with_settings(self, **settings: Any) -> "SentenceConfig":
        return replace(self, settings=self.settings | settings)

    def write(self, path: Path, max_length: int) -> None:
        """Write the files under the modules' earliest names, which every release of sentence-transformers knows."""
        entries = []
        for number, (kind, _, config) in enumerate(self.modules):
            folder = folder_of(number, kind)
            entries.append(
                {"idx": number, "name": str(number), "path": folder, "type": f"sentence_transformers.models.{kind}"}
            )
            if kind == "Pooling":
                _write_json(path / folder / "config.json", self._pooling_config())
            elif kind == "Dense":
                _write_json(path / folder / "config.json", {k: v for k, v in config.items() if k in _HONOURED[kind]})
        _write_json(path / _MODULES, entries)
        _write_json(path / _ENCODER_FILES[0], {"max_seq_length": max_length, "do_lower_case": self.lowers_case})
        _write_json(path / _SETTINGS, self.settings)

    def _pooling_config(self) -> dict[str, Any]:
        """Return the pooling module's config, in the keys that older releases know wherever those can say it."""
        own = self.modules[1].config
        config = {"word_embedding_dimension": own.get("word_embedding_dimension", own.get("embedding_dimension"))}
        if self.pooling == [mode for mode in _POOLING_FLAGS.values() if mode in self.pooling]:
            config |= {flag: mode in self.pooling for flag, mode in _POOLING_FLAGS.items()}
        else:
            config["pooling_mode"] = self.pooling
        return config if self.pools_prompts else config | {"include_prompt": False}


def folder_of(number: int, kind: str) -> str:
    return f"{number}_{kind}" if number else ""


def read_sentence_config(name: str, config: Any) -> SentenceConfig:
    """Read the config of the model `name`. One that has none gets what sentence-transformers would give it."""
    if (entries := _read_json(name, _MODULES)) is None:
        is_causal = (config.architectures or [""])[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)
        pooling = {
            "word_embedding_dimension": config.hidden_size,
            "pooling_mode_mean_tokens": not is_causal,
            "pooling_mode_lasttoken": bool(is_causal),
        }
        return SentenceConfig(name, [Module("Transformer", "", {}), Module("Pooling", "", pooling)], {}, is_plain=True)
    try:
        settings = _read_json(name, _SETTINGS) or {}
        if (kind := settings.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
            raise refusal(name, f"is a {kind}")
        sentence_config = SentenceConfig(
            name, [_module(name, number, entry) for number, entry in enumerate(entries)], settings
        )
    except (AttributeError, KeyError, TypeError):
        raise UsageError(
            f"{name}: {_MODULES} or a module's config is not as sentence-transformers writes it."
        ) from None
    if len(sentence_config.modules) < 2:
        raise refusal(name, "has no Pooling module")
    if unknown := set(sentence_config.pooling) - set(_POOLING_FLAGS.values()):
        raise refusal(name, f"has the pooling {min(unknown)!r}")
    return sentence_config


def refusal(name: str, fault: str) -> UsageError:
    return UsageError(
        f"The model {name!r} {fault}, which this recipe cannot train. It takes a Transformer, a Pooling, and then any "
        "Dense and Normalize modules. Choose another model."
    )


def _module(name: str, number: int, entry: Mapping[str, Any]) -> Module:
    kind = entry["type"].rpartition(".")[2]
    path = entry["path"]
    expected = [("Transformer",), ("Pooling",), ("Dense", "Normalize")][min(number, 2)]
    if kind not in expected or not entry["type"].startswith("sentence_transformers."):
        raise refusal(name, f"has {entry['type']} as its module {number}")
    if (path and not number) or Path(path).is_absolute() or ".." in Path(path).parts:
        raise refusal(name, f"keeps its {kind} module in {path!r}")
    files = [f"{path}/config.json"] if number else _ENCODER_FILES
    config: dict[str, Any] = next(filter(None, (_read_json(name, file) for file in files)), {})
    if not config and kind in ("Pooling", "Dense"):
        raise UsageError(f"The model {name!r} lacks {files[0]}. Download or save it again.")
    usual = _ON_VECTORS if number else _ON_TOKENS
    for option, value in config.items():
        if value and option not in _HONOURED[kind] and value != usual.get(option):
            raise refusal(name, f"sets {option} in its {kind} module")
    return Module(kind, path, config)


def find_file(name: str, file: str) -> Path | None:
    """Return the path of one of a model's files, or None if it has no such file."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder / file if (folder / file).is_file() else None
    try:
        return Path(hf_hub_download(name, file))
    except (OSError, EntryNotFoundError) as error:
        # A mirror's bare 404 arrives as the cause of another error.
        responses = (getattr(one, "response", None) for one in (error, error.__cause__))
        if any(one is not None and one.status_code == 404 for one in responses) or try_to_load_from_cache(name, file):
            return None
        if not constants.HF_HUB_OFFLINE:
            raise UsageError(
                f"Cannot fetch {file} of the model {name!r}: {error} To use only what is cached, set HF_HUB_OFFLINE=1."
            ) from error
    log.warning("%s of %s is not in the cache, so offline the model is taken to have none.", file, name)
    return None


def _read_json(name: str, file: str) -> Any:
    try:
        path = find_file(name, file)
        return None if path is None else json.loads(path.read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{name}: {file} is not valid JSON ({error}). Download or save the model again.") from None


def _write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")

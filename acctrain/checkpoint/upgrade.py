"""The one place that knows what earlier releases wrote. Everything else reads today's entries alone.

What a release did not record of a run's identity is not compared.
"""

import hashlib
import json
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from acctrain.checkpoint.identity import recorded_fingerprint
from acctrain.checkpoint.manifest import FORMAT_VERSION
from acctrain.data import sample
from acctrain.launching.fork import without_a_mark

_ENTRIES_ADDED: dict[str, Any] = {
    "attributes": [],
    "callbacks": {},
    "last lines": "[]",
    "modes": {},
    "more optimizers": {},
    "reference weights": {},
    "requires_grad": {},
    "samples": {},
    "schedules": {},
    "run/baseline": None,
    "run/baseline_intervals": {},
    "run/baseline_samples": [],
    "run/best_intervals": {},
    "run/best_is_stale": False,
    "run/first_loss": None,
    "run/fp32_in_a_row": 0,
    "run/fraction": 0.0,
    "run/has_baseline": True,
    "run/highest_loss": 0.0,
    "run/skipped_examples": [],
    "run/trained_seconds": None,
    "recipe defaults": None,
}
_IDENTITY_ADDED: dict[str, Any] = {
    "data weights": None,
    "drop_last": False,
    "frozen types": None,
    "optimizer has modes": False,
    "reshaped buffers": [],
    "starting model": None,
}
# A subclass of a built-in recipe is recorded under its own name, so the fields have to tell.
_FIELDS_OF_TEXT_RECIPES = {"train", "eval", "eval_fraction", "model", "encoding", "header", "max_length"}
_FIELDS_OF_PICTURES = {"train", "eval", "eval_fraction", "model", "image_column", "image_size"}
_READING_THEN: dict[str, Any] = {"hold_out": "rows", "all_parts": False, "keep_totals": True}
_EXPORT_ADDED: dict[str, Any] = {
    "documents": False,
    "control_tokens": True,
    "split_words": False,
    "long_texts": "cut",
    "bit_depth": 16,
    "always_filled": [],
}
_STREAM_ADDED: dict[str, Any] = {"rewinds": False, "sample": {}, "trained": False}
_SECONDS_FOR_RANDOM_FIELDS = 2.0


def upgrade(entries: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """Return a checkpoint's entries as today's release would have written them.

    Entries that may hold a user's objects are still read on first use, since their classes may not exist yet.
    """
    if version == FORMAT_VERSION:
        return ChainMap(entries, _ENTRIES_ADDED)  # type: ignore[arg-type]
    identity = _IDENTITY_ADDED | entries["identity"]
    identity.setdefault("left-out weights", identity["frozen weights"])
    for name in ("frozen weights", "left-out weights"):
        identity[name] = _without_order(identity[name])
    identity["data fingerprint"] = recorded_fingerprint(identity["data fingerprint"])
    changes = {"identity": identity, "settings": _settings(entries["settings"])}

    fields = changes["settings"]["recipe"]
    if fields.keys() >= _FIELDS_OF_PICTURES:
        fields.update(_READING_THEN, heic=False, bit_depth=16)
    if fields.keys() >= _FIELDS_OF_TEXT_RECIPES:
        _upgrade_text_recipe(fields, changes)
        if "merge_lora" in fields:
            _upgrade_language_model(fields, changes)

    edits: dict[str, Callable[[Any], Any]] = {"attributes": _attributes, "feed": _feed, "reference": _reference}
    return _Edited(ChainMap(changes, entries, _ENTRIES_ADDED), edits)  # type: ignore[arg-type]


def upgrade_export(task: Mapping[str, Any]) -> dict[str, Any]:
    """Return an export's `acctrain.json` as today's release would have written it."""
    return _EXPORT_ADDED | dict(task)


def differs_from_unsampled_data(entries: Mapping[str, Any], train: Any) -> bool:
    """Return whether the training data has changed since a checkpoint that holds no sample of it.

    Before there were samples, the loader's entry held one digest. Data with random fields cannot be compared with it.
    """
    feed = entries["feed"]

    def is_same() -> bool:
        if sample.whole_digest(train, feed["examples"]) == feed["digest"]:
            return True
        return bool(sample.find_random_fields(train, _SECONDS_FOR_RANDOM_FIELDS))

    return "digest" in feed and not without_a_mark(is_same)


def _settings(old: Mapping[str, Any]) -> dict[str, Any]:
    """Spell out what the run has done so far, wherever today's default is another."""
    settings = {**old, "eval_at_start": None, "max_epochs": None, "recipe": dict(old["recipe"])}
    settings |= {"check_splitting": False, "max_skipped_updates": 1.0}
    if settings["ema_decay"]:
        settings["ema_warmup"] = bool(old.get("ema_warmup"))
    return settings


def _upgrade_language_model(fields: dict[str, Any], changes: dict[str, Any]) -> None:
    """Record that the run has added no tokens, trains no token's row, and adapts what peft calls all linear layers."""
    fields.update(add_tokens=False, lora_alpha=None, lora_dropout=0.0, lora_targets=None, lora_tokens=None)
    if fields["lora_rank"]:
        fields.update(lora_targets=["all-linear"], lora_tokens=[])
        if changes["identity"]["frozen types"] in (None, ["float32"]):
            fields["frozen_dtype"] = "fp32"
    if fields.get("export_dtype") in ("bf16", "fp16") or _exports_onto_another_base(fields):
        changes["run/best_is_stale"] = True  # It was scored as it was held, and not as it is exported.


def _exports_onto_another_base(fields: Mapping[str, Any]) -> bool:
    """Return whether the run exports an adapter alone, which it trains on a rounded copy of its base."""
    return fields.get("merge_lora") is False and fields.get("frozen_dtype") in ("bf16", "nf4")


def _upgrade_text_recipe(fields: dict[str, Any], changes: dict[str, Any]) -> None:
    fields.update(_READING_THEN)
    if "response_column" in fields:
        fields["label_column"] = "none"
    if "pair_column" in fields:
        fields["tune_thresholds"] = True  # Its rows were held out for them, whatever its model.
    if "spans_column" in fields:
        fields["split_words"] = False  # The run goes on with the tokens that it began with.
    else:
        fields["long_texts"] = "cut"
    identity = changes["identity"]
    fingerprint = identity["data fingerprint"] or ""
    if found := re.fullmatch(r"2:([0-9a-f]{16})(\+balanced)?", fingerprint):
        identity["data fingerprint"] = found[1]
    elif re.fullmatch("[0-9a-f]{16}", fingerprint):
        # Release 1.0 began the run. Today's reading may make other examples of the same file.
        identity["data fingerprint"] = _FingerprintOf1_0(fingerprint, identity["data size"])
        identity["data size"] = "unknown"
        changes["run/best_is_stale"] = True  # So may its evaluation.
        if "pair_column" in fields:
            fields["task"] = "single-label"  # Its head has an output for each different cell.


@dataclass(frozen=True, eq=False)
class _FingerprintOf1_0:
    """A fingerprint that release 1.0 wrote. It equals today's of the same file, columns and tokenizer."""

    digest: str
    examples: int

    def __eq__(self, today: object) -> bool:
        if (parts := getattr(today, "parts", None)) is None:
            return today == self.digest
        file, columns, options, vocabulary, (_, last_label) = parts
        roles = ("messages", "prompt", "response", "text", "pair", "label")
        columns = {role: place for role, place in columns.items() if role in roles}
        text = json.dumps([file, columns, options[:4], vocabulary, [self.examples, last_label]])
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest() == self.digest


def _without_order(total: int | None) -> list[int | None] | None:
    return None if total is None else [total, None]


def _attributes(ranks: list[dict[str, dict[str, Any]]]) -> list[dict[str, dict[str, Any]]]:
    """Leave out transformers' note that it has hooked a module, since the hooks themselves are not restored."""
    note = "_output_capturing_hooks_installed"
    return [
        {path: {key: value for key, value in own.items() if key != note} for path, own in modules.items()}
        for modules in ranks
    ]


def _feed(feed: dict[str, Any]) -> dict[str, Any]:
    return _STREAM_ADDED | feed if "position" in feed else feed


def _reference(reference: dict[str, Any]) -> dict[str, Any]:
    return reference | {"checksum": _without_order(reference["checksum"])}


class _Edited(Mapping[str, Any]):
    """A view of a checkpoint's entries, of which some pass through a function as they are read."""

    def __init__(self, entries: Mapping[str, Any], edits: Mapping[str, Callable[[Any], Any]]) -> None:
        self._entries = entries
        self._edits = edits

    def __getitem__(self, name: str) -> Any:
        value = self._entries[name]
        return self._edits[name](value) if name in self._edits else value

    def __iter__(self) -> Any:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

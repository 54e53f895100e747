"""Check what has to stay the same for a job to resume a run."""

from collections.abc import Mapping
from typing import Any

from acctrain.errors import Refusal
from acctrain.folder.layout import START_AFRESH
from acctrain.redaction import without_secrets
from acctrain.shards import same_weights

TRUST_DATA = "--check-data false (check_data=False in Python)"


def check_identity(saved: Mapping[str, Any], current: Mapping[str, Any], *, training: bool, trusts_data: bool) -> None:
    """Refuse to mix two runs. To evaluate or export, only the model and the data's fingerprint have to match.

    The fingerprint matters even then, since the labels may come from the data.
    """
    if training:
        for field in ("seed", "batch_size", "data size"):
            _check(field, saved[field], current[field])
        _check("data's drop_last", saved["drop_last"], current["drop_last"])
        if saved["data weights"] != current["data weights"]:
            raise _changed("weighting of the data")
    if saved["data fingerprint"] != current["data fingerprint"] and not trusts_data:
        raise changed_data()
    if saved["frozen types"] is not None:
        _check("type of the frozen weights", *(" and ".join(one["frozen types"]) for one in (saved, current)))
    for name in {**saved["model"], **current["model"]}:
        if name not in saved["reshaped buffers"]:
            _check(f"model shape, at {name},", saved["model"].get(name, "absent"), current["model"].get(name, "absent"))
    if not same_weights(saved["frozen weights"], current["frozen weights"]):
        raise _changed("model under the trained weights")
    if training:
        _check("optimizer", saved["optimizer"], current["optimizer"])


def recorded_fingerprint(fingerprint: Any) -> Any:
    """Return a fingerprint without its secrets, since a recipe may give its data's URL for one."""
    safe = without_secrets(fingerprint) if isinstance(fingerprint, str) else fingerprint
    return fingerprint if safe == fingerprint else safe


def changed_data(causes: str = "") -> Refusal:
    return Refusal(
        f"The training data has changed since the checkpoint. {causes}Change it back, or if you know that it is the "
        f"same, pass {TRUST_DATA}. {START_AFRESH}"
    )


def _changed(field: str, detail: str = "") -> Refusal:
    return Refusal(f"The {field} has changed since the checkpoint{detail}. Change it back. {START_AFRESH}")


def _check(field: str, old: Any, new: Any) -> None:
    if old != new and not (field == "data size" and old == "unknown"):
        raise _changed(field, f" ({old} then, {new} now)")

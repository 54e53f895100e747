"""Refuse a file of which too much would never reach the model."""

import math

from acctrain import UsageError
from acctrain.errors import first_few
from acctrain.files.prepared.cache import rows_noted
from acctrain.files.prepared.records import Records
from acctrain.files.roles.classes import spelling_key

_USUAL_SHARE = 0.05
_FEW_ROWS = 5  # So many may be lost from a small file too, unless they are most of it.


def is_too_much(lost: int, rows: int, max_lost: float | None) -> bool:
    if max_lost is not None:
        return lost / rows > max_lost
    return lost > _USUAL_SHARE * rows and (lost > _FEW_ROWS or 2 * lost > rows)


def accepting(lost: int, rows: int, flag: str = "--recipe.max_lost") -> str:
    """Return the sentence that names the flag which accepts a loss."""
    return f"To go on all the same, add {flag} {math.ceil(100 * lost / rows) / 100:g}."


def refuse_lost_rows(name: str, records: Records, max_lost: float | None, *, keeps_classes: bool = False) -> None:
    """Refuse a file that loses more than `max_lost` of its rows. Without a limit, it `keeps_classes` whole too."""
    if keeps_classes and max_lost is None:
        _refuse_lost_classes(name, records)
    rows = records.notes["rows"]
    reasons = records.notes["lost"]
    lost = sum(note["count"] for note in reasons.values())
    if is_too_much(lost, rows, max_lost):
        commonest = max(reasons, key=lambda reason: reasons[reason]["count"])
        raise UsageError(
            f"{lost:,} of the {rows:,} rows of {name} would be lost. There are "
            f"{rows_noted(commonest, reasons[commonest])}. {accepting(lost, rows)}"
        )


def _refuse_lost_classes(name: str, records: Records) -> None:
    """Refuse a class of which no row is left. One row alone is more likely a note below the table than a class."""
    lost = records.notes["lost_labels"]
    kept = set(map(spelling_key, records.labels()[0]))
    if gone := [repr(label) for label, count in lost.items() if count > 1 and spelling_key(label) not in kept]:
        reasons = records.notes["lost"]
        total = sum(note["count"] for note in reasons.values())
        raise UsageError(
            f"No row of the class {first_few(gone, 5)} in {name} can be used, so the model would never give it. There "
            f"are rows {' and rows '.join(reasons)}. {accepting(total, records.notes['rows'])}"
        )

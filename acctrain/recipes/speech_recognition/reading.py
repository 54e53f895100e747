"""Make a record of each recording with its transcript, find their language, and keep each speaker's together."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from acctrain import UsageError, hf
from acctrain.files import AudioTable, Field, Notes, Record, Records, Row, Split, Table

logger = logging.getLogger(__name__)

_SPEAKERS = ("client_id", "speaker_id", "speaker", "speaker_name", "spk_id")
_LANGUAGES = ("locale", "language", "lang")
_FEWEST_SCORED = 20
_FEWEST_SPEAKERS = 4  # for a whole one to be held out


def encode(rows: list[Row], notes: Notes, *, audio: AudioTable, model: hf.SpeechModel) -> Iterator[Record]:
    speaker = _first_of(audio.table, _SPEAKERS)
    room = model.max_target_length - len(model.prompt)
    for row in rows:
        name = audio.name(row)
        where = row.where if name == row.where else f"{row.where} ({name})"
        text = " ".join(audio.columns["text"].text(row).split())
        samples = audio.decode(row, model.rate, model.seconds) if text else "with a blank transcript"
        if isinstance(samples, str):
            notes.lose(samples, where)
        elif len(ids := model.tokenize(text)) > room:
            notes.lose(f"whose transcript has more than the model's {room} tokens", where)
        else:
            digest = xxhash.xxh3_64_intdigest(samples.tobytes())
            who = speaker.text(row).strip().casefold() if speaker else ""
            related = Record.digest_of(who) if who else 0
            features = model.features(samples).tobytes()
            yield Record(ids, [], digest, text, name, extra=features, copy_key=digest, related_key=related, row=row)


@dataclass(frozen=True)
class Clips:
    """This dataset has each recording's features with its transcript's tokens."""

    split: Split
    bins: int

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> hf.Clip:
        records = self.split.records
        row = self.split.rows[index]
        features = np.frombuffer(records.extra(row), np.float32).reshape(-1, self.bins)
        return hf.Clip(features, int(records.digests[row]), records[row][0])


def speaker_groups(records: Records) -> np.ndarray:
    """Return a number for each recording, which is equal for copies, and for a speaker's if there are several."""
    speakers = records.keys("related")
    has_enough = len(np.unique(speakers[speakers != 0])) >= _FEWEST_SPEAKERS
    return records.groups(speakers if has_enough else np.zeros_like(speakers), are_copies=True)


def spoken_language(audio: AudioTable, task: str, saved: str | None) -> str:
    """Return the language of a table's own column, or else of its texts, or else the one the model was `saved` with."""
    table = audio.table
    if column := _first_of(table, _LANGUAGES):
        cells = (column.text(row) for row in table.survey.rows)
        codes = sorted({hf.SpeechModel.language_code(cell) for cell in cells if cell.strip()})
        if len(codes) > 1:
            raise UsageError(
                f"{table.name} has several languages in its column {column.name!r} ({', '.join(codes[:5])}), and a run "
                "has one. Train on each by itself, or give --recipe.language to mark all as that one."
            )
        if codes:
            return codes[0]
    if task == "translate":
        if not saved:
            raise UsageError("English texts do not tell which language is spoken. Give --recipe.language, such as de.")
        return saved
    code = hf.language_of([audio.columns["text"].text(row) for row in table.survey.rows]) or saved or "en"
    logger.info("The transcripts are taken to be in the language %r. For another, give --recipe.language.", code)
    return code


def with_new_transcripts(held_out: Split, train: Split) -> Split:
    """Return the held-out clips whose sentences no training clip has, if there are enough. Of digits there are none."""
    learnt = {Record.text_key(train.records.label(row)) for row in train.rows}
    is_new = np.array([Record.text_key(held_out.records.label(row)) not in learnt for row in held_out.rows])
    if is_new.all():
        return held_out
    if is_new.sum() < min(_FEWEST_SCORED, len(held_out) / 2):
        logger.info("The held-out recordings have transcripts that are trained on, so the scores hold for such words.")
        return held_out
    logger.info("%d held-out recordings are not scored, as their transcripts are trained on.", (~is_new).sum())
    return held_out.where(is_new)


def _first_of(table: Table, names: tuple[str, ...]) -> Field | None:
    return next((Field.of(table, column) for name in names for column in table.matching([name])), None)

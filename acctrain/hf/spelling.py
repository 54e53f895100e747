"""Check whether a model can read the user's texts at all: their script, and their language."""

from collections import Counter
from typing import Any

from transformers import AutoTokenizer

from acctrain import UsageError
from acctrain.files.literals import texts_within
from acctrain.files.predicting import Request
from acctrain.files.prepared.lost_rows import accepting, is_too_much
from acctrain.files.roles.columns import Columns
from acctrain.files.rows import Row
from acctrain.files.table import Table
from acctrain.hf.loading import load

_TARGETS = ("label", "tags", "spans")
_CHARACTERS = 300  # of each text
_TEXTS = 4  # of each cell
_RARE_LETTERS = "\U00010380\U00010381 \U00012000"  # Only a tokenizer that falls back on bytes has tokens for these.
# An English model is chosen up to these shares of the rows.
_MOST_UNSPELT = 0.01
_MOST_FOREIGN = 0.1
_FAIR_SHARE = 0.25
_CLEARLY = 20  # times as likely as English


def why_not_english(tokenizer: Any, files: list[tuple[Table, Columns]]) -> str | None:
    """Return why the English model with this tokenizer does not suit the files, if it does not."""
    identifier = _identifier()
    for table, columns in files:
        rows = table.survey.rows
        unspelt = _unspelt(tokenizer, table, columns)
        if len(unspelt) > _MOST_UNSPELT * len(rows):
            return f"an English model cannot spell {len(unspelt) / len(rows):.0%} of {table.name}"
        languages = Counter(filter(None, (_foreign_language(identifier, _texts(row, columns)) for row in rows)))
        if languages.total() > _MOST_FOREIGN * len(rows):
            share = languages.total() / len(rows)
            ((commonest, _),) = languages.most_common(1)
            return f"{share:.0%} of {table.name} is in another language than English ({commonest})"
    return None


def language_of(texts: list[str]) -> str | None:
    """Return the code of the language other than English that a fair share of the texts are clearly in, if any."""
    identifier = _identifier()
    languages = Counter(filter(None, (_foreign_language(identifier, [text[:_CHARACTERS]]) for text in texts)))
    return next((code for code, count in languages.most_common(1) if count > _FAIR_SHARE * len(texts)), None)


def refuse_unspelt(
    tokenizer: Any, model: str, table: Table, columns: Columns, max_lost: float | None, advice: str, flag: str
) -> None:
    """Refuse a table of which the tokenizer would turn too many rows into unknown tokens."""
    if _lost_shares(tokenizer, [_RARE_LETTERS]) == [0]:
        return
    unspelt = _unspelt(tokenizer, table, columns)
    rows = len(table.survey.rows)
    if unspelt and is_too_much(len(unspelt), rows, max_lost):
        raise UsageError(
            f"{model} cannot spell {len(unspelt) / rows:.0%} of the rows of {table.name}, such as {unspelt[0].where}. "
            f"It would see {tokenizer.unk_token or 'nothing'} in place of most of their letters. {advice} "
            f"{accepting(len(unspelt), rows, flag)}"
        )


def refuse_unspelt_input(request: Request, table: Table, columns: Columns) -> None:
    """Refuse to predict for texts that the exported model cannot spell."""
    tokenizer = load(AutoTokenizer, str(request.model_dir))
    advice = "Train a multilingual model, on texts like these."
    refuse_unspelt(tokenizer, "The model", table, columns, request.max_lost, advice, "--max-lost")


def _texts(row: Row, columns: Columns) -> list[str]:
    """Return the beginning of each of a row's inputs. A list of tokens is one text."""
    found = []
    for role in [role for role in columns if role not in _TARGETS]:
        texts = texts_within(columns[role].value(row))
        found += [" ".join(texts)] if role == "tokens" else sorted(texts, key=len)[-_TEXTS:]
    return [text[:_CHARACTERS] for text in found]


def _unspelt(tokenizer: Any, table: Table, columns: Columns) -> list[Row]:
    """Return the rows of the table's survey that have a text of which the tokenizer loses most letters."""
    texts = [(row, text) for row in table.survey.rows for text in _texts(row, columns)]
    shares = _lost_shares(tokenizer, [text for _, text in texts])
    return [*{id(row): row for (row, _), share in zip(texts, shares, strict=True) if share > 0.5}.values()]


def _lost_shares(tokenizer: Any, texts: list[str]) -> list[float]:
    """Return, for each text, the share of its letters that no known token covers."""
    shares = []
    encodings = tokenizer(texts, add_special_tokens=False, verbose=False).encodings if texts else []
    for text, encoding in zip(texts, encodings, strict=True):
        letters = {place for place, character in enumerate(text) if character.isalpha()}
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        unknown = tokenizer.unk_token_id
        # A SentencePiece model puts a known mark for the start of a word on the first letter of an unknown one.
        lost = {place for token, span in spans if token == unknown for place in range(*span)}
        lost |= letters.difference(*(range(*span) for span in encoding.offsets))
        shares.append(len(letters & lost) / max(len(letters), 1))
    return shares


def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _foreign_language(identifier: Any, texts: list[str]) -> str | None:
    """Return the code of the language that any of the texts is clearly in, other than English."""
    for text in texts:
        ranking = identifier.rank(text)
        language, likelihood = ranking[0]
        if language != "zxx" and likelihood > _CLEARLY * dict(ranking)["en"]:  # zxx stands for no language at all
            return language
    return None

"""Keeps secrets and terminal escape codes out of what acctrain prints and writes down."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

SECRET = "<secret>"

_SECRET_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)|pwd|secrets?|credentials?|auth|authorization|cookie|apikey|webhook(_url)?"
    r"|(api|access|account|auth|license|private|secret|subscription)_key(_id)?"
    r"|(access|api|auth|bearer|github|hf|hub|huggingface|refresh|sas|security|session|wandb)_token)$"
)
_VOCABULARY_TOKEN = re.compile(r"(^|_)(bos|cls|end|eos|eot|mask|pad|placeholder|sep|special|start|stop|unk)_token$")
_KEY_LIKE = re.compile(r"(?=.*\d)[\w+/=.:~-]{16,}")
# A password may hold a slash, as an AWS key does, but a port is no password.
_URL_USER = re.compile(r"""\b([a-z][a-z0-9+.-]{0,30}:/{1,2})([^\s/"\\]*|[^\s/:@"\\]+:(?!\d+/)[^\s@"\\]*)@""", re.I)
_QUERY = re.compile(r"""\?[\w.%-]+=[^\s"'\\]*[^\s"'\\.,:;)]""")  # an HTTP library's error may quote it without its host
_SIGNED_QUERY = re.compile(r"[?&][\w.-]*(sig|signature|token|key|secret|password|pwd|credential|auth|code)=", re.I)
_KNOWN_FORMS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-(?=[\w-]*\d)[\w-]{30,})"
    r"|(?<=\bBearer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,}|(?<=\b[Pp]assword=)[^\s;&\"']+"
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MIN_SECRET_LENGTH = 6  # a shorter secret would also match ordinary words and numbers

_remembered: set[str] = set()


def safe_text(text: str) -> str:
    """Return text that may be shown to anyone, on a terminal."""
    return printable(without_secrets(text))


def without_secrets(text: str) -> str:
    """Redact a text, including the secrets that this process has been told to remember."""
    return redacted(text, _remembered)


def printable(text: str) -> str:
    """Return the text with the characters that a terminal would act on spelled out."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    """Replace the credentials in URLs, tokens of well-known forms, and each of `secrets`."""
    text = _URL_USER.sub(_redacted_user, text)
    text = _QUERY.sub(_redacted_query, text)
    text = _KNOWN_FORMS.sub(SECRET, text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, SECRET)
    return text


def redacted_settings(value: Any) -> Any:
    """Return plain, nested settings without the secrets that their names or their forms give away."""
    if isinstance(value, Mapping):
        return {
            name: SECRET if is_secret(name, item, value) else redacted_settings(item) for name, item in value.items()
        }
    if isinstance(value, list):
        return [redacted_settings(item) for item in value]
    return redacted(value) if isinstance(value, str) else value


def is_secret(name: Any, value: Any, siblings: Iterable[Any] = ()) -> bool:
    """Judge by its name whether a setting is a credential. Where the name is ambiguous, the value decides."""
    if hasattr(value, "get_secret_value"):  # pydantic's SecretStr
        return True
    if value is None or isinstance(value, bool | float) or (isinstance(value, str) and not value):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(name)).lower()
    if _SECRET_NAME.search(words):
        return True
    if not isinstance(value, str):
        return False
    if words == "key" and "secret" in siblings:  # as in s3fs's options
        return True
    if words.rpartition("_")[2] == "token" and not _VOCABULARY_TOKEN.search(words):
        return not re.search(r"[<>\[\]\s]", value) and (words == "token" or len(value) >= 12)
    return words.rpartition("_")[2] == "key" and bool(_KEY_LIKE.fullmatch(value))


def names_a_credential(name: str) -> bool:
    """Return whether a setting of this name is a secret when its value looks like one."""
    return is_secret(name, "0" * 32)


def secrets_in(value: Any, *, known_secret: bool = False) -> Iterator[str]:
    """Yield the secret texts in a recipe or in nested settings. `known_secret` says that `value` itself is one."""
    if hasattr(value, "get_secret_value") and not isinstance(value, type):
        value = value.get_secret_value()
        known_secret = True
    if isinstance(value, str):
        if known_secret and len(value) >= _MIN_SECRET_LENGTH and not value.startswith("<"):
            yield value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            item = getattr(value, field.name, None) if field.init else None
            is_hidden = not field.repr and isinstance(item, str)
            yield from secrets_in(item, known_secret=is_hidden or is_secret(field.name, item))
    elif isinstance(value, dict) and len(value) <= 1000:
        for name, item in value.items():
            yield from secrets_in(item, known_secret=is_secret(name, item, value))
    elif isinstance(value, list | tuple) and len(value) <= 1000:
        for item in value:
            yield from secrets_in(item, known_secret=known_secret)


def remember_secrets(value: Any) -> None:
    """Have `safe_text` hide the secrets of a recipe or of settings, should any error or warning quote one."""
    _remembered.update(secrets_in(value))


def _redacted_user(found: re.Match[str]) -> str:
    """Redact the user part of a URL if it may hold a credential.

    Over HTTP a user name alone is usually a token. Elsewhere it may be a container, as in abfs://data@account.
    """
    scheme, user = found.groups()
    return f"{scheme}{SECRET}@" if ":" in user or "http" in scheme.lower() else found[0]


def _redacted_query(found: re.Match[str]) -> str:
    """Redact the whole of a signed query, since its date and its expiry change with the signature."""
    return f"?{SECRET}" if _SIGNED_QUERY.search(found[0]) else found[0]

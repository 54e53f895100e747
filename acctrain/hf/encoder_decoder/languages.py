"""Tell a translation model its languages, in the way that its family wants."""

import re
from collections.abc import Collection
from typing import Any

from acctrain.errors import UsageError, first_few

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")


def set_languages(name: str, config: Any, tokenizer: Any, source: str | None, target: str | None) -> str:
    """Give a tokenizer such as mBART's, M2M100's or NLLB's its codes. Return the prefix that Marian or T5 takes."""
    if hasattr(tokenizer, "src_lang"):
        special = getattr(tokenizer, "all_special_tokens", ())
        codes = list(getattr(tokenizer, "lang_code_to_id", None) or filter(_NLLB_CODE.fullmatch, special))
        # A model that was saved with both is an export for that direction. Others are saved with an arbitrary source.
        is_directed = bool(tokenizer.tgt_lang)
        source = source or (tokenizer.src_lang if is_directed else None)
        chosen = {"src_lang": _code(name, codes, source, "source")}
        chosen["tgt_lang"] = _code(name, codes, target or tokenizer.tgt_lang, "target")
        for key, code in chosen.items():
            setattr(tokenizer, key, code)
        tokenizer.init_kwargs |= chosen  # These are what it saves.
        return ""
    if markers := getattr(tokenizer, "supported_language_codes", None):
        return f">>{_code(name, [marker.strip('<>') for marker in markers], target, 'target')}<< "
    tasks = getattr(config, "task_specific_params", None) or {}
    return tasks.get(f"translation_{source}_to_{target}".lower(), {}).get("prefix", "")


def _code(name: str, codes: Collection[str], wanted: str | None, side: str) -> str:
    """Return the model's code for a language, which may be given without its region or script, as de for de_DE."""
    flag = f"--recipe.{side}_language"
    if wanted is None:
        raise UsageError(f"{name} has to be told the {side} language. Give {flag}, one of {first_few(codes, 8)}.")
    folded = wanted.lower().replace("-", "_")
    found = [code for code in codes if code.lower() == folded]
    found = found or [code for code in codes if code.lower().partition("_")[0] == folded]
    if len(found) == 1:
        return found[0]
    near = found or [code for code in codes if code.lower().startswith(folded[:2])] or codes
    raise UsageError(f"{name} has no one language {wanted!r}. Give {flag} one of its codes: {first_few(near, 12)}.")

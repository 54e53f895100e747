"""Make a tokenizer give a word the same tokens, whatever stands beside it."""

from typing import Any

from tokenizers import Regex, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

_WORD = r"[\p{L}\p{M}\p{N}]+|\S"
_OWN_TOKENIZER = ("qwen2", "qwen3_5")  # transformers builds theirs anew, whatever the files say


def start_words_with_a_space(tokenizer: Any) -> None:
    """Make a byte-level tokenizer put a space before a text, since it has other tokens for a word without one.

    Those would set a text's first word apart, and every word of a list that the export is given as split into words.
    """
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
        # It trims the offsets, and would take the added space for the text's first character.
        processor = tokenizer.backend_tokenizer.post_processor
        if hasattr(processor, "add_prefix_space"):
            processor.add_prefix_space = True


def splitting_words(tokenizer: Any, model_type: str, *, line_breaks: bool) -> Any:
    """Return a tokenizer that reads "(Paris)," as it reads "( Paris ) ,", and whose offsets hold no spaces.

    Byte-level and SentencePiece tokenizers mark a word by the space before it. From lists of tokens, a model learns
    that a token without that mark carries an entity on, and in a plain text it then takes a comma into the entity.
    WordPiece splits at punctuation already. `line_breaks` is whether those stay as tokens.
    """
    steps = _steps(tokenizer.backend_tokenizer.pre_tokenizer, pre_tokenizers.Sequence)
    marker: Any = steps[-1] if steps else None
    is_byte_level = isinstance(marker, pre_tokenizers.ByteLevel) and marker.add_prefix_space
    if not (is_byte_level or isinstance(marker, pre_tokenizers.Metaspace)) or model_type in _OWN_TOKENIZER:
        return tokenizer
    # A family's own class would put its own splitter back when the export is loaded.
    plain = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        model_input_names=tokenizer.model_input_names,
        model_max_length=tokenizer.model_max_length,
        padding_side=tokenizer.padding_side,
        **tokenizer.special_tokens_map,
    )
    if is_byte_level:
        marker = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=marker.use_regex)
    else:
        marker = pre_tokenizers.Metaspace(marker.replacement, prepend_scheme="always")
    words = Regex(rf"{_WORD}|\n" if line_breaks and is_byte_level else _WORD)
    backend = plain.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "removed", invert=True), marker])
    for processor in _steps(backend.post_processor, processors.Sequence):
        if hasattr(processor, "trim_offsets"):
            processor.trim_offsets = False  # It would take a word's first character for the space that was added.
    return plain


def _steps(part: Any, sequence: Any) -> list[Any]:
    return list(part) if isinstance(part, sequence) else [part] if part is not None else []

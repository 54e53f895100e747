"""Choose what goes before a query and before a document."""

import logging
import re
from typing import Any

from acctrain.recipes.embedding.sentence_config import SentenceConfig

log = logging.getLogger(__name__)

# E5 was trained with prefixes that only its model card names.
_E5 = re.compile(r"(^|/)(multilingual-)?e5-(small|base|large)(-v2)?(-unsupervised)?/?$", re.IGNORECASE)
_E5_PROMPTS = {"query": "query: ", "document": "passage: "}
_OF_DOCUMENTS = ("document", "passage", "corpus")


def with_prompts(
    sentence_config: SentenceConfig, query: str | None, document: str | None, *, paired: bool
) -> SentenceConfig:
    """Return the config to train and to export, whose prompts `query` and `document` are those that training uses.

    Labelled texts are all queries, and that prompt becomes the default, so that a plain `encode` is as in training.
    """
    own = sentence_config.prompts
    default = sentence_config.default_prompt
    if not own and _E5.search(sentence_config.source):
        own = _E5_PROMPTS
    usual = [own.get("query", ""), next((own[name] for name in _OF_DOCUMENTS if name in own), "")]
    if not any(usual) or (default and not paired):
        usual = [default, usual[1] or default]
    if own and not any(usual) and query is None:
        log.warning(
            "%s has the prompts %s, and none of them is used. To use one, give its text as --recipe.query_prompt or "
            "--recipe.document_prompt.",
            sentence_config.source,
            ", ".join(own),
        )
    query = usual[0] if query is None else query
    document = usual[1] if document is None else document
    changed = not paired and query != default
    aliases = {name: document for name in _OF_DOCUMENTS if sentence_config.prompts.get(name) == usual[1]}
    return sentence_config.with_settings(
        prompts=(sentence_config.settings.get("prompts") or {}) | aliases | {"query": query, "document": document},
        default_prompt_name="query" if changed else sentence_config.settings.get("default_prompt_name"),
    )


def unpooled_tokens(sentence_config: SentenceConfig, tokenizer: Any, prompt: str) -> int:
    """Return how many tokens at the start of a text with this prompt are left out of its vector."""
    if sentence_config.pools_prompts or not prompt:
        return 0
    ids = tokenizer(prompt)["input_ids"]
    return len(ids) - (ids[-1] in tokenizer.all_special_ids)

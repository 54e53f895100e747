"""This module says how long a model's inputs may be."""

from typing import Any

CHARACTERS_A_TOKEN = 32
"""Text is cut to this many characters for each allowed token before it is tokenised. No language needs so many."""
POSITIONS_FOLLOW_PADDING = {"camembert", "longformer", "mpnet", "roberta", "xlm-roberta"}
"""These models number their positions from the padding id upwards."""


def context_length(config: Any, tokenizer: Any) -> int:
    """Return the most tokens that the model can take."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
    if config.model_type in POSITIONS_FOLLOW_PADDING:
        positions -= config.pad_token_id + 1
    return positions if positions > 0 else int(tokenizer.model_max_length)

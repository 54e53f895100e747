"""Loading text models."""

from typing import Any

from acctrain.hf.loading import load_pretrained
from acctrain.hf.packing.fitting import fit_out

SENTENCE_ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
"""The default models for whole texts: in English, and in other languages."""
CHARACTERS_A_TOKEN = 32
"""Several times what any language needs. Text beyond so many for each token of an example is never tokenised."""
POSITIONS_FOLLOW_PADDING = {"camembert", "longformer", "mpnet", "roberta", "xlm-roberta"}
"""Models that number their positions from the padding id upwards."""


def context_length(config: Any, tokenizer: Any) -> int:
    """The most tokens that the model can take."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or -1
    if config.model_type in POSITIONS_FOLLOW_PADDING:
        positions -= config.pad_token_id + 1
    return positions if positions > 0 else int(tokenizer.model_max_length)


def layers_times_width(config: Any) -> int:
    """BERT-base's, for a config that does not say."""
    return getattr(config, "num_hidden_layers", 12) * getattr(config, "hidden_size", 768)


def load_for_training(kind: Any, name: str, *, packed: bool, **options: Any) -> Any:
    return fit_out(load_pretrained(kind, name, **options), packed=packed)

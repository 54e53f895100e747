from .causal_lm.recipe import CausalLM as CausalLM
from .digits.recipe import Digits as Digits
from .embedding.recipe import Embedding as Embedding
from .grpo.recipe import GRPO as GRPO
from .image_classification.recipe import ImageClassification as ImageClassification
from .preference.recipe import Preference as Preference
from .text_classification.recipe import TextClassification as TextClassification
from .token_classification.recipe import TokenClassification as TokenClassification

__all__: list[str]

from .causal_lm import CausalLM as CausalLM
from .digits import Digits as Digits
from .embedding import Embedding as Embedding
from .image_classification import ImageClassification as ImageClassification
from .preference import Preference as Preference
from .text_classification import TextClassification as TextClassification
from .token_classification import TokenClassification as TokenClassification

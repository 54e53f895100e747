from .causal_lm.recipe import CausalLM as CausalLM
from .digits.recipe import Digits as Digits
from .embedding.recipe import Embedding as Embedding
from .grpo.recipe import GRPO as GRPO
from .image_classification.recipe import ImageClassification as ImageClassification
from .preference.recipe import Preference as Preference
from .reranker.recipe import Reranker as Reranker
from .seq2seq.recipe import Seq2Seq as Seq2Seq
from .speech_recognition.recipe import SpeechRecognition as SpeechRecognition
from .text_classification.recipe import TextClassification as TextClassification
from .token_classification.recipe import TokenClassification as TokenClassification

__all__: list[str]

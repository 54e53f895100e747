"""Define the flags of `speech-recognition`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from acctrain.recipes.fields import FITTED_HELP, FileFields, check_lora_rank


@dataclass(kw_only=True)
class SpeechRecognitionFields(FileFields):
    """These are the fields of `SpeechRecognition`."""

    model: str = "auto"
    """A Whisper model's name, or a folder. auto is whisper-tiny, or what fits a time budget."""
    audio_column: str | int | None = None
    """The column with the recordings or their paths: a name, a position from 1, or a template as 'wavs/{id}.wav'."""
    text_column: str | int | None = None
    """The column with the transcript."""
    language: str | None = None
    """The language that is spoken, such as de. Unset, that of a locale column, or else that of the transcripts."""
    task: Literal["transcribe", "translate"] = "transcribe"
    """translate is for texts that say in English what is spoken in another language."""
    freeze_encoder: bool = True
    """Whether only the decoder is trained, which is many times as fast. false also learns new sounds."""
    lora_rank: int = 0
    """Train LoRA adapters of this rank, such as 16, and freeze the model. 0 trains the weights themselves."""

    fitted_help: ClassVar[Mapping[str, str]] = {
        **FITTED_HELP,
        "lr": "0.00005 for whisper-tiny, less for larger models; with LoRA, 0.001",
        "epochs": "enough for 300 updates, from 3 to 10",
        "batch_size": "16",
        "best_metric": "min:eval/wer; min:eval/cer for a script without spaces",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_lora_rank(self.lora_rank)

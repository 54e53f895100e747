"""Training throughput on spoken digits with whisper-tiny, batch 16: acctrain against Seq2SeqTrainer.

python benchmarks/speech.py --data FOLDER    # holds the Free Spoken Digit Dataset's recordings.zip

The peer's features are computed before it is timed. With a frozen encoder, acctrain's first epoch is slower than the
rest, so three whole epochs are timed but for their first step: three is the fewest that its defaults give.
"""

import csv
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from contest import KEEP_MEMORY, Contender, Trial, main

MODEL = "openai/whisper-tiny"
BATCH = 16
EPOCH = 6  # batches
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class Recording(NamedTuple):
    path: Path
    text: str
    speaker: str
    take: int


def recordings(data: Path, folder: Path) -> list[Recording]:
    with zipfile.ZipFile(data / "recordings.zip") as archive:
        archive.extractall(folder)
    named = ((file, *file.stem.split("_")) for file in sorted(folder.glob("recordings/*.wav")))
    return [Recording(file, WORDS[int(digit)], speaker, int(take)) for file, digit, speaker, take in named]


def write(path: Path, some: list[Recording]) -> Path:
    """Only the paths and the transcripts, so that any speaker's takes may be held out."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("audio", "text"), *((one.path.absolute(), one.text) for one in some)])
    return path


def samples_of(recording: Recording) -> Any:
    import soundfile
    import soxr

    return soxr.resample(*soundfile.read(recording.path, dtype="float32"), 16000)


def timed_recordings(trial: Trial) -> list[Recording]:
    return [one for one in recordings(trial.data, trial.folder) if one.take >= 5][::6][: EPOCH * BATCH]


def peer(trial: Trial, *, frozen: bool, micro_batch: int = BATCH, attention: str = "sdpa") -> None:
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(MODEL, language="en", task="transcribe")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL, attn_implementation=attention)
    if frozen:
        model.freeze_encoder()
    rows = [
        {
            "input_features": processor(samples_of(one), sampling_rate=16000, return_tensors="pt").input_features[0],
            "labels": torch.tensor(processor.tokenizer(f" {one.text}").input_ids[1:]),
        }
        for one in timed_recordings(trial)
    ]
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    arguments = transformers.Seq2SeqTrainingArguments(**sizes, **trial.peer_arguments())
    collate: Callable[..., Any] = torch.utils.data.default_collate  # Each digit's word is one token.
    transformers.Seq2SeqTrainer(
        model, arguments, train_dataset=rows, data_collator=collate, callbacks=[trial.peer_callback()]
    ).train()


def ours(trial: Trial, *, frozen: bool) -> None:
    train = write(trial.folder / "digits.csv", timed_recordings(trial))
    trial.command("speech-recognition", BATCH, model=MODEL, train=train, freeze_encoder=frozen, eval_fraction=0)


def tuned(*, frozen: bool, attention: str) -> Contender:
    return Contender(partial(peer, frozen=frozen, micro_batch=2, attention=attention), 1, 3, KEEP_MEMORY)


CONTENDERS = {
    "trainer-frozen": Contender(partial(peer, frozen=True), 1, 3),
    "trainer-frozen-pairs-malloc": tuned(frozen=True, attention="sdpa"),
    "trainer-frozen-eager-pairs-malloc": tuned(frozen=True, attention="eager"),
    "acctrain-frozen": Contender(partial(ours, frozen=True), 1, 3 * EPOCH - 1),
    "trainer-pairs-malloc": tuned(frozen=False, attention="sdpa"),
    "trainer-eager-pairs-malloc": tuned(frozen=False, attention="eager"),
    "acctrain": Contender(partial(ours, frozen=False), 1, 3),
}

if __name__ == "__main__":
    main(CONTENDERS, BATCH, None)

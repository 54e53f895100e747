"""The recipe speech-recognition, on tones that stand for words, against plain transformers and jiwer."""

import json
from pathlib import Path

import datasets
import jiwer
import numpy as np
import pytest
import soundfile
import torch
from harness import exported
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import save_whisper, tone, write_csv, write_jsonl, write_tone
from toys import fit
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, pipeline

from acctrain import UsageError, hf
from acctrain.cli.predict import predict
from acctrain.recipes import SpeechRecognition

WORDS = {300: "low", 1200: '"mid"', 3000: "high"}
SETTINGS = {"batch_size": 12, "precision": "fp32", "best_metric": "none", "eval_every": "never"}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


def clips(folder, count, offset=0):
    pitches = [[*WORDS][number % 3] for number in range(count)]
    return [
        (write_tone(folder / f"{number}.wav", pitch + number + offset, 0.4 + number % 7 / 10), WORDS[pitch])
        for number, pitch in enumerate(pitches)
    ]


def table(path, rows):
    return write_csv(path, [("audio", "text"), *rows])


def read(model, train, **fields):
    recipe = SpeechRecognition(train=str(train), model=model, **fields)
    recipe.build_data()
    return recipe


def predicted(run, source):
    predict(run, str(source), Path("out.jsonl"), overwrite=True)
    return [json.loads(line)["predicted_text"] for line in Path("out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("fields", [{}, {"freeze_encoder": False}, {"lora_rank": 8}], ids=str)
def test_it_learns_and_the_pipeline_gives_the_export_the_run_s_scores(tmp_path, whisper, fields):
    held_out = clips(tmp_path / "b", 7, 20)
    held_out[-1] = (held_out[-1][0], "a wrong one")
    files = {"train": table(tmp_path / "a.csv", clips(tmp_path / "a", 12)), "eval": table(tmp_path / "b.csv", held_out)}
    recipe = SpeechRecognition(**files, model=whisper, language="German", **fields)
    result = fit(recipe, tmp_path / "run", steps=100, lr=0.02, **SETTINGS).result

    samples = [soundfile.read(path, dtype="float32")[0] for path, _ in held_out]
    texts = [found["text"].strip() for found in pipeline("automatic-speech-recognition", "run/model")(list(samples))]
    assert predicted("run", files["eval"]) == texts
    right = [text for _, text in held_out]
    assert result.metrics["eval/wer"] == pytest.approx(
        jiwer.wer(
            *([" ".join(jiwer.RemovePunctuation()(text).lower().split()) for text in one] for one in (right, texts))
        )
    )
    if "lora_rank" not in fields:  # Adapters cannot move a random model's output layer that far.
        assert texts[:-1] == right[:-1]

    processor = AutoProcessor.from_pretrained("run/model", language="de", task="transcribe")
    labels = processor.tokenizer([f" {text}" for text in right], padding=True, return_tensors="pt")
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    logits = AutoModelForSpeechSeq2Seq.from_pretrained("run/model")(features, decoder_input_ids=labels.input_ids).logits
    is_scored = labels.attention_mask[:, 4:].bool()
    expected = torch.nn.functional.cross_entropy(logits[:, 3:-1][is_scored], labels.input_ids[:, 4:][is_scored])
    assert result.metrics["eval/loss"] == pytest.approx(expected.item(), rel=1e-3)

    before, after = load_file(Path(whisper, "model.safetensors")), exported(tmp_path / "run")
    changed = {name.split(".")[1] for name in before if not before[name].equal(after[name])}
    assert changed == ({"decoder"} if recipe.freeze_encoder else {"encoder", "decoder"})


def test_a_frozen_encoder_reads_each_clip_once(tmp_path, whisper):
    passes = []

    class Counting(SpeechRecognition):
        def load_model(self):
            model = super().load_model()
            model.get_encoder().register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
            return model

    recipe = Counting(train=table(tmp_path / "a.csv", clips(tmp_path, 12)), model=whisper)
    fit(recipe, tmp_path / "run", epochs=3, **SETTINGS)
    assert sum(passes) == 12


@settings(max_examples=25)
@given(st.integers(1, 16000) | st.integers(15200, 16000), st.integers(0, 99))
def test_the_stored_features_are_the_extractor_s(whisper, length, seed):
    model = hf.SpeechModel.open(whisper)
    samples = np.random.default_rng(seed).uniform(-1, 1, length).astype(np.float32)
    found = model.collate([hf.Clip(model.features(samples))])["inputs"]["input_features"]
    torch.testing.assert_close(found, model.extractor(samples, sampling_rate=16000, return_tensors="pt").input_features)


def test_every_format_rate_and_number_of_channels_gives_the_same_sound(tmp_path, whisper):
    forms = [("wav", 16000, 1), ("WAV", 8000, 2), ("flac", 44100, 2), ("mp3", 48000, 1), ("ogg", 22050, 2)]
    rows = [(write_tone(tmp_path / f"{rate}.{suffix}", 1200, 0.5, rate, count), "mid") for suffix, rate, count in forms]
    first, *others = (clip.features for clip in read(whisper, table(tmp_path / "a.csv", rows)).reading.data.train)
    loudest = first[20].argmax()
    for features in others:
        assert abs(len(features) - len(first)) <= 1
        assert features[20].argmax() == loudest
        assert features[20, loudest] == pytest.approx(first[20, loudest], abs=0.02)


def test_every_layout_gives_the_same_examples(tmp_path, whisper):
    rows = clips(tmp_path / "voice/clips", 6)
    expected = read(whisper, table(tmp_path / "a.csv", rows)).reading.data.fingerprint
    names = [(Path(path).name, text) for path, text in rows]
    write_csv(tmp_path / "voice/clips/metadata.csv", [("file_name", "transcription"), *names])
    lines = [f"me\t{name}\t{text} \ten\n" for name, text in names]
    for split in ("train", "validated"):
        Path(f"voice/{split}.tsv").write_text("client_id\tpath\tsentence\tlocale\n" + "".join(lines))
    audio = [{"bytes": Path(path).read_bytes(), "path": Path(path).name} for path, _ in rows]
    dataset = datasets.Dataset.from_dict({"audio": audio, "sentence": [text for _, text in rows]})
    dataset.save_to_disk("saved")
    dataset.to_parquet("a.parquet")
    arrays = [
        {"audio": {"array": soundfile.read(path)[0].tolist(), "sampling_rate": 16000}, "text": text}
        for path, text in rows
    ]
    for source in (
        "voice/clips",
        "voice/train.tsv",
        "voice",
        "saved",
        "a.parquet",
        write_jsonl(Path("a.jsonl"), arrays),
    ):
        assert read(whisper, source).reading.data.fingerprint == expected, source
    assert len(predicted(whisper, "a.parquet")) == len(predicted(whisper, "voice/clips/*.wav")) == 6


def test_a_long_a_silent_and_a_broken_recording_are_named_and_left_out(tmp_path, whisper, caplog):
    write_tone(Path("long.wav"), 300, 1.01)
    soundfile.write("silent.wav", np.zeros(8000), 16000)
    Path("broken.mp3").write_text("not sound")
    Path("short.wav").write_bytes(Path(write_tone(Path("short.wav"), 300)).read_bytes()[:5000])
    reasons = {
        "long.wav": "longer than",
        "silent.wav": "silent",
        "broken.mp3": "broken",
        "short.wav": "ends early",
        "gone.wav": "missing",
    }
    file = table(tmp_path / "a.csv", [*clips(tmp_path, 6), *((name, "a") for name in reasons)])
    assert len(read(whisper, file).reading.data.train) == 6
    for name, reason in reasons.items():
        assert any(reason in message and f"({name})" in message for message in caplog.messages), name
    with pytest.raises(UsageError, match="5 of the 11 rows"):
        read(whisper, file, max_lost=0.1)
    write_tone(Path("gone.wav"), 300)
    assert len(read(whisper, file).reading.data.train) == 7


def test_a_long_recording_is_transcribed_whole_and_cut_in_its_pauses(tmp_path, whisper):
    recipe = SpeechRecognition(train=table(tmp_path / "a.csv", clips(tmp_path, 12)), model=whisper)
    fit(recipe, tmp_path / "run", steps=100, lr=0.02, **SETTINGS)
    said = [3000, 300, 1200, 3000, 300]
    samples = np.concatenate([part for pitch in said for part in (tone(pitch, 0.65), np.zeros(3400, np.float32))])
    assert np.concatenate([*recipe.reading.model.windows(samples)]).tolist() == samples.tolist()
    Path("talks").mkdir()
    soundfile.write("talks/long.flac", np.append(samples, np.zeros(40000)), 16000)
    assert predicted("run", "talks/long.flac") == predicted("run", "talks") == [" ".join(map(WORDS.get, said))]


def test_whole_speakers_are_held_out_where_there_are_several(tmp_path, whisper):
    rows = clips(tmp_path, 40)
    for speakers, sizes in ((5, (32, 8)), (2, (36, 4))):
        file = write_csv(
            tmp_path / "a.csv", [("path", "sentence", "speaker"), *((*row, n % speakers) for n, row in enumerate(rows))]
        )
        examples = read(whisper, file).reading.examples
        assert (len(examples.train), len(examples.eval)) == sizes
        assert speakers == 2 or len({*(examples.eval.rows % speakers)}) == 1


def test_the_language_comes_from_the_flag_the_file_or_the_transcripts(tmp_path, whisper):
    def prompt(text, *locales, model=whisper, **fields):
        rows = [{"audio": path, "text": text} for path, _ in clips(tmp_path, 2)]
        for row, locale in zip(rows, locales, strict=False):
            row["locale"] = locale
        recipe = read(model, write_jsonl(tmp_path / "a.jsonl", rows), **fields)
        return recipe.tokenizer.decode(list(recipe.reading.model.prompt[1:-1]))

    assert prompt("seven") == "<|en|><|transcribe|>"
    assert prompt("Schönes Wetter") == "<|de|><|transcribe|>"
    assert prompt("seven", "zh-CN", "zh-TW") == "<|zh|><|transcribe|>"
    assert prompt("seven", language="de", task="translate") == "<|de|><|translate|>"
    english = save_whisper(tmp_path / "english", multilingual=False)
    assert prompt("seven", model=english) == ""
    refusals = {
        "several languages": lambda: prompt("a", "de", "en"),
        "lacks the language 'xx'": lambda: prompt("a", language="xx"),
        "do not tell which language": lambda: prompt("a", task="translate"),
        "only transcribes English": lambda: prompt("Schönes Wetter", model=english),
    }
    for message, attempt in refusals.items():
        with pytest.raises(UsageError, match=message):
            attempt()


def test_the_error_rates_are_jiwer_s_without_case_and_punctuation():
    scorer = hf.TranscriptScorer(["Hello, world!", "...", "one two three"])
    assert scorer(["hello world", "oh", "one"]).metrics["wer"] == pytest.approx(3 / 5)
    assert (scorer.main_metric, hf.TranscriptScorer(["你好世界"]).main_metric) == ("wer", "cer")


def test_a_sentence_that_is_trained_on_is_not_scored_for_another_speaker(tmp_path, whisper):
    rows = [(path, f"own {n}" if n % 3 else "shared", n % 5) for n, (path, _) in enumerate(clips(tmp_path, 45))]
    held_out = read(
        whisper, write_csv(tmp_path / "a.csv", [("path", "sentence", "client_id"), *rows])
    ).reading.examples.eval
    assert [held_out.records.label(row)[:3] for row in held_out.rows] == ["own"] * 6

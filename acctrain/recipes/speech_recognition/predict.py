"""Write an exported model's transcript of each recording, however long it is."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from acctrain import hf
from acctrain.files import AudioTable, Encoder, Request, Row
from acctrain.recipes.common.aliases import Answerer
from acctrain.recipes.common.encoder_decoders import refuse_sampling

_WINDOWS_AT_ONCE = 8


def predict(request: Request) -> None:
    refuse_sampling(request)
    table = request.open(AudioTable.KNOWN, AudioTable.open_untranscribed)
    given = request.as_trained(table, ["audio"]) | request.given
    audio = AudioTable(table, AudioTable.find_columns(table, {"audio": given.get("audio")}))
    model = hf.SpeechModel.open(str(request.model_dir))
    request.write(table, ["predicted_text"], partial(_answerer, request, model, audio))


def _answerer(request: Request, model: hf.SpeechModel, audio: AudioTable) -> Answerer:
    weights = model.load_export(request.model_dir)

    def answer(rows: list[Row]) -> list[list[Any]]:
        problems = defaultdict[str, list[Row]](list)

        def windows() -> Iterator[tuple[int, np.ndarray]]:
            for index, row in enumerate(rows):
                samples = audio.decode(row, model.rate)
                audio.forget_bytes(row)
                if isinstance(samples, str):
                    problems[f"no transcript for a row {samples}"].append(row)
                else:  # Whisper makes words up for silence.
                    yield from ((index, window) for window in model.windows(samples) if not audio.is_silent(window))

        texts = defaultdict[int, list[str]](list)
        for chunk in Encoder.in_chunks(windows(), lambda _: 0, _WINDOWS_AT_ONCE):
            batch = model.collate([hf.Clip(model.features(window)) for _, window in chunk])
            generated = model.generate(weights, batch, max_new_tokens=request.max_new_tokens)
            for (index, _), (text, is_cut) in zip(chunk, generated, strict=True):
                texts[index].append(text)
                if is_cut:
                    problems["the transcript of a window was cut off"].append(rows[index])
        for problem, some in problems.items():
            Request.warn_of_rows(some, problem)
        return [[" ".join(filter(None, texts[index])) if index in texts else None] for index in range(len(rows))]

    return answer

"""Write an exported model's translation or summary of each row of a file."""

from functools import partial
from typing import Any

from acctrain import UsageError
from acctrain.files import Field, Request, Row, open_parallel
from acctrain.hf import TextToTextModel
from acctrain.recipes.common.aliases import Answerer
from acctrain.recipes.common.encoder_decoders import refuse_sampling
from acctrain.recipes.seq2seq.columns import KNOWN, find_columns, source_of

MODEL_FIELDS = ("source_language", "target_language", "prefix", "max_length")
"""An export notes these fields, with which it is opened again."""


def predict(request: Request) -> None:
    refuse_sampling(request)
    facts = request.facts
    table = request.open(KNOWN, open_parallel, targets=False)
    given = request.as_trained(table, ["source"]) | request.given
    languages = {role: facts.get(f"{role}_language") for role in ("source", "target")}
    columns = find_columns(table, {"source": given.get("source")}, languages)
    request.refuse_other_input(table, columns)
    try:
        model = TextToTextModel.open(str(request.model_dir), **{name: facts.get(name) for name in MODEL_FIELDS})
    except UsageError as error:
        raise UsageError(f"{error} Those are flags of training, whose export keeps them.") from None
    request.write(table, ["generated_target"], partial(_answerer, request, model, columns["source"]))


def _answerer(request: Request, model: TextToTextModel, field: Field) -> Answerer:
    weights = model.load_export(request.model_dir)

    def answer(rows: list[Row]) -> list[list[Any]]:
        texts = {index: text for index, row in enumerate(rows) if (text := source_of(field, row))}
        sources = dict(zip(texts, model.tokenize_sources(list(texts.values())), strict=True))
        generated: dict[int, tuple[str, bool]] = {}
        waiting = sorted(sources, key=lambda index: -len(sources[index][0]))
        while waiting:
            size = model.generated_at_once(len(sources[waiting[0]][0]))
            batch, waiting = waiting[:size], waiting[size:]
            inputs = model.collate_sources([sources[index][0] for index in batch])
            generated.update(zip(batch, model.generate(weights, inputs, request.max_new_tokens), strict=True))
        unknown = model.tokenizer.unk_token_id
        problems = {
            "blank, so left without a text": [index for index in range(len(rows)) if index not in texts],
            f"cut to the first {model.max_length} tokens": [index for index in texts if sources[index][1]],
            "has characters that the model cannot read": [index for index in texts if unknown in sources[index][0]],
            "the text was cut off (see --max-new-tokens)": [index for index in texts if generated[index][1]],
        }
        for problem, indices in problems.items():
            Request.warn_of_rows([rows[index] for index in indices], problem)
        return [[generated[index][0] if index in texts else None] for index in range(len(rows))]

    return answer

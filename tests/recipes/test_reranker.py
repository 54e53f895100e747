"""The recipe reranker, against sentence-transformers' CrossEncoder."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from tiny_models import tiny_config, write_csv, write_jsonl
from toys import fit
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from acctrain import UsageError
from acctrain.cli import main
from acctrain.cli.predict import predict
from acctrain.recipes import Reranker

LISTS = [{"query": f"q{n}", "positive": [f"right {n}"], "negative": [f"wrong {n}", f"bad {n}"]} for n in range(6)]


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("cross-encoder")
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(tiny_config("bert", num_labels=1)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(encoder).save_pretrained(folder)
    return str(folder)


def pairs_of(recipe, side="train"):
    """Each query's passages, with their relevance."""
    pairs = getattr(recipe.build_data(), side)
    found = {}
    for pair in pairs:
        query, passage, _ = recipe.tokenizer.decode(pair.ids[1:].tolist()).split("<eos>")
        assert passage not in found.setdefault(query, {})
        found[query][passage] = pair.label
    return found


def test_the_head_is_kept_and_cross_encoder_gives_the_export_the_run_s_scores(tmp_path, cross_encoder):
    file = write_jsonl(tmp_path / "a.jsonl", LISTS)
    settings = {"steps": 2, "batch_size": 18, "lr": 1e-3, "precision": "fp32", "best_metric": "none"}
    result = fit(Reranker(train=file, eval=file, model=cross_encoder), tmp_path / "run", **settings).result
    for folder, scores in ((cross_encoder, result.baseline), ("run/model", result.metrics)):
        expected = CrossEncoderRerankingEvaluator(LISTS, show_progress_bar=False)(model := CrossEncoder(folder))
        assert (scores["eval/mrr"], scores["eval/ndcg_at_10"]) == pytest.approx(
            (expected["mrr@10"], expected["ndcg@10"])
        )
    pairs = [(row["query"], text) for row in LISTS for text in row["positive"] + row["negative"]]
    logits = model.predict(pairs, convert_to_tensor=True)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor([1.0, 0, 0] * 6))
    assert result.metrics["eval/loss"] == pytest.approx(loss.item(), rel=1e-4)

    rows = [{"query": "q0", "passage": ["wrong 0", "", "right 0"]}, {"query": "q0", "passage": "bad 0"}]
    predict("run", write_jsonl(tmp_path / "b.jsonl", rows), tmp_path / "out.jsonl")
    listed, single = (json.loads(line)["predicted_score"] for line in Path("out.jsonl").read_text().splitlines())
    ranked = {one["corpus_id"]: one["score"] for one in model.rank("q0", ["wrong 0", "right 0", "bad 0"])}
    assert [listed[0], listed[2], single] == pytest.approx([ranked[place] for place in range(3)], abs=1e-4)
    assert listed[1] is None


@pytest.mark.long
def test_it_runs_in_onnx_runtime(tmp_path, cross_encoder):
    fit(Reranker(train=write_jsonl(tmp_path / "a.jsonl", LISTS), model=cross_encoder), tmp_path / "run", steps=1)
    assert main(["export", "run", "--output", "graph", "--format", "onnx"]) == 0
    assert Path("graph/model.onnx").is_file()


def test_every_form_of_a_file_gives_the_same_pairs(tmp_path, encoder):
    expected = {row["query"]: {row["positive"][0]: 1} | dict.fromkeys(row["negative"], 0) for row in LISTS}
    judged = [(query, *pair) for query, own in expected.items() for pair in own.items()]
    triplets = [(row["query"], row["positive"][0], wrong) for row in LISTS for wrong in row["negative"]]
    files = [
        write_jsonl(tmp_path / "a.jsonl", LISTS),
        write_csv(tmp_path / "b.csv", [("query", "passage", "label"), *judged]),
        write_csv(
            tmp_path / "c.csv",
            [("Question", "Document", "Relevant"), *((*row[:2], ["no", "Yes"][row[2]]) for row in judged)],
        ),
        write_csv(tmp_path / "d.csv", [("anchor", "positive", "negative"), *triplets]),
        write_jsonl(
            tmp_path / "e.jsonl",
            [{"query": q, "docs": [*own], "scores": [*own.values()]} for q, own in expected.items()],
        ),
        write_csv(tmp_path / "f.csv", [("query", "pos", "neg"), *(row.values() for row in LISTS)]),
        write_jsonl(
            tmp_path / "g.jsonl",
            [
                {"query": q, "passages": {"is_selected": [*own.values()], "passage_text": [*own]}}
                for q, own in expected.items()
            ],
        ),
    ]
    assert [pairs_of(Reranker(train=file, model=encoder)) for file in files] == [expected] * len(files)


def test_grades_become_shares_of_the_highest(tmp_path, encoder):
    rows = [("query", "passage", "score"), ("q", "a", "1"), ("q", "b", "2,5"), ("q", "c", "4")]
    assert pairs_of(Reranker(train=write_csv(tmp_path / "a.csv", rows), model=encoder)) == {
        "q": {"a": 0.25, "b": 0.625, "c": 1}
    }


def test_mined_negatives_share_the_query_s_rare_tokens(tmp_path, encoder):
    rows = [("query", "passage"), ("xyz", "first"), ("b", "a xyz"), ("c", "a x"), ("d", "a a"), ("e", "other")]
    recipe = Reranker(train=write_csv(tmp_path / "a.csv", rows), model=encoder, mined_negatives=2)
    assert pairs_of(recipe)["xyz"] == {"first": 1, "a xyz": 0, "a x": 0}


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 30))
def test_no_right_passage_is_mined_and_nothing_held_out_is_trained_on(tmp_path_factory, encoder, seed, count):
    generator = random.Random(seed)
    rows = [(f"q{n}", f"p{n // 2}") for n in range(60)] + [
        (f"q{generator.randrange(60)}", f"p{generator.randrange(30)}") for _ in range(4)
    ]
    rows.append(("p1", "p0"))
    file = write_csv(tmp_path_factory.mktemp("rows") / "a.csv", [("query", "passage"), *rows])
    train, held_out = (
        pairs_of(Reranker(train=file, model=encoder, mined_negatives=count), side) for side in ("train", "eval")
    )
    labelled = {
        (query, passage): label
        for side in (train, held_out)
        for query in side
        for passage, label in side[query].items()
    }
    assert {pair for pair, label in labelled.items() if label} == set(rows)
    assert ("p1", "p1") not in labelled
    assert not train.keys() & held_out.keys()
    assert not set().union(*train.values()) & set().union(*held_out.values())
    assert all(0 < [*own.values()].count(0) <= count for own in train.values())


def test_a_tie_counts_against_the_model(tmp_path, encoder):
    recipe = Reranker(train=(file := write_jsonl(tmp_path / "a.jsonl", LISTS)), eval=file, model=encoder)
    scores = recipe.build_data().eval.summarize(np.zeros(18))
    assert scores["mrr"] == pytest.approx(1 / 3)
    assert {row["right passage"][:5] for row in scores["Worst mistakes"]} == {"right"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"query": "a", "passage": "b", "label": "maybe"}], "1, column .*found 'maybe'"),
        ([{"query": "a", "passage": ["b", "c"], "label": [1]}], "2 passages and 1 labels"),
        ([{"query": "a", "passage": "b", "label": 0}], "no right passage"),
        ([{"premise": "a", "hypothesis": "b", "label": label} for label in range(3)], "classes of an inference task"),
        ([{"question": "a", "answer": "b", "score": votes} for votes in (3, 250)], "counts, such as votes"),
        ([{"query": "a", "passage": "b", "label": label} for label in [0, 1] * 60 + [2]], "a few slips"),
        ([{"query": "a", "passage": "b"}, {"query": "c", "passage": "b"}], "so none is wrong"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, encoder, rows, message):
    with pytest.raises(UsageError, match=message):
        Reranker(train=write_jsonl(tmp_path / "a.jsonl", rows), model=encoder).build_data()


def test_verdicts_beside_a_list_of_passages_are_not_passed_over(tmp_path, encoder):
    file = write_jsonl(tmp_path / "a.jsonl", [{"query": "a", "found": {"texts": ["b", "c"], "ok": [1, 0]}}] * 2)
    with pytest.raises(UsageError, match=r"add --recipe.label_column found\.ok"):
        Reranker(train=file, model=encoder, passage_column="found.texts").build_data()


def test_pairs_with_one_verdict_each_stay_with_their_mirrors_and_have_a_loss_of_their_own(tmp_path, encoder):
    rows = [
        (f"{one}{n}", f"{other}{n}", int(n % 4 > 0))
        for n in range(40)
        for one, other in ("ab", "ba")[: 1 + (n % 4 > 0)]
    ]
    recipe = Reranker(
        train=write_csv(tmp_path / "a.csv", [("query", "passage", "label"), *rows]), model=encoder, eval_fraction=0.4
    )
    train, held_out = pairs_of(recipe), pairs_of(recipe, "eval")
    assert not {query[1:] for query in train} & {query[1:] for query in held_out}
    assert recipe.defaults["best_metric"] == "min:eval/loss"
    scores = [
        20 * (2 * label - 1) if query[1:] == passage[1:] else 20
        for query, own in held_out.items()
        for passage, label in own.items()
    ]
    assert recipe.reading.data.eval.summarize(np.array(scores))["loss"] < 1e-6

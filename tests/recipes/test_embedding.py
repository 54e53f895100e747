"""The embedding recipe, against sentence-transformers and against plain loops."""

import csv
import json
import math
import random
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import numpy as np
import pyarrow.parquet as pq
import pytest
import stand_in
import torch
from device.built_in import Waits
from harness import TRAIN, assert_close, assert_identical, exported, launcher, on_ranks, result_of, run
from huggingface_hub import constants, hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import CoSENTLoss, MultipleNegativesRankingLoss
from tiny_models import save_decoder, save_encoder, save_t5, write_csv, write_jsonl
from toys import StopAt, fit
from transformers import AutoModel

from acctrain import UsageError
from acctrain.cli import main
from acctrain.cli.predict import predict
from acctrain.recipes import Embedding
from acctrain.recipes.embedding import search, sentence_config
from acctrain.recipes.embedding.losses import LabelLoss, PairLoss

QUICK = {"steps": 2, "batch_size": 6, "lr": 1e-3, "precision": "fp32"}
PROMPTS = {"query": "Q: ", "document": "Doc: "}


def word(generator, letters="abcdefghXY"):
    return "".join(generator.choices(letters, k=generator.randint(3, 14)))


def pairs(count, seed=0, negatives=0):
    generator = random.Random(seed)
    names = ["query", "passage", *(f"negative_{number}" for number in range(negatives))]
    return [{name: word(generator) for name in names} for _ in range(count)]


def labelled(count, seed=0):
    generator = random.Random(seed)
    kinds = ["abxyz", "cdxyz", "efxyz", "ghxyz"]
    return [{"text": f"{word(generator, kinds[row % 4])}{row}", "label": kinds[row % 4]} for row in range(count)]


def stack(base, folder, pooling="mean", after=(), include_prompt=True, prompts=None, **options):
    """A model as sentence-transformers saves it."""
    torch.manual_seed(0)
    first = modules.Transformer(base)
    pool = modules.Pooling(32, pooling, include_prompt=include_prompt)
    SentenceTransformer(modules=[first, pool, *after], prompts=prompts, **options).save(
        str(folder), create_model_card=False
    )
    return str(folder)


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def read(model, path, rows=None, **fields):
    """The recipe with its data built, and the texts of each training example."""
    train = str(path) if rows is None else (write_jsonl if path.suffix == ".jsonl" else write_csv)(path, rows)
    recipe = Embedding(model=model, train=train, **{"eval_fraction": 0} | fields)
    data = recipe.build_data()
    decode = partial(recipe.tokenizer.decode, skip_special_tokens=True)
    return recipe, [[decode(text.ids.tolist()) for text in data.train[row].texts] for row in range(len(data.train))]


def vectors(folder, rows, **columns):
    predict(folder / "run/model", write_jsonl(folder / "new.jsonl", rows), folder / "out.npy", **columns)
    return np.load(folder / "out.npy")


# The loss


@pytest.mark.parametrize(("kind", "negatives"), [("bert", 0), ("bert", 2), ("mpnet", 1)])
def test_the_loss_and_its_gradient_are_those_of_sentence_transformers(tmp_path, kind, negatives):
    dense = [modules.Dense(32, 8), modules.Normalize()]
    base = stack(save_encoder(tmp_path / "plain", kind), tmp_path / "base", after=dense, prompts=PROMPTS)
    rows = pairs(7, negatives=negatives)
    recipe = Embedding(model=base, train=write_jsonl(tmp_path / "a.jsonl", rows))
    data, model = recipe.build_data(), recipe.build_model()
    whole = recipe.loss(model, data.collate([data.train[row] for row in range(7)]))
    mean = whole.function(*whole.tensors)
    (mean.total / mean.count).backward()

    peer = SentenceTransformer(base)
    columns = [
        peer.preprocess([row[name] for row in rows], prompt=PROMPTS.get(name, PROMPTS["document"])) for name in rows[0]
    ]
    expected = MultipleNegativesRankingLoss(peer)(columns, None)
    expected.backward()
    assert (mean.total / mean.count).item() == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = ([one.grad for one in side.parameters() if one.grad is not None] for side in (model, peer))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def cross_entropy(right, wrong):
    return math.log(sum(map(math.exp, [right, *wrong]))) - right


def unit_vectors(*shape):
    return torch.nn.functional.normalize(torch.randn(*shape, 3, generator=torch.Generator().manual_seed(0)), dim=-1)


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(1, 6), min_size=2, max_size=4), min_size=1, max_size=6), st.integers(1, 6))
def test_no_duplicate_and_no_known_match_is_a_negative(rows, size):
    names = np.random.default_rng(0).integers(-(2**63), 2**63, 7) * (np.arange(7) > 0)
    matches, batch = {frozenset(row[:2]) for row in rows}, rows[:size]
    found = unit_vectors(len(batch), 4).requires_grad_()
    loss = PairLoss(names[[row[0] for row in rows]], names[[row[1] for row in rows]], 20.0)
    mean = loss(found, torch.from_numpy(names[[row + [0] * (4 - len(row)) for row in batch]]), None)
    expected = 0.0
    for own, (anchor, *_) in enumerate(batch):
        scores = (20 * found @ found[own, 0]).tolist()
        wrong = [
            scores[number][slot]
            for number, row in enumerate(batch)
            for slot, text in enumerate(row)
            if slot and text != anchor and {anchor, text} not in matches
        ]
        expected += cross_entropy(scores[own][1], wrong)
    assert (mean.total.item(), mean.count) == (pytest.approx(expected, rel=1e-4, abs=1e-4), len(batch))
    assert torch.autograd.grad(mean.total, found)[0].isfinite().all()


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 6), st.integers(0, 2)), min_size=1, max_size=6))
def test_texts_of_one_label_are_never_each_other_s_negatives(rows):
    found, table = unit_vectors(len(rows), 2), torch.tensor(rows)
    mean = LabelLoss(20.0)(found, table[:, :2], table[:, 2])
    texts = [(row[slot], row[2], found[own, slot]) for own, row in enumerate(rows) for slot in (0, 1) if row[slot]]
    losses = []
    for text, label, vector in texts:
        others = [(other == label, 20 * float(vector @ one)) for name, other, one in texts if name != text]
        wrong = [score for same, score in others if not same]
        if right := [cross_entropy(score, wrong) for same, score in others if same]:
            losses.append(np.mean(right))
    assert (mean.total.item(), mean.count) == (pytest.approx(sum(losses), rel=1e-4, abs=1e-4), len(losses))


def test_a_labelled_text_meets_every_other_of_its_label(encoder, tmp_path):
    rows = [("text", "label"), ("a", "x"), ("b", "y"), ("c", "X"), ("d", "x"), ("e", "z"), ("f", "y")]
    data = Embedding(model=encoder, train=write_csv(tmp_path / "a.csv", rows), eval_fraction=0).build_data()
    np.random.seed(0)
    letters = {data.train[row].identities[0]: text for row, (text, _) in enumerate(rows[1:])}
    met = {"".join(map(letters.get, data.train[row].identities)) for row in range(6) for _ in range(20)}
    assert met == {"ac", "ad", "ca", "cd", "da", "dc", "bf", "fb", "e"}


# Passes, processes and jobs


def ragged(count):
    rows = pairs(count, negatives=3)
    return [
        {"query": rows[number // 2]["query"], "passage": row["passage"], "neg": [*row.values()][2 : 2 + number % 4]}
        for number, row in enumerate(rows)
    ]


def steady(weights):
    """Without a bias that has no gradient beyond rounding, which Adam scales up."""
    return {name: one for name, one in weights.items() if not name.endswith(("key.bias", "k.bias"))}


@pytest.mark.parametrize("rows", [ragged(44), labelled(40)], ids=["pairs", "labelled"])
def test_the_model_is_the_same_for_any_micro_batch_size_and_after_a_pause(encoder, tmp_path, rows):
    make = partial(Embedding, train=write_jsonl(tmp_path / "a.jsonl", rows))
    whole = fit(make(model=encoder), tmp_path / "whole", **QUICK | {"lr": 1e-4})
    cut = fit(make(model=encoder), tmp_path / "cut", micro_batch_size=2, **QUICK | {"lr": 1e-4})
    assert_close(steady(exported(tmp_path / "cut")), steady(exported(tmp_path / "whole")))
    assert cut.result.metrics == pytest.approx(whole.result.metrics, rel=1e-3)

    noisy, options = save_encoder(tmp_path / "noisy", dropout=0.2), QUICK | {"micro_batch_size": 4, "steps": 3}
    fit(make(model=noisy), tmp_path / "once", **options)
    assert fit(make(model=noisy), tmp_path / "twice", StopAt(1), **options).result.step == 1
    fit(make(model=noisy), tmp_path / "twice", **options)
    assert_identical(exported(tmp_path / "twice"), exported(tmp_path / "once"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "kind", "form"),
    [("fsdp", "bert", "labelled"), ("fsdp", "mpnet", "pairs"), ("accelerate", "bert", "pairs")],
)
def test_two_processes_give_the_same_model_and_scores(tmp_path, how, kind, form):
    base = stack(save_encoder(tmp_path / "plain", kind), tmp_path / "base", after=[modules.Dense(32, 8)])
    train = write_jsonl(tmp_path / "a.jsonl", ragged(90) if form == "pairs" else labelled(51))
    words = ["embedding", "--recipe.model", base, "--recipe.train", train, "--steps", "4", "--batch-size", "7"]
    words += ["--precision", "fp32", "--lr", "1e-4"]
    assert main(["train", *words, "--output-dir", str(tmp_path / "one")]) == 0
    run(*launcher(how), TRAIN, *words, "--micro-batch-size", "3", "--output-dir", tmp_path / "two")
    assert_close(steady(exported(tmp_path / "two")), steady(exported(tmp_path / "one")))
    one, two = (SentenceTransformer(str(tmp_path / name / "model")).encode(["abc", "hg"]) for name in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-4)
    assert result_of(tmp_path / "two")["metrics"] == pytest.approx(result_of(tmp_path / "one")["metrics"], rel=1e-3)


def train_and_predict(folder, base, rows, waits=()):
    folder.mkdir()
    recipe, counter = Embedding(model=base, train=write_jsonl(folder / "a.jsonl", rows)), Waits(waits)
    trainer = fit(recipe, folder / "run", counter, **QUICK | {"steps": 4, "lr": 1e-4})
    device = next(trainer.model.parameters()).device.type
    return device, trainer.result.metrics, vectors(folder, [{"text": "abc"}]), counter.by_step


def on_the_stand_in(folder, base):
    stand_in.install()
    forms = {"pairs": ragged(44), "labelled": labelled(40)}
    return [train_and_predict(folder / name, base, rows, stand_in.waits) for name, rows in forms.items()]


@pytest.mark.long
def test_a_device_gives_the_cpu_s_results_and_is_waited_for_once_an_update(encoder, tmp_path):
    modes = ("cls", "max", "mean", "weightedmean", "lasttoken")
    base = stack(encoder, tmp_path / "base", modes, [modules.Dense(160, 8)], include_prompt=False, prompts=PROMPTS)
    (outcomes,) = on_ranks(1, on_the_stand_in, tmp_path, base, how="python")
    for (device, metrics, found, waits), rows in zip(outcomes, (ragged(44), labelled(40)), strict=True):
        _, expected, on_cpu, _ = train_and_predict(tmp_path / str(len(rows)), base, rows)
        assert (device, metrics) == (stand_in.NAME, pytest.approx(expected, rel=1e-3))
        np.testing.assert_allclose(found, on_cpu, atol=1e-4)
        assert {step: len(own) for step, own in waits.items()} == {3: 1, 4: 1}, waits


# The model's modules


def dense_layers():
    return [modules.Dense(32, 16), modules.Dense(16, 8, bias=False, activation_function=None), modules.Normalize()]


ALL_MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
MODELS = {
    "plain encoder": lambda folder: save_encoder(folder, "roberta"),
    "plain decoder": lambda folder: save_decoder(folder, "qwen3", template=None),
    "every pooling": lambda folder: stack(save_encoder(folder / "a"), folder, ALL_MODES, prompts=PROMPTS),
    "without prompts": lambda folder: stack(
        save_encoder(folder / "a", "modernbert"), folder, ALL_MODES, include_prompt=False, prompts=PROMPTS
    ),
    "padded": lambda folder: stack(
        save_encoder(folder / "a", "mpnet"), folder, ALL_MODES, include_prompt=False, prompts=PROMPTS
    ),
    "dense": lambda folder: stack(save_t5(folder / "a"), folder, after=dense_layers(), truncate_dim=6),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_export_gives_the_vectors_that_sentence_transformers_does(tmp_path, name):
    """With a rate of 0 they are also the base model's, so all its modules have come through."""
    base, texts = MODELS[name](tmp_path / "base"), [row["query"] for row in pairs(5, seed=1)]
    fit(Embedding(model=base, train=write_jsonl(tmp_path / "a.jsonl", pairs(6))), tmp_path / "run", **QUICK | {"lr": 0})
    before, after = SentenceTransformer(base), SentenceTransformer(str(tmp_path / "run/model"))
    for role, method in {"text": "encode", "anchor": "encode_query", "positive": "encode_document"}.items():
        ours = vectors(tmp_path, [{"x": text} for text in texts], **{f"{role}_column": "x"})
        np.testing.assert_allclose(ours, getattr(after, method)(texts), atol=3e-5)
        np.testing.assert_allclose(ours, getattr(before, method)(texts), atol=3e-5)


def test_an_old_model_keeps_its_length_its_lower_casing_and_its_dense_weights(encoder, tmp_path):
    base = Path(stack(encoder, tmp_path / "base", after=[layer := modules.Dense(64, 8)]))
    (base / "sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (base / "1_Pooling/config.json").write_text(json.dumps(flags))
    (base / "2_Dense/model.safetensors").unlink()
    torch.save(layer.state_dict(), base / "2_Dense/pytorch_model.bin")
    recipe = Embedding(model=str(base), train=write_jsonl(tmp_path / "a.jsonl", pairs(6)), long_texts="cut")
    trainer = fit(recipe, tmp_path / "run", **QUICK)
    texts, peer = ["ABCDEFG one", "abcdefg two", "b"], SentenceTransformer(str(tmp_path / "run/model"))
    ours = vectors(tmp_path, [{"text": text} for text in texts])
    np.testing.assert_allclose(ours, peer.encode(texts), atol=1e-5)
    np.testing.assert_allclose(ours[0], ours[1], atol=1e-6)
    assert (peer.max_seq_length, peer[1].pooling_mode) == (9, ("cls", "mean"))
    assert_identical(peer[2].state_dict(), trainer.model.sentence_head.layers["2_Dense"].state_dict())
    assert 0 < (peer[2].linear.weight - layer.linear.weight).abs().max() < 0.01


def test_e5_gets_its_prefixes_and_a_flag_replaces_them(tmp_path):
    base = save_encoder(tmp_path / "e5-small-v2")
    rows = [("question", "answer", "negative"), ("a", "b", "c")]
    assert read(base, tmp_path / "a.csv", rows)[1] == [["query: a", "passage: b", "passage: c"]]
    assert read(base, tmp_path / "a.csv", query_prompt="", document_prompt="> ")[1] == [["a", "> b", "> c"]]
    fit(Embedding(model=base, train=write_jsonl(tmp_path / "b.jsonl", labelled(8))), tmp_path / "run", **QUICK)
    peer = SentenceTransformer(str(tmp_path / "run/model"))
    assert (peer.prompts, peer.default_prompt_name) == ({"query": "query: ", "document": "passage: "}, "query")
    np.testing.assert_allclose(vectors(tmp_path, [{"text": "ab"}]), peer.encode(["query: ab"], prompt=""), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", {"type": "sentence_transformers.models.LayerNorm"}, "models.LayerNorm as its module 2"),
        ("modules.json", {"type": "custom.Dense"}, "custom.Dense as its module 2"),
        ("modules.json", {"path": "../elsewhere"}, "keeps its Dense module in '../elsewhere'"),
        ("modules.json", {"path": None}, "not as sentence-transformers writes it"),
        ("2_Dense/config.json", {"use_residual": True}, "sets use_residual in its Dense module"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "the activation os.system"),
        ("2_Dense/config.json", {"out_features": 9}, "Cannot load 2_Dense"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "the pooling 'median'"),
        ("sentence_bert_config.json", {"query_length": 32}, "sets query_length in its Transformer module"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "is a SparseEncoder"),
    ],
)
def test_a_module_that_cannot_be_honoured_is_refused_by_name(encoder, tmp_path, file, change, message):
    base = Path(stack(encoder, tmp_path / "base", after=[modules.Dense(32, 8)]))
    if file == "modules.json":
        *first, last = json.loads((base / file).read_text())
        (base / file).write_text(json.dumps([*first, last | change]))
    else:
        edit(base / file, **change)
    with pytest.raises(UsageError, match=message):
        read(str(base), tmp_path / "a.jsonl", pairs(3))[0].build_model()


def test_an_encoder_needs_no_pooler(tmp_path):
    base = save_encoder(tmp_path / "base", "roberta")
    AutoModel.from_pretrained(base, add_pooling_layer=False).save_pretrained(base)
    fit(Embedding(model=base, train=write_jsonl(tmp_path / "a.jsonl", pairs(6))), tmp_path / "run", **QUICK)
    expected = SentenceTransformer(str(tmp_path / "run/model")).encode(["ab"])
    np.testing.assert_allclose(vectors(tmp_path, [{"text": "ab"}]), expected, atol=1e-5)


def test_a_file_that_a_hub_lacks_is_told_from_one_that_cannot_be_fetched(tmp_path, monkeypatch, caplog):
    class Hub(SimpleHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404 if "plain" in self.path else 403)

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(sentence_config, "hf_hub_download", partial(hf_hub_download, **options))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert sentence_config.find_file("someone/plain", "modules.json") is None
        with pytest.raises(UsageError, match=r"Cannot fetch modules\.json"):
            sentence_config.find_file("someone/barred", "modules.json")
        hub.shutdown()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sentence_config.find_file("someone/barred", "modules.json") is None
    assert "taken to have none" in caplog.text


def test_a_model_without_states_of_its_tokens_is_refused(tmp_path):
    recipe = Embedding(model=save_encoder(tmp_path / "dpr", "dpr"), train=write_jsonl(tmp_path / "a.jsonl", pairs(6)))
    with pytest.raises(UsageError, match="is a DPRQuestionEncoder"):
        fit(recipe, tmp_path / "run", **QUICK)


def test_a_new_document_prompt_replaces_the_old_one_under_its_own_name_too(encoder, tmp_path):
    base = stack(encoder, tmp_path / "base", prompts={"query": "q ", "passage": "p ", "title": "p "})
    recipe, _ = read(base, tmp_path / "a.jsonl", pairs(3), document_prompt="d ")
    assert recipe.reading.sentence_config.prompts == {"query": "q ", "document": "d ", "passage": "d ", "title": "p "}


# Evaluation


def ranks_of(queries, candidates, is_right):
    scores = torch.nn.functional.cosine_similarity(torch.tensor(queries)[:, None], torch.tensor(candidates), dim=2)
    orders = scores.argsort(descending=True).tolist()
    return np.array(
        [
            next((rank for rank, other in enumerate(order, 1) if is_right(query, other)), math.inf)
            for query, order in enumerate(orders)
        ]
    )


def assert_scores(metrics, ranks):
    assert 0 < (ranks == 1).mean() < 1
    assert metrics["eval/recall_at_1"] == pytest.approx((ranks == 1).mean())
    assert metrics["eval/mrr"] == pytest.approx((1 / ranks).mean())


def test_labelled_texts_are_scored_by_their_nearest_training_text(encoder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(search, "_SCORES_AT_ONCE", 500)
    train, held = labelled(80), [*labelled(30, seed=1), {"text": "new", "label": "unseen"}]
    files = ["--recipe.train", write_jsonl(tmp_path / "a.jsonl", train)]
    files += ["--recipe.eval", write_jsonl(tmp_path / "b.jsonl", held), "--recipe.model", encoder]
    assert main(["check", "embedding", *files, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["train_examples"], facts["eval_examples"], facts["labels"]["abxyz"]) == (80, 31, 20)
    assert main(["train", "embedding", *files, "--steps=25", "--lr=3e-3", f"--output-dir={tmp_path / 'run'}"]) == 0
    assert "80 training, 31 evaluation" in "".join(capsys.readouterr())

    def ranks(folder):
        queries, candidates = (SentenceTransformer(folder).encode([r["text"] for r in rows]) for rows in (held, train))
        return ranks_of(queries, candidates, lambda query, other: held[query]["label"] == train[other]["label"])

    after, metrics = ranks(str(tmp_path / "run/model")), result_of(tmp_path / "run")["metrics"]
    assert_scores(metrics, after)
    assert (after == 1).mean() > (ranks(encoder) == 1).mean()
    (misses,) = json.loads((tmp_path / "run/tables.json").read_text()).values()
    assert {miss["text"] for miss in misses} == {row["text"] for row, rank in zip(held, after, strict=True) if rank > 1}
    labels = {row["text"]: row["label"] for row in train}
    for miss in misses[1:]:
        assert labels[miss["nearest"]] == miss["its label"] != miss["label"] == labels[miss["nearest right one"]]

    other = write_csv(tmp_path / "c.csv", [("note", "team"), *(row.values() for row in held)])
    assert main(["evaluate", str(tmp_path / "run"), other, "--text-column=note", "--label-column=team", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx({k: v for k, v in metrics.items() if "eval/" in k})


def test_anchors_are_scored_among_the_distinct_candidates(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_SCORES_AT_ONCE", 300)
    held = [row | {"passage": row["query"] + "a"} if number % 6 else row for number, row in enumerate(ragged(30))]
    held += [{"query": "aaa", "passage": held[0]["passage"], "neg": [held[1]["passage"]]}]
    base = stack(encoder, tmp_path / "base", prompts=PROMPTS)
    files = {"train": write_jsonl(tmp_path / "a.jsonl", pairs(9, 1)), "eval": write_jsonl(tmp_path / "b.jsonl", held)}
    metrics = fit(Embedding(model=base, **files), tmp_path / "run", **QUICK).result.metrics
    peer, matches = SentenceTransformer(str(tmp_path / "run/model")), {(row["query"], row["passage"]) for row in held}
    queries = sorted({row["query"] for row in held})
    candidates = sorted({text for row in held for text in (row["passage"], *row["neg"])})
    found = peer.encode_query(queries), peer.encode_document(candidates)
    assert_scores(metrics, ranks_of(*found, lambda query, other: (queries[query], candidates[other]) in matches))


@pytest.mark.parametrize("rows", [ragged(200), labelled(200)], ids=["pairs", "labelled"])
def test_a_query_meets_a_bounded_number_of_candidates_and_a_tie_is_a_miss(encoder, tmp_path, monkeypatch, rows):
    monkeypatch.setattr(search, "MOST_CANDIDATES", 30)
    recipe, _ = read(encoder, tmp_path / "a.jsonl", rows, eval_fraction=0.5)
    chunks = list(recipe.reading.data.eval._chunks())
    assert sum(len(right) for _, _, right, _ in chunks) == len(recipe.reading.data.eval.queries)
    assert all(20 < right.shape[1] <= 38 and right.any(1).all() for _, _, right, _ in chunks)
    assert recipe.summarize({"vectors": torch.ones(len(recipe.reading.data.eval), 1)})["recall_at_1"] == 0


def test_an_anchor_is_held_out_with_all_its_pairs(encoder, tmp_path):
    recipe, trained = read(encoder, tmp_path / "a.jsonl", ragged(100), eval_fraction=None)
    facts = recipe.describe()
    assert (len(trained), facts["eval_examples"], facts["overlap"], facts["duplicates"]) == (90, 10, 0, 0)


def test_scores_that_flatter_get_a_warning(encoder, tmp_path, caplog):
    rows = pairs(30)
    read(encoder, tmp_path / "a.jsonl", rows, eval=write_jsonl(tmp_path / "b.jsonl", pairs(20, seed=1)))
    assert not caplog.text
    mirrored = [{"query": row["passage"], "passage": row["query"]} for row in rows[:2]]
    read(encoder, tmp_path / "a.jsonl", eval=write_jsonl(tmp_path / "c.jsonl", [*mirrored, rows[5]]))
    assert "among only 3 texts" in caplog.text
    assert "3 of the evaluation examples are also in the training data" in caplog.text


# Files


@pytest.mark.parametrize(
    ("rows", "fields", "expected"),
    [
        ([("Answer", "id", "Question"), ("b", 0, "a"), ("d", 1, "c"), ("", 2, "e")], {}, ["a b", "c d"]),
        ([("anchor", "positive", "negative_1", "negative_2"), "abcd", ("e", "f", "", "g")], {}, ["a b c d", "e f g"]),
        ([("query", "pos", "neg"), ("a", "['b', 'c']", '["d"]'), ("e", "[1]", "[]")], {}, ["a b d", "a c d", "e [1]"]),
        (
            [("query", "pos", "neg"), ("a", "['b', nan]", '["c", null, 1]'), ("d", "e", "[None]")],
            {},
            ["a b c 1", "d e"],
        ),
        ([("query", "passage", "label"), "abY", "acN"], {}, ["a b c"]),
        ([("anchor", "positive", "neg"), ("a", "b", "['c', 'd']")], {"max_negatives": 1}, ["a b c"]),
        ([("anchor", "positive", "neg"), "abc", "def"], {"negative_column": "none"}, ["a b", "d e"]),
        (
            ["abcd"],
            {"header": False, "anchor_column": 2, "positive_column": 1, "negative_column": "4,3"},
            ["b a d c"],
        ),
        ([("sentence1", "sentence2", "label"), "ab0", "ac1", "de0", "fg1", ("h", "i", "")], {}, ["a c b", "f g"]),
        ([("text1", "text2", "ok"), ("a", "b", "yes"), ("a", "c", "no")], {"label_column": "ok"}, ["a b c"]),
        ([("text", "text_pair", "label"), "ab1", "ac0"], {}, ["a b c"]),
        ([("text1", "text2", "score"), "ab3", "cd0"], {"label_column": "none"}, ["a b", "c d"]),
        ([("question", "answer", "category"), "abx", "cdy"], {}, ["a b", "c d"]),
        ([("question", "answer", "topic"), "abx", "cdx", "efy"], {"text_column": "question"}, ["a c", "c a", "e"]),
    ],
)
def test_the_forms_of_a_file(encoder, tmp_path, rows, fields, expected):
    assert [*map(" ".join, read(encoder, tmp_path / "a.csv", rows, **fields)[1])] == expected


def test_what_is_left_out_is_named(encoder, tmp_path, caplog):
    rows = [{"query": "a", "title": "t", "passage": text, "label": int(text == "b")} for text in "bcde"]
    rows += [{"query": "z", "passage": "y", "label": 0}, {"query": "x" * 20, "passage": "w" * 20, "label": 1}]
    facts = read(encoder, tmp_path / "a.jsonl", rows, max_negatives=2, max_length=10)[0].describe()
    assert (facts["rows"], facts["dropped"], facts["truncated"], facts["negatives"]) == (6, 1, 2, 2)
    for words in ("anchor has none in any row: ", "a.jsonl, line 5", "to 2 negatives", "'title' is not shown"):
        assert words in caplog.text


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        ([("sentence1", "sentence2", "score"), "ab1", ("c", "d", "high")], {}, "line 3, column 'score': expected 1"),
        ([("premise", "hypothesis", "label"), "ab0", "cd1", "ef2"], {}, "classes of an inference task"),
        ([("query", "passage", "ok"), *["ab1"] * 600, "cd0"], {}, "line 602: the column 'ok' looks like a verdict"),
        ([("query", "passage", "sim"), ("a", "b", "0.25")], {}, "the column 'sim' looks like a verdict"),
        ([("query", "passage", "human_grade"), "ab3"], {}, "the column 'human_grade' looks like a verdict"),
        ([("query", "passage", "ok"), "abY", "cdN"], {}, "line 3: the column 'ok' looks like a verdict"),
        ([("query", "passage", "ok"), ("a", "b", "NA"), "cd0"], {}, "line 3: the column 'ok' looks like a verdict"),
        ([("query", "passage", "kind"), ("a", "b", "Positive"), ("a", "c", "Negative")], {}, "line 3: .* 'kind' looks"),
        ([("text1", "text2", "nli"), ("a", "b", "entailment"), ("a", "c", "neutral")], {}, "line 3: .* 'nli' looks"),
        ([("query", "pos"), ("a", "[{'id': 1, 'text': 'b'}]")], {}, "line 2, column 'pos': .* found an object"),
        ([("query", "passage"), "ab", "cb"], {}, "one positive alone"),
        ([("query", "passage"), ("a", "b c"), ("d", "b\r\n c")], {}, "one positive alone"),
        ([("query", "passage"), "ab", "ac"], {}, "no text is a negative"),
        ([("text", "label"), "ax", "ax", "by"], {}, "No two training texts"),
        ([("query", "passage"), "ab"], {"negative_column": "passage"}, "both the positive and the negative"),
        ([("query", "passage"), "ab"], {"anchor_column": 1, "text_column": 2}, "not both"),
        ([("query", "passage"), "ab"], {"query_prompt": "x" * 200}, "leaves no room"),
        ([("question", "answer", "context"), "abc"], {}, "could each be the positive column"),
        ([("english", "french"), "ab"], {}, "For pairs, use --recipe.anchor_column"),
        ([("text", "label"), "ax", "by"], {}, "No two training texts"),
        ([("text", "label"), "ax", ("b", "['x', 'y']")], {}, "line 3 has 2 labels"),
        ([("text", "label"), "ax"], {"document_prompt": "x"}, "Leave --recipe.document_prompt out"),
    ],
)
def test_a_file_that_cannot_be_learnt_from_is_refused(encoder, tmp_path, rows, fields, message):
    with pytest.raises(UsageError, match=message):
        read(encoder, tmp_path / "a.csv", rows, **fields)


def test_predict_writes_the_same_vectors_in_each_format(encoder, tmp_path, capsys):
    base, model = stack(encoder, tmp_path / "base", prompts=PROMPTS), tmp_path / "run/model"
    fit(Embedding(model=base, train=write_jsonl(tmp_path / "a.jsonl", pairs(6))), tmp_path / "run", **QUICK)
    source = write_csv(tmp_path / "b.csv", [("id", "passage"), (1, ""), (2, "abc"), (3, " "), (4, "hgf" * 9)])
    for suffix in ("npy", "csv", "jsonl", "parquet"):
        assert main(["predict", str(model), source, "-o", str(tmp_path / f"out.{suffix}")]) == 0
    assert "line 2 and 1 more: blank" in capsys.readouterr().err
    matrix = np.load(tmp_path / "out.npy")
    assert (matrix.shape, matrix.dtype, np.isnan(matrix[::2]).all()) == ((4, 32), np.float32, True)
    np.testing.assert_allclose(matrix[1], SentenceTransformer(str(model)).encode_document("abc"), atol=1e-5)
    cells = [row["embedding"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]
    for written in (
        [json.loads(cell or "null") for cell in cells],
        [json.loads(line)["embedding"] for line in (tmp_path / "out.jsonl").read_text().splitlines()],
        pq.read_table(tmp_path / "out.parquet")["embedding"].to_pylist(),
    ):
        assert written[::2] == [None, None]
        np.testing.assert_array_equal(np.float32(written[1::2]), matrix[1::2])
    assert main(["predict", str(model), source, "--text-column=passage"]) == 0
    assert "embedded as neither" in capsys.readouterr().err
    assert main(["predict", str(model), source, "--anchor-column=id", "--positive-column=passage"]) != 0
    assert "Give only one of" in capsys.readouterr().err


def test_predict_takes_a_folder_s_files_and_a_list_s_one_text(encoder, tmp_path):
    fit(Embedding(model=encoder, train=write_jsonl(tmp_path / "a.jsonl", pairs(6))), tmp_path / "run", **QUICK)
    expected = vectors(tmp_path, [{"text": "ab\ncd"}, {"text": "ef"}])
    np.testing.assert_array_equal(vectors(tmp_path, [{"pos": ["ab\ncd"]}, {"pos": "['ef']"}]), expected)
    with pytest.raises(UsageError, match="line 2, column 'pos': found a list of 2 texts"):
        vectors(tmp_path, [{"pos": "a"}, {"pos": "['b', 'c']"}])
    (folder := tmp_path / "notes").mkdir()
    (folder / "a.txt").write_text("ab\ncd")
    (folder / "b.md").write_text("ef")
    predict(tmp_path / "run/model", str(folder), tmp_path / "notes.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "notes.npy"), expected)


def graded(count, seed=0):
    generator = random.Random(seed)
    return [
        {"sentence1": word(generator), "sentence2": word(generator), "score": number % 11 / 2}
        for number in range(count)
    ]


def test_grades_train_as_cosent_and_are_scored_by_their_correlation(tmp_path, encoder):
    files = {
        name: write_jsonl(tmp_path / f"{name}.jsonl", graded(12, seed)) for seed, name in enumerate(("train", "eval"))
    }
    settings = QUICK | {"batch_size": 12, "steps": 1, "best_metric": "none"}
    result = fit(Embedding(**files, model=encoder), tmp_path / "run", micro_batch_size=5, **settings).result

    def vectors(model, rows):
        return [
            model.encode([row[side] for row in rows], convert_to_tensor=True) for side in ("sentence1", "sentence2")
        ]

    base = SentenceTransformer(encoder)
    grades = torch.tensor([row["score"] for row in graded(12)])
    expected = CoSENTLoss(base).compute_loss_from_embeddings(vectors(base, graded(12)), grades)
    assert result.metrics["train/loss"] == pytest.approx(expected.item(), rel=1e-4)
    cosines = torch.cosine_similarity(*vectors(SentenceTransformer(str(tmp_path / "run/model")), graded(12, 1)))
    assert result.metrics["eval/spearman"] == pytest.approx(spearmanr(cosines, grades).statistic)
    assert result.baseline.keys() == {"eval/loss", "eval/spearman", "eval/pearson"}


def test_a_grade_may_have_a_decimal_comma_and_one_grade_alone_is_refused(tmp_path, encoder):
    rows = [("sentence1", "sentence2", "score"), ("a", "b", "1"), ("c", "d", "0"), ("e", "f", "2,5")]
    recipe = Embedding(train=write_csv(tmp_path / "a.csv", rows), model=encoder)
    assert [example.label for example in recipe.build_data().train] == [1, 0, 2.5]
    with pytest.raises(UsageError, match=r"has the grade 2\.5, so none is closer"):
        Embedding(train=write_csv(tmp_path / "b.csv", [rows[0], rows[3], rows[3]]), model=encoder).build_data()

"""The recipe seq2seq, against plain transformers and the field's own scorers."""

import gzip
import json
import random
import string
from pathlib import Path

import pytest
import sacrebleu
import sentencepiece
import torch
import transformers
from harness import assert_close, exported
from rouge_score.rouge_scorer import RougeScorer
from tiny_models import _save, _tokenizer, encoder_decoder_config, save_t5, write_csv, write_jsonl
from tokenizers import processors
from toys import fit
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from acctrain import UsageError, hf
from acctrain.cli import main
from acctrain.cli.predict import predict
from acctrain.recipes import Seq2Seq

LANGUAGES = {
    "mbart": ("en", "de"),
    "mbart50": ("en_XX", "de"),
    "nllb": ("eng_Latn", "deu_Latn"),
    "m2m_100": ("en", "de"),
    "marian": ("en", "de"),
}
PAIRS = [(f"a {letter} b", f"{letter} {letter} c") for letter in "defghi"]


def sentences(count, seed=0):
    generator = random.Random(seed)
    words = [generator.choices(["ab", "cd", "e", "fgh"], k=generator.randint(1, 5)) for _ in range(count)]
    return [{"source": " ".join(own), "target": " ".join(own[:3])} for own in words]


def save_family(folder, family):
    """A miniature with the family's real tokenizer class."""
    folder.mkdir()
    if family == "t5":
        return save_t5(folder)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    vocabulary = {piece: number for number, piece in enumerate([*pieces, ">>de<<", ">>fr<<"])}
    kind = {"mbart50": "mbart", "nllb": "m2m_100"}.get(family, family)
    if family == "bart":
        tokenizer = _tokenizer(model_input_names=["input_ids", "attention_mask"], bos_token="<start>")
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<start> $A <eos>", special_tokens=[("<start>", 0), ("<eos>", 2)]
        )
    elif family in ("mbart", "mbart50"):
        make = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
        tokenizer = make(vocab=[(piece, 0.0) for piece in pieces])
    elif family == "nllb":
        tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[])
    else:
        spm = folder / "pieces"
        options = {"model_type": "char", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([string.ascii_lowercase]), model_prefix=spm, **options
        )
        (folder / "vocab.json").write_text(json.dumps(vocabulary))
        files = [str(folder / "vocab.json"), f"{spm}.model"]
        is_marian = family == "marian"
        tokenizer = (
            transformers.MarianTokenizer(files[1], files[1], files[0])
            if is_marian
            else transformers.M2M100Tokenizer(*files)
        )
    ids = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1 if family == "marian" else 2}
    size = len(vocabulary) if family == "marian" else 320
    sizes = {"vocab_size": size, "decoder_vocab_size": size, "max_position_embeddings": 40, "scale_embedding": True}
    return _save(AutoModelForSeq2SeqLM, encoder_decoder_config(kind, **sizes, **ids), tokenizer, folder)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_t5(tmp_path_factory.mktemp("t5"))


def read(model, train, **fields):
    recipe = Seq2Seq(train=str(train), model=model, eval_fraction=0, **fields)
    return [recipe.reading.model.show(example) for example in recipe.build_data().train]


@pytest.mark.parametrize("family", ["t5", "bart", *LANGUAGES])
def test_each_family_trains_as_transformers_does_and_its_export_has_the_scores(tmp_path, family):
    base = save_family(tmp_path / "base", family)
    languages = dict(zip(("source_language", "target_language"), LANGUAGES.get(family, ()), strict=False))
    rows, held_out = sentences(24), list({row["source"]: row for row in sentences(9, 1)}.values())
    files = {"train": write_jsonl(tmp_path / "a.jsonl", rows), "eval": write_jsonl(tmp_path / "b.jsonl", held_out)}
    recipe = Seq2Seq(**files, model=base, beams=1 + (family == "mbart50"), **languages)
    settings = {
        "steps": 30,
        "batch_size": 24,
        "lr": 0.02,
        "precision": "fp32",
        "best_metric": "none",
        "eval_every": "never",
    }
    result = fit(recipe, tmp_path / "run", **settings).result

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    prefix = ">>de<< " if family == "marian" else ""
    inputs = tokenizer(
        [prefix + row["source"] for row in held_out],
        text_target=[row["target"] for row in held_out],
        padding=True,
        return_tensors="pt",
    )
    labels = inputs.pop("labels")
    labels[labels == tokenizer.pad_token_id] = -100
    # The first token of some families' targets is forced, and the last of the first mBART's is never written.
    is_scored = (labels != -100) & ~torch.isin(labels, torch.tensor(recipe.reading.model.prompt[-1:]))
    for folder, scores in ((base, result.baseline), (tmp_path / "run/model", result.metrics)):
        model = AutoModelForSeq2SeqLM.from_pretrained(folder)
        logits = model(**inputs, labels=labels).logits
        expected = torch.nn.functional.cross_entropy(logits[is_scored], labels[is_scored])
        assert scores["eval/loss"] == pytest.approx(expected.item(), rel=1e-4)

    texts = [text.strip() for text in tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)]
    right = [row["target"] for row in held_out]
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(right, texts, strict=True)]
    assert result.metrics["eval/chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, [right]).score)
    assert result.metrics["eval/bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, [right]).score)
    assert result.metrics["eval/rouge_l"] == pytest.approx(sum(rouge) / len(rouge))
    assert result.metrics["eval/chrf"] > result.baseline["eval/chrf"] + 10
    predict(tmp_path / "run", files["eval"], tmp_path / "out.jsonl")
    assert [json.loads(line)["generated_target"] for line in Path("out.jsonl").read_text().splitlines()] == texts
    assert main(["export", "run", "--output", "again"]) == 0


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_the_fast_paths_have_the_plain_model_s_gradients(tmp_path, family):
    """A rate of dropout that rounds to nothing takes the attention that is computed by hand."""
    base = save_family(tmp_path / "base", family)
    recipe = Seq2Seq(train=write_jsonl(tmp_path / "a.jsonl", sentences(7)), model=base)
    data = recipe.build_data()
    fast, plain = recipe.build_model(), AutoModelForSeq2SeqLM.from_pretrained(base)
    for module in fast.modules():
        if type(module).__name__.endswith("Attention") and isinstance(vars(module).get("dropout"), float):
            module.dropout = 1e-12
    batch = data.collate(list(data.train))
    recipe.loss(fast, batch)["loss"].total.backward()
    logits = plain(**batch["inputs"], **batch["decoder_inputs"]).logits.flatten(0, 1)
    torch.nn.functional.cross_entropy(logits[batch["scored"]], batch["targets"], reduction="sum").backward()
    torch.testing.assert_close(
        *([one.grad for one in model.parameters()] for model in (fast, plain)), rtol=1e-3, atol=1e-4
    )


def test_lora_is_merged_and_leaves_the_other_weights_alone(tmp_path, t5):
    recipe = Seq2Seq(train=write_jsonl(tmp_path / "a.jsonl", sentences(60)), model=t5, lora_rank=2)
    fit(recipe, tmp_path / "run", steps=3, lr=0.01, precision="fp32", best_metric="none")
    before = AutoModelForSeq2SeqLM.from_pretrained(t5).state_dict()
    after = exported(tmp_path / "run")
    changed = {name.split(".")[-2] for name in after if not after[name].equal(before[name])}
    assert changed == {"q", "k", "v", "o", "wi", "wo"}
    assert main(["export", "run", "--output", "again"]) == 0
    fit(Seq2Seq(train=recipe.train, model=t5, lora_rank=2), tmp_path / "next", steps=1, lr=0, init_from="run/model")
    assert_close(exported(tmp_path / "next"), after)


def test_every_form_of_a_file_gives_the_same_examples(tmp_path, t5):
    expected = read(t5, write_csv(tmp_path / "a.csv", [("source", "target"), *PAIRS]))
    assert expected[0] == "a d b<eos> -> <pad>[[d d c<eos>]]"
    objects = write_jsonl(tmp_path / "b.jsonl", [{"translation": {"de": de, "en": en}} for en, de in PAIRS])
    Path("train.en").write_text("\ufeff" + "".join(f"{en}\r\n" for en, _ in PAIRS) + "\n\n")
    Path("train.de.gz").write_bytes(gzip.compress("\n".join(de for _, de in PAIRS).encode()))
    Path("english.txt").write_text("\n".join(en for en, _ in PAIRS))
    news = [("Source", "Article", "Highlights"), *(("CNN", *pair) for pair in PAIRS)]
    forms = [
        (objects, {"source_language": "en", "target_language": "de"}),
        (objects, {"target_language": "DE"}),
        (write_csv(tmp_path / "c.csv", [("en", "de"), *PAIRS]), {"source_language": "en", "target_language": "de"}),
        (write_csv(tmp_path / "d.csv", news), {}),
        (
            write_csv(tmp_path / "f.csv", [("id", "source", "target"), *((1, *pair) for pair in PAIRS)]),
            {"target_language": "id"},
        ),
        (write_jsonl(tmp_path / "e.jsonl", [{"src": en.split(), "tgt": [de]} for en, de in PAIRS]), {}),
        ("train.en", {}),
        ("english.txt", {"train_targets": "train.de.gz"}),
    ]
    assert [read(t5, file, **fields) for file, fields in forms] == [expected] * len(forms)


def test_several_right_targets_are_all_trained_on_held_out_together_and_scored_against(tmp_path, t5):
    sources = [f"text {number}" for number in range(40)]
    files = [
        write_jsonl(tmp_path / "a.jsonl", [{"source": text, "target": ["x y", "z"]} for text in sources]),
        write_csv(tmp_path / "b.csv", [("source", "ref1", "ref2"), *((text, "x y", "z") for text in sources)]),
        write_csv(
            tmp_path / "c.csv", [("source", "target"), *((text, one) for one in ("x y", "z") for text in sources)]
        ),
    ]
    for file in files:
        recipe = Seq2Seq(train=file, model=t5)
        data = recipe.build_data()
        assert (len(data.train), len(data.eval), recipe.describe()["overlap"]) == (72, 4, 0)
        scores = recipe.summarize({"generated": ["z", "x y", "z", "no"]})
        assert scores["rouge_l"] == 0.75
        assert [row["generated"] for row in scores["Worst mistakes"]] == ["no"]


@pytest.mark.parametrize("text", ["Это очень простой пример текста", "这是一个简单的例子", "यह एक बहुत सरल उदाहरण है"])
def test_a_right_text_in_any_script_has_full_scores(text):
    assert hf.TextScorer([[text]])([text]).metrics == pytest.approx({"chrf": 100, "bleu": 100, "rouge_l": 1})


def test_a_long_source_is_cut_with_its_end_token_and_a_long_target_never_is(tmp_path, caplog):
    bart = save_family(tmp_path / "base", "bart")
    rows = [("source", "target"), ("a" * 99, "b"), ("c", "d" * 99), *PAIRS]
    examples = read(bart, write_csv(tmp_path / "a.csv", rows))
    assert (len(examples), examples[0]) == (7, f"<start>{'a' * 38}<eos> -> <eos><start>[[b<eos>]]")
    assert "to the source's first 40 tokens" in caplog.text
    assert "whose target has more than the model's 38 tokens" in caplog.text


def test_bad_input_is_refused_with_its_cause(tmp_path, t5, decoder):
    Path("a.en").write_text("one\ntwo\nthree\n")
    Path("a.de").write_text("eins\nzwei\n")
    Path("alone.en").write_text("one\n")
    table = write_csv(tmp_path / "b.csv", [("source", "target"), *PAIRS])
    cases = [
        (t5, "a.en", {}, r"a\.en has 3 lines and a\.de has 2"),
        (t5, "a.en", {"target_language": "en"}, "seems to hold the targets"),
        (t5, "alone.en", {}, "needs one file of targets"),
        (
            t5,
            write_jsonl(tmp_path / "c.jsonl", [{"translation": {"de": "a", "en": "b"}}] * 2),
            {},
            "which way to translate",
        ),
        (
            t5,
            write_csv(tmp_path / "d.csv", [("source", "target"), ("yes", "да")]),
            {},
            "characters that .* cannot write",
        ),
        (t5, table, {"target_column": "source"}, "cannot be both"),
        (decoder, table, {}, "no encoder-decoder model"),
        (nllb := save_family(tmp_path / "nllb", "nllb"), table, {}, "has to be told the source language"),
        (nllb, table, {"source_language": "eng", "target_language": "de"}, "no one language 'de'.*deu_Latn"),
    ]
    for model, file, fields, message in cases:
        with pytest.raises(UsageError, match=message):
            read(model, file, **fields)


def test_parallel_lines_are_scored_and_predicted_with_the_run_s_prefix(tmp_path, t5, capsys):
    for name in ("train", "test"):
        for side, suffix in enumerate(("src", "tgt")):
            Path(f"{name}.{suffix}").write_text("\n".join(pair[side] for pair in PAIRS))
    recipe = Seq2Seq(train="train.src", eval="test.src", eval_targets="test.tgt", model=t5, prefix="do: ")
    loss = fit(recipe, tmp_path / "run", steps=2, precision="fp32").result.metrics["eval/loss"]
    for model in ("run", "run/model"):
        capsys.readouterr()
        assert main(["evaluate", model, "train.src", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(loss, rel=1e-5)
    Path("new.src").write_text("a\n\nb\n")
    predict(t5, "new.src", tmp_path / "out.jsonl", max_new_tokens=2)
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["generated_target"] is None for row in rows] == [False, True, False]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_writing_in_stages_gives_the_texts_of_one_call(tmp_path, monkeypatch, family):
    monkeypatch.setattr("acctrain.hf.encoder_decoder.text._FIRST_STAGE", 2)
    file = write_jsonl(tmp_path / "a.jsonl", sentences(19))
    recipe = Seq2Seq(train=file, model=save_family(tmp_path / "base", family), max_new_tokens=9)
    model = fit(recipe, tmp_path / "run", steps=30, lr=0.02, precision="fp32").model.eval()
    batch = recipe.reading.data.collate(list(recipe.reading.data.train))
    expected = recipe.tokenizer.batch_decode(model.generate(**batch["inputs"]), skip_special_tokens=True)
    texts, are_cut = zip(*recipe.reading.model.generate(model, batch), strict=True)
    assert list(texts) == [text.strip() for text in expected]
    assert set(are_cut) == {True, False}


def test_a_t5_whose_head_is_its_own_says_so_to_older_releases(tmp_path, t5):
    config = transformers.AutoConfig.from_pretrained(t5, scale_decoder_outputs=False)
    model = AutoModelForSeq2SeqLM.from_config(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained("base")
    AutoTokenizer.from_pretrained(t5).save_pretrained("base")
    fit(Seq2Seq(train=write_jsonl(tmp_path / "a.jsonl", sentences(9)), model="base"), tmp_path / "run", steps=1, lr=0)
    assert json.loads(Path("run/model/config.json").read_text())["tie_word_embeddings"] is False
    torch.testing.assert_close(AutoModelForSeq2SeqLM.from_pretrained("run/model").state_dict(), model.state_dict())

"""Copies and groups stay on one side of the split, so labels that mean nothing score at chance in every recipe."""

import random
import string
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_image_classification import save_base
from tiny_models import save_decoder, save_encoder, write_csv, write_jsonl
from toys import StopAt, fit

from acctrain import UsageError
from acctrain.cli import main
from acctrain.files.pixels.copies import SIDE, find_copies
from acctrain.files.prepared.splits import Split
from acctrain.recipes import (
    CausalLM,
    Embedding,
    ImageClassification,
    Preference,
    TextClassification,
    TokenClassification,
)

ITEMS = 60
SPELLINGS = (str, "{}.".format, "{} ".format, "{}!".format)


def meaningless(make_rows):
    """Shuffled rows, of which `make_rows` makes several from one random word, another word and a coin."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_letters, k=6)) for _ in range(2 * ITEMS)]
    rows = [row for item in range(ITEMS) for row in make_rows(words[item], words[-1 - item], item % 2)]
    return draw.sample(rows, len(rows))


def labelled(word, _, coin):
    return [{"text": spell(word), "label": "ab"[coin]} for spell in SPELLINGS]


def oversampled(word, _, coin):
    return [{"text": word, "label": "ab"[coin]}] * 4


def both_ways(word, other, coin):
    return [{"text1": a, "text2": b, "label": "ab"[coin]} for a, b in ((word, other), (other, word))] * 2


def mirrored(word, other, _):
    return [{"query": a, "passage": b} for a, b in ((word, other), (other, word), (f"{word}.", other))]


def answered(word, _, coin):
    return [{"prompt": spell(word), "response": "xy"[coin]} for spell in SPELLINGS]


def preferred(word, _, coin):
    return [{"prompt": word, "chosen": "xy"[coin] + end, "rejected": "yx"[coin] + end} for end in "1234"]


def tagged(word, _, coin):
    return [{"text": spell(word), "spans": [[0, 6, "AB"[coin]]]} for spell in SPELLINGS]


def pictures(folder):
    draw = np.random.default_rng(0)
    for item in range(ITEMS):
        (own := folder / "ab"[item % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(draw.integers(0, 256, (4, 4, 3), np.uint8)).resize((48, 48), Image.BICUBIC)
        picture.save(own / f"{item}.png")
        picture.save(own / f"again {item}.jpg", quality=70)
        picture.resize((36, 36)).save(own / f"small {item}.jpg")
    return str(folder)


# The recipe, its rows, its score, and what that may reach by luck.
CASES = {
    "spellings": (TextClassification, labelled, "accuracy", 0.75),
    "oversampled": (TextClassification, oversampled, "accuracy", 0.75),
    "pairs both ways": (TextClassification, both_ways, "accuracy", 0.75),
    "labelled vectors": (Embedding, labelled, "recall_at_1", 0.75),
    "mirrored vectors": (Embedding, mirrored, "recall_at_1", 0.3),
    "answers": (CausalLM, answered, "loss", -0.25),
    "preferences": (Preference, preferred, "accuracy", 0.75),
    "entities": (TokenClassification, tagged, "f1", 0.75),
    "pictures": (ImageClassification, None, "accuracy", 0.75),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("held_out", ["auto", pytest.param("rows", marks=pytest.mark.long)])
def test_labels_that_mean_nothing_score_at_chance_and_would_not_with_single_rows(tmp_path, case, held_out):
    kind, make_rows, metric, luck = CASES[case]
    save = save_decoder if kind in (CausalLM, Preference) else save_encoder if make_rows else save_base
    train = write_jsonl(tmp_path / "a.jsonl", meaningless(make_rows)) if make_rows else pictures(tmp_path / "photos")
    fields = {"eval_fraction": 0.3, "hold_out": held_out} | ({} if make_rows else {"augment": False, "image_size": 16})
    recipe = kind(model=save(tmp_path / "base"), train=train, **fields)
    settings = {"best_metric": "none", "eval_every": "never", "eval_at_start": False, "precision": "fp32"}
    score = fit(recipe, tmp_path / "run", steps=150, batch_size=32, lr=3e-3, **settings).result.metrics[
        f"eval/{metric}"
    ]
    assert ((-score if metric == "loss" else score) <= luck) == (held_out == "auto"), score


def patients(tmp_path):
    rows = [
        (f"note {number}" if number > 23 else "Thanks!", "ab"[number % 2], f"P{number % 23}") for number in range(200)
    ]
    return write_csv(tmp_path / "a.csv", [("text", "label", "patient"), *rows])


def test_a_column_of_groups_keeps_each_on_one_side_and_cannot_change_on_a_resume(encoder, tmp_path):
    recipe = TextClassification(model=encoder, train=patients(tmp_path), group_column="Patient")
    data = recipe.build_data()
    trained, held = ({row % 23 for row in split.rows} for split in (data.train, data.eval))
    assert (len(held), trained & held) == (2, set())
    fit(TextClassification(model=encoder, train=recipe.train), tmp_path / "run", StopAt(1), steps=2)
    with pytest.raises(UsageError, match=r"--recipe.group-column"):
        fit(recipe, tmp_path / "run", steps=2)


def test_a_fixed_opening_joins_no_conversations_and_a_shared_question_does(decoder, tmp_path):
    def held_out(question):
        turns = [[("user", question(n)), ("assistant", f"answer {n}")] for n in range(100)]
        rows = [{"messages": [{"role": role, "content": text} for role, text in own]} for own in turns]
        return CausalLM(model=decoder, train=write_jsonl(tmp_path / "a.jsonl", rows)).build_data().eval.rows

    assert len(held_out(lambda _: "Write a poem.")) == 10
    assert len({row % 20 for row in held_out(lambda number: f"Question {number % 20}")}) == 2


def test_a_validation_split_is_scored_and_the_test_split_is_left_for_evaluate(encoder, tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    for name, labels in {"train": "ab" * 15, "val": "aba", "test": "cc"}.items():
        write_csv(folder / f"{name}.csv", [("text", "label"), *((f"{name} {n}", one) for n, one in enumerate(labels))])
    data = TextClassification(model=encoder, train=str(folder)).build_data()
    assert (len(data.train), len(data.eval)) == (30, 3)
    assert len(TextClassification(model=encoder, train=str(folder), eval_fraction=0.2).build_data().train) == 24
    fit(TextClassification(model=encoder, train=str(folder)), tmp_path / "run", steps=1)
    assert main(["evaluate", str(tmp_path / "run"), str(folder)]) == 0
    assert "Labels seen only in evaluation: 'c'" in capsys.readouterr().err


def split_of(strata):
    digests = np.random.default_rng(0).integers(2**63, size=len(strata), dtype=np.uint64)
    return Split(SimpleNamespace(digests=digests, follows=np.zeros(len(strata), bool)), np.arange(len(strata)), strata)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=80), st.integers(0, 20))
def test_groups_are_held_out_whole_and_every_class_is_still_trained_on(examples, size):
    strata, groups = np.array(examples).T
    whole = split_of(strata)
    held = whole.hold_out(strata, size, groups)
    assert not {*groups[held]} & {*groups[~held]}
    assert {*strata[~held]} == {*strata}
    assert held.sum() <= (size and size + (1 + len({*strata})) * np.bincount(groups).max())
    assert whole.hold_out(strata, size, whole.rows).sum() == min(size, len(strata) - len({*strata}))


@pytest.mark.parametrize(
    ("sizes", "classes", "expected"),
    [
        ([100] * 12, [0, 1] * 6, [100, 100]),
        ([50] * 40, [0] * 36 + [1] * 4, [200, 50]),
        ([3000] * 3 + [3, 2], [0] * 5, [3005]),
    ],
)
def test_large_groups_still_give_each_class_a_score(sizes, classes, expected):
    groups, strata = np.repeat(np.arange(len(sizes)), sizes), np.repeat(classes, sizes)
    held = split_of(strata).hold_out(strata, min(len(groups) // 10, 500), groups)
    assert np.bincount(strata[held]).tolist() == expected


def test_paraphrases_that_are_paired_in_a_ring_stay_together(encoder, tmp_path):
    rows = [
        {"query": f"{item} way {n}", "passage": f"{item} way {(n + 1) % 3}"} for item in range(50) for n in range(3)
    ]
    (recipe := Embedding(model=encoder, train=write_jsonl(tmp_path / "a.jsonl", rows))).build_data()
    trained, held = (
        {row // 6 for row in split.rows} for split in (recipe.reading.examples.train, recipe.reading.examples.eval)
    )
    assert (len(held), trained & held) == (5, set())


def test_copies_are_found_among_many_pictures_and_a_fixed_camera_makes_none():
    draw = np.random.default_rng(0)
    originals = draw.integers(20, 230, (5000, SIDE * SIDE))
    scene = draw.integers(20, 230, SIDE * SIDE) + draw.integers(-3, 4, (40, SIDE * SIDE))
    pixels = np.concatenate([originals, originals[:500] + draw.integers(-4, 5, (500, SIDE * SIDE)) + 9, scene])
    keys = find_copies(pixels.astype(np.uint8), np.arange(len(pixels)), np.arange(len(pixels)) // 5500)
    assert (keys[:500] == keys[5000:5500]).all()
    assert (len({*keys[:5000]}), keys[5500:].any()) == (5000, False)

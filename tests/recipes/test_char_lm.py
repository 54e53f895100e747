"""recipes/char_lm.py: its split, its causality, its export and its refusals."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from acctrain import TrainConfig, Trainer, UsageError

char_lm = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "char_lm.py"))


def test_the_export_scores_the_last_tenth_as_reported(tmp_path):
    text = "to bé or 🐝\n" * 90 + "or to bé 🐝\n" * 10
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    recipe = char_lm["CharLM"](tmp_path / "text.txt", context=8, width=16)
    result = Trainer(recipe, TrainConfig(output_dir=tmp_path / "run", steps=10, precision="fp32")).fit()
    vocabulary = json.loads((tmp_path / "run/model/vocabulary.json").read_text())
    model = char_lm["GPT"](len(vocabulary), 8, 16, 2, 4)
    model.load_state_dict(load_file(tmp_path / "run/model/model.safetensors"))
    ids = torch.tensor([vocabulary.index(character) for character in text[990:]])
    # Each prediction is made from its prefix alone, so a look ahead in the batched pass would show.
    losses = [-model(ids[None, t // 8 * 8 : t + 1])[0, -1].log_softmax(0)[ids[t + 1]].item() for t in range(104)]
    assert result.metrics["eval/loss"] == pytest.approx(sum(losses) / 104, rel=1e-4)


@pytest.mark.parametrize(("content", "message"), [(None, "Cannot read"), (b"\xff" * 999, "UTF-8"), (b"a" * 640, "641")])
def test_refusals(tmp_path, content, message):
    if content:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        char_lm["CharLM"](tmp_path / "text.txt").build_data()

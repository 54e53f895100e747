"""How a job takes up a run."""

import pytest
from harness import BIN, assert_identical, contents, exported, run
from toys import Recorder, StopAt, Toy, fit, weights_of

from acctrain import Recipe, TrainConfig, Trainer, UsageError


def test_a_finished_run_says_so_and_overwrites_nothing(tmp_path, capsys):
    first = fit(Toy(), tmp_path, steps=4)
    before = contents(tmp_path)
    again = fit(Toy(), tmp_path, steps=4)
    assert "already finished" in capsys.readouterr().err
    assert (again.result, contents(tmp_path)) == (first.result, before)
    assert_identical(weights_of(again.model), weights_of(first.model))


def test_a_longer_run_with_new_intervals_carries_on(tmp_path):
    fit(Toy(), tmp_path / "longer", steps=4, schedule="constant")
    fit(Toy(), tmp_path / "longer", recorder := Recorder(), steps=9, schedule="constant", save_every=2, time_limit="1h")
    fit(Toy(), tmp_path / "whole", steps=9, schedule="constant")
    assert len(recorder.steps) == 5
    assert recorder.saves == ["step-00000006", "step-00000008", "step-00000009"]
    assert_identical(exported(tmp_path / "longer"), exported(tmp_path / "whole"))


def test_a_new_rate_and_decay_take_effect_and_are_mentioned(tmp_path, capsys):
    fit(Toy(), tmp_path, StopAt(2), steps=4, schedule="constant")
    trainer = fit(Toy(), tmp_path, recorder := Recorder(), steps=4, schedule="constant", lr=0.5, weight_decay=2.0)
    assert recorder.steps[0]["lr"] == 0.5
    assert trainer.model[0].weight.abs().max() < 1  # each step forgets the whole weight
    assert "lr (0.001 before, 0.5 now)" in capsys.readouterr().err


def test_fit_after_an_error_starts_from_clean_weights(tmp_path):
    trainer = Trainer(Toy(fault="raise"), TrainConfig(output_dir=tmp_path / "twice", steps=8))
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    trainer.fit()
    assert_identical(weights_of(trainer.model), weights_of(fit(Toy(), tmp_path / "once", steps=8).model))


def test_a_script_s_model_is_not_replaced_by_a_finished_run_that_it_never_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (
        Recipe.from_parts(model=Toy().build_model(), data=Toy().build_data(), loss=Toy().loss) for _ in "12"
    )
    Trainer(first).fit()
    with pytest.raises(UsageError, match="already finished"):
        Trainer(second).fit()


LATE_CLASSES = """
import sys
from toys import Toy

class Counter: ...

class Late(Toy):
    def build_model(self):
        sys.path.append("vendored")
        import late_module
        self.objects = [Counter(), late_module.Thing()]
        return super().build_model()

    def state_dict(self):
        return {"objects": self.objects}
"""


def test_a_checkpoint_may_hold_objects_whose_classes_come_with_the_recipe(tmp_path):
    (tmp_path / "late.py").write_text(LATE_CLASSES)
    (tmp_path / "vendored").mkdir()
    (tmp_path / "vendored/late_module.py").write_text("class Thing: ...")
    for steps in (2, 4):
        run(BIN / "acctrain", "train", "late.py", "--steps", steps, "--output-dir", "run", cwd=tmp_path)
    assert "step 4" in run(BIN / "acctrain", "export", "run", "--output", "again", cwd=tmp_path).stdout

"""The GPU path, on the stand-in device. One process runs all the `@on_device` functions, as a start takes long."""

import io
import json
import os
import random
import runpy
import shutil
import signal
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import NamedTuple
from unittest.mock import patch

import built_in
import pytest
import stand_in
import torch
from harness import ROOT, assert_close, assert_identical, exported
from jobs import Jobs
from tiny_models import save_encoder
from torch.nn import functional as F
from torch.utils.data import IterableDataset, TensorDataset, default_collate
from toys import StopAt, Toy, fit, points, told

import acctrain
from acctrain import Callback, Data, Mean, UsageError
from acctrain.cli import main
from acctrain.data.order import shuffled
from acctrain.data.transfer import to_device
from acctrain.hf.lora import nf4
from acctrain.parallel.norm import sum_of_squares

pytestmark = pytest.mark.timeout(func_only=True)  # The process of the jobs has a timeout of its own.
on_device = Jobs()


def run_jobs(folder, keys):
    stand_in.install()
    return on_device.run(folder, keys)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    return on_device.outcomes(request, run_jobs, tmp_path_factory.mktemp("stand-in"))


# The stand-in itself


@on_device()
def rules(folder):
    values, on_cpu = torch.arange(4.0, device=stand_in.NAME), torch.arange(4.0)
    deeds = {
        "arithmetic": lambda: values * values[1:2] + torch.tensor(2.0),
        "mixing": lambda: values + on_cpu,
        "mixing in a list": lambda: torch.cat([values, on_cpu]),
        "numpy": values.numpy,
        "item": lambda: values[0].item(),
        "bool": lambda: bool(values[0]),
        "tolist": values.tolist,
        "nonzero": values.nonzero,
        "a mask": lambda: values[values > 1],
        "an index on the CPU": lambda: values[torch.tensor([1])],
        "indexing the CPU": lambda: on_cpu[values.long()],
        "to the host": values.cpu,
        "to the device": lambda: on_cpu.pin_memory().to(values.device),
        "from pageable memory": lambda: on_cpu.to(values.device, non_blocking=True),
        "from pinned memory": lambda: on_cpu.pin_memory().to(values.device, non_blocking=True),
        "synchronize": torch.accelerator.synchronize,
    }
    found = {}
    for name, deed in deeds.items():
        stand_in.waits.clear()
        try:
            deed()
            found[name] = len(stand_in.waits)
        except (RuntimeError, TypeError):
            found[name] = "error"
    first = values.to("cpu", non_blocking=True)
    event = torch.get_device_module(values.device).current_stream().record_event()
    second = values.to("cpu", non_blocking=True)
    arrived = [first.equal(on_cpu), event.query()]
    event.synchronize()
    return found, [*arrived, first.equal(on_cpu), event.query(), second.equal(on_cpu)]


def test_the_stand_in_keeps_cuda_s_rules(rules):
    found, arrived = rules
    free, errors = {"arithmetic", "from pinned memory"}, {"mixing", "mixing in a list", "numpy", "indexing the CPU"}
    assert found == {name: 0 if name in free else "error" if name in errors else 1 for name in found}
    assert arrived == [False, False, True, True, False]


# The built-in recipes

CASES = [(name, precision) for name in built_in.NAMES for precision in ("fp32", "bf16", "fp16")]


@on_device(*CASES, long=[case for case in CASES if case[1] != ("bf16" if case[0] == "lora" else "fp32")])
def trained(folder, case):
    return built_in.Run.of(*case, folder, stand_in.waits)


def test_a_built_in_recipe_gives_the_cpu_s_results(trained, tmp_path):
    assert trained.device == stand_in.NAME
    trained.assert_like(built_in.Run.of(trained.name, "fp32", tmp_path))


def test_an_update_waits_for_the_device_once(trained):
    trained.assert_one_wait_an_update()


@on_device(*built_in.NAMES, long=["multi-label", "regression", "lora"])
def resumed(folder, name):
    return built_in.whole_and_resumed(name, "bf16", folder)


def test_a_built_in_recipe_resumes_bit_for_bit(resumed):
    assert_identical(*resumed)


@on_device("fp32", "bf16", "fp16", long=["bf16", "fp16"])
def sampled(folder, precision):
    return built_in.rounds_of_grpo(precision, folder)


def test_grpo_samples_and_steps_as_on_the_cpu(sampled, tmp_path):
    assert sampled[0] == stand_in.NAME
    built_in.assert_rounds_like_the_cpu_s(*sampled[1:], tmp_path)


class Noisy(Toy):
    """Its loss is a mean over examples, with noise that is drawn on the device."""

    def loss(self, model, batch):
        features, labels, _ = batch
        return F.cross_entropy(model(features + 5 * torch.randn_like(features)), labels)


@on_device()
def noisy(folder):
    return told(Noisy(eval_size=0), folder, steps=1, micro_batch_size=8)


def test_noise_that_is_drawn_on_the_device_is_not_taken_for_a_wrong_loss(noisy):
    assert noisy == ""


@on_device()
def commands(folder):
    make, printed = built_in.prepare("single-label", folder / "files"), io.StringIO()
    metrics = fit(make(), folder / "run", steps=2, precision="fp32").result.metrics
    trained = exported(folder / "run")
    shutil.rmtree(folder / "run/model")
    main(["export", str(folder / "run")])
    with redirect_stdout(printed):
        main(["evaluate", str(folder / "run"), "--json"])
    return metrics, json.loads(printed.getvalue()), trained, exported(folder / "run")


def test_export_and_evaluate_repeat_the_run_s_end(commands):
    metrics, scores, trained, again = commands
    assert scores["eval/loss"] == metrics["eval/loss"]
    assert_identical(again, trained)


@on_device()
def begun(folder):
    fit(Toy(), folder, StopAt(3), steps=6, ema_decay=0.5)
    return folder


def test_a_run_moves_from_the_device_to_the_cpu(begun, tmp_path):
    for folder in (begun, tmp_path):
        fit(Toy(), folder, steps=6, ema_decay=0.5)
    assert_close(exported(begun), exported(tmp_path))


# The recipes to copy


def train_example(folder, name):
    words = [f"{first}{second}" for first in "abcde" for second in "abcdef"]
    (folder / "texts.txt").write_text("\n".join(words))
    (folder / "table.csv").write_text("a,b\n" + "".join(f"{number},{number % 7}\n" for number in range(30)))
    encoder = save_encoder(folder / "encoder")
    kind, *arguments = {
        "a3c": ["A3C", "CartPole-v1", 2, 4],
        "char_lm": ["CharLM", folder / "texts.txt", 4, 16],
        "distillation": ["Distillation", folder / "texts.txt", encoder, encoder],
        "gan": ["Gan"],
        "multidirectional_rnn": ["MultidirectionalRNN", 4, 1],
        "regression": ["Regression", folder / "table.csv"],
    }[name]
    recipe = runpy.run_path(str(ROOT / "recipes" / f"{name}.py"))[kind](*arguments)
    sizes = {"batch_size": 400} if name in ("gan", "multidirectional_rnn") else {}
    return name, fit(recipe, folder / "run", steps=2, precision="fp32", **sizes).result.metrics


EXAMPLES = sorted(path.stem for path in (ROOT / "recipes").glob("*.py") if not path.stem.startswith(("train", "on_")))


@on_device(*EXAMPLES, long=EXAMPLES)
def example(folder, name):
    return train_example(folder, name)


def test_a_recipe_to_copy_gives_the_cpu_s_results(example, tmp_path):
    name, metrics = example
    _, expected = train_example(tmp_path, name)
    assert metrics.keys() == expected.keys()
    if name != "gan":  # its noise comes from the device's generator
        assert metrics == pytest.approx(expected, rel=1e-3, abs=1e-5)


# Pinning and prefetching


class Pair(NamedTuple):
    rows: torch.Tensor
    longest: int


@on_device()
def moved(folder):
    batch = {"pair": Pair(torch.ones(1).expand(3), 3), "lengths": [1, 2], "more": ([torch.arange(2)], "text")}
    stand_in.waits.clear()
    sent = to_device(batch, torch.device(stand_in.NAME))
    waits, tensors = list(stand_in.waits), [sent["pair"].rows, sent["more"][0][0]]
    rest = [sent["pair"].longest, sent["lengths"], sent["more"][1]]
    return waits, [(tensor.device.type, tensor.tolist()) for tensor in tensors], rest, batch["pair"].rows.is_pinned()


def test_a_batch_of_any_shape_is_moved_without_a_wait(moved):
    tensors = [(stand_in.NAME, [1, 1, 1]), (stand_in.NAME, [0, 1])]
    assert moved == ([], tensors, [3, [1, 2], "text"], False)


@on_device()
def resident(folder):
    features, labels, _ = (column.to(stand_in.NAME) for column in default_collate(points(40, 1)))
    recipe = acctrain.Recipe.from_parts(
        model=torch.nn.Linear(5, 2),
        data=Data(TensorDataset(features, labels), fingerprint="points"),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    )
    fit(recipe, folder, counter := built_in.Waits(stand_in.waits), steps=4, batch_size=4, micro_batch_size=2)
    return counter.by_step


def test_data_that_lies_on_the_device_adds_no_wait(resident):
    assert {step: len(waits) for step, waits in resident.items()} == {3: 1, 4: 1}, resident


SETTINGS = {"steps": 5, "batch_size": 4, "micro_batch_size": 2, "lr": 0.05}
THIRD_BATCH = shuffled(0, 0, 40, 8, 12)


class Points:
    """Augmented with the global generators, and by the run's progress."""

    def __init__(self, before_reading, paced):
        self.rows, self.scale, self._before_reading, self._paced = points(40, 1), 1.0, before_reading, paced

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self._before_reading(index)
        features, *rest = self.rows[index]
        noise = random.random() * (acctrain.progress().fraction if self._paced else 1)
        return self.scale * features + torch.randn(5) * noise, *rest


class Streamed(IterableDataset):
    def __init__(self, examples):
        self._examples = examples

    def __iter__(self):
        return map(self._examples.__getitem__, shuffled(0, 0, 40, 0, 40))


@dataclass
class Augmented(Toy):
    streams: bool = False
    paced: bool = True
    trouble: str = ""
    """What reading one of the third step's examples does: raise, or hang after a signal."""

    def build_data(self):
        self.events, self.examples = [], Points(self._before_reading, self.paced)
        return Data(Streamed(self.examples) if self.streams else self.examples, fingerprint="points")

    def build_optimizer(self, model, config):
        optimizer = torch.optim.SGD(model.parameters(), lr=config.lr)
        optimizer.register_step_pre_hook(lambda *_: self.events.append(("step", random.random())))
        return optimizer

    def loss(self, model, batch):
        if model.training:
            self.events.append(("pass", len(stand_in.waits)))
        return super().loss(model, batch)

    def _before_reading(self, index):
        self.events.append(("read", len(stand_in.waits)))
        if index == THIRD_BATCH[1] and self.calls:
            if self.trouble == "raise":
                raise OSError("torn")
            if self.trouble == "hang":
                os.kill(os.getpid(), signal.SIGUSR1)
                time.sleep(1000)


class Curriculum(Callback):
    def __init__(self, recipe):
        self._recipe = recipe

    def on_step(self, trainer, metrics):
        self._recipe.examples.scale = 1 + trainer.step


class Watcher(Curriculum):
    """It could change the data, and does so only once."""

    def on_step(self, trainer, metrics):
        trainer.log({"scale": self._recipe.examples.scale})
        if trainer.step == 4:
            self._recipe.examples.rows.reverse()


def train_augmented(folder, kind):
    recipe = Augmented(streams=kind == "stream", dropout=0.2)
    callbacks = {"curriculum": [Curriculum(recipe)], "callback": [Watcher(recipe)]}.get(kind, [])
    fit(recipe, folder, *callbacks, **SETTINGS)
    return kind, recipe.events, exported(folder)


@on_device("indexed", "stream", "callback", "curriculum")
def augmented(folder, kind):
    return train_augmented(folder, kind)


def test_prefetching_changes_no_result(augmented, tmp_path):
    kind, events, weights = augmented
    _, expected_events, expected = train_augmented(tmp_path, kind)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-6)
    assert [event for event in events if event[0] == "step"] == [
        event for event in expected_events if event[0] == "step"
    ]


def test_the_next_batch_is_read_before_the_update_s_wait_unless_a_callback_keeps_changing_it(augmented):
    kind, events, _ = augmented
    ends = [place for place, event in enumerate(events) if event[0] == "step"]
    third = events[ends[1] + 1 : ends[2]]
    expected = {
        "indexed": "pass read read pass read read",
        "stream": "pass pass read read read read",
        "callback": "pass read read pass read read",
        "curriculum": "read read pass read read pass",
    }
    assert " ".join(what for what, _ in third) == expected[kind]
    assert len({waits for _, waits in third}) == 1


@on_device("indexed", "workers", "stream")
def torn(folder, kind):
    recipe = Augmented(streams=kind == "stream", trouble="raise")
    recipe.calls = int(kind == "workers")  # a worker's copy of the recipe never makes a pass
    trainer = acctrain.Trainer(
        recipe, acctrain.TrainConfig(output_dir=folder, loader_workers=recipe.calls, check_data=False, **SETTINGS)
    )
    with pytest.raises(OSError, match="torn") as raised:
        trainer.fit()
    return kind, trainer.step, raised.value.__notes__


def test_an_error_in_a_prefetched_batch_belongs_to_its_own_step(torn):
    kind, step, notes = torn
    assert step == 2
    if kind == "stream":
        assert notes == ["This was in reading the stream's batch for step 3."]
    else:
        assert notes == [f"This was in step 3, in the training example {THIRD_BATCH[1]}, which cannot be read."]


@on_device("indexed", "stream")
def stalled(folder, kind):
    fields = {"streams": True, "paced": False} if kind == "stream" else {}  # a replay does not repeat the progress
    result = fit(Augmented(**fields, trouble="hang"), folder / "broken", **SETTINGS).result
    fit(Augmented(**fields), folder / "broken", **SETTINGS)
    fit(Augmented(**fields), folder / "whole", **SETTINGS)
    return (result.stop_reason, result.step), exported(folder / "broken"), exported(folder / "whole")


def test_a_prefetch_that_hangs_is_given_up_and_the_update_before_it_is_kept(stalled):
    end, broken, whole = stalled
    assert end == ("signal", 2)
    assert_identical(broken, whole)


# What is slow on a GPU


class Overflowing(Toy):
    """Its activations outgrow fp16 in evaluation, and in training from the third step on."""

    def loss(self, model, batch):
        scale = 1e6 if acctrain.progress().step >= 2 or not model.training else 1.0
        logits = model[0](scale * batch[0])
        self.types += [logits.dtype] * model.training
        return F.cross_entropy(model[1:](logits / scale), batch[1])

    def summarize(self, metrics):
        return {}


@on_device()
def on_a_t4(folder):
    (recipe := Overflowing()).types = []
    with patch("acctrain.update.precision.has_fast_fp16", return_value=True):
        metrics = fit(recipe, folder, steps=6, precision="auto").result.metrics
        fit(recipe, folder, steps=7, precision="auto")
    return metrics, recipe.types


def test_auto_takes_fp16_where_there_is_no_bf16_and_fp32_for_what_overflows(on_a_t4, tmp_path):
    (recipe := Overflowing()).types = []
    assert on_a_t4[0] == pytest.approx(fit(recipe, tmp_path, steps=6).result.metrics, rel=0.01)
    half, full = torch.float16, torch.float32
    assert on_a_t4[1] == [half, half] + [half, full] * 3 + [full] + [full]  # The last step is a second job's.


@on_device()
def kernels(folder):
    """How attention and the products were allowed to run, in training and in evaluation."""
    seen, attention = set(), F.scaled_dot_product_attention

    def noting(*args, **kwargs):
        cuda = torch.backends.cuda
        seen.add(
            (torch.is_autocast_enabled(stand_in.NAME), cuda.cudnn_sdp_enabled(), torch.get_float32_matmul_precision())
        )
        return attention(*args, **kwargs)

    torch.backends.cuda.enable_cudnn_sdp(True)
    with patch.object(F, "scaled_dot_product_attention", noting):
        fit(built_in.prepare("single-label", folder / "files")(), folder / "run", steps=1, precision="bf16")
    return seen, torch.get_float32_matmul_precision()


def test_no_shape_reaches_cudnn_and_evaluation_alone_uses_tf32(kernels):
    assert kernels == ({(True, False, "highest"), (False, False, "high")}, "highest")


@on_device()
def packed_nf4(folder):
    weight = (torch.randn(512, 128) * torch.logspace(-42, 3, 512)[:, None]).bfloat16()
    return weight, nf4.pack(weight, torch.device(stand_in.NAME))


def test_nf4_that_is_packed_on_the_device_has_the_bits_of_bitsandbytes_on_a_cpu(packed_nf4):
    weight, packed = packed_nf4
    codes, state = nf4.functional().quantize_4bit(weight.float(), blocksize=nf4.BLOCK, quant_type="nf4")
    assert packed.equal(torch.cat([codes.flatten(), state.absmax.view(torch.uint8)]))


# Values that are read late


@on_device()
def norm(folder):
    dtypes = torch.float16, torch.float32, torch.bfloat16, torch.float16, torch.float64
    tensors = [torch.full((100,), 2.0**14, dtype=dtype, device=stand_in.NAME) for dtype in dtypes]
    stand_in.waits.clear()
    return sum_of_squares(tensors), len(stand_in.waits)


def test_the_norm_of_mixed_types_takes_one_wait_and_does_not_overflow(norm):
    assert norm == (pytest.approx(500 * 2.0**28), 1)


class Miscounting(Toy):
    def loss(self, model, batch):
        loss = super().loss(model, batch)["loss"]
        return {"loss": loss, "odd": Mean(loss, -batch[2].sum() - 1)}


@on_device()
def miscounted(folder):
    with pytest.raises(UsageError) as raised:
        fit(Miscounting(), folder, **SETTINGS)
    return str(raised.value)


def test_a_negative_count_on_the_device_is_refused(miscounted):
    assert "for 'odd'. It must be 0 or more" in miscounted


def train_with_fault(folder, fault):
    result = fit(Toy(fault=fault, sgd=True, batch_norm=fault != "oom"), folder, steps=6, batch_size=8, lr=0.05).result
    return fault, result.metrics, exported(folder)


@on_device("nan", "nan-gradient", "oom")
def faulty(folder, fault):
    return train_with_fault(folder, fault)


def test_a_bad_update_is_skipped_and_too_large_a_pass_is_halved_as_on_the_cpu(faulty, tmp_path):
    fault, metrics, weights = faulty
    _, expected_metrics, expected = train_with_fault(tmp_path, fault)
    assert metrics == pytest.approx(expected_metrics, rel=1e-5)
    assert metrics.get("train/skipped", 0) == (fault != "oom")
    torch.testing.assert_close(weights, expected)

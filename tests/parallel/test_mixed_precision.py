"""Sharding in bf16: what is gathered, what stays whole, and what evaluation sees."""

from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from accelerate.utils import patch_environment
from harness import assert_identical, exported, on_ranks
from tiny_models import save_decoder, write_jsonl
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from toys import StopAt, Toy, fit, told

from acctrain.recipes import CausalLM

SETTINGS = {"steps": 4, "batch_size": 6, "lr": 0.02, "eval_every": 2}
WIDTH = 40


class Block(nn.Module):
    """It has a norm that is recomputed, and a layer that runs outside autocast."""

    def __init__(self):
        super().__init__()
        self.norm, self.inner, self.gate = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, states):
        with torch.autocast("cpu", enabled=False):
            gate = self.gate(states.float()).sigmoid()
        return states.float() + gate * self.inner(checkpoint(self.norm, states.float(), use_reentrant=False))


class Matrices(TorchDispatchMode):
    """Notes each tensor of a layer's size that is made, to count those that still have their memory."""

    def __init__(self):
        super().__init__()
        self.made = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.numel() == WIDTH * WIDTH:
            storage = StorageWeakRef(result.untyped_storage())
            self.made[storage.cdata] = storage
        return result

    def whole(self):
        storages = [torch.UntypedStorage._new_with_weak_ptr(key) for key, one in self.made.items() if not one.expired()]
        return sum(storage.nbytes() >= 2 * WIDTH * WIDTH for storage in storages)


@dataclass
class Deep(Toy):
    sgd: bool = True
    counts: bool = False

    def build_model(self):
        return nn.Sequential(
            nn.Linear(5, WIDTH), *(Block() for _ in range(6)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2)
        )

    def loss(self, model, batch):
        if not model.training:  # as the built-in recipes do
            with torch.autocast("cpu", enabled=False):
                return super().loss(model, batch)
        if not self.counts:
            return super().loss(model, batch)
        with Matrices() as matrices:
            scores = super().loss(model, batch)
        self.whole = matrices.whole()
        return scores


class Clamping(Toy):
    def build_model(self):
        model = nn.Sequential(nn.Linear(5, 2), nn.LayerNorm(2))
        model[1].forward = lambda states: states * model[1].weight.data.clamp_(max=0.5) + model[1].bias
        return model


class Unusual(nn.Module):
    """It uses matrices in fp32: its own, its child's, and those of both kinds of spectral norm."""

    def __init__(self):
        super().__init__()
        self.router, self.token = nn.Parameter(torch.randn(5, 5)), nn.Parameter(torch.randn(1, 5))
        self.child, self.hooked = nn.Linear(5, 5, bias=False), nn.utils.spectral_norm(nn.Linear(5, 5))
        self.parametrized = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 2))

    def forward(self, states):
        with torch.autocast("cpu", enabled=False):
            states = states.float() @ self.router @ self.child.weight
        states[states[:, 0] > 0] = self.token
        return self.parametrized(self.hooked(states))


class WithUnusualLayers(Toy):
    def build_model(self):
        return nn.Sequential(nn.Linear(5, 5), Unusual())


def language_model(folder, kind, **fields):
    files = {"train": str(folder / "rows.jsonl"), "eval": str(folder / "rows.jsonl")}
    return CausalLM(model=str(folder / kind), prompt_column="text", response_column="label", **files, **fields)


MODELS = {
    "llama": ("llama", {}),
    "nf4": ("llama", {"lora_rank": 2, "frozen_dtype": "nf4"}),
    "experts": ("mixtral", {}),
    "adapted experts": ("mixtral", {"lora_rank": 2, "frozen_dtype": "bf16", "activation_checkpointing": True}),
}
if torch.__version__ < "2.13":
    del MODELS["nf4"]  # It cannot shard integers.


def language_models(folder, out, names):
    found = {}
    for name in names:
        recipe = language_model(folder, MODELS[name][0], **MODELS[name][1])
        found[name] = fit(recipe, out / name, steps=3, batch_size=4, lr=1e-3, precision="bf16").result.metrics
    return found


def sharded(folder):
    sent, found = Counter(), {}

    def noting(kind, collective):
        def call(*args, **kwargs):
            tensor = next(iter([*args, *kwargs.values()]))
            sent[kind, tensor.dtype] += tensor.nbytes
            return collective(*args, **kwargs)

        return call

    gather = "all_gather_single" if hasattr(torch.distributed, "all_gather_single") else "all_gather_into_tensor"
    reduce = "reduce_scatter_single" if hasattr(torch.distributed, "reduce_scatter_single") else "reduce_scatter_tensor"
    for kind, name in {"gather": gather, "reduce": reduce}.items():
        setattr(torch.distributed, name, noting(kind, getattr(torch.distributed, name)))
    for precision in ("fp32", "bf16"):
        fit(recipe := Deep(eval_size=0, counts=True), folder / precision, precision=precision, **SETTINGS)
        found[precision] = dict(sent), recipe.whole
        sent.clear()
    found["metrics"] = fit(Deep(), folder / "whole", precision="bf16", **SETTINGS).result.metrics
    for callbacks in ([StopAt(3)], []):
        fit(Deep(), folder / "paused", *callbacks, precision="bf16", **SETTINGS)
    for name, value in {"ACTIVATION_CHECKPOINTING": "true", "RESHARD_AFTER_FORWARD": "false"}.items():
        with patch_environment(**{f"FSDP_{name}": value}):
            fit(Deep(), folder / name, precision="bf16", **SETTINGS)
    found["unusual"] = fit(WithUnusualLayers(), folder / "unusual", precision="bf16", **SETTINGS).result.metrics
    found["language models"] = language_models(folder, folder / "sharded", MODELS)
    return found | {"edit": told(Clamping(), folder / "edit", precision="bf16", **SETTINGS)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write_jsonl(folder / "rows.jsonl", [{"text": "ab" * n + "?", "label": "xy"[n % 2]} for n in range(1, 13)])
    save_decoder(folder / "llama", tie_word_embeddings=True)
    save_decoder(folder / "mixtral", "mixtral", num_key_value_heads=2, num_local_experts=4)
    with patch_environment(HF_HOME=folder / "cache"):
        yield folder, on_ranks(2, sharded, folder, how="fsdp")[0]


def test_no_layer_is_whole_at_the_end_of_a_forward_pass(runs):
    assert runs[1]["bf16"][1] == 0


def test_a_step_gathers_half_the_bytes_and_reduces_in_fp32(runs):
    wide, narrow = runs[1]["fp32"][0], runs[1]["bf16"][0]
    gathered, reduced = wide["gather", torch.float32], wide["reduce", torch.float32]
    assert narrow == {("gather", torch.bfloat16): gathered / 2, ("reduce", torch.float32): reduced}


def test_training_is_that_of_one_process_up_to_rounding_and_resumes_bit_for_bit(runs, tmp_path):
    fit(Deep(), tmp_path, precision="bf16", **SETTINGS)
    torch.testing.assert_close(exported(runs[0] / "whole"), exported(tmp_path), rtol=0, atol=1e-3)
    for name in ("paused", "bf16", "ACTIVATION_CHECKPOINTING", "RESHARD_AFTER_FORWARD"):
        assert_identical(exported(runs[0] / name), exported(runs[0] / "whole"))


def test_evaluation_scores_the_exported_weights_and_not_their_roundings(runs):
    (model := Deep().build_model()).load_state_dict(exported(runs[0] / "whole"))
    features, labels, _ = torch.utils.data.default_collate(Deep().build_data().eval)
    expected = nn.functional.cross_entropy(model(features), labels).item()
    assert runs[1]["metrics"]["eval/loss"] == pytest.approx(expected, rel=1e-6)


def test_language_models_train_as_in_one_process(runs, tmp_path):
    for name, expected in language_models(runs[0], tmp_path, MODELS).items():
        for metric in ("train/loss", "train/grad_norm", "eval/loss"):
            assert runs[1]["language models"][name][metric] == pytest.approx(expected[metric], rel=0.01), name


def test_a_module_may_use_its_matrices_outside_autocast(runs, tmp_path):
    expected = fit(WithUnusualLayers(), tmp_path, precision="bf16", **SETTINGS).result.metrics
    assert runs[1]["unusual"]["eval/loss"] == pytest.approx(expected["eval/loss"], rel=0.02)


def test_an_edit_to_a_small_weight_is_still_refused(runs):
    assert "edits the parameter 1.weight" in runs[1]["edit"]

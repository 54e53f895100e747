"""Every private name of another library that acctrain uses. A release that drops one fails here first."""

import argparse
import ast
import re
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import datasets
import pytest
import torch
import transformers
from accelerate import Accelerator
from harness import ROOT, assert_identical
from packaging.requirements import Requirement
from tiny_models import save_decoder
from toys import StopAt, Toy, fit, weights_of

from acctrain import Data, UsageError
from acctrain.hf.loading import load_pretrained

FSDP = "torch.distributed.fsdp._fully_shard"

# Each owner is a dotted name, or a function that makes one.
PRIVATE = {
    "atexit": "_clear _run_exitfuncs",
    "multiprocessing.util": "_exit_function",
    "sys": "_current_frames",
    "threading": "_shutdown",
    "torch": "_C _foreach_add_ _foreach_div_ _foreach_lerp_ _foreach_norm _fused_adamw_",
    "torch._C": "_are_functorch_transforms_active _autograd",
    "torch._C._autograd": "_get_current_graph_task_keep_graph",
    "torch.distributed.elastic.multiprocessing.api.MultiprocessContext": "_poll",
    "torch.Tensor": "_version",
    "torch.UntypedStorage": "_cdata",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.modules.dropout": "_DropoutNd",
    "torch.ops.aten": "_to_copy _unsafe_view",
    "torch.ops.mkldnn": "_linear_pointwise",
    "torch.ops.aten.add.Tensor": "_schema",
    "torch.optim.optimizer:": "_global_optimizer_post_hooks _global_optimizer_pre_hooks",
    "torch.utils": "_python_dispatch _pytree",
    "torch.utils.data": "_utils",
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter": "_shutdown_workers",
    "torch.distributed.fsdp.FSDPModule": "_get_fsdp_state",
    f"{FSDP}._fsdp_param_group.FSDPParamGroup": "_init_mp_dtypes",
    "transformers.PreTrainedModel": (
        "_can_set_attn_implementation _hf_peft_config_loaded _keys_to_ignore_on_save _no_split_modules"
    ),
    "transformers.PreTrainedConfig": "_attn_implementation",
    "transformers.core_model_loading": "_materialize_copy",
    "datasets.iterable_dataset": "_BaseExamplesIterable",
    "datasets.iterable_dataset.BufferShuffledExamplesIterable": "_init_state_dict _iter_arrow",
    "sacrebleu.CHRF": "_compute_score_from_stats _extract_corpus_statistics",
    "datasets.Image": "_type",
    "fsspec.asyn.AsyncFileSystem": "_cat_file _cp_file _find _get_file _info _isfile _ls _pipe_file _put_file _rm_file",
    "s3fs.S3FileSystem": "_call_s3 _lsdir",
    "gcsfs.core.GCSFileSystem": "_merge",
    argparse.ArgumentParser: "_option_string_actions",
    torch.nn.Module: (
        "_backward_hooks _backward_pre_hooks _buffers _call_impl _compiled_call_impl _forward_hooks _forward_pre_hooks "
        "_modules _non_persistent_buffers_set _parameters"
    ),
    lambda: torch.compile(torch.nn.Identity()): "_orig_mod",
    lambda: torch.optim.AdamW([torch.ones(1)], fused=True): (
        "_optimizer_step_post_hooks _optimizer_step_pre_hooks _step_supports_amp_scaling"
    ),
    lambda: iter(torch.utils.data.DataLoader([0], num_workers=1)): "_workers",
    lambda: resolve_name(f"{FSDP}._fsdp_state.FSDPState")(): "_fsdp_param_group _fsdp_param_groups",
    lambda: datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset(): (
        "_distributed _ex_iterable _prepare_ex_iterable_for_iteration _starting_state_dict"
    ),
    lambda: datasets.Dataset.from_dict({"a": [1]}).to_iterable_dataset()._ex_iterable: "_state_dict",
    Accelerator: "_models",
}
# They exist only for a time, so it is the library's source that has to name them.
SET_LATER = {
    f"{FSDP}._fsdp_param": "_unsharded_param",
    "torch.distributed.elastic.multiprocessing.api": "_pc",
    "torch.nn.modules.module": "_extra_state",
    "transformers.utils.output_capturing": "_output_capturing_hooks_installed",
}
NOT_A_LIBRARY_S = "_LAYER_ _RESTART_COUNT _SIZE _every _id _key _language _to_ _x"  # Most are parts of longer texts.
PUBLIC = "_asdict _exit _replace"


def names_in_the_package():
    """Those that it reads, imports or spells out, and those that it defines."""
    used, defined = set(), set()
    for node in (node for path in (ROOT / "acctrain").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name) | ast.Constant(str(name)):
                used.add(name)
            case ast.ImportFrom(module, names) if not module.startswith("acctrain"):
                used |= {*module.split("."), *(alias.name for alias in names)}
    return {name for name in used if re.fullmatch(r"_(?!_|acctrain_)\w+", name)}, defined


def test_the_list_is_complete():
    """A name that the package also defines for itself cannot be told from a library's, and is listed all the same."""
    listed = {name for names in (*PRIVATE.values(), *SET_LATER.values()) for name in names.split()}
    used, defined = names_in_the_package()
    assert used - defined - {*NOT_A_LIBRARY_S.split(), *PUBLIC.split()} <= listed <= used


def test_each_name_exists():
    missing = []
    for owner, names in PRIVATE.items():
        found = resolve_name(owner) if isinstance(owner, str) else owner()
        missing += [f"{owner}.{name}" for name in names.split() if not hasattr(found, name)]
    missing += [
        name for module, name in SET_LATER.items() if name not in Path(resolve_name(module).__file__).read_text()
    ]
    assert not missing


def test_the_package_needs_no_mock():
    assert not [path for path in (ROOT / "acctrain").rglob("*.py") if "unittest" in path.read_text()]


def test_every_dependency_is_bounded_above():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    wanted = [Requirement(line) for line in (*project["dependencies"], *extras) if not line.startswith("acctrain")]
    assert not [one.name for one in wanted if "<" not in {part.operator for part in one.specifier}]


@pytest.mark.parametrize("fate", ["gone", "no longer called"])
def test_weights_are_never_loaded_whole_in_silence(tmp_path, monkeypatch, fate):
    loading = transformers.core_model_loading
    if fate == "gone":
        monkeypatch.delattr(loading, "_materialize_copy")
    else:
        monkeypatch.setattr(loading, "spawn_materialize", lambda _, tensor, *__, **___: lambda: tensor[...].float())
    with pytest.raises(UsageError, match="loads weights in a way that acctrain does not know"):
        load_pretrained(transformers.AutoModelForCausalLM, save_decoder(tmp_path), lazily=True)


def test_training_falls_back_when_adamw_s_names_are_gone(tmp_path, monkeypatch):
    expected = weights_of(fit(Toy(), tmp_path / "usual", steps=3).model)
    monkeypatch.setattr("acctrain.update.fused_adamw._OPTIMIZERS", object())
    assert_identical(weights_of(fit(Toy(), tmp_path / "without", steps=3).model), expected)


def test_a_shuffled_stream_resumes_by_reading_again_when_the_library_s_names_are_gone(tmp_path, monkeypatch):
    class Streamed(Toy):
        def build_data(self):
            rows = datasets.Dataset.from_dict({"x": [[float(number)] * 5 for number in range(60)]})
            return Data(rows.to_iterable_dataset().shuffle(seed=0, buffer_size=20).with_format("torch"))

        def loss(self, model, batch):
            return model(batch["x"]).square().mean()

    expected = weights_of(fit(Streamed(), tmp_path / "usual", steps=6, batch_size=4).model)
    monkeypatch.setitem(sys.modules, "acctrain.data.shuffle_buffer", None)
    fit(Streamed(), tmp_path / "without", StopAt(3), steps=6, batch_size=4)
    assert_identical(weights_of(fit(Streamed(), tmp_path / "without", steps=6, batch_size=4).model), expected)

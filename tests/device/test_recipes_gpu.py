"""The built-in recipes on a real GPU, held to the same as on the stand-in. These skip without one."""

import warnings

import built_in
import pytest
import torch
from harness import assert_identical
from jobs import Jobs

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.timeout(func_only=True),  # The process of the jobs has a timeout of its own.
]

on_gpu = Jobs()
WAIT = "called a synchronizing CUDA operation"


def run_jobs(folder, keys):
    return on_gpu.run(folder, keys)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # for deterministic matrix products
    return on_gpu.outcomes(request, run_jobs, tmp_path_factory.mktemp("gpu"), env, gpu=True)


@on_gpu(*[(name, precision) for name in built_in.NAMES for precision in ("fp32", "bf16")], ("causal-lm", "fp16"))
def trained(folder, case):
    waits = []

    def note(message, category, filename, line, *_):
        if WAIT in str(message):
            waits.append(f"{filename}:{line}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            return built_in.Run.of(*case, folder, waits)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_built_in_recipe_gives_the_cpu_s_results(trained, tmp_path):
    assert trained.device == "cuda"
    trained.assert_like(built_in.Run.of(trained.name, "fp32", tmp_path))


def test_an_update_waits_for_the_gpu_once(trained):
    trained.assert_one_wait_an_update()


@on_gpu(*built_in.NAMES)
def resumed(folder, name):
    torch.use_deterministic_algorithms(True)
    try:
        return built_in.whole_and_resumed(name, "fp32", folder)
    finally:
        torch.use_deterministic_algorithms(False)


def test_with_deterministic_kernels_a_built_in_recipe_resumes_bit_for_bit(resumed):
    assert_identical(*resumed)


@on_gpu("fp32", "bf16")
def sampled(folder, precision):
    return built_in.rounds_of_grpo(precision, folder)


def test_grpo_samples_and_steps_as_on_the_cpu(sampled, tmp_path):
    assert sampled[0] == "cuda"
    built_in.assert_rounds_like_the_cpu_s(*sampled[1:], tmp_path)


def test_nf4_has_the_same_bits_when_a_gpu_packs_it():
    from acctrain.hf.lora import nf4

    weight = (torch.randn(512, 128) * torch.logspace(-42, 3, 512)[:, None]).bfloat16()
    assert nf4.pack(weight, torch.device("cuda")).equal(nf4.pack(weight, torch.device("cpu")))

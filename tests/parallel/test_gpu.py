"""What needs a GPU. These skip without one."""

import pytest
import torch
from harness import assert_identical, exported, on_ranks
from toys import StopAt, Toy, batches_of, fit, plain_training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SETTINGS = {"steps": 8, "batch_size": 10, "lr": 0.05, "schedule": "constant"}


def on_the_gpu(folder, precision):
    assert fit(Toy(sgd=True), folder / "plain", precision=precision, **SETTINGS).model[0].weight.is_cuda
    for name, callbacks in [("whole", []), ("broken", [StopAt(3)]), ("broken", [])]:
        fit(Toy(dropout=0.3), folder / name, *callbacks, precision=precision, ema_decay=0.9, **SETTINGS)


@pytest.mark.parametrize(("how", "processes"), [("torchrun", 1), ("torchrun", 2), ("fsdp", 2)])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2), ("fp16", 5e-3)])
def test_training_and_resuming(tmp_path, how, processes, precision, tolerance):
    if torch.cuda.device_count() < processes:
        pytest.skip("needs two GPUs")
    on_ranks(processes, on_the_gpu, tmp_path, precision, how=how, gpu=True)
    expected = plain_training(Toy(sgd=True), batches_of(50, 10, 8), lr=0.05)
    torch.testing.assert_close(exported(tmp_path / "plain"), expected, atol=tolerance, rtol=0)
    assert_identical(exported(tmp_path / "broken"), exported(tmp_path / "whole"))

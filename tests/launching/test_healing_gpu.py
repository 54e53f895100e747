"""The rescue under NCCL itself. These skip without two GPUs."""

import pytest
import torch
from harness import TRAIN, assert_close, exported, flags, launcher, result_of, run
from test_healing import FAULTY, SETTINGS, saved_steps
from toys import Toy, fit

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

FAULTS = [("torchrun", "1:SIGKILL"), ("torchrun", "0:SIGKILL"), ("torchrun", "1:raise"), ("fsdp", "1:raise")]


@pytest.mark.parametrize(("how", "fault"), FAULTS)
def test_the_survivor_saves_the_last_update(tmp_path, how, fault):
    words = flags(output_dir=tmp_path / "broken", recipe__plan=f"6:{fault}", recipe__sgd=True, **SETTINGS)
    run(*launcher(how), TRAIN, FAULTY, *words, ok=False, gpu=True)
    assert saved_steps(tmp_path / "broken") == [5] and result_of(tmp_path / "broken")["status"] == "failed"
    for name in ("broken", "whole"):
        fit(Toy(sgd=True), tmp_path / name, **SETTINGS)
    assert_close(exported(tmp_path / "broken"), exported(tmp_path / "whole"))

"""Every way to start a job gives connected processes, or says why not."""

import os
import signal
import subprocess
import sys

import nbformat
import pytest
import torch
import yaml
from harness import (
    BIN,
    ROOT,
    TOY,
    TRAIN,
    Job,
    assert_close,
    assert_identical,
    exported,
    flags,
    free_port,
    launcher,
    on_ranks,
    result_of,
    rows_of,
    run,
)
from nbclient import NotebookClient
from toys import Toy, batches_of, fit, plain_training, weights_of

import acctrain
from acctrain.launching.cpu import usable_cores

PLAIN = {"steps": 12, "batch_size": 9, "lr": 0.01, "schedule": "constant"}


def assert_trained(folder, processes):
    assert (result_of(folder)["status"], result_of(folder)["num_processes"]) == ("finished", processes)
    assert_close(exported(folder), plain_training(Toy(), batches_of(50, 9, 12), lr=0.01))


def test_the_readme_command_learns_digits_on_all_the_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    output = run(*launcher("accelerate-one"), TRAIN, cwd=tmp_path).stdout
    assert result_of(tmp_path / "runs/digits")["metrics"]["eval/accuracy"] >= 0.97
    assert f"1, {usable_cores()} thread" in output
    assert "Finished" in output.splitlines()[-1]
    assert "runs/digits/model" in output.splitlines()[-1]


def test_asking_for_processes_that_the_launcher_will_not_start_is_refused(tmp_path):
    output = run(BIN / "accelerate", "launch", "--cpu", "--num_processes", 2, TRAIN, TOY, cwd=tmp_path, ok=False).stdout
    assert "started one lone process" in output


def unconnected():
    from accelerate import Accelerator

    with pytest.raises(acctrain.UsageError, match="not connected"):
        acctrain.Trainer(Toy(), accelerator=Accelerator())


def test_an_unconnected_accelerator_is_refused():
    assert on_ranks(2, unconnected, fresh=True) == [None, None]


@pytest.mark.parametrize(("variable", "name"), [("DEEPSPEED", "DeepSpeed"), ("MEGATRON_LM", "Megatron")])
def test_other_back_ends_are_refused_by_name(monkeypatch, variable, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{variable}", "true")
    with pytest.raises(acctrain.UsageError, match=name):
        acctrain.Trainer(Toy())


@pytest.mark.parametrize("path", sorted((ROOT / "accelerate_configs").iterdir()), ids=lambda path: path.name)
def test_accelerate_reads_each_shipped_config(path):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(path)).num_processes == yaml.safe_load(path.read_text())["num_processes"]


def two_machines(how, folders, **settings):
    port, config = free_port(), ROOT / "accelerate_configs/multi_machine.yaml"

    def command(number):
        if how == "accelerate":
            return [
                *launcher("accelerate-one"),
                "--config_file",
                config,
                "--machine_rank",
                number,
                "--main_process_port",
                port,
            ]
        return [
            BIN / "torchrun",
            "--nnodes",
            2,
            "--node_rank",
            number,
            "--master_addr",
            "127.0.0.1",
            "--master_port",
            port,
        ]

    words = [TRAIN, TOY, *flags(output_dir="run", **PLAIN, **settings)]
    (long := folders[0] / ("far" * 40)).mkdir()  # no Unix socket fits here, so the processes have only the network
    with (
        Job(*command(0), *words, cwd=folders[0], env={"TMPDIR": str(long)}) as first,
        Job(*command(1), *words, cwd=folders[1]) as second,
    ):
        return [(job.wait().code, job.output) for job in (first, second)]


@pytest.mark.parametrize("how", ["accelerate", "torchrun"])
def test_two_machines(tmp_path, how):
    assert [code for code, _ in two_machines(how, [tmp_path, tmp_path])] == [0, 0]
    assert_trained(tmp_path / "run", 2)


def test_a_folder_that_the_machines_do_not_share_is_named_on_both(tmp_path):
    (tmp_path / "other").mkdir()
    for code, output in two_machines("torchrun", [tmp_path, tmp_path / "other"]):
        assert code
        assert "is not shared" in output


def test_max_restarts_recovers_from_a_killed_worker(tmp_path):
    settings = flags(
        output_dir=tmp_path,
        save_every=2,
        recipe__fault="SIGKILL",
        recipe__fault_rank=1,
        recipe__fault_after=10,
        **PLAIN,
    )
    output = run(*launcher("accelerate"), "--max_restarts", 1, TRAIN, TOY, *settings).stdout
    assert "resuming" in output
    assert_trained(tmp_path, 2)


def test_the_processes_flag_and_the_stop_command(tmp_path):
    command = [BIN / "acctrain", "train", TOY, "--processes", 2, *flags(output_dir=tmp_path, log_every=1, **PLAIN)]
    with Job(*command, "--recipe.step-seconds", 1) as job:
        job.until(lambda: rows_of(tmp_path))
        run(BIN / "acctrain", "stop", tmp_path)
        assert job.wait().code == 0
    assert result_of(tmp_path)["stop_reason"] == "stop_file"
    fit(Toy(), tmp_path / "in this process first", steps=1)
    handler = signal.getsignal(signal.SIGINT)
    result = acctrain.launch(Toy(), acctrain.TrainConfig(output_dir=tmp_path, **PLAIN), processes=2)
    assert (result.step, signal.getsignal(signal.SIGINT)) == (12, handler)
    assert_trained(tmp_path, 2)


def test_launch_raises_the_error_of_the_rank_that_failed(tmp_path):
    with pytest.raises(acctrain.RunFailed, match="the recipe's own error"):
        acctrain.launch(
            Toy(fault="raise", fault_rank=1), acctrain.TrainConfig(output_dir=tmp_path, steps=9), processes=2
        )


def own_parts(folder):
    from accelerate import Accelerator

    accelerator, toy = Accelerator(cpu=True), Toy()
    torch.manual_seed(0)
    model, data = accelerator.prepare(toy.build_model()), toy.build_data()
    recipe = acctrain.Recipe.from_parts(model=model, data=data, loss=toy.loss)
    torch.set_num_threads(3)
    signal.signal(signal.SIGTERM, handler := lambda *_: None)

    def trainer(name, **settings):
        return acctrain.Trainer(
            recipe, acctrain.TrainConfig(output_dir=folder / name, **settings), accelerator=accelerator
        )

    before = trainer("none").evaluate()
    results = [trainer("first", **PLAIN).fit(), trainer("second", steps=2).fit()]
    assert (torch.get_num_threads(), signal.getsignal(signal.SIGTERM)) == (3, handler)
    return before, results


def test_a_script_with_its_own_model_and_accelerator(tmp_path):
    before, (first, second) = on_ranks(2, own_parts, tmp_path, fresh=True)[1]
    assert before["eval/loss"] > first.metrics["eval/loss"]
    assert second.step == 2
    assert not (tmp_path / "none").exists()
    assert_trained(tmp_path / "first", 2)


def test_after_launch_a_script_s_model_holds_the_trained_weights(tmp_path, capsys):
    toy = Toy(batch_norm=True)
    model, teacher = toy.build_model(), toy.build_model()
    weight, untouched = model[0].weight, weights_of(teacher.eval())

    def loss(student, batch):
        return (student(batch[0]) - teacher(batch[0])).square().mean()

    recipe = acctrain.Recipe.from_parts(model=model, data=toy.build_data(), loss=loss)
    acctrain.launch(recipe, acctrain.TrainConfig(output_dir=tmp_path, steps=5), processes=2)
    assert_identical(weights_of(model), exported(tmp_path))
    assert_identical(weights_of(teacher), untouched)
    assert model[0].weight is weight
    acctrain.Trainer(recipe).evaluate()
    assert "warning" not in capsys.readouterr().err


CELL = """
import os, signal, threading, time, pathlib
import torch, acctrain
from accelerate import notebook_launcher

class InCell(acctrain.Recipe):
    def build_data(self):
        return acctrain.Data(torch.utils.data.TensorDataset(torch.ones(64, 256)))
    def build_model(self):
        return torch.nn.Linear(256, 256)
    def loss(self, model, batch):
        return model(batch[0]).square().mean()

torch.set_num_threads(4)
(torch.randn(512, 512, requires_grad=True) @ torch.randn(512, 512)).sum().backward()
for name in ("first", "second"):
    config = acctrain.TrainConfig(output_dir=name, steps=3)
    notebook_launcher(acctrain.train, (InCell(), config), num_processes=2, use_port="PORT")

acctrain.Trainer(InCell(), acctrain.TrainConfig(output_dir="here", steps=3, hogwild={"workers": 2})).fit()

def interrupt():
    metrics = pathlib.Path("interrupted/metrics.jsonl")
    while not (metrics.exists() and metrics.read_text()):
        time.sleep(0.1)
    os.killpg(os.getpgrp(), signal.SIGINT)  # as the notebook's stop button does

threading.Thread(target=interrupt, daemon=True).start()
result = acctrain.launch(InCell(), acctrain.TrainConfig(output_dir="interrupted", steps=10**8), processes=2)
assert (result.status, result.stop_reason, result.num_processes) == ("paused", "signal", 2)
"""


def execute(notebook, folder, monkeypatch, **env):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    for name, value in {"CUDA_VISIBLE_DEVICES": "", **env}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    return NotebookClient(notebook, timeout=120, resources={"metadata": {"path": folder}}).execute()


def test_a_recipe_from_a_cell_in_a_real_kernel(tmp_path, monkeypatch):
    cell = nbformat.v4.new_code_cell(CELL.replace("PORT", str(free_port())))
    execute(nbformat.v4.new_notebook(cells=[cell]), tmp_path, monkeypatch, OMP_NUM_THREADS="4")
    assert [result_of(tmp_path / name)["num_processes"] for name in ("first", "second")] == [2, 2]
    assert list(tmp_path.glob("interrupted/checkpoints/step-*"))


def test_the_example_notebook_runs_and_shows_a_table(tmp_path, monkeypatch):
    notebook = execute(nbformat.read(ROOT / "docs/example.ipynb", as_version=4), tmp_path, monkeypatch)
    pages = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("<th>eval/loss</th>" in page and "finished" in page for page in pages)


@pytest.mark.parametrize(
    "words", [["--help"], ["train", "--help"], ["predict", "--help"], ["status", "."], ["stop", "."]]
)
def test_the_quick_commands_import_no_torch(tmp_path, words):
    (tmp_path / "run.json").write_text("{}")
    command = [sys.executable, "-X", "importtime", "-m", "acctrain", *words]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True)
    assert done.stdout
    assert " torch" not in done.stderr


def test_the_core_imports_neither_transformers_nor_datasets():
    run(
        sys.executable,
        "-c",
        "import sys; from acctrain import *; assert not {'transformers', 'datasets'} & set(sys.modules)",
    )

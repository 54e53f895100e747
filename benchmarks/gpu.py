"""Times acctrain beside its peers on the first GPU, kills one of two ranks, runs the GPU tests, and prints a report.

It needs the dev extra and no network, and ends within 10 minutes. Weights and texts are random.
"""

import argparse
import json
import os
import platform
import resource
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
SECONDS, BENCHMARK_SECONDS, TRIAL_SECONDS, ENDING_SECONDS = 570, 390, 90, 10
BATCHES, VOCABULARY, LORA_RANK, LR = 16, 32_000, 16, 1e-5
TINY_VOCABULARY, TINY_WIDTH = 100, 32
KILLED_AT = 10  # the last update that both ranks make


class Workload(NamedTuple):
    title: str
    kind: str
    width: int
    layers: int
    batch_size: int
    longest: int
    lora: bool = False

    def tiny(self) -> "Workload":
        return self._replace(width=TINY_WIDTH, layers=2, batch_size=2, longest=4 * BATCHES)

    def lengths(self) -> list[int]:
        """Of an epoch's examples. In this order, no batch needs padding."""
        return [self.longest * (number + 1) // BATCHES for number in range(BATCHES) for _ in range(self.batch_size)]


WORKLOADS = {
    "classify": Workload("BERT, classification", "bert", width=768, layers=12, batch_size=64, longest=192),
    "full": Workload("Llama, every weight", "llama", width=1024, layers=16, batch_size=8, longest=512),
    "lora": Workload("Llama, LoRA", "llama", width=2048, layers=16, batch_size=8, longest=512, lora=True),
}


# In a process of its own: the files, and each trial


def precision_of(on_gpu: bool) -> str:
    import torch

    return "fp32" if not on_gpu else "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def attention_of(precision: str) -> str:
    """Return the fastest attention that TRL has here for rows without padding."""
    from transformers.utils import is_flash_attn_2_available

    return "flash_attention_2" if precision == "bf16" and is_flash_attn_2_available() else "sdpa"


def prepare(folder: Path, workloads: dict[str, Workload], on_gpu: bool) -> dict[str, Any]:
    """Write each workload's model and examples. Returns what there is to say of them, and of the machine."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device. To rehearse without one, add --cpu.")
    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, VOCABULARY if on_gpu else TINY_VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
    precision, parameters = precision_of(on_gpu), {}
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    torch.manual_seed(0)
    for name, workload in workloads.items():
        generates, heads = workload.kind == "llama", max(workload.width // 64, 4)
        options = {"num_key_value_heads": heads // 4, "tie_word_embeddings": True} if generates else {}
        config = transformers.AutoConfig.for_model(
            workload.kind,
            vocab_size=len(words),
            hidden_size=workload.width,
            intermediate_size=4 * workload.width,
            num_hidden_layers=workload.layers,
            num_attention_heads=heads,
            pad_token_id=0,
            eos_token_id=1,
            **options,
        )
        with torch.device("cuda" if on_gpu else "cpu"):
            auto = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
            model = auto.from_config(config, dtype=dtype)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        parameters[name] = model.num_parameters()
        with (folder / f"{name}.jsonl").open("w") as file:
            for number, length in enumerate(workload.lengths()):
                ids = torch.randint(2, len(words), (length - generates,)).tolist()  # a document gets an end token
                label = {} if generates else {"label": "ab"[number % 2]}
                print(json.dumps({"text": " ".join(words[token] for token in ids), **label}), file=file)
    device = "no GPU: a rehearsal, whose figures mean nothing"
    if on_gpu:
        gpu = torch.cuda.get_device_properties(0)
        device = f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
    return {
        "device": device,
        "devices": torch.cuda.device_count(),
        "precision": precision,
        "attention": attention_of(precision),
        "parameters": parameters,
    }


class Meter:
    """Hooked into the optimizer, so it is the same for each trainer. It leaves the process once it has its figures.

    The first epoch warms up, and in the second the waits are counted. Whole epochs are timed from then on.
    """

    def __init__(self, workload: Workload, result: Path, on_gpu: bool) -> None:
        self._tokens, self._result, self._on_gpu = sum(workload.lengths()), result, on_gpu
        self._steps = self._waits = 0

    def __call__(self, optimizer: Any, *_: Any) -> None:
        import torch

        if not isinstance(optimizer, torch.optim.AdamW):  # but a wrapper of it
            return
        self._steps += 1
        epochs, rest = divmod(self._steps, BATCHES)
        if rest:
            return
        if self._on_gpu:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        if epochs == 1 and self._on_gpu:
            warnings.filterwarnings("always", ".*called a synchronizing")
            warnings.showwarning = self._count
            torch.cuda.set_sync_debug_mode("warn")
        elif epochs == 2:
            self._start = time.perf_counter()
        elif epochs > 2 and (seconds := time.perf_counter() - self._start) > (3 if self._on_gpu else 0):
            self._leave(self._tokens * (epochs - 2) / seconds)

    def _count(self, message: Any, *_: Any, **__: Any) -> None:
        self._waits += "called a synchronizing" in str(message)

    def _leave(self, speed: float) -> NoReturn:
        import torch

        figures = {"speed": speed, "host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
        if self._on_gpu:
            figures |= {"device": torch.cuda.max_memory_allocated(), "waits": self._waits / BATCHES}
        self._result.write_text(json.dumps(figures))
        os._exit(0)


def with_acctrain(workload: Workload, model: Path, output: Path, precision: str) -> None:
    import acctrain
    from acctrain.recipes import CausalLM, TextClassification

    files = {"model": str(model), "train": f"{model}.jsonl", "eval_fraction": 0, "max_length": workload.longest}
    if workload.kind == "llama":
        recipe: Any = CausalLM(**files, lora_rank=LORA_RANK * workload.lora)
    else:
        recipe = TextClassification(**files)
    config = acctrain.TrainConfig(
        output_dir=output, epochs=1000, batch_size=workload.batch_size, lr=LR, precision=precision, save_every="never"
    )
    acctrain.Trainer(recipe, config).fit()


def with_trainer(workload: Workload, model: Path, output: Path, precision: str) -> None:
    """At its best: one pass an update, on batches that need no padding and no mask, and no wait that it can spare."""
    import torch
    import transformers

    examples = [{key: torch.tensor(value) for key, value in row.items()} for row in peer_examples(workload, model)]
    arguments = transformers.TrainingArguments(**peer_arguments(workload, output, precision))
    transformers.Trainer(peer_model(workload, model), arguments, torch.utils.data.default_collate, examples).train()


def with_trl(workload: Workload, model: Path, output: Path, precision: str) -> None:
    """As the Trainer, but with each batch in one row, and TRL's own loss."""
    import datasets
    import transformers
    import trl

    options = {"padding_free": True, "max_length": None, "gradient_checkpointing": False}
    trl.SFTTrainer(
        peer_model(workload, model, attn_implementation=attention_of(precision)),
        trl.SFTConfig(**peer_arguments(workload, output, precision), **options),
        train_dataset=datasets.Dataset.from_list(peer_examples(workload, model)),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    ).train()


def peer_examples(workload: Workload, model: Path) -> list[dict[str, Any]]:
    import transformers

    tokenizer, generates = transformers.AutoTokenizer.from_pretrained(model), workload.kind == "llama"
    examples = []
    for row in map(json.loads, Path(f"{model}.jsonl").read_text().splitlines()):
        ids = tokenizer(row["text"]).input_ids + [tokenizer.eos_token_id] * generates
        examples.append({"input_ids": ids, "labels": ids if generates else "ab".index(row["label"])})
    return examples


def peer_model(workload: Workload, model: Path, **options: Any) -> Any:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    auto = AutoModelForCausalLM if workload.kind == "llama" else AutoModelForSequenceClassification
    network = auto.from_pretrained(
        model, dtype="auto" if workload.lora else torch.float32, use_kernels=False, **options
    )
    if not workload.lora:
        return network
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"
    )
    return peft.get_peft_model(network, adapters)


def peer_arguments(workload: Workload, output: Path, precision: str) -> dict[str, Any]:
    import torch

    on_gpu = torch.cuda.is_available()
    return {
        "output_dir": output,
        "num_train_epochs": 1000,
        "per_device_train_batch_size": workload.batch_size,
        "learning_rate": LR,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "optim": "adamw_torch_fused",
        "use_cpu": not on_gpu,
        "train_sampling_strategy": "sequential",
        "dataloader_num_workers": 2,
        "dataloader_persistent_workers": True,
        "dataloader_pin_memory": on_gpu,
        "accelerator_config": {"non_blocking": True},
        "logging_nan_inf_filter": False,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


TRAINERS = {"acctrain": with_acctrain, "Trainer": with_trainer, "TRL": with_trl}


def train_until_killed(workload: Workload, folder: Path, on_gpu: bool) -> None:
    """Rank 1 kills itself after `KILLED_AT` updates, and leaves the time in a file."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = count(1)

    def die(optimizer: Any, *_: Any) -> None:
        if isinstance(optimizer, torch.optim.AdamW) and next(steps) == KILLED_AT:
            if on_gpu:
                torch.cuda.synchronize()
            time.sleep(1)  # Rank 0 is by then inside the next update's collectives.
            (folder / "killed").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)

    if os.environ["RANK"] == "1":
        register_optimizer_step_post_hook(die)
    with_acctrain(workload, folder / "classify", folder / "kill", precision_of(on_gpu))


def work(folder: Path, job: list[str], workloads: dict[str, Workload], on_gpu: bool) -> None:
    result = folder / f"{'-'.join(job)}.json"
    if job == ["prepare"]:
        result.write_text(json.dumps(prepare(folder, workloads, on_gpu)))
        return
    if job == ["kill"]:
        train_until_killed(workloads["classify"], folder, on_gpu)
        return
    from torch.optim.optimizer import register_optimizer_step_post_hook

    name, trainer = job
    register_optimizer_step_post_hook(Meter(workloads[name], result, on_gpu))
    TRAINERS[trainer](workloads[name], folder / name, result.with_suffix(""), precision_of(on_gpu))


# In the process that keeps the time


class Runner:
    def __init__(self, folder: Path, *, on_gpu: bool) -> None:
        self._folder, self._on_gpu, self._start = folder, on_gpu, time.monotonic()
        self.problems: list[str] = []
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "PYTHONPATH": path}
        if not on_gpu:
            self._environment |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def job(self, *job: str) -> dict[str, Any] | None:
        """On one GPU, since the Trainer would spread over all that it sees."""
        name = "-".join(job)
        first = self._environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        output = self._run(name, self._command(*job), self._trial_seconds, CUDA_VISIBLE_DEVICES=first)
        if (result := self._folder / f"{name}.json").exists():
            self.problems += [f"{name}: {line}" for line in output if line.lower().startswith("warning")]
            return json.loads(result.read_text())
        self.problems.append("\n".join([f"{name} gave no result:", *output[-12:]]))
        return None

    def kill(self) -> str:
        """Train on two ranks, of which one dies. Return a sentence on what the other saved, and how soon."""
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
        output = self._run("kill", [*torchrun, *self._command("kill")], self._trial_seconds)
        saved = [int(path.name.removeprefix("step-")) for path in self._folder.glob("kill/checkpoints/step-*")]
        if saved != [KILLED_AT]:
            self.problems.append("\n".join([f"kill saved the steps {saved}, and not {KILLED_AT}:", *output[-12:]]))
            return "The kill failed."
        seconds = time.time() - float((self._folder / "killed").read_text())
        return f"One of two ranks was killed. The other saved the last update, and was gone after {seconds:.1f} s."

    def tests(self) -> dict[str, Counter[str]]:
        """How many of each file's tests came to each end."""
        files, report = sorted((ROOT / "tests").rglob("*_gpu.py")), self._folder / "tests.xml"
        options = ["--long", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={self._folder / 'tests'}"]
        command = ["-m", "pytest", *map(str, files), *options, f"--junitxml={report}"]
        output = self._run("tests", command, SECONDS - self.elapsed)
        ends = {file.relative_to(ROOT).as_posix(): Counter[str]() for file in files}
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        if not cases:
            self.problems.append("\n".join(["No test ran:", *output[-12:]]))
        for case in cases:
            if not (name := case.get("name")):  # the one that was interrupted
                continue
            module = (case.get("classname") or name).replace(".", "/")  # a file that cannot be imported has only a name
            file = next(file for file in ends if module.startswith(file.removesuffix(".py")))
            faults = [*case.iter("failure"), *case.iter("error")]
            ends[file]["failed" if faults else "passed" if case.find("skipped") is None else "skipped"] += 1
            if faults:
                self.problems.append("\n".join([f"{name} failed:", *(faults[0].text or "").splitlines()[-12:]]))
        return ends

    @property
    def _trial_seconds(self) -> float:
        return min(TRIAL_SECONDS, BENCHMARK_SECONDS - self.elapsed)

    def _command(self, *job: str) -> list[str]:
        return [__file__, "--job", str(self._folder), *job, *([] if self._on_gpu else ["--cpu"])]

    def _run(self, name: str, arguments: list[str], seconds: float, **environment: str) -> list[str]:
        """The lines of its output."""
        print(f"{self.elapsed:3.0f} s  {name}", file=sys.stderr, flush=True)
        if seconds <= 0:
            return ["There was no time left for it."]
        with (log := self._folder / f"{name}.log").open("w") as file:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=self._environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.problems.append(f"{name} ran out of time after {seconds:.0f} s.")
        finally:
            process.send_signal(signal.SIGINT)  # pytest then ends its jobs, and reports what it has
            with suppress(subprocess.TimeoutExpired):
                process.wait(ENDING_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its loader workers
        return log.read_text(errors="replace").splitlines()


def speed_table(runner: Runner, workloads: dict[str, Workload], parameters: dict[str, int]) -> list[str]:
    lines = [
        "| Workload | With | Tokens/s | Peak GPU memory | Peak host memory | Waits an update |",
        "|---" * 6 + "|",
    ]
    for name, workload in workloads.items():
        title = f"{workload.title}, {parameters[name] / 1e6:,.1f}M"
        for trainer in TRAINERS:
            if trainer == "TRL" and workload.kind != "llama":
                continue
            cells = ["failed", "", "", ""]
            if found := runner.job(name, trainer):
                device = f"{found['device'] / 1e9:.1f} GB" if "device" in found else ""
                waits = f"{found['waits']:.1f}" if "waits" in found else ""
                cells = [f"{found['speed']:,.0f}", device, f"{found['host'] / 1e9:.1f} GB", waits]
            lines.append(f"| {' | '.join([title, trainer, *cells])} |")
    return lines


def tests_table(runner: Runner) -> list[str]:
    lines = ["| Tests | Passed | Failed | Skipped |", "|---" * 4 + "|"]
    for file, ends in runner.tests().items():
        lines.append(f"| {file} | {ends['passed']} | {ends['failed']} | {ends['skipped']} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse with tiny models; the GPU tests then skip")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    workloads = {name: workload.tiny() if args.cpu else workload for name, workload in WORKLOADS.items()}
    if args.job:
        work(Path(args.job[0]), args.job[1:], workloads, not args.cpu)
        return

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        runner = Runner(Path(folder), on_gpu=not args.cpu)
        if not (found := runner.job("prepare")):
            sys.exit(runner.problems[-1])
        speeds = speed_table(runner, workloads, found["parameters"])
        kill = runner.kill() if args.cpu or found["devices"] > 1 else "The kill was left out: it needs two GPUs."
        tests = tests_table(runner)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "accelerate", "trl"))
    print(f"{found['device']}; {found['precision']}; {os.cpu_count()} CPU cores")
    print(f"Python {platform.python_version()}, {libraries}; {runner.elapsed:.0f} s in all\n")
    print(*speeds, "", f"TRL ran without padding, on {found['attention']}. {kill}", "", *tests, sep="\n")
    for problem in runner.problems:
        print(f"\n```\n{problem}\n```")
    sys.exit(bool(runner.problems))


if __name__ == "__main__":
    main()

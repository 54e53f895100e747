"""Peak memory from start to export, on a Llama of 629M parameters with random bf16 weights, and `check`'s forecast."""

import argparse
import json
import random
import string
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_FSDP = Path(__file__).parents[1] / "accelerate_configs" / "fsdp.yaml"
_LORA = ["--recipe.lora_rank", "8"]
_CASES = {
    "LoRA": (_LORA, 1),
    "LoRA, nf4": ([*_LORA, "--recipe.frozen_dtype", "nf4"], 1),
    "LoRA, exported in bf16": ([*_LORA, "--recipe.export_dtype", "bf16"], 1),
    "LoRA, fp32": ([*_LORA, "--recipe.frozen_dtype", "fp32"], 1),
    "LoRA, sharded": (_LORA, 2),
    "Every weight": ([], 1),
    "Every weight, sharded": ([], 2),
    "Every weight, sharded, in bf16": (["--precision", "bf16"], 2),
    "Every weight, saves, average and best": (
        ["--save-every", "1", "--ema-decay", "0.5", "--best-metric", "min:eval/loss", "--eval-every", "1"],
        1,
    ),
}


class Peak(NamedTuple):
    """Of the largest process, in bytes."""

    private: int
    resident: int
    seconds: float
    output: str


def make_model(folder: Path) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=4, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(["<unk>", "<s>", "</s>", *string.printable])}
    letters = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>").save_pretrained(folder)


def watch(command: list[str]) -> Peak:
    """Private memory is what is resident less mapped files, which the system can drop. It is read every 5 ms."""
    private = resident = 0
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        root = psutil.Popen([sys.executable, "-m", *command], stdout=output, stderr=errors)
        while root.poll() is None:
            with suppress(psutil.Error):
                processes = [root, *root.children(recursive=True)]
                for _ in range(40):
                    for held in (process.memory_info() for process in processes):
                        private, resident = max(private, held.rss - held.shared), max(resident, held.rss)
                    time.sleep(0.005)
        output.seek(0)
        errors.seek(0)
        if root.returncode:
            raise SystemExit(errors.read())
        return Peak(private, resident, time.monotonic() - start, output.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of: {'; '.join(_CASES)}")
    parser.add_argument("--model", type=Path, help="a folder in which to keep the model between runs")
    parser.add_argument("--tokens", type=int, default=128, help="in an example")
    args = parser.parse_args()
    print("| | Private, GB | Resident, GB | Forecast, GB | Its error | `check` itself, GB | Seconds |\n|" + "---|" * 7)
    with tempfile.TemporaryDirectory() as scratch:
        model, data = args.model or Path(scratch, "model"), Path(scratch, "texts.jsonl")
        if not model.exists():
            make_model(model)
        texts = ["".join(random.Random(row).choices(string.ascii_letters, k=args.tokens - 1)) for row in range(6)]
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        job = ["causal-lm", "--recipe.model", str(model), "--recipe.train", str(data), "--recipe.eval_fraction", "0.3"]
        job += ["--steps", "2", "--batch-size", "2", "--precision", "fp32"]
        for name in args.cases or _CASES:
            options, processes = _CASES[name]
            layout = ["--processes", str(processes), "--sharded"] if processes > 1 else []
            check = watch(["acctrain", "check", *job, *options, *layout, "--json"])
            launcher = ["accelerate.commands.launch", "--config_file", str(_FSDP), "-m"] if processes > 1 else []
            with tempfile.TemporaryDirectory(dir=scratch) as run:
                peak = watch([*launcher, "acctrain", "train", *job, *options, "--output-dir", run])
                assert Path(run, "model", "model.safetensors").exists()
            forecast = json.loads(check.output)["peak_memory"]
            sizes = " | ".join(f"{size / 1e9:.2f}" for size in (peak.private, peak.resident, forecast))
            error = forecast / peak.private - 1
            print(f"| {name} | {sizes} | {error:+.0%} | {check.private / 1e9:.2f} | {peak.seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()

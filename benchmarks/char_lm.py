"""Whole-process time and validation loss of recipes/char_lm.py, beside a plain loop with nanoGPT's CPU settings.

python benchmarks/char_lm.py --data FOLDER    # FOLDER/tinyshakespeare/input.txt
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from figures import spread
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

RECIPE = Path(__file__).parents[1] / "recipes" / "char_lm.py"
CONTEXT, WIDTH, LAYERS, HEADS, BATCH, STEPS, WARMUP = 64, 128, 4, 4, 12, 2000, 100


class PlainBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.attention_out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_in, self.mlp_out = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.before_attention(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        x = x + self.attention_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.before_mlp(x))))


class PlainGPT(nn.Module):
    """GPT-2 without biases: learned positions, a tied output layer, and its initialisation."""

    def __init__(self, characters: int) -> None:
        super().__init__()
        self.table = nn.Embedding(characters, WIDTH)
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.body = nn.Sequential(*(PlainBlock() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        logits = F.linear(self.body(self.table(windows[:, :-1]) + self.positions), self.table.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def plain_loop(path: Path, seed: int) -> None:
    """Train, evaluate once and print the result. It is spared nanoGPT's periodic evaluations and checkpoints."""
    torch.manual_seed(seed)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    text = path.read_text(encoding="utf-8")
    index = {character: i for i, character in enumerate(sorted(set(text)))}
    ids, cut = torch.tensor([index[character] for character in text], device=device), len(text) * 9 // 10
    train, valid = ids[:cut].unfold(0, CONTEXT + 1, 1), ids[cut:].unfold(0, CONTEXT + 1, CONTEXT)
    model = PlainGPT(len(index)).to(device)
    matrices, gains = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    for step in range(STEPS):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / WARMUP if step < WARMUP else 1e-4 + 9e-4 * cosine
        model(train[torch.randint(len(train), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = sum(model(windows).item() * len(windows) for windows in valid.split(32)) / len(valid)
    print(json.dumps({"loss": loss, "parameters": sum(p.numel() for p in model.parameters())}))


def timed(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True)
    return time.perf_counter() - start, done.stdout


def measure_plain(data: Path, seed: int) -> dict[str, float]:
    seconds, output = timed(__file__, "--data", data, "--plain-seed", seed)
    return {"seconds": seconds, **json.loads(output)}


def measure_acctrain(data: Path, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--recipe.path", text_in(data), "--seed", seed, "--output-dir", folder]
        seconds, _ = timed("-m", "acctrain", "train", RECIPE, *flags)
        loss = json.loads(Path(folder, "result.json").read_text())["metrics"]["eval/loss"]
        parameters = sum(w.numel() for w in load_file(Path(folder, "model", "model.safetensors")).values())
    return {"seconds": seconds, "loss": loss, "parameters": parameters}


def text_in(data: Path) -> Path:
    return data / "tinyshakespeare" / "input.txt"


def main() -> None:
    contenders = {"plain": measure_plain, "acctrain": measure_acctrain}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=contenders)
    parser.add_argument("--plain-seed", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.plain_seed is not None:
        plain_loop(text_in(args.data), args.plain_seed)
        return
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders if args.only in (None, name)}
    for seed in args.seeds:
        for name, results in runs.items():
            results.append(contenders[name](args.data, seed))
            print(name, f"seed {seed}", results[-1], file=sys.stderr, flush=True)
    print("| | Parameters | Seconds | Validation loss |\n|---|---|---|---|")
    for name, results in runs.items():
        cells = [name, f"{results[0]['parameters']:,}"]
        for key, digits in (("seconds", 1), ("loss", 3)):
            cells.append(spread([result[key] for result in results], f".{digits}f"))
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()

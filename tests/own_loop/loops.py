"""Loops that users keep, as scripts: loops.py KIND FOLDER STEPS STEP_SECONDS [TIME_LIMIT]."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import acctrain

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.randint(5, 50, (48, 6), generator=torch.manual_seed(0))]


def mark(folder, step):
    (folder / f"at-{os.environ.get('RANK', 0)}").write_text(str(step))


def accelerate_loop(folder, steps, seconds, limit):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = torch.nn.Embedding(50, 4)
    loader = DataLoader(ROWS * steps, 4, num_workers=1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    if (folder / "state").exists():
        accelerator.load_state(folder / "state")
    step = int(optimizer.state[next(model.parameters())].get("step", 0))
    with acctrain.Deadline(accelerator, time_limit=limit) as deadline:
        for batch in accelerator.skip_first_batches(loader, step):
            accelerator.backward(model(batch["input_ids"]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(seconds)
            mark(folder, step := step + 1)
            if deadline.reached() or step == steps:
                break
        accelerator.save_state(folder / "state")
    return step, deadline.reason, model


def trainer_loop(folder, steps, seconds, limit, kind):
    import transformers
    from tiny_models import tiny_config
    from transformers.trainer_utils import get_last_checkpoint

    class Slow(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            time.sleep(seconds)
            mark(folder, state.global_step + 1)

        def on_evaluate(self, args, state, control, **_):
            assert state.epoch % 1 == 0 or state.global_step == steps, "a stop was taken for an epoch's end"

    torch.manual_seed(0)
    model, callback = (
        transformers.AutoModelForCausalLM.from_config(tiny_config("llama")),
        acctrain.DeadlineCallback(limit),
    )
    options = {"max_steps": steps, "per_device_train_batch_size": 2, "use_cpu": True, "eval_strategy": "epoch"}
    options |= {"save_strategy": "no", "disable_tqdm": True, "bf16": False, "lr_scheduler_type": "constant"}
    parts = {"train_dataset": ROWS, "eval_dataset": ROWS[:4], "callbacks": [Slow(), callback]}
    if kind == "trl":
        import trl
        from datasets import Dataset
        from tiny_models import _tokenizer

        parts |= {name: Dataset.from_list(parts[name]) for name in ("train_dataset", "eval_dataset")}
        config = trl.SFTConfig(str(folder), **options, gradient_checkpointing=False)
        trainer = trl.SFTTrainer(model, config, **parts, processing_class=_tokenizer())
    else:
        trainer = transformers.Trainer(model, transformers.TrainingArguments(str(folder), **options), **parts)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    return trainer.state.global_step, callback.reason, model


if __name__ == "__main__":
    kind, folder, steps, seconds, *limit = sys.argv[1:]
    (folder := Path(folder)).mkdir(exist_ok=True)
    arguments = folder, int(steps), float(seconds), limit[0] if limit else None
    step, reason, model = accelerate_loop(*arguments) if kind == "accelerate" else trainer_loop(*arguments, kind)
    assert (kind == "accelerate") == ("transformers.trainer_callback" not in sys.modules)
    checksum = sum(parameter.double().sum().item() for parameter in model.parameters())
    (folder / f"end-{os.environ.get('RANK', 0)}").write_text(json.dumps([step, reason, checksum]))

"""Training with Ray Train, which replaces workers that it loses: `python recipes/on_ray.py s3://bucket/runs/digits`."""

import sys

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import acctrain
from acctrain.recipes import Digits


def train_on_ray(recipe: acctrain.Recipe, config: acctrain.TrainConfig, workers: int = 2, gpu: bool = False) -> None:
    """`output_dir` has to be a URL, or an absolute path that all nodes share. New workers resume from it."""

    def work() -> None:
        acctrain.train(recipe, config)

    scaling = ScalingConfig(num_workers=workers, use_gpu=gpu)
    retrying = RunConfig(failure_config=FailureConfig(max_failures=10))
    TorchTrainer(work, scaling_config=scaling, run_config=retrying).fit()


if __name__ == "__main__":
    # Ray ends its workers without warning, so a preemption costs the updates since the last checkpoint.
    train_on_ray(Digits(), acctrain.TrainConfig(output_dir=sys.argv[1], save_every="2m"))

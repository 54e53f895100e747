"""Training through submitit, over as many Slurm jobs as it takes: `python recipes/on_submitit.py runs/digits`."""

import signal
import sys

import submitit

import acctrain
from acctrain.recipes import Digits


class Training(submitit.helpers.Checkpointable):
    """On SIGUSR2, acctrain saves the run and then calls submitit's handler, which queues the same call again."""

    def __call__(self, recipe: acctrain.Recipe, config: acctrain.TrainConfig) -> acctrain.Result:
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        result = acctrain.train(recipe, config)
        if result.stop_reason in ("time_limit", "signal"):  # The job's end, or a SIGTERM, came before the SIGUSR2.
            signal.raise_signal(signal.SIGUSR2)
        return result


def submit(recipe: acctrain.Recipe, config: acctrain.TrainConfig, cluster: str | None = None) -> submitit.Job:
    """Without Slurm, submitit runs the tasks on this machine. For GPUs, add gpus_per_node=2."""
    executor = submitit.AutoExecutor(f"{config.output_dir}-submitit", cluster, slurm_max_num_timeout=100)
    executor.update_parameters(nodes=1, tasks_per_node=2, cpus_per_task=4, mem_gb=16, timeout_min=240)
    return executor.submit(Training(), recipe, config)


if __name__ == "__main__":
    print(submit(Digits(), acctrain.TrainConfig(output_dir=sys.argv[1])).results()[0])

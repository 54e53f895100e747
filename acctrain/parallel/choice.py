"""Which strategy a job uses."""

from acctrain.config.settings import TrainConfig
from acctrain.parallel.connect import launcher_uses
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.hogwild import Hogwild
from acctrain.parallel.replicated import Replicated
from acctrain.parallel.sharded import Sharded
from acctrain.parallel.single import Single
from acctrain.parallel.strategy import Strategy


def choose_strategy(config: TrainConfig, group: ProcessGroup) -> Strategy:
    if config.hogwild.workers:
        return Hogwild(config, group)
    if group.size == 1:
        return Single(config, group)
    # The launcher's config is read directly, since Accelerate ignores its FSDP on CPUs.
    return Sharded(config, group) if launcher_uses("FSDP") else Replicated(config, group)

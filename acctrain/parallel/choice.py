"""Choose the strategy that a job uses."""

from acctrain.config.settings import TrainConfig
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.hogwild import Hogwild
from acctrain.parallel.options import read_sharding
from acctrain.parallel.replicated import Replicated
from acctrain.parallel.sharded import Sharded
from acctrain.parallel.single import Single
from acctrain.parallel.strategy import Strategy


def choose_strategy(config: TrainConfig, group: ProcessGroup) -> Strategy:
    sharding = read_sharding(group)
    if config.hogwild.workers:
        return Hogwild(config, group)
    if group.size == 1:
        return Single(config, group)
    return Sharded(config, group, sharding) if sharding.shards > 1 else Replicated(config, group)

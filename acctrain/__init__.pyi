from .branches import ParallelBranches as ParallelBranches
from .callback import Callback as Callback
from .config.importing import import_named as import_named
from .config.settings import HogwildConfig as HogwildConfig
from .config.settings import TrainConfig as TrainConfig
from .data.datasets import Data as Data
from .data.rounds import Rounds as Rounds
from .errors import RunFailed as RunFailed
from .errors import UsageError as UsageError
from .estimates import Estimate as Estimate
from .folder.result import Result as Result
from .launching.heartbeat import heartbeat as heartbeat
from .metrics import Gather as Gather
from .metrics import Mean as Mean
from .metrics import WholeBatch as WholeBatch
from .own_loop.callback import DeadlineCallback as DeadlineCallback
from .own_loop.deadline import Deadline as Deadline
from .position import progress as progress
from .recipe import Budget as Budget
from .recipe import Origin as Origin
from .recipe import Recipe as Recipe
from .recipe import Turn as Turn
from .trainer import Trainer as Trainer
from .trainer import launch as launch
from .trainer import train as train

__version__: str

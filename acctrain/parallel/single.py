"""Train in one process."""

from acctrain.metrics import Totals
from acctrain.parallel.strategy import Strategy, Sum


class Single(Strategy):
    """This strategy runs one process, which has no gradients of others to sum."""

    def sum_gradients(self, totals: Totals | None) -> Sum | None:
        return None if totals is None else Sum(totals, self._local_squared_norm())

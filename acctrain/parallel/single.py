"""One process, which has nobody to sum with."""

from acctrain.metrics import Totals
from acctrain.parallel.strategy import Strategy, Sum


class Single(Strategy):
    def sum_gradients(self, totals: Totals | None) -> Sum | None:
        return None if totals is None else Sum(totals, self._local_squared_norm())

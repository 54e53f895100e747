"""Everything that is set up in a process for the length of a run, and put back afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from acctrain.runtime.cpu import fair_threads, reusing_memory
from acctrain.runtime.failure import Failure, Failures
from acctrain.runtime.team import Team
from acctrain.runtime.watchdog import Watchdog


@contextmanager
def supervised(team: Team, hang_timeout: float, record: Callable[[Failure], None]) -> Iterator[ExitStack]:
    """Watch over a run. What is entered on the stack that it yields stays open until a failure has been recorded."""
    with team.interrupts.handling_signals(), fair_threads(team.local_size), ExitStack() as resources:
        if team.device.type == "cpu":
            resources.enter_context(reusing_memory())
        store = team.new_store()
        failures = Failures(store, team.rank, record)
        try:
            with Watchdog(team, store, failures, hang_timeout):
                yield resources
        except Exception as error:
            failures.handle(error)
            raise

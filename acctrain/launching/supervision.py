"""This module sets a process up for the length of a run, and restores it afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from acctrain.launching.cpu import fair_threads, own_cores, reusing_memory
from acctrain.launching.failure import Failures, WindUp
from acctrain.launching.lifeline import Lifeline
from acctrain.launching.watchdog import Watchdog

if TYPE_CHECKING:
    from acctrain.parallel.group import ProcessGroup


@contextmanager
def supervised(group: "ProcessGroup", hang_timeout: float, wind_up: WindUp) -> Iterator[ExitStack]:
    """Watch over a job. What is entered on the stack that it yields stays open until a failure has been wound up."""
    with group.interrupts.handling_signals(), ExitStack() as resources:
        cores = own_cores()
        sharers = sum(not cores.isdisjoint(others) for others in group.all_gather(cores))
        resources.enter_context(fair_threads(group.local_size, min(sharers, group.local_size)))
        if group.device.type == "cpu":
            resources.enter_context(reusing_memory())
        store = group.new_store()
        failures = Failures(store, group.heartbeat, wind_up, hang_timeout)
        lifeline = None
        if group.blocks_on_failure:
            lifeline = Lifeline(store, group.rank, group.size, on_one_machine=group.local_size == group.size)
        watchdog = Watchdog(
            group.heartbeat, group.interrupts, store, failures, hang_timeout, group.collectives.abort, lifeline
        )
        try:
            with watchdog, group.heartbeat.blaming_lost_peers():
                yield resources
        except Exception as error:
            failures.handle(error)
            raise

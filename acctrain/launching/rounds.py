"""This module supports launchers that start their workers again, after a failure or when machines leave or join.

Each start of the workers is a round.
"""

import logging
import os
import socket
import time
from contextlib import suppress

import psutil
import torch.distributed as dist

from acctrain.launching.elastic import RESTARTS
from acctrain.launching.launcher import launcher_option

logger = logging.getLogger(__name__)


def launcher_id() -> str | None:
    """Return an id that is the same in each round of one elastic launcher, or None if there is none."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(psutil.Error):
            return f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"
    return None


def restarts_allowed() -> int:
    return int(os.environ.get(RESTARTS) or os.environ.get("TORCHELASTIC_MAX_RESTARTS") or 0)


def can_go_on_without_a_machine() -> bool:
    """Return whether the launcher was given a range of machines, and has a restart left."""
    return _is_elastic() and restarts_allowed() > int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def warn_of_what_cannot_be_done(max_restarts: int) -> None:
    """Warn if `max_restarts` has no effect under this launcher, or if machines cannot join later."""
    if max_restarts and not restarts_allowed():
        logger.warning(
            "max_restarts has no effect here, since acctrain did not start this process for it. Give it as a flag of "
            "`acctrain train` with no launcher, use acctrain.launch, or give the launcher its own --max-restarts."
        )
    if _is_elastic() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        logger.warning(
            "A machine that joins later will wait in vain: torchrun tells it nothing while it shares its store. "
            "Start every torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1."
        )


def _is_elastic() -> bool:
    fewest, _, most = str(launcher_option("nnodes") or os.environ.get("PET_NNODES", "")).partition(":")
    return most not in ("", fewest)


def number_of_round(store: dist.Store, rank: int, size: int) -> int:
    """Return this round's number, from 1, in a store that may hold earlier rounds' keys. Every rank must call it.

    The launchers' counts of restarts will not do: they differ between machines, and stand still when one joins.
    """
    store = dist.PrefixStore("acctrain rounds", store)
    if rank:
        reply_key = os.urandom(8).hex()  # No earlier round can have set it.
        store.set(f"asks {rank}", reply_key)
        number = int(store.get(reply_key))
        store.add(f"heard {number}", 1)
        return number
    number = store.add("count", 1)
    while store.add(f"heard {number}", 0) < size - 1:
        for other in range(1, size):
            store.set(store.get(f"asks {other}").decode(), str(number))
        time.sleep(0.01)
    return number

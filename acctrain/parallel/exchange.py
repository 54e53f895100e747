"""Gather a small message from every rank, as each step does several times.

Accelerate's `gather_object` is not used, because between two ranks of one machine it takes 25 times as long.
"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import torch
import torch.distributed as dist

Exchange = Callable[[bytes], list[bytes]]

_SLOT = 1024  # bytes; a step's report fits, so that gathering it is one collective


def make_exchange(group: Any) -> Exchange:
    """Return the quickest exchange that reaches the whole gloo `group`. Every rank must call both it and the result."""
    over_gloo = partial(_over_gloo, group)
    with ExitStack() as stack:
        address = b""
        connection = None
        if dist.get_rank() == 0:
            with suppress(OSError):
                address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket".encode()
                listener = stack.enter_context(Listener(address.decode(), "AF_UNIX", backlog=dist.get_world_size()))
        address = over_gloo(address)[0]
        if dist.get_rank():
            with suppress(OSError):  # as on another machine
                connection = Client(address.decode(), "AF_UNIX")
                connection.send(dist.get_rank())
        if not all(answer == b"y" for answer in over_gloo(b"y" if connection else b"n")[1:]):
            return over_gloo
        if connection:
            return partial(_socket_client, connection)
        connections = [listener.accept() for _ in range(dist.get_world_size() - 1)]
        return partial(_socket_server, sorted(connections, key=Connection.recv))


# On one machine, a Unix socket answers in a tenth of the time that gloo's threads take.


def _socket_client(connection: Connection, message: bytes) -> list[bytes]:
    connection.send_bytes(message)
    return connection.recv()


def _socket_server(connections: list[Connection], message: bytes) -> list[bytes]:
    messages = [message, *(connection.recv_bytes() for connection in connections)]
    for connection in connections:
        connection.send(messages)
    return messages


def _over_gloo(group: Any, message: bytes) -> list[bytes]:
    header = min(len(message), _SLOT).to_bytes(2, "little")
    slot = torch.frombuffer(bytearray(header + message[:_SLOT].ljust(_SLOT)), dtype=torch.uint8)
    slots = torch.empty(dist.get_world_size(), len(slot), dtype=torch.uint8)
    dist.all_gather(list(slots), slot, group=group)
    messages: list[Any] = [row[2 : 2 + int.from_bytes(row[:2], "little")] for row in map(bytes, slots.numpy())]
    if any(len(received) == _SLOT for received in messages):  # somebody's did not fit
        dist.all_gather_object(messages, message, group=group)
    return messages

"""This module notices another rank's death. The kernel closes its sockets, which gloo sees and NCCL does not."""

import os
import socket
from contextlib import suppress

import torch.distributed as dist

_GOODBYE = b"\n"
_CONNECTING_SECONDS = 1.0


class Lifeline:
    """A lifeline connects rank 0 to each other rank. Both ends send a token first, and a goodbye before closing.

    Where no connection can be made, a death is detected as a hang.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, *, on_one_machine: bool) -> None:
        self._store = store
        self._host = "127.0.0.1" if on_one_machine else os.environ.get("MASTER_ADDR", "")
        self._received: dict[socket.socket, bytes] = {}
        self._token = b""
        self._listener: socket.socket | None = None
        if rank == 0:
            self._listen(size, on_one_machine)

    def is_broken(self) -> bool:
        """Return whether a rank has gone without a goodbye. It has to be polled, and does not block."""
        with suppress(OSError, dist.DistError):
            if self._listener:
                self._accept()
            else:
                self._connect()
        is_broken = False
        for connection in list(self._received):
            if not self._read(connection):
                is_broken |= self._received.pop(connection) == self._token
                connection.close()
        return is_broken

    def close(self) -> None:
        for connection in self._received:
            with connection, suppress(OSError):
                connection.sendall(_GOODBYE)
        if self._listener:
            self._listener.close()

    def _listen(self, size: int, on_one_machine: bool) -> None:
        dualstack = not on_one_machine and socket.has_dualstack_ipv6()
        host = self._host if on_one_machine else ""
        family = socket.AF_INET6 if dualstack else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=size, dualstack_ipv6=dualstack)
        self._listener.setblocking(False)
        self._token = os.urandom(8).hex().encode()
        self._store.set("lifeline", f"{self._token.decode()} {self._listener.getsockname()[1]}")

    def _accept(self) -> None:
        """Accept connections until none is waiting, which raises `BlockingIOError`."""
        while self._listener:
            self._greet(self._listener.accept()[0])

    def _connect(self) -> None:
        if not self._token and self._store.check(["lifeline"]):
            self._token, port = self._store.get("lifeline").split()
            self._greet(socket.create_connection((self._host, int(port)), _CONNECTING_SECONDS))

    def _greet(self, connection: socket.socket) -> None:
        self._received[connection] = b""
        connection.setblocking(False)
        connection.sendall(self._token)

    def _read(self, connection: socket.socket) -> bool:
        """Return whether the connection is still open, and is a rank's as far as can be told."""
        try:
            while (data := connection.recv(64)) and len(self._received[connection]) <= len(self._token):
                self._received[connection] += data
        except BlockingIOError:
            return True
        except OSError:
            pass
        return False

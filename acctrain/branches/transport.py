"""This module moves Python objects and their tensors between a caller and its worker."""

import ctypes
import io
import mmap
import os
import pickle
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor


class TensorTable:
    """A table pickles objects without their tensors, which it numbers and keeps.

    Two processes whose tables hold matching tensors can exchange any structure, and a tensor keeps its identity.
    """

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors = list(tensors)
        self._numbers = {id(tensor): number for number, tensor in enumerate(self.tensors)}

    def number(self, value: object) -> int | None:
        """Return a tensor's number, adding it to the table if it is new. Return None for any other value."""
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]

    def dump(self, value: object) -> bytes:
        file = io.BytesIO()
        _Dumper(file, self).dump(value)
        return file.getvalue()

    def load(self, pickled: bytes) -> Any:
        return _Loader(io.BytesIO(pickled), self).load()


class _Dumper(pickle.Pickler):
    """This pickler writes each tensor as its number in a table."""

    def __init__(self, file: io.BytesIO, table: TensorTable) -> None:
        super().__init__(file)
        self.table = table

    def persistent_id(self, value: object) -> int | None:
        return self.table.number(value)


class _Loader(pickle.Unpickler):
    """This unpickler looks each tensor up by its number in a table."""

    def __init__(self, file: io.BytesIO, table: TensorTable) -> None:
        super().__init__(file)
        self.table = table

    def persistent_load(self, number: int) -> Tensor:
        return self.table.tensors[number]


class Channel:
    """A channel is one end of a strict exchange of requests and replies.

    Tensors arrive as leaves that own their memory. Their bytes pass through one reused shared mapping, which is several
    times quicker than the socket. It is a memfd: it has no name to leave behind, and a container's small /dev/shm does
    not limit it.
    """

    def __init__(self, connection: Connection, memory: mmap.mmap) -> None:
        self.connection = connection
        self.memory = memory

    @staticmethod
    def new_memory() -> mmap.mmap:
        with open(os.memfd_create("acctrain-branches"), "r+b") as file:
            file.truncate(mmap.PAGESIZE)
            return mmap.mmap(file.fileno(), 0)

    def send(self, message: object) -> None:
        self.connection.send_bytes(self.stage(message))

    def stage(self, message: object) -> bytes:
        """Put the tensors in the shared memory, and return the rest, for the socket."""
        table = TensorTable()
        pickled = table.dump(message)
        layouts: list[Any] = []
        offset = 0
        for tensor in table.tensors:
            if tensor.layout != torch.strided:
                layouts.append(tensor.detach().requires_grad_(tensor.requires_grad))
                continue
            dense = tensor.detach().resolve_conj().resolve_neg()
            if not dense.is_contiguous():
                dense = dense.clone()  # It closes gaps but keeps the order in memory, which kernels' rounding follows.
            if offset + dense.nbytes > len(self.memory):
                self.memory.resize(2 * (offset + dense.nbytes))
            ctypes.memmove(self._address() + offset, dense.data_ptr(), dense.nbytes)
            layouts.append((offset, tuple(dense.shape), dense.stride(), dense.dtype, tensor.requires_grad))
            offset += dense.nbytes
        return pickle.dumps((pickled, layouts, len(self.memory)))

    def receive(self) -> Any:
        pickled, layouts, size = pickle.loads(self.connection.recv_bytes())
        if size != len(self.memory):
            self.memory.resize(size)
        tensors = [item if isinstance(item, Tensor) else self._read(*item) for item in layouts]
        return TensorTable(tensors).load(pickled)

    def _read(self, offset: int, shape: Any, stride: Any, dtype: torch.dtype, requires_grad: bool) -> Tensor:
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu", requires_grad=requires_grad)
        ctypes.memmove(tensor.data_ptr(), self._address() + offset, tensor.nbytes)
        return tensor

    def _address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

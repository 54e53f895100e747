"""A fork leaves its parent's files and connections as they were."""

import socket

import psutil
import pytest
import torch

from acctrain.launching.fork import ForkFailed, in_a_fork, without_a_mark


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_a_fork_reads_from_the_parent_s_position_and_does_not_move_it(tmp_path, mode):
    (tmp_path / "file").write_text("abcdef")
    with (tmp_path / "file").open(mode, buffering=0) as file:
        assert [file.read(2), in_a_fork(file.read), file.read(2)] == [b"ab", b"cdef", b"cd"]


def test_work_that_needs_a_connection_is_done_in_the_parent_alone():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert without_a_mark(lambda: ours.send(b"once")) == 4
        assert theirs.recv(99) == b"once"


def test_a_fork_can_use_threads_after_its_parent_has():
    def work():
        return (torch.ones(300, 300) @ torch.ones(300, 300)).tanh().sum().item()

    torch.set_num_threads(2)
    try:
        assert work() == in_a_fork(work)
    finally:
        torch.set_num_threads(1)


def test_a_fork_that_takes_too_long_is_gone():
    before = set(psutil.Process().children())
    with pytest.raises(ForkFailed):
        in_a_fork(lambda: sum(iter(int, 1)), seconds=0.1)
    assert set(psutil.Process().children()) <= before


def test_a_fork_that_raises_says_why():
    with pytest.raises(ForkFailed, match="ZeroDivisionError: division by zero"):
        in_a_fork(lambda: 1 / 0)

"""The lives of ParallelBranches' workers: signals, interruptions, forks, DDP and exits."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from test_branches import Lambda, Scan, assert_same, pair, pids, scans

from acctrain import ParallelBranches


def assert_gone(workers):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert workers
    deadline = time.monotonic() + 30
    while any(map(running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_workers_persist_through_signals_and_end_with_the_module():
    ours, loop = pair(scans())
    assert_same(ours, loop)
    workers = pids(ours)
    for pid in workers:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            os.kill(pid, number)
    assert_same(ours, loop)
    assert pids(ours) == workers
    ours.close()
    assert_gone(workers)
    assert_same(ours, loop)
    workers = pids(ours)
    del ours
    assert_gone(workers)


def test_a_dead_worker_is_an_error_and_is_replaced():
    ours, loop = pair(scans())
    loss = sum(ours(torch.ones(3, 4, 4))).sum()
    os.kill(ours[1].pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="died"):
        loss.backward()
    assert_same(ours, loop)


@pytest.mark.parametrize("during", ["forward", "backward"])
def test_it_works_after_an_interruption(during):
    def interrupt(_=None):
        os.kill(os.getppid(), signal.SIGUSR2)
        time.sleep(60)

    class Interrupting(Scan):
        def forward(self, x, when=None):
            output = super().forward(x)
            if when == "forward" and self.gain == 2:
                interrupt()
            if when == "backward" and self.gain == 2:
                output.register_hook(interrupt)
            return output

    class Stop(BaseException):
        pass

    def stop(*_):
        raise Stop

    modules = [Interrupting(), Interrupting()]
    modules[1].gain = 2
    ours, loop = pair(modules)
    assert_same(ours, loop)
    workers, previous = pids(ours), signal.signal(signal.SIGUSR2, stop)
    try:
        with pytest.raises(Stop):
            sum(ours(torch.ones(3, 4, 4), during)).sum().backward()
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert_gone(workers)
    assert_same(ours, loop)


@pytest.mark.parametrize("workers", [None, 2])
def test_a_daemonic_fork_leaves_the_original_alone(workers):
    ours, loop = pair(scans())
    assert_same(ours, loop)
    before = pids(ours)

    def child():
        torch.set_num_threads(1)
        ours.workers = workers
        for parameter in [*ours.parameters(), *loop.parameters()]:
            parameter.data = parameter.data * 2
        assert_same(ours, loop, parallel=workers == 2)
        assert not pids(ours) & before
        ours.close()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert_same(ours, loop)
    assert pids(ours) == before


def test_workers_can_use_several_threads_after_the_caller_has():
    previous = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        x = torch.ones(200_000).exp()
        branches = ParallelBranches([Lambda(lambda _, x: (x.log(), torch.get_num_threads())) for _ in "ab"], workers=2)
        torch.testing.assert_close(branches(x), [(x.log(), 2)] * 2)
    finally:
        torch.set_num_threads(previous)


UNGUARDED = """
import os, sys, time, torch
from acctrain import ParallelBranches

class Branch(torch.nn.Linear):
    def forward(self, x, seconds):
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(seconds)
        return super().forward(x)

branches = ParallelBranches([Branch(2, 2), Branch(2, 2)], workers=2)
sum(branches(torch.ones(2), int(sys.argv[1]))).sum().backward()
assert branches[1].bias.grad.tolist() == [1, 1]
"""


@pytest.mark.parametrize("killed", [False, True])
def test_workers_end_with_a_script_that_has_no_guard_and_no_close(tmp_path, killed):
    (tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, tmp_path / "script.py", "100" if killed else "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as script:
        workers = {int(script.stdout.readline()) for _ in range(2)}
        if killed:
            script.kill()
        assert script.wait(60) == (-signal.SIGKILL if killed else 0)
    assert len(workers - {script.pid}) == 2
    assert_gone(workers)


def ddp_rank(rank, store):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    ours, loop = pair(scans())
    wrapped = torch.nn.parallel.DistributedDataParallel(ours)
    for x in torch.randn(3, 2, 3, 4, 4):
        sum(wrapped(x[rank])).square().sum().backward()
        (sum(sum(loop(share)).square().sum() for share in x) / 2).backward()
        torch.testing.assert_close([p.grad for p in ours.parameters()], [p.grad for p in loop.parameters()])
    assert len(pids(ours)) == 2
    torch.distributed.destroy_process_group()


def test_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(ddp_rank, (tmp_path / "store",), nprocs=2)

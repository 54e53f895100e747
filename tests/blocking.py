"""A torch backend that fails as NCCL does. Call `install` in each rank, before it makes a Trainer.

gloo moves the bytes, but:

- A collective whose peer is gone, or never comes, blocks for ever, in a call where no signal handler runs.
- Until it has ended, so does every wait for the stand-in device.
- `abort` ends it as if it had succeeded, with garbage in its output. Later collectives raise.
- Unless TORCH_NCCL_ASYNC_ERROR_HANDLING was 0 when the group was made, a lost peer ends the process a second later.
"""

import os
import queue
import threading
import time
from datetime import timedelta

import stand_in
import torch
import torch.distributed as dist
from torch.futures import Future

NAME = "blocking"
_pending = set()


def install(on_device):
    """The ranks train on the stand-in device, each on its own unless SHARED_GPU is set, or else on the CPU."""
    devices = ["cpu"]
    if on_device:
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(stand_in.install())
        stand_in.DeviceModule.uuid = os.environ.get("SHARED_GPU") or os.environ["RANK"]
        stand_in.before_waits.append(_drain)
        devices.append(stand_in.NAME)
    dist.Backend.register_backend(NAME, Group, devices=devices)
    dist.init_process_group(NAME, timeout=timedelta(days=1))
    if on_device:  # Accelerate knows no backend for the device.
        import accelerate

        accelerate.Accelerator(cpu=True)
        accelerate.state.AcceleratorState._shared_state["device"] = torch.device(stand_in.NAME, 0)


def _drain():
    for future in list(_pending):
        future.wait()


def _host(tensor):
    return tensor.detach() if tensor.is_cpu else stand_in.on_host(tensor)


class Work(dist.Work):
    def __init__(self, future):
        super().__init__()
        self._future = future

    def wait(self, timeout=None):
        self._future.wait()
        return True


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._queue, self._lock = queue.Queue(), threading.Lock()
        self._outputs, self._is_aborted = {}, False
        self._tears_down = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") != "0"
        threading.Thread(target=self._serve, daemon=True).start()

    def getBackendName(self):
        return NAME

    @property
    def group_name(self):
        return self._name

    def _set_group_name(self, name):
        self._name = name

    def allreduce(self, tensors, options=None):
        total = _host(tensors[0]).clone()
        return self._start(tensors[0], lambda: self._sum(total, options))

    def broadcast(self, tensors, options):
        copy = _host(tensors[0]).clone()
        return self._start(tensors[0], lambda: self._gloo.broadcast([copy], options).wait() and copy)

    def all_gather_single(self, output, own, options=None):
        parts, own = torch.empty_like(_host(output)).view(self.size(), -1), _host(own).clone().flatten()
        return self._start(output, lambda: self._gloo.allgather([list(parts)], [own]).wait() and parts)

    def reduce_scatter_single(self, output, whole, options=None):
        total = _host(whole).clone()
        return self._start(output, lambda: self._sum(total, options).view(self.size(), -1)[self.rank()])

    def allgather_into_tensor_coalesced(self, outputs, inputs, options=None):
        (output,), (own,) = outputs, inputs
        return self.all_gather_single(output, own)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    all_gather_single_coalesced = allgather_into_tensor_coalesced

    def abort(self):
        with self._lock:
            self._is_aborted = True
        for future in list(self._outputs):
            self._finish(future, lambda output: output.fill_(3))

    def _sum(self, total, options):
        self._gloo.allreduce([total]).wait()
        return total / self.size() if options and options.reduceOp == dist.ReduceOp.AVG else total

    def _start(self, output, compute):
        with self._lock:
            if self._is_aborted:
                raise dist.DistBackendError("NCCL communicator was aborted on rank 0.")
            self._outputs[future := Future()] = _host(output)
            _pending.add(future)
        self._queue.put((future, compute))
        return Work(future)

    def _serve(self):
        while True:
            future, compute = self._queue.get()
            try:
                result = compute()
            except RuntimeError:
                time.sleep(1)
                if self._tears_down and not self._is_aborted:
                    os.abort()
                return
            self._finish(future, lambda output, result=result: output.data.copy_(result.view_as(output)))

    def _finish(self, future, write):
        with self._lock:
            if future in self._outputs:
                write(self._outputs.pop(future).data)
                _pending.discard(future)
                future.set_result(None)

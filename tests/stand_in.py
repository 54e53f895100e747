"""A device that is not the CPU, for machines that have none. `install()` changes torch for good, so call it in a
process of its own, before any backward pass.

Its tensors are plain ones of torch's PrivateUse1 backend. Their memory is the host's and the CPU's kernels do the
arithmetic, but the rules are CUDA's:

- An operation that mixes devices is an error, but for a scalar or an index on the CPU. So is `.numpy()`.
- Whatever would make the host wait for a GPU is noted in `waits`.
- A non-blocking copy to the host leaves garbage there until the host has waited for it.
- It has its own random numbers and its own autocast.

It knows nothing of time, of the order between streams, or of sparse tensors. Its collectives are in `blocking`.
"""

import sys
import threading
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial, wraps
from itertools import count
from pathlib import Path

import accelerate
import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
MEMORY = 24 << 30

waits: list[str] = []
"""One line for each time that the host has waited: the operation, and the code that called it."""
before_waits = []
"""Functions that each wait calls first."""

aten = torch.ops.aten
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_LIBRARIES = []  # registrations last only as long as their library
_generator = torch.Generator()


def install():
    """From now on it is this process's accelerator, as `torch.accelerator` and Accelerate see it."""
    if not _LIBRARIES:
        _setup_privateuseone_for_python_backend(NAME, module := DeviceModule())
        _register_kernels()
        _register_autocast()
        _offer_pinned_memory()
        _offer_deep_copies()
        for name in ("synchronize", "current_stream", "empty_cache"):
            setattr(torch.accelerator, name, getattr(module, name))
        torch.accelerator.get_memory_info = module.mem_get_info
        if accelerate.__version__.startswith("1.15."):  # it knows devices only by name
            accelerate.PartialState.default_device = torch.device(NAME)
        # A GPU's parameters keep their identity in `Module.to`, and tied ones stay tied.
        _LIBRARIES[0].impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
    return torch.device(NAME, 0)


# Waits


_tickets = count()
_in_flight = deque()  # copies to the host, as (ticket, target, values)
_arriving = threading.Lock()


def _wait(reason, ticket=None):
    """For all the work so far, or for that before a `ticket`."""
    for function in before_waits:
        function()
    frame = sys._getframe()
    while frame.f_back and (frame.f_globals is globals() or frame.f_globals["__name__"].split(".")[0] == "torch"):
        frame = frame.f_back
    waits.append(f"{reason} in {'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}")
    with _arriving:
        while _in_flight and (ticket is None or _in_flight[0][0] < ticket):
            _, target, values = _in_flight.popleft()
            target.copy_(values)


class Event:
    def __init__(self, *_, **__):
        self._ticket = -1

    def record(self, stream=None):
        self._ticket = next(_tickets)

    def synchronize(self):
        _wait("Event.synchronize", self._ticket)

    def query(self):
        return not _in_flight or _in_flight[0][0] > self._ticket

    def wait(self, stream=None):
        """It is a stream that waits, not the host."""


class Stream:
    def __init__(self, *_, **__):
        self.device = torch.device(NAME, 0)

    def synchronize(self):
        _wait("Stream.synchronize")

    def is_capturing(self):
        return False

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        """It is the stream that waits, not the host."""

    def wait_stream(self, stream):
        """It is the stream that waits, not the host."""


class DeviceModule:
    """What `torch.get_device_module` returns, with the names that `torch.cuda` has."""

    Event, Stream = Event, Stream
    _current = None
    uuid = "only"

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def set_device(self, device):
        assert device == 0 or not torch.device(device).index

    @contextmanager
    def device(self, device):
        yield self.set_device(device)

    def get_device_name(self, device=None):
        return "stand-in"

    def get_device_properties(self, device=None):
        return self

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def mem_get_info(self, device=None):
        return MEMORY, MEMORY

    def empty_cache(self):
        """It keeps none."""

    def synchronize(self, device=None):
        _wait("synchronize")

    def current_stream(self, device=None):
        self._current = self._current or Stream()
        return self._current

    @contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def manual_seed(self, seed):
        _generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)


# Memory


def on_host(tensor):
    """The same memory as a CPU tensor."""
    if not hasattr(tensor.untyped_storage(), "host"):
        raise RuntimeError("A tensor of the stand-in cannot be pickled. Move it to the CPU first.")
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _point(tensor, alias):
    """Give a tensor of the device the memory and the layout of a CPU tensor."""
    host = alias.untyped_storage()
    storage = getattr(tensor.untyped_storage(), "host", None) is host and tensor.untyped_storage()
    if storage is False or (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
        storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), tensor.device, host.nbytes())
        storage.host = host
    layout = alias.storage_offset(), alias.shape, alias.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, storage, *layout)


def _on_device(alias):
    return _point(torch._C._acc.create_empty_tensor((0,), alias.dtype), alias)


def _offer_deep_copies():
    """torch would ask the device for memory, and crash for lack of an allocator."""
    plain = torch.UntypedStorage.clone

    def clone(storage):
        if storage.device.type != NAME:
            return plain(storage)
        return _on_device(torch.empty(0, dtype=torch.uint8, device="cpu").set_(plain(storage.host))).untyped_storage()

    torch.UntypedStorage.clone = clone


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pinned")


def _offer_pinned_memory():
    """A backend written in Python cannot give torch an allocator for it."""

    def pinning(factory):
        @wraps(factory)
        def make(*arguments, pin_memory=False, **options):
            return _pinned(factory(*arguments, **options)) if pin_memory else factory(*arguments, **options)

        return make

    def pin_memory(tensor):
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise RuntimeError(f"cannot pin a {tensor.layout} tensor on {tensor.device}")
        return tensor if _is_pinned(tensor) else _pinned(tensor.clone())

    _device_constructors()  # `with torch.device(...)` knows them by identity, from a list that it makes once
    for name in ("empty", "empty_like", "empty_strided", "zeros"):
        setattr(torch, name, pinning(getattr(torch, name)))
    Tensor.pin_memory, Tensor.is_pinned = pin_memory, _is_pinned


def _copy(target, source, non_blocking=False):
    into, values = (tensor if tensor.is_cpu else on_host(tensor) for tensor in (target, source))
    host = target if target.is_cpu else source if source.is_cpu else None
    if host is not None and host.numel() and not (non_blocking and _is_pinned(host)):
        _wait(f"a {'pageable' if non_blocking else 'blocking'} copy to the {'host' if target.is_cpu else 'device'}")
    elif target.is_cpu:
        _in_flight.append((next(_tickets), target.data, values.clone()))
        values = torch.tensor(torch.nan if target.is_floating_point() else 113)
    aten.copy_.default.redispatch(_CPU_KERNELS, into, values)
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format)
    if target.is_meta:
        return target
    return _copy(_pinned(target) if non_blocking and target.is_cpu else target, source, non_blocking)


# Kernels

# They change how a tensor sees its memory, without reading it, so the CPU's kernel serves as it is.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WITHOUT_A_CPU_KERNEL = ("aten::_foreach_", "aten::convolution")  # of their own; the generic one would be slow, or fail
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _register_kernels():
    _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
    own = {"copy_": _copy, "_to_copy": _to_copy, "histc": _histc, "record_stream": lambda tensor, stream: None}
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CPU")}
    names |= {name for name in torch._C._dispatch_get_all_op_names() if name.startswith(_WITHOUT_A_CPU_KERNEL)}
    for name in {name.removeprefix("aten::") for name in names if name.startswith("aten::")} | own.keys():
        library.impl(name, own.get(name) or partial(_run, *name.partition(".")[::2]), "PrivateUse1")
    Tensor.record_stream = own["record_stream"]


def _histc(values, *options):
    """A GPU's kernel also counts integers."""
    return _run("histc", "", values.double(), *options).to(values.dtype)


def _run(name, overload, /, *arguments, **options):
    operation = getattr(getattr(aten, name), overload or "default")
    if name in _VIEWS or (name == "set_" and overload):
        return operation.redispatch(_CPU_KERNELS, *arguments, **options)
    if name in _INDEXING:
        _note_indexing(name, *arguments[:3])
    elif not _WAITING.isdisjoint(operation.tags) and options.get("output_size") is None:
        _wait(name)
    aliases = {}

    def lowered(value, may_be_on_cpu=False):
        if isinstance(value, list | tuple):
            return [lowered(item, may_be_on_cpu) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if not value.is_cpu:
            alias = on_host(value)
            aliases[id(alias)] = value, alias
            return alias
        if not may_be_on_cpu:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {NAME}:0 and cpu, "
                f"in {operation}"
            )
        return value

    def raised(value):
        if isinstance(value, list | tuple):
            return type(value)(map(raised, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in aliases:
            return _on_device(value)
        tensor = aliases[id(value)][0]  # it may have been resized, as an `out` is
        same = (tensor.data_ptr(), tensor.shape, tensor.stride()) == (value.data_ptr(), value.shape, value.stride())
        return tensor if same else _point(tensor, value)

    def is_exempt(place, value):
        if name in _INDEXING and place == 1:
            return True
        is_written = place == 0 and name.endswith("_")
        return isinstance(value, Tensor) and not value.ndim and not is_written and not name.startswith("_fused_")

    arguments = [lowered(value, is_exempt(place, value)) for place, value in enumerate(arguments)]
    options = {key: lowered(value) for key, value in options.items()}
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return raised(operation(*arguments, **options))
    if options.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    with _own_random_numbers():
        return raised(operation(*arguments, **options))


def _note_indexing(name, tensor, indices, values=None):
    indices = [index for index in indices if index is not None]
    if tensor.is_cpu and not all(index.is_cpu for index in indices):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    fills_a_mask = values is not None and values.is_cpu and len(indices) == 1 and not indices[0].is_cpu
    if any(index.dtype == torch.bool for index in indices):
        if not fills_a_mask:
            _wait(f"{name} with a mask")
    elif any(index.is_cpu for index in indices) or (values is not None and values.is_cpu):
        _wait(f"{name} with a tensor on the CPU")


@contextmanager
def _own_random_numbers():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


# Autocast, for the commonest operations of CUDA's two lists

_IN_LOW_PRECISION = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention"
_IN_FP32 = """layer_norm group_norm softmax.int log_softmax.int cross_entropy_loss nll_loss mse_loss exp log rsqrt
    pow.Tensor_Scalar binary_cross_entropy_with_logits cosine_similarity"""


def _register_autocast():
    def run(name, overload, dtype, /, *arguments, **options):
        def cast(value):
            if isinstance(value, list | tuple):
                return [*map(cast, value)]
            is_eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
            return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_eligible and not value.is_cpu else value

        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return getattr(getattr(aten, name), overload or "default")(*map(cast, arguments), **options)

    _LIBRARIES.append(others := torch.library.Library("_", "IMPL"))
    with suppress(RuntimeError):  # some releases of torch have done so
        others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in [(_IN_LOW_PRECISION, None), (_IN_FP32, torch.float32)]:
        for name in names.split():
            _LIBRARIES[0].impl(name, partial(run, *name.partition(".")[::2], dtype), "AutocastPrivateUse1")

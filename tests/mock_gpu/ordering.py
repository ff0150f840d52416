"""Checks from outside that no buffer is read, reused or freed before its copy has ended.

The mock's kernels take no time, so a missing wait would never show. Instead every launch, copy,
event, wait and free is logged, and each stream keeps a vector clock of what it has waited for.
Copies come from the mock's runtime, operands from the dispatcher, the rest from PyTorch's hooks.
"""

import collections
import contextlib
import ctypes

import torch
from torch.cuda import _gpu_trace as trace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Access = collections.namedtuple("Access", "stream tick start stop writes")
_ON_COPY = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)


class Log(TorchDispatchMode):
    """Enter it around the operators to check, within `listening`."""

    def __init__(self):
        super().__init__()
        self.faults, self.counts = [], collections.Counter()
        self._main = torch.cuda.current_stream().cuda_stream
        self._clocks = collections.defaultdict(collections.Counter)
        self._events, self._accesses = {}, []
        self._is_on = False

    @contextlib.contextmanager
    def listening(self):
        torch._C._activate_gpu_trace()
        trace.register_callback_for_event_record(self._record)
        trace.register_callback_for_event_wait(self._wait)
        trace.register_callback_for_stream_synchronization(self._host_waits)
        trace.register_callback_for_memory_deallocation(self._free)
        hook, callback = (
            ctypes.c_void_p.in_dll(ctypes.CDLL(None), "mock_on_copy"),
            _ON_COPY(self._copy),
        )
        hook.value, self._is_on = ctypes.cast(callback, ctypes.c_void_p).value, True
        try:
            yield self
        finally:
            hook.value, self._is_on = None, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        returned = func(*args, **(kwargs or {}))
        stream = torch.cuda.current_stream().cuda_stream
        is_launch = not func.is_view and not any(n in func.__name__ for n in ("empty", "set_"))
        if is_launch and stream == self._main:
            self.counts["launch"] += 1
            for tree, writes in (((args, kwargs), False), (returned, True)):
                for tensor in tree_leaves(tree):
                    if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                        storage = tensor.untyped_storage()
                        self._touch(
                            func.__name__, stream, storage.data_ptr(), storage.nbytes(), writes
                        )
        return returned

    def _copy(self, stream, destination, source, nbytes):
        self.counts["copy"] += stream != self._main
        self._touch("a copy", stream, source, nbytes, writes=False)
        self._touch("a copy", stream, destination, nbytes, writes=True)

    def _record(self, event, stream):
        self._events[event] = self._clocks[stream].copy()

    def _wait(self, event, stream):
        self.counts["wait"] += 1
        self._clocks[stream] |= self._events.get(event, collections.Counter())

    def _host_waits(self, stream):
        self._accesses = [access for access in self._accesses if access.stream != stream]

    def _free(self, address):
        """The allocator hands the block to the main stream's next kernel at once."""
        if self._is_on:
            self.counts["free"] += 1
            self._touch("a free", self._main, address, 1, writes=True)

    def _touch(self, what, stream, start, nbytes, writes):
        clock = self._clocks[stream]
        clock[stream] += 1
        for other in self._accesses:
            overlaps = other.start < start + nbytes and start < other.stop
            if overlaps and (writes or other.writes) and clock[other.stream] < other.tick:
                earlier = "a kernel" if other.stream == self._main else "a copy"
                self.faults.append(f"{what} does not wait for {earlier}")
        now = Access(stream, clock[stream], start, start + nbytes, writes)
        self._accesses = [a for a in self._accesses if (a[0], *a[2:]) != (now[0], *now[2:])] + [now]

"""Repeats a launcher's work without its Python.

What a launcher allocates and launches depends only on its operands' layouts and its other
arguments. So a call that keeps coming is recorded once, and from then on is a few lines of
generated code, which also skip Triton's search for the compiled kernel.
"""

from __future__ import annotations

import contextvars
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from autoremat import compat

Function = Callable[..., Any]

_ALIGNMENT = 16
"""Triton compiles a kernel anew for a pointer that is not a multiple of this."""
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_METHODS = {torch.ops.aten.sum.dim_IntList: "sum", torch.ops.aten.copy_.default: "copy_"}
"""These parse their arguments faster as methods."""
_recorder: contextvars.ContextVar[_Recorder | None]
_recorder = contextvars.ContextVar("recorder", default=None)


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Run a Triton kernel. `constants` has its remaining parameters, and options."""
    recorder = _recorder.get()
    if recorder is None:
        kernel[(programs,)](*args, **constants)
        return
    with compat.without_modes():
        compiled = kernel[(programs,)](*args, **constants)
    if compiled is None:  # Triton's interpreter.
        recorder.add(functools.partial(kernel[(programs,)], **constants), args)
    else:
        rest = (constants[name] for name in kernel.arg_names[len(args) :])
        recorder.add(_direct(compiled, programs), (*args, *rest))


def _direct(compiled: Any, programs: int) -> Function:
    """Launches on the current device, as Inductor does. Triton's own way prepares for a profiler's
    hooks, which takes as long as the launch, so it is taken only while there are some."""
    from triton import knobs, runtime

    hooked, driver, settings = compiled[(programs, 1, 1)], runtime.driver.active, knobs.runtime
    device, stream_of = driver.get_current_device(), driver.get_current_stream
    run, code = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)

    def direct(*args: Any) -> None:
        enter, leave = settings.launch_enter_hook, settings.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            hooked(*args)
        else:
            run(programs, 1, 1, stream_of(device), *code, *args)

    return direct


def signature(args: Sequence[Any]) -> Hashable:
    """Equal for calls that one recording serves."""
    return tuple(
        [
            (a.shape, a.stride(), a.dtype, a.device, a.data_ptr() % _ALIGNMENT)
            if isinstance(a, Tensor)
            else (tuple(a) if isinstance(a, list) else a)
            for a in args
        ]
    )


def record(launcher: Function, args: Sequence[Any]) -> tuple[Any, Function | None]:
    """What `launcher(*args)` returns, and a function that does the same, if there can be one."""
    recorder = _Recorder(args)
    token = _recorder.set(recorder)
    try:
        with recorder:
            returned = launcher(*args)
    finally:
        _recorder.reset(token)
    return returned, recorder.finish(returned)


def _pointer(tensor: Tensor) -> tuple[int, torch.dtype]:
    return tensor.data_ptr(), tensor.dtype


class _Recorder(compat.TorchDispatchMode):
    """Writes a launcher's allocations, views and launches into a graph."""

    def __init__(self, args: Sequence[Any]) -> None:
        super().__init__()
        self._graph, self._constants = fx.Graph(), torch.nn.Module()
        self._nodes = WeakIdKeyDictionary()
        self._bases: dict[fx.Node, fx.Node] = {}
        """For a view, a tensor with its address and dtype, which is all that a kernel is told."""
        holders = [self._graph.placeholder(f"x{number}") for number in range(len(args))]
        given = [pair for pair in zip(args, holders, strict=True) if isinstance(pair[0], Tensor)]
        for tensor, holder in given:
            self._nodes[tensor] = holder
        # An operand that is given twice need not be so in the next call.
        self._is_whole = len(self._nodes) == len(given)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            self._is_whole &= op is torch.ops.aten.promote_types.default
        elif op.__name__.partition(".")[0] in _ALLOCATIONS:
            place: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
            made = self._constant(functools.partial(torch.empty_strided, **place))
            layout = tuple(result.shape), result.stride()
            self._nodes[result] = self._graph.call_method("__call__", (made, *layout))
        else:
            held, named = self._held((args, kwargs or {}))
            if op in _METHODS:
                node = self._graph.call_method(_METHODS[op], held, named)
            else:
                node = self._graph.call_function(op, held, named)
            self._nodes[result] = node
            if op.is_view and _pointer(result) == _pointer(args[0]):
                self._bases[node] = self._bases.get(held[0], held[0])
        return result

    def add(self, function: Function, args: Sequence[Any]) -> None:
        given = fx.map_arg(self._held(args), lambda node: self._bases.get(node, node))
        self._graph.call_method("__call__", (self._constant(function), *given))

    def finish(self, returned: Any) -> Function | None:
        self._graph.output(self._held(returned))
        for view in reversed(self._bases):
            if not view.users:
                self._graph.erase_node(view)
        if not self._is_whole:
            return None
        # A GraphModule would keep the graph, and fx keeps the source of each one for good.
        code = self._graph.python_code("self")
        exec(code.src, names := dict(code.globals))
        return types.MethodType(names.pop("forward"), self._constants)

    def _held(self, tree: Any) -> Any:
        def node(leaf: Any) -> Any:
            self._is_whole &= not isinstance(leaf, Tensor) or leaf in self._nodes
            return self._nodes.get(leaf) if isinstance(leaf, Tensor) else leaf

        return fx.node.map_aggregate(tree, node)

    def _constant(self, function: Function) -> fx.Node:
        name = f"function_{len(vars(self._constants))}"
        setattr(self._constants, name, function)
        return self._graph.get_attr(name)

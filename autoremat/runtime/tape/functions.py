"""A custom autograd function on the tape, as one operator.

Its kernels may be ones that the dispatcher never sees, and they may write into their inputs. So
each input but a large weight counts as overwritten, and the function is recomputed only on private
copies of what those inputs held before it ran.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import FunctionCtx

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import randomness
from autoremat.ir.operators import Observed
from autoremat.ir.seeds import Autocast, autocast_as, autocast_state
from autoremat.ir.spec import leaves, substitute
from autoremat.runtime.tape.demands import Demand, traits
from autoremat.runtime.tape.notes import Argument, Block, Original, TapeValue, View
from autoremat.runtime.tape.versions import SMALL
from autoremat.runtime.tape.watcher import SeenCall, Watcher


def apply(
    watcher: Watcher,
    hooks: tuple[Any, Any],
    run: Callable[..., Any],
    function: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if watcher.inside is not None or watcher not in compat.dispatch_modes():
        return run(function, *args, **kwargs)
    if live.is_torchs(function):
        is_trusted = torch.is_grad_enabled()
        watcher.trusted += is_trusted
        try:
            return run(function, *args, **kwargs)
        finally:
            watcher.trusted -= is_trusted
    # Its forward may use torch.func, which refuses saved-tensor hooks.
    with live.without_hooks(hooks) as had_hooks:
        with watcher.lock, compat.no_torch_function():
            call = watcher.inside = _FunctionCall(watcher, function, args, kwargs)
            watcher.versions.on_unseen = call.born if live.is_compiled(function) else None
        returned = None
        try:
            returned = run(function, *args, **kwargs)
            return returned
        finally:
            watcher.inside = watcher.versions.on_unseen = None
            with watcher.lock, compat.no_torch_function():
                call.finish(returned, hooks if had_hooks else None)


class _FunctionCall:
    """One call of a custom function's forward, while it runs."""

    def __init__(
        self, watcher: Watcher, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._watcher, self._function = watcher, function
        tensors = list(leaves((args, kwargs), torch.Tensor))
        read = [watcher.versions.value_of(tensor) for tensor in tensors]
        self._read = [*zip(read, tensors, strict=True)]
        self._inputs = {value: t for value, t in self._read if value and not _is_trusted(t)}
        self._born: dict[int, Block] = {}
        self._trace: list[object] = []
        self._seconds, self._peak, self._draws = 0.0, 0, _python_generators()
        for value in self._inputs:
            value.disown_if_blank()
        # An input that cannot be recomputed is copied if it is small, or small beside the others.
        room = max(sum(value.size for value in self._inputs if value.node) // 4, SMALL)
        self._is_repeatable = (
            torch.is_grad_enabled()
            and None not in read
            and not any(map(callable, leaves((args, kwargs), Callable)))  # type: ignore[arg-type]
            and all(
                not value.is_exposed and (value.node or tensor.untyped_storage().nbytes() <= room)
                for value, tensor in self._inputs.items()
            )
        )
        pool = watcher.store.pool_of(tensors[0].device if tensors else None)
        self._node = watcher.new_node(None, 0.0, 0, pool)
        if self._is_repeatable:
            self._note(args, kwargs, dict(zip(map(id, tensors), read, strict=True)))
        self._inputs = {v: t for v, t in self._inputs.items() if watcher.versions.before_write(t)}

    def _note(self, args: Sequence[Any], kwargs: dict[str, Any], values: dict[int, Any]) -> None:
        node, watcher = self._node, self._watcher

        def argument(tensor: torch.Tensor) -> Argument:
            view = Original(tensor) if live.is_weight(tensor) else View(tensor)
            return Argument(node.read(tensor, values[id(tensor)]), view)

        node.call = substitute((tuple(args), kwargs), torch.Tensor, argument)
        node.written = [node.read(t, value) for value, t in self._inputs.items()]
        generators = {torch.default_generator, watcher.store.devices[node.pool].generator()}
        node.draws = [(generator, randomness.save(generator)) for generator in generators]
        needs = tuple(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
        on = (mode for mode in compat.dispatch_modes() if mode is watcher or mode in node.modes)
        modes, node.modes = [None if mode is watcher else mode for mode in on], ()
        node.op = functools.partial(
            _rerun_forward, self._function, needs, autocast_state(), modes, self._trace
        )

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is one that the function may do anything to."""
        block = self._watcher.store.blocks.get(id(tensor.untyped_storage()))
        is_born = block is not None and self._born.get(block.address) is block
        return is_born or (block is not None and block.value in self._inputs)

    def born(self, block: Block) -> Block:
        self._born[block.address] = block
        return block

    def refuse(self) -> None:
        self._is_repeatable = False

    def note(self, call: SeenCall, fresh: Sequence[Block], need: Demand) -> None:
        """One of the operators that it runs, and the storages which that has made."""
        self._born = {b.address: b for b in (*self._born.values(), *fresh) if b() is not None}
        self._peak = max(self._peak, sum(b.size for b in self._born.values()) + need.workspace)
        self._seconds += need.seconds
        self._trace.append(_described(call.func, call.args))
        is_known = traits(call.func).is_repeatable and None not in call.read
        if not (is_known and all(map(self.owns, call.targets))):
            self.refuse()
        operands = zip(call.tensors, call.read, strict=True)
        for tensor, value in operands if self._is_repeatable else ():
            if value is not None and not self.owns(tensor):  # It has come by way of Python state.
                self._is_repeatable &= value.node is None and not value.is_exposed
                self._node.read(tensor, value)

    def finish(self, returned: Any, hooks: tuple[Any, Any] | None) -> None:
        watcher, node, store = self._watcher, self._node, self._watcher.store
        results = list(leaves(returned, torch.Tensor))
        ours = (r.grad_fn for r in results if live.function_of(r.grad_fn) is self._function)
        context: Any = next(ours, None) if hooks else None
        with live.no_dispatch():
            saved = () if context is None else context.saved_tensors
        results += (tensor for tensor in saved if tensor is not None)
        is_noted = self._is_repeatable and context is not None and all(map(live.is_dense, results))
        is_noted = is_noted and self._draws == _python_generators()  # Such as a kernel's seed.
        for result in results:  # A kernel may have allocated it too.
            if live.is_dense(result) and id(result.untyped_storage()) not in store.blocks:
                self.born(store.track(result.untyped_storage(), not live.is_weight(result)))
        store.begin_tick(self._function)
        made = []
        for index, (value, tensor) in enumerate(self._inputs.items()):
            maker = node if is_noted and value.node else None
            made.append(watcher.versions.rewritten(tensor, maker, index, bumps=False))
        born = {address: block for address, block in self._born.items() if block() is not None}
        size = sum(block.size for block in born.values())
        for index, result in enumerate(results, start=len(made)):
            block = born.pop(id(result.untyped_storage()), None) if live.is_dense(result) else None
            if block is not None:
                block.value = TapeValue(result.untyped_storage(), block.size, block.pool)
                watcher.versions.adopt(block.value, node if is_noted else None, index, None)
                made.append((block, result))
        traffic = size + sum(value.size for value in self._inputs)
        node.cost = self._seconds + store.devices[node.pool].prices.traffic(traffic)
        node.need = max(self._peak, size)
        if store.recorder is not None:
            op, old = Observed(self._function.__name__, is_noted), next(iter(self._inputs), None)
            everything = [*made, *((block, None) for block in born.values())]
            store.recorder.add(op, self._read, everything, node.cost, node.need - size, old)
        store.end_tick(self._function, size)
        for slot, tensor in zip(live.saved_slots(context) if saved else (), saved, strict=True):
            # With hooks the backward would get another object, without the weight's attributes.
            if not (tensor is None or hooks is None or isinstance(tensor, torch.nn.Parameter)):
                slot.register_hooks(*hooks)
        # The backward gets these without the hooks, and may write into them.
        for tensor in leaves(vars(context), torch.Tensor) if context is not None else ():
            watcher.versions.expose(tensor)


def _is_trusted(tensor: torch.Tensor) -> bool:
    """Whether it is a weight that would cost too much to copy."""
    is_plain = type(tensor) is torch.nn.Parameter
    return live.is_weight(tensor) and not (is_plain and tensor.untyped_storage().nbytes() <= SMALL)


def _python_generators() -> object:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _described(func: Any, args: Sequence[Any]) -> object:
    return func, repr([argument for argument in args if isinstance(argument, int | float)])


class _TraceCheck(live.QuickMode):
    """Raises if a rerun has other operators than the first run, which may have had more, such as
    those that tune a kernel."""

    def __init__(self, name: str, trace: Iterator[object]) -> None:
        super().__init__()
        self._name, self._trace = name, trace

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not traits(func).is_free and _described(func, args) not in self._trace:
            raise RuntimeError(
                f"{self._name}.forward ran {func} differently when autoremat recomputed it, so it "
                "reads state that has changed since the forward pass. Pass that as an argument."
            )
        return func(*args, **(kwargs or {}))


def _rerun_forward(
    function: Any,
    needs: tuple[bool, ...],
    autocast: Autocast,
    modes: Sequence[Any],
    trace: list[object],
    /,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    """Among the `modes` of its first run, None has the watcher's place."""
    context: Any = FunctionCtx()
    context.needs_input_grad, context.to_save = needs, ()
    for argument, is_needed in zip(args, needs, strict=True):
        if is_needed and not argument.requires_grad:
            argument.requires_grad_()
    check = _TraceCheck(function.__name__, iter(trace))
    with live.with_dispatch([mode or check for mode in modes]), autocast_as(autocast):
        if function.setup_context is torch.autograd.Function.setup_context:
            returned = function.forward(context, *args, **kwargs)
        else:
            returned = function.forward(*args, **kwargs)
            function.setup_context(context, (*args, *kwargs.values()), returned)
    return [returned, context.to_save]

"""The private torch APIs with which the tape watches a real step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

from autoremat import compat

RAW_ACCESS = ("data_ptr", "numpy", "__dlpack__")
"""The methods of a tensor that hand its memory to code which the dispatcher does not see."""
MODE_SENSITIVE_NODES = ("Prod", "Cumprod", "MaskedFill", "torch::autograd::CopySlices")
"""How the names of the autograd nodes begin whose formulas may ask whether a mode is on."""


class Transparent:
    """A mode or a tensor class under which operators must run as they do without it."""


class Unwrapped(TorchDispatchMode):
    """For use where Dynamo is off. The wrapper that hides a mode takes 10 µs at each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class QuickMode(Unwrapped):
    """Hidden from Dynamo by a mark on its code."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Code under `torch.compile` stays compiled, as it is in plain PyTorch."""
        return True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(cls.__torch_dispatch__.__code__, strategy)


no_dispatch = torch._C._DisableTorchDispatch
running_node = torch._C._current_autograd_node
backward_number = torch._C._current_graph_task_id
"""Of the backward pass that this thread is in, or -1."""


def at_end_of_backward(callback: Callable[[], None]) -> None:
    # Let go of once called, since a device's thread may hold the pass for a while after its end.
    waiting = [callback]
    torch.autograd.Variable._execution_engine.queue_callback(lambda: waiting.pop()())


def is_wanted(tensor: torch.Tensor) -> bool:
    """Whether the running backward pass may have a use for the tensor's gradient."""
    if not tensor.is_leaf:
        return True
    try:
        return torch._C._will_engine_execute_node(
            torch.autograd.graph.get_gradient_edge(tensor).node
        )
    except RuntimeError:  # It refuses to say of just those leaves that `autograd.grad` was given.
        return True


def enter_for_this_node(mode: TorchDispatchMode, hooks: tuple[Any, Any] | None) -> None:
    """Autograd puts a thread's modes and hooks back after each node, so nothing has to end this."""
    if mode not in compat.dispatch_modes():
        torch._C._push_on_torch_dispatch_stack(mode)
        if hooks and torch.is_grad_enabled():
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def leave_for_this_node(mode: TorchDispatchMode) -> None:
    if compat.dispatch_modes()[-1:] == [mode]:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def without_hooks(hooks: tuple[Any, Any]) -> Iterator[bool]:
    """Take these saved-tensor hooks off, and say whether they were the innermost."""
    is_top = compat.saved_tensor_packer() is hooks[0]
    if is_top:
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield is_top
    finally:
        if is_top:
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def saved_slots(node: Any) -> Sequence[Any]:
    """What a custom function has saved: each has `data` and `register_hooks`."""
    return node._raw_saved_tensors  # type: ignore[no-any-return]


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor uses it."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 1)


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a storage, an offset, sizes and strides say all about it."""
    is_plain = type(tensor) is torch.Tensor or not has_own_dispatch(type(tensor))
    is_strided = is_plain and tensor.layout == torch.strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized)


def parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """The dense tensors that hold a tensor's data, as far as they can be had."""
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return (tensor,) if is_dense(tensor) else ()


def is_in_custom_function() -> bool:
    """In its forward, for which `apply` turns forward-mode gradients off, or in its backward."""
    node = running_node()
    return not torch._C._is_fwd_grad_enabled() or (node is not None and bool(function_of(node)))


def is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def hook_first(tensor: torch.Tensor, hook: Callable[..., None]) -> Any:
    """As `register_hook`, ahead of the hooks that the tensor has."""
    handle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    return handle


def foreign_modes() -> tuple[TorchDispatchMode, ...]:
    """The dispatch modes that are on and are not autoremat's, outermost first."""
    return tuple([mode for mode in compat.dispatch_modes() if not isinstance(mode, QuickMode)])


@contextlib.contextmanager
def with_dispatch(modes: Sequence[TorchDispatchMode]) -> Iterator[None]:
    """Undoes `no_dispatch`, with `modes` in place of those that are on."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        stack.enter_context(compat.without_modes())
        for key in (keys.Python, keys.PythonTLSSnapshot):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)
            stack.callback(torch._C._pop_torch_dispatch_stack, None)
        yield


def function_of(node: Any) -> Any:
    """The custom function whose backward `node` is, if any."""
    return getattr(node, "_forward_cls", None)


def is_compiled(function: type) -> bool:
    return function.__module__.startswith("torch._functorch")


def is_torchs(function: type) -> bool:
    """Whether it is torch's or ZeRO's own, and runs only operators that the dispatcher sees."""
    is_known = f"{function.__module__}.".startswith(("torch.", "deepspeed.runtime.zero."))
    return is_known and not is_compiled(function)

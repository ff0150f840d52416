"""The private torch APIs that tracing and measuring use. Each goes when torch has a public equal.

Those for symbolic sizes are in `shapes`, and those for process groups in `process_groups`.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.utils.checkpoint
from torch._compile import _disable_dynamo
from torch._ops import OpOverload
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from autoremat.compat import memory

__all__ = ["OpOverload", "TorchDispatchMode"]

F = TypeVar("F", bound=Callable[..., Any])

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

OPERATOR_TYPES = (
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
    torch.library.CustomOpDef,
)

_native: Any = torch._C

AUTOCAST_DEVICES = ("cpu", "cuda")

DATA_PARALLEL_HOOK = "_replicate_for_data_parallel"

# Attributes that capture replaces while it runs, as (owner, name).
LINEAR = torch._C._nn.linear
"""`functional.linear`, which DeepSpeed and the tape replace."""
MODULE_CALL = (torch.nn.Module, "_call_impl")
# Newer versions have a native `Function.apply`, which no longer goes through the base class.
_HAS_NATIVE_APPLY = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
FUNCTION_APPLY: tuple[Any, str] = (
    torch.autograd.Function if _HAS_NATIVE_APPLY else torch.autograd.function._SingleLevelFunction,
    "apply",
)
_STEPS = "_checkpoint_without_reentrant_generator"
CHECKPOINT_STEPS = (
    torch.utils.checkpoint,
    f"{_STEPS}_impl" if hasattr(torch.utils.checkpoint, f"{_STEPS}_impl") else _STEPS,
)

Block = Callable[[], contextlib.AbstractContextManager[Any]]
no_torch_function: Block = torch._C.DisableTorchFunction
no_subclass_functions: Block = torch._C.DisableTorchFunctionSubclass
no_autocast: Block = torch._C._DisableAutocast
without_modes: Block = _python_dispatch._disable_current_modes
dispatch_keys_kept: Block = torch._C._PreserveDispatchKeyGuard
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
in_functorch_transform = torch._C._are_functorch_transforms_active
in_fx_tracer: Callable[[], bool] = torch.fx._symbolic_trace.is_fx_symbolic_tracing
assert_on_device = torch.ops.aten._assert_async.msg


def hidden_from_dynamo(function: F) -> F:
    """As `torch.compiler.disable`, without importing Dynamo until the first call."""
    return cast(F, _disable_dynamo(function))


def _asked_while_tracing(function: F) -> F:
    """As `assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_asked_while_tracing
def compiles_one_graph() -> bool:
    """For code that Dynamo is tracing: whether `fullgraph=True` forbids a break."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


@_asked_while_tracing
def is_exporting() -> bool:
    """The Dynamo of torch 2.11 takes torch's own to be true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def schema(op: OpOverload) -> Any:
    return op._schema


def overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def version(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode, and has no counter.
        return 0


@contextlib.contextmanager
def without_inference_mode() -> Iterator[None]:
    """torch's own switch also turns gradients on."""
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
        yield


def version_holder(tensor: torch.Tensor, empty: torch.Tensor | None = None) -> torch.Tensor:
    """A tensor that shares the version counter of `tensor`, and none of its memory."""
    holder = tensor.detach()
    holder.data = tensor.new_empty(0, requires_grad=False).detach() if empty is None else empty
    return holder


def grad_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """What autograd casts each gradient of `tensor` to. Only a leaf can have a choice."""
    return tensor.grad_dtype if tensor.is_leaf else tensor.dtype


def unversioned(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that can be written to without autograd noticing."""
    return tensor.data


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def generator_id(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


def tensor_without_data(
    cls: type, shape: Sequence[int], *, shows_null: bool = False, **layout: Any
) -> Any:
    if not all(type(size) is int for size in shape):
        layout["storage_size"] = 1 << 50  # Working it out from symbols is slow, and it is unused.
    tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, **layout)
    if shows_null:
        return tensor
    # A raw kernel that asks for the pointer must get an error, not a null to write through.
    with no_torch_function():
        storage = tensor.untyped_storage()
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, "no data pointer in a trace")
    return tensor


def tensor_filled_later(cls: type, shape: Sequence[int], **layout: Any) -> Any:
    """As `tensor_without_data`, but a profiler that records shapes may look at its address."""
    tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, **layout)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its class leaves every function and operator as it is."""
    kind: Any = type(tensor)
    # bitsandbytes only keeps the class of the pieces that a weight is split into.
    is_inert = kind.__torch_function__ is NO_TORCH_FUNCTION or kind.__name__ == "Params4bit"
    same_operators = kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return kind is torch.Tensor or (is_inert and same_operators)


def target_of(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """What the arguments of a `to` ask for."""
    named = {name: value for name, value in kwargs.items() if name != "copy"}
    with no_torch_function():
        return torch._C._nn._parse_to(*args[:3], **named)[:2]  # type: ignore[no-any-return]


MOVES = ("cuda", "to")
"""The methods that move a module to a training device."""


def move_target(
    method: str, *args: Any, **kwargs: Any
) -> tuple[torch.device | None, torch.dtype | None]:
    """What the arguments of one of `MOVES` ask for."""
    if method == "to":
        return target_of(*args, **kwargs)
    return torch.empty(0).cuda(*args, **kwargs).device, None


def in_cuda_graph(tensor: torch.Tensor | None = None) -> bool:
    """Whether kernels (those on `tensor`, if given) are being recorded, so nothing may wait."""
    is_used = torch.cuda.is_initialized() if tensor is None else tensor.is_cuda
    return is_used and torch.cuda.graphs.is_current_stream_capturing()


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> None:
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def set_geometry(
    tensor: torch.Tensor, shape: Sequence[int], stride: Sequence[int], offset: int
) -> None:
    """Change the shape of a tensor that has no data, in place."""
    with torch._C._DisableTorchDispatch():
        torch.ops.aten.as_strided_.default(tensor, shape, stride, offset)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Run operators for real from inside a mode's handler."""
    with without_modes(), no_torch_function(), no_autocast():
        yield


def thread_state() -> Callable[[], None]:
    """A function that puts this thread's modes, hooks and switches back as they are now."""
    functions, dispatchers, packer = function_modes(), dispatch_modes(), saved_tensor_packer()
    flags = {name: on for name, on in vars(_python_dispatch).items() if name.startswith("_is_in_")}
    switches: list[Any] = [
        (_native._set_torch_function_state, _native._get_torch_function_state()),
        (_native._set_grad_enabled, torch.is_grad_enabled()),
        (_native._set_multithreading_enabled, _native._is_multithreading_enabled()),
        (
            torch.set_anomaly_enabled,
            torch.is_anomaly_enabled(),
            torch.is_anomaly_check_nan_enabled(),
        ),
    ]

    def restore() -> None:
        for _ in function_modes():
            _native._pop_torch_function_stack()
        for _ in dispatch_modes():
            _python_dispatch._pop_mode()
        while saved_tensor_packer() not in (packer, None):
            _native._autograd._pop_saved_tensors_default_hooks()
        for function in functions:
            _native._push_on_torch_function_stack(function)
        for dispatcher in dispatchers:
            _python_dispatch._push_mode(dispatcher)
        vars(_python_dispatch).update(flags)
        for switch, *setting in switches:
            switch(*setting)

    return restore


def tensor_hooks(tensor: torch.Tensor) -> dict[int, Any] | None:
    return tensor._backward_hooks


def accumulation_hooks(tensor: torch.Tensor) -> dict[int, Any] | None:
    return tensor._post_accumulate_grad_hooks


@contextlib.contextmanager
def without_tensor_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            for hooks in filter(None, (tensor_hooks(tensor), accumulation_hooks(tensor))):
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield


def last_sequence_number() -> int:
    """The number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_sequence_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else sequence_number(node)


def in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def saved_tensor_packer() -> Callable[..., Any] | None:
    """The pack hook of the innermost `saved_tensors_hooks`, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


@contextlib.contextmanager
def hidden_from_profiler() -> Iterator[None]:
    """A profile would list a trace's operators as if they had run."""
    try:
        _native._autograd._enable_record_function(False)
        yield
    finally:
        _native._autograd._enable_record_function(True)


def kernel_settings() -> tuple[object, ...]:
    """The process-wide switches that decide which kernel an operator runs, and its bytes."""
    precisions = [
        _native._get_fp32_precision_getter(backend, op)
        for backend, op in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    ]
    return (
        *precisions,
        _native._get_cudnn_enabled(),
        _native._get_cudnn_benchmark(),
        _native._get_cudnn_deterministic(),
        _native._get_mkldnn_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        memory.configured(),
        torch.get_num_threads(),
        str(torch.get_default_dtype()),
    )


def attention_settings() -> tuple[object, ...]:
    return (
        _native._get_flash_sdp_enabled(),
        _native._get_mem_efficient_sdp_enabled(),
        _native._get_math_sdp_enabled(),
        _native._get_cudnn_sdp_enabled(),
        _native._get_math_sdp_allow_fp16_bf16_reduction(),
        tuple(_native._get_sdp_priority_order()),
    )


SETTING_CHANGERS = frozenset(
    {
        "_set_cublas_allow_tf32",
        "_set_cudnn_allow_tf32",
        "_set_cudnn_benchmark",
        "_set_cudnn_deterministic",
        "_set_cudnn_enabled",
        "_set_deterministic_algorithms",
        "_set_float32_matmul_precision",
        "_set_fp32_precision_setter",
        "_set_mkldnn_enabled",
    }
)
"""Native functions that change how later kernels run."""


def allows_tf32(op: str) -> bool:
    """Whether CUDA may use tensor cores for an fp32 "matmul" or "conv"."""
    return bool(_native._get_fp32_precision_getter("cuda", op) == "tf32")


@contextlib.contextmanager
def quiet(logger: str) -> Iterator[None]:
    """torch logs a long traceback for some failures that we expect and recover from."""
    found = logging.getLogger(logger)
    was_disabled, found.disabled = found.disabled, True
    try:
        yield
    finally:
        found.disabled = was_disabled

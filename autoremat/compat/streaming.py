"""The private torch APIs with which a stream records calls and fills its pending tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import FunctionMeta
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from autoremat import compat

_native: Any = torch._C
Target = tuple[Any, str]
"""An attribute to patch: its owner and its name."""

is_any_autocast_enabled = _native._is_any_autocast_enabled
function_mode_count = _native._len_torch_function_stack
set_grad_enabled = _native._set_grad_enabled
NO_DATA = "no data pointer in a tensor that autoremat has not computed yet"
"""In the error that native code gets when it asks for a pending tensor's memory."""
MODULE_FRAME = torch.nn.Module._wrapped_call_impl.__code__
"""The code of a frame whose `self` is a module that is being called."""
DATA_PARALLEL_EDGES: tuple[Target, ...] = (
    (torch.nn.parallel.DistributedDataParallel, "_pre_forward"),
    (torch.nn.parallel.DistributedDataParallel, "_post_forward"),
)
SCRIPT_CALLS: tuple[Target, ...] = (
    (_native.ScriptFunction, "__call__"),
    (_native.ScriptMethod, "__call__"),
)
MODE_ENTRY: Target = TorchDispatchMode, "__enter__"
SETTING_CHANGERS: tuple[Target, ...] = (
    *((_native, name) for name in compat.SETTING_CHANGERS),
    (_native, "_set_default_dtype"),
    (torch.backends.ContextProp, "__set__"),
)
STREAM_SWITCHES: tuple[Target, ...] = tuple(
    (_native, name)
    for name in ("_cuda_setStream", "_accelerator_setStream")
    if hasattr(_native, name)
)
DEVICE_QUERIES: tuple[Target, ...] = (
    *(
        (_native, name)
        for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_memoryStats")
        if hasattr(_native, name)
    ),
    *((torch.cuda.Event, name) for name in ("record", "wait")),
    *((torch.cuda.Stream, name) for name in ("synchronize", "wait_event", "record_event")),
)
"""They order work on the device or look at it, so the calls before them must have run."""
GENERATOR_ACCESS: tuple[Target, ...] = (
    *((owner, "get_rng_state") for owner in (torch, torch.random, torch.cuda, torch.cuda.random)),
    *((owner, "set_rng_state") for owner in (torch, torch.random, torch.cuda, torch.cuda.random)),
    *((owner, "manual_seed") for owner in (torch, torch.random, torch.cuda)),
    *((torch.Generator, name) for name in ("get_state", "set_state", "clone_state")),
    *((torch.Generator, name) for name in ("manual_seed", "get_offset", "set_offset")),
)
CAPTURE_QUERY: Target = torch.cuda, "is_current_stream_capturing"
DISTRIBUTED_FUNCTIONS = "torch.distributed.tensor", "torch.distributed._functional"
"""The modules with the autograd functions of DTensors and of collectives that can be traced."""
VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
PLACE_ATTRIBUTES = "device", "is_cpu", "is_cuda", "is_meta"


def tensor_attributes() -> dict[str, Any]:
    """The descriptors whose `__get__` and `__set__` a function mode is given."""
    found = vars(_native.TensorBase).items()
    return {name: each for name, each in found if isinstance(each, types.GetSetDescriptorType)}


def unrecorded_functions() -> list[Any]:
    """Those that reach a function mode, and only switch something in torch."""
    names = "_record_function_enter_new", "_record_function_exit"
    packets = [getattr(torch.ops.profiler, name) for name in names]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    return [
        set_grad_enabled,
        _native._set_multithreading_enabled,
        torch.device,
        *packets,
        *overloads,
    ]


def tensor_maker(spec: Any, requires_grad: bool) -> Callable[[type], Any]:
    """Makes tensors without data. Native code that asks for their address gets an error."""
    make, mark = torch.Tensor._make_wrapper_subclass, _native._set_storage_data_ptr_access_error_msg
    layout = spec.shape, spec.stride, 0, None, spec.dtype, torch.strided, spec.device, False
    address, disabled, is_lazy = (
        _native._storage_address,
        _native.DisableTorchFunction,
        spec.conj or spec.neg,
    )

    def made(cls: type) -> Any:
        with disabled():
            tensor: Any = make(cls, *layout, requires_grad)  # type: ignore[arg-type]
            mark(address(tensor), NO_DATA)
            if is_lazy:
                compat.set_lazy_bits(tensor, spec.conj, spec.neg)
        return tensor

    return made


def without_data(cls: type, spec: Any, message: str) -> Any:
    """Native code that asks for its address gets an error with `message`."""
    layout = spec.shape, spec.stride, spec.offset, None, spec.dtype, torch.strided, spec.device
    with compat.no_torch_function(), torch.inference_mode(False):
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, *layout)  # type: ignore[arg-type]
        _native._set_storage_data_ptr_access_error_msg(_native._storage_address(tensor), message)
        if spec.conj or spec.neg:
            compat.set_lazy_bits(tensor, spec.conj, spec.neg)
    return tensor


def is_unseen_access(error: BaseException) -> bool:
    """Whether native code has asked for the data of a pending tensor."""
    return isinstance(error, RuntimeError) and NO_DATA in str(error)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """In the order of a call's arguments, with those in slices."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if type(tree) is slice:
        tree = tree.start, tree.stop, tree.step
    elif isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, list | tuple):
        return []
    return [tensor for item in tree for tensor in tensors_in(item)]


@contextlib.contextmanager
def without_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Take a function mode off the stack for a while, if it is on it."""
    modes = compat.function_modes()
    others = [other for other in modes if other is not mode]
    if len(others) == len(modes):
        yield
        return
    try:
        _set_function_modes(others)
        yield
    finally:
        _set_function_modes(modes)


def _set_function_modes(modes: Sequence[TorchFunctionMode]) -> None:
    for _ in range(function_mode_count()):
        _native._pop_torch_function_stack()
    for mode in modes:
        _native._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def with_functions() -> Iterator[None]:
    """Undoes `compat.no_torch_function`, with none of the modes that were on."""
    modes, state = compat.function_modes(), _native._get_torch_function_state()
    try:
        _set_function_modes(())
        _native._set_torch_function_state(_native._TorchFunctionState.ENABLED)
        yield
    finally:
        _native._set_torch_function_state(state)
        _set_function_modes(modes)


def checkpoint_contexts(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """The `context_fn` among the arguments of `compat.CHECKPOINT_STEPS`."""
    return kwargs["context_fn"] if compat.CHECKPOINT_STEPS[1].endswith("impl") else args[2]  # type: ignore[no-any-return]


def transforms() -> tuple[Target, ...]:
    """The entries of `torch.func`, which wrap tensors without a call that a mode would see."""
    from torch._functorch import apis, eager_transforms

    names = "grad_and_value_impl", "_vjp_with_argnums", "_jvp_with_argnums"
    return (apis, "vmap_impl"), *((eager_transforms, name) for name in names)


def become(tensor: torch.Tensor, real: torch.Tensor) -> None:
    """Give `tensor` the class, data and history of `real`, which must not be used again."""
    with compat.no_torch_function():
        tensor.__class__ = type(real)
        try:
            _native._swap_tensor_impl(tensor, real)
        except RuntimeError:  # A profiler refers weakly to each tensor that an operator was given.
            with torch.enable_grad():
                twin = real.detach() if real.is_leaf else torch.ops.aten.alias.default(real)
            twin.__class__ = type(real)
            _native._swap_tensor_impl(tensor, twin.requires_grad_(real.requires_grad))
    vars(tensor).update(vars(real))


def call_from_below(mode: TorchFunctionMode, *call: Any) -> Any:
    """From inside the handler of `mode`: let the mode under it go first, and come back to it."""
    lower = _native._pop_torch_function_stack()
    _native._push_on_torch_function_stack(mode)
    try:
        return lower.__torch_function__(*call)
    finally:
        _native._pop_torch_function_stack()
        _native._push_on_torch_function_stack(lower)


def has_foreign_memory(tensor: torch.Tensor) -> bool:
    """Whether NumPy or another library shares its memory, and can write there unseen."""
    return not tensor.untyped_storage().resizable()


def autocast_settings() -> tuple[Any, ...]:
    enabled = filter(torch.is_autocast_enabled, compat.AUTOCAST_DEVICES)
    return torch.is_autocast_cache_enabled(), *((d, torch.get_autocast_dtype(d)) for d in enabled)


def set_autocast(settings: Sequence[Any]) -> None:
    """Unlike `torch.autocast`, this leaves the cache of cast weights as it is."""
    uses_cache, dtypes = settings[0] if settings else True, dict(settings[1:])
    torch.set_autocast_cache_enabled(uses_cache)
    for device in compat.AUTOCAST_DEVICES:
        torch.set_autocast_enabled(device, device in dtypes)
        if device in dtypes:
            torch.set_autocast_dtype(device, dtypes[device])


def attention_settings() -> tuple[object, ...]:
    """For a call that is being made. torch settles its order of kernels at the first on a GPU."""
    if torch.cuda.is_initialized():
        _choose_attention_once()
    return compat.attention_settings()


@functools.cache
def _choose_attention_once() -> None:
    with compat.real_tensors(), compat.no_torch_function(), contextlib.suppress(RuntimeError):
        query = torch.empty(1, 1, 4, 64, dtype=torch.float16, device="cuda")
        torch._fused_sdp_choice(query, query, query)


def set_attention(settings: Sequence[Any]) -> None:
    """Takes what `compat.attention_settings` gave."""
    flash, efficient, math, cudnn, reduces_in_half, order = settings
    _native._set_sdp_use_flash(flash)
    _native._set_sdp_use_mem_efficient(efficient)
    _native._set_sdp_use_math(math)
    _native._set_sdp_use_cudnn(cudnn)
    _native._set_math_sdp_allow_fp16_bf16_reduction(reduces_in_half)
    _native._set_sdp_priority_order(list(order))


@contextlib.contextmanager
def settings_kept() -> Iterator[None]:
    """Put grad mode, autocast and the choice of attention kernels back on exit."""
    grad, autocast = torch.is_grad_enabled(), autocast_settings()
    dtypes = {device: torch.get_autocast_dtype(device) for device in compat.AUTOCAST_DEVICES}
    attention = compat.attention_settings()
    try:
        yield
    finally:
        set_grad_enabled(grad)
        set_autocast(autocast)
        for device, dtype in dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        if attention != compat.attention_settings():
            set_attention(attention)


def bound_apply_switch(notice: Callable[[], None]) -> tuple[Callable[[], None], Callable[[], None]]:
    """What puts in and takes out a hook that runs as a native `Function.apply` starts.

    An `apply` that was bound earlier misses a patch, but it looks `setup_context` up before it
    reads its arguments. Where `apply` is Python, the patch catches it and this does no harm.
    """

    def look_up(cls: type) -> Any:
        notice()
        found = next(vars(base) for base in cls.__mro__ if "setup_context" in vars(base))
        own = found["setup_context"]
        return own.__get__(None, cls) if hasattr(own, "__get__") else own

    def take_out() -> None:
        if "setup_context" in vars(FunctionMeta):
            delattr(FunctionMeta, "setup_context")

    def put_in() -> None:
        if compat.FUNCTION_APPLY[0] is torch.autograd.Function:
            FunctionMeta.setup_context = property(look_up)  # type: ignore[attr-defined]

    return put_in, take_out


def is_collective(func: Any) -> bool:
    """Whether it is one of those that work in place, and move no version counter."""
    name = getattr(func, "_qualified_op_name", None) or getattr(func, "_name", "")
    is_operator = isinstance(func, compat.OPERATOR_TYPES) and name.startswith("c10d::")
    return is_operator or getattr(func, "__module__", "") == "torch.distributed.distributed_c10d"


def compiled_call_target() -> Target | None:
    """What a function under `torch.compile` calls first, with its compiler or else with None."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return None if frames is None else (frames, "_callback_from_stance")


def current_cuda_stream(device: int = -1) -> int | None:
    """The same for the default streams of all devices. -1 is this thread's device."""
    return _native._cuda_getCurrentRawStream(device) if torch.cuda.is_initialized() else None


def is_higher_order(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


def is_checkpoint_context(context: object) -> bool:
    """Whether it only tells `torch.utils.checkpoint` what to keep."""
    return type(context).__module__ == "torch.utils.checkpoint"


def triton_targets() -> tuple[Target, Target] | None:
    """A kernel's launch and the tuner's benchmark, if Triton has been imported."""
    runtime = sys.modules.get("triton.runtime")
    if runtime is None or not hasattr(runtime, "Autotuner"):
        return None
    return (runtime.JITFunction, "run"), (runtime.Autotuner, "_bench")


@functools.cache
def has_setup_context(function: type) -> bool:
    base = inspect.getattr_static(torch.autograd.Function, "setup_context")
    owners = (vars(owner) for owner in function.__mro__ if "setup_context" in vars(owner))
    own = next(owners)["setup_context"]
    return own is not vars(torch.autograd.function._SingleLevelFunction).get("setup_context", base)

"""Opens a stream, with patches for the parts of torch that a function mode does not see."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat import compat
from autoremat.compat import patches, process_groups, streaming, wrappers
from autoremat.ir.spec import Probe, substitute
from autoremat.passes.capture import launches
from autoremat.passes.capture.piece import Settings, Signature
from autoremat.stream import checkpointing, functions, meta, rules
from autoremat.stream.handler import Handler, Overwrite
from autoremat.stream.recorder import Memory
from autoremat.stream.stream import Stream, current
from autoremat.values.errors import CaptureError

Replacement = Callable[..., Any]
"""Takes the stream, the replaced function, and then that function's arguments."""

_UNCOMPILED = (
    "The model calls code under torch.compile. autoremat plans it as it is written and runs it "
    "uncompiled. Pass compile=True to optimize to have Inductor's kernels."
)
_CLEAR_CASTS = Signature(torch.clear_autocast_cache, Settings(False), ((), {}), ())


def new_stream(
    memory: Memory, model: nn.Module, handler: Handler, place_of_meta: torch.device | None = None
) -> Stream:
    return Stream(memory, model, handler, rules.RULES, rules.needs_values, place_of_meta)


@contextlib.contextmanager
def recording(stream: Stream, drives_sharding: bool = False) -> Iterator[Stream]:
    """Within it, this thread's torch calls go to `stream`. The last piece is left to the caller."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            patches.patched_together(
                _table(streaming.triton_targets(), streaming.compiled_call_target())
            )
        )
        stack.enter_context(patches.switched("bound apply", _BOUND_APPLY))
        stack.enter_context(patches.patched(*compat.FUNCTION_APPLY, _APPLY))
        stack.enter_context(patches.patched(torch, "get_rng_state", _GENERATOR))
        if process_groups.is_started() and not drives_sharding:
            stack.enter_context(patches.patched(*compat.MODULE_CALL, _MODULE))
        stack.enter_context(checkpointing.taken_over())
        stream.uncompiled = stack.enter_context(contextlib.ExitStack())
        stream.uncompiled.enter_context(patches.uncompiled())
        stack.enter_context(stream.opened())
        yield stream
        if stream.on_call is rules.under_other_settings:
            stream.fall_back(Overwrite(rules.SETTINGS))


def _in_a_stream(replacement: Replacement) -> Callable[..., Any]:
    def stand_in(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        stream = current()
        if stream is None:
            return original(*args, **kwargs)
        return replacement(stream, original, *args, **kwargs)

    return stand_in


def _to_the_tape(reason: str) -> Replacement:
    def replacement(stream: Stream, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        stream.fall_back(CaptureError(reason))
        return original(*args, **kwargs)

    return replacement


def _after_a_cut(reason: str) -> Replacement:
    def replacement(stream: Stream, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        stream.cut(reason)
        with stream.paused():
            return original(*args, **kwargs)

    return replacement


def _generator(stream: Stream, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    drawn = {*map(compat.generator_id, stream.piece.states)}
    is_own = args and isinstance(args[0], torch.Generator)
    if compat.generator_id(args[0]) in drawn if is_own else drawn:
        stream.cut("reads or sets a generator")
    with stream.paused():
        returned = original(*args, **kwargs)
        if isinstance(returned, torch.Tensor):  # A state, which no operator has made.
            stream.handler.count(returned)
        return returned


def _settings(stream: Stream, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A recomputation would run under other settings, so until they are back no call waits.

    That suits a loss, as when transformers turns cuDNN off for CTC. A whole model needs the tape.
    """
    if stream.piece.is_light and not stream.has_cut:
        stream.fall_back(CaptureError(rules.SETTINGS))
    stream.cut(rules.SETTINGS)
    with stream.paused():
        returned = original(*args, **kwargs)
        is_back = compat.kernel_settings() == stream.recorder.memory.settings
    stream.on_call = stream.on_usual_call if is_back else rules.under_other_settings
    return returned


def _clear_casts(stream: Stream, original: Callable[[], None]) -> None:
    """Autocast casts a weight once for each region, which decides how its gradients add up."""
    stream.recorder.note(_CLEAR_CASTS)
    original()


def _saved_tensor_hooks(stream: Stream, original: Any, hooks: Any) -> Any:
    if not isinstance(hooks, torch.autograd.graph.save_on_cpu):  # That changes no value.
        stream.fall_back(CaptureError("sets saved-tensor hooks"))
    return original(hooks)


def _transform(stream: Stream, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only the tape can drop what autograd saves inside a transform."""
    with compat.no_torch_function():
        given = any(tensor.requires_grad for tensor in streaming.tensors_in((args, kwargs)))
    if torch.is_grad_enabled() and given:
        stream.fall_back(CaptureError("runs a torch.func transform"))
    if stream.recorder.place_of_meta is None:
        return stream.run_now(original, args, kwargs, "runs a torch.func transform")
    stream.as_if_cut += stream.piece.held().values()
    with stream.paused():  # An estimate needs only sizes, as of transformers' masks.
        made, peak = meta.run(original, args, kwargs)
    stream.as_if_cut.append(torch.empty(peak, dtype=torch.uint8, device="meta")[:1] + 0)
    made = substitute(made, torch.Tensor, torch.empty_like)
    stream.as_if_cut += streaming.tensors_in(made)
    return made


def _compile(stream: Stream, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.cond` and flex attention compile their arguments, and cannot run as written."""
    if kwargs.get("fullgraph"):
        stream.fall_back(CaptureError("calls cond, or another operator that takes a function"))
    with stream.paused():
        compiled = original(*args, **kwargs)
    if stream.is_recording:
        stream.uncompiled.enter_context(patches.uncompiled())  # It may not have been imported.
    return compiled


def _compiled_call(_: Stream, original: Any, compiler: Any) -> Any:
    if compiler:
        warnings.warn(_UNCOMPILED, stacklevel=1)
    return original(compiler)


def _launch(stream: Stream, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = dict(kwargs)
    if options.pop("warmup"):
        return stream.run_now(original, (kernel, *args), kwargs, "compiles a kernel")
    with stream.paused(), compat.no_torch_function():
        launch, given = launches.prepared(kernel, options.pop("grid"), args, options)
    return stream.call(launch, given)


def _apply(stream: Stream, _: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    recorder = stream.recorder
    given = recorder.memory, stream.handler.new_probe, recorder.place_of_meta
    return functions.apply(stream, functools.partial(aside, *given), function, args, kwargs)


def _bound_apply() -> None:
    if (stream := current()) is not None:
        error = "calls a custom function's apply that it bound earlier"
        stream.fall_back(CaptureError(error, "Call it as Function.apply(...)."))


def _module(stream: Stream, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if wrappers.gathers_weights(module):
        stream.fall_back(CaptureError(f"calls {type(module).__name__}, whose weights are sharded"))
    return call(module, *args, **kwargs)


@contextlib.contextmanager
def aside(
    memory: Memory, probe: Callable[[], tuple[Probe, torch.device]], place: torch.device | None
) -> Iterator[Stream]:
    """A stream that only records, and raises where it would cut."""
    stream = new_stream(memory, _NO_MODEL, Handler(probe), place)
    stream.runs_on_error = False
    try:
        with streaming.with_functions(), recording(stream, True):
            yield stream
    except CaptureError as error:
        reason = f"has a custom function whose backward {error.reason}"
        raise CaptureError(reason, error.fix, error.origin) from None
    stream.piece.close()


_NO_MODEL = nn.Module()
_APPLY, _GENERATOR, _MODULE = map(_in_a_stream, (_apply, _generator, _module))
_BOUND_APPLY = streaming.bound_apply_switch(_bound_apply)


@functools.cache
def _table(
    triton: tuple[streaming.Target, streaming.Target] | None, compiled: streaming.Target | None
) -> patches.Table:
    others = (target for target in streaming.GENERATOR_ACCESS if target != (torch, "get_rng_state"))
    table: dict[streaming.Target, Replacement] = {
        **dict.fromkeys(others, _generator),
        **dict.fromkeys(streaming.DEVICE_QUERIES, _after_a_cut("waits for the device")),
        **dict.fromkeys(streaming.DATA_PARALLEL_EDGES, _after_a_cut("passes through DDP")),
        **dict.fromkeys(streaming.SETTING_CHANGERS, _settings),
        **dict.fromkeys(streaming.STREAM_SWITCHES, _to_the_tape("uses more than one CUDA stream")),
        **dict.fromkeys(streaming.SCRIPT_CALLS, _to_the_tape("runs TorchScript")),
        **dict.fromkeys(streaming.transforms(), _transform),
        streaming.MODE_ENTRY: _to_the_tape("enters a dispatch mode"),
        # Libraries take another path in a CUDA graph, for which the warm-up has made no plan.
        streaming.CAPTURE_QUERY: lambda *_: False,
        (torch, "compile"): _compile,
        (torch, "clear_autocast_cache"): _clear_casts,
        (torch.autograd.graph.saved_tensors_hooks, "__enter__"): _saved_tensor_hooks,
    }
    if compiled is not None:
        table[compiled] = _compiled_call
    if triton is not None:
        table |= {triton[0]: _launch, triton[1]: _after_a_cut("tunes a kernel")}
    return patches.Table({target: _in_a_stream(each) for target, each in table.items()})

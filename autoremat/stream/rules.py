"""The torch functions that a stream cannot simply record, and what it does with each."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoremat import compat
from autoremat.compat import streaming
from autoremat.devices import attention
from autoremat.passes.capture.piece import mapped
from autoremat.passes.capture.tracer import NeedsValues
from autoremat.stream.handler import Overwrite
from autoremat.stream.pending import Pending, note_of
from autoremat.stream.recorder import OnlyReads, RunsAtOnce
from autoremat.stream.stream import Rule, Stream, current
from autoremat.values.errors import CaptureError, LeakError

MOST_CUTS = 8
"""A step with more does better on the tape, unless its pieces are long."""
BACKWARD, WATCHES = "starts a backward pass", "watches a tensor's gradient"
SETTINGS = "changes how kernels run"
SHAPES = "makes a tensor whose shape depends on values"
READS = "reads a value"
_DESCRIBE = (
    *("__len__", "dim", "element_size", "get_device", "is_complex", "is_contiguous"),
    *("is_floating_point", "ndimension", "nelement", "numel", "size", "stride"),
)
_SHOW = ("__deepcopy__", "__format__", "__reduce_ex__", "__repr__", "tolist")
_ONLY_READ = frozenset(
    (
        *("__bool__", "__contains__", "__float__", "__getitem__", "__index__", "__int__", "item"),
        *("allclose", "arange", "argwhere", "bincount", "equal", "is_nonzero", "masked_select"),
        *("nonzero", "one_hot", "repeat_interleave", "unique", "unique_consecutive", "where"),
        *("as_tensor", "asarray", "tensor", *_SHOW),
    )
)
"""Of the functions that need values, those that are known to write nothing and to draw nothing."""
_NUMBERS = "__bool__", "__float__", "__index__", "__int__", "item"
_ANSWERS = frozenset({*_NUMBERS, "__format__", "__repr__", "tolist"})
"""Of those, the ones that make no tensor, so that a plan need leave them no room."""
_SIZED = "argwhere", "masked_select", "nonzero", "unique", "unique_consecutive", "where"
_EXPOSE = (
    *("__array__", "__dlpack__", "apply_", "const_data_ptr", "data_ptr", "map_", "numpy"),
    *("share_memory_", "storage", "untyped_storage"),
)
_WATCH = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
_STARTS_A_MODEL = ("linear", "embedding", "conv", "matmul", "mm", "_norm", "attention", "einsum")
_CHANGED = (
    "A value that the model's Python read from a tensor, such as whether a mask has padding, "
    "differs from when autoremat's step was captured in this CUDA graph."
)


def needs_values(
    stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any], why: NeedsValues
) -> Any:
    """Make a call that could not be recorded, with no cut if what it reads is cheap to compute."""
    name = getattr(func, "__name__", "")
    if name in ("__getitem__", "__setitem__", "masked_select"):
        indexed = _with_plain_indices(stream, name, args, kwargs)
        if indexed is not None:
            return stream.call(*indexed)
    elif name == "__bool__" and (certain := _certain(args[0])) is not None:
        return certain
    generators = [g for g in (*args, *kwargs.values()) if isinstance(g, torch.Generator)]
    if generators:
        stream.own_draws += 1
        if stream.own_draws > MOST_CUTS:
            return stream.run_on_tape(func, args, kwargs, CaptureError(why.reason))
    reason = why.reason if isinstance(why, RunsAtOnce) else SHAPES if name in _SIZED else READS
    drawn = {compat.generator_id(generator) for generator in stream.piece.states}
    draws_apart = generators and drawn.isdisjoint(map(compat.generator_id, generators))
    writes = name.endswith("_") > name.endswith("__") or "out" in kwargs or name == "__setitem__"
    if not writes and (name in _ONLY_READ or draws_apart or isinstance(why, OnlyReads)):
        return _read(stream, func, args, kwargs, reason)
    if type(why) is NeedsValues and (numbers := _with_numbers(stream, args, kwargs)) is not None:
        return stream.call(func, *numbers)
    changed = kwargs.get("out", args[:1]) if writes else ()
    if streaming.is_collective(func):
        changed, reason = (args, kwargs), f"runs the collective {name}"
    if stream.has_read(streaming.tensors_in(changed)):
        error = Overwrite(f"{reason}, and may change a tensor that it has computed with")
        return stream.run_on_tape(func, args, kwargs, error)
    return stream.run_now(func, args, kwargs, reason)


def update_at_once(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In a list, the result of a call like an optimizer's, which nothing is gained by recording."""
    if stream.piece.calls or stream.function_depth or torch.is_grad_enabled():
        return None
    name = getattr(func, "__name__", "")
    if any(part in name for part in _STARTS_A_MODEL) and not name.startswith(
        ("_foreach", "linalg")
    ):
        return None
    return [stream.run_unplanned(func, args, kwargs)]


def under_other_settings(
    stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """In a list, the result of a call that a plan must not run again."""
    if any(isinstance(x, torch.nn.Parameter) for x in streaming.tensors_in((args, kwargs))):
        stream.handler.prefer_tape(CaptureError(SETTINGS, "", stream.recorder.origins.here()))
    return [stream.run_now(func, args, kwargs, SETTINGS)]


def _read(
    stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str = READS
) -> Any:
    is_constant = compat.in_cuda_graph() and stream.piece.is_constant(streaming.tensors_in(args))
    found = stream.peek((tuple(args), kwargs))
    if found is None and func.__name__ in _ANSWERS:
        found = stream.read((tuple(args), kwargs))
    if found is None:
        return stream.run_now(func, args, kwargs, reason)
    (args, kwargs), piece = found[0], stream.piece
    if func.__name__ not in _NUMBERS:
        return stream.run_unplanned(func, args, kwargs)
    answers = piece.site.answers = piece.site.answers or {}
    key = func, piece.reads_here()
    with stream.paused():
        if not (key in answers and compat.in_cuda_graph(args[0])):
            answers[key] = func(*args)
            return answers[key]
        compat.assert_on_device(args[0] == answers[key], _CHANGED)
    if is_constant:
        return answers[key]
    warnings.warn(
        "The model reads a tensor's value, which it cannot while a CUDA graph is being captured. "
        "The latest step's value is assumed, and a replay with another fails an assertion.",
        stacklevel=1,
    )
    return answers[key]


def _certain(tensor: Tensor) -> bool | None:
    """Layer drop tests `torch.rand([]) < p` even when p is 0, and that is always false."""
    note = note_of(tensor)
    calls = note[0].needed_for([note[1]]) if note and note[0].states else None
    if not calls or len(calls) != 2 or calls[0].signature.func is not torch.rand:
        return None
    test = calls[1].signature
    name, others = test.func.__name__.strip("_"), test.arguments[0][1:]
    return {"lt": False, "ge": True}.get(name) if others == (0,) else None


def _with_plain_indices(
    stream: Stream, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Sequence[Any]] | None:
    """The same indexing by numbers and positions, which needs no values. None if it has none."""
    if kwargs or (
        name == "masked_select" and (args[0].shape != args[1].shape or not args[0].dim())
    ):
        return None
    given = args[1] if type(args[1]) is tuple else (args[1],)
    used = [index.dim() if _is_mask(index) else int(index is not None) for index in given]
    dim, plain = 0, []  # type: ignore[var-annotated]
    for index, count in zip(given, used, strict=True):
        if _is_mask(index):
            if index.shape != args[0].shape[dim : dim + count]:
                return None
            positions = _read(stream, torch.nonzero, (index,), {}, SHAPES)
            plain += map(stream.as_literal, stream.run_unplanned(torch.unbind, (positions, 1), {}))
        else:
            plain.append(mapped(index, functools.partial(_plain_index, stream)))
        dim += args[0].dim() - sum(used) + 1 if index is ... else count
    before, after = (streaming.tensors_in(each) for each in (given, plain))
    has_array = any(isinstance(index, np.ndarray) for index in given)
    if stream.is_on_tape or not (has_array or [*map(id, before)] != [*map(id, after)]):
        return None
    func = Tensor.__setitem__ if name == "__setitem__" else Tensor.__getitem__
    return func, (args[0], tuple(plain), *args[2:])


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() > 0


def _is_count(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.dim() and item.dtype in (torch.int32, torch.int64)


def _plain_index(stream: Stream, index: Any) -> Any:
    if isinstance(index, np.ndarray):
        return stream.as_literal(stream.run_unplanned(torch.tensor, (index,), {}))
    return _read(stream, Tensor.item, (index,), {}) if _is_count(index) else index


def _with_numbers(stream: Stream, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments with a number for each tensor that holds a count, as in `x.view(n, -1)`."""
    counts = [t for t in streaming.tensors_in((args[1:], kwargs)) if _is_count(t)]
    if not counts or stream.peek(counts) is None:
        return None
    rest, kwargs = mapped((tuple(args[1:]), kwargs), functools.partial(_plain_index, stream))
    return (args[0], *rest), kwargs


def _describe(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first, recorder = args[0] if args else None, stream.recorder
    if recorder.place_of_meta is not None and type(first) is not Pending:
        with compat.no_torch_function():
            is_hidden = isinstance(first, Tensor) and first.is_meta
        if (is_hidden and func.__name__ != "__get__") or (func in _PLACES and is_hidden):
            first = (kind := recorder.kind(first)).empty(Pending)  # type: ignore[arg-type]
            vars(first)["_note"] = recorder.piece, -1, kind
    if type(first) is not Pending:
        return func(*args, **kwargs)
    with compat.no_subclass_functions():
        return func(first, *args[1:], **kwargs)


def _index(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A part of a data set is an input of its own, wherever in the set it lies."""
    tensor, index = args
    if type(tensor) is Pending:
        return stream.call(func, args, kwargs)
    if type(tensor) is Tensor and not tensor.requires_grad and id(tensor) not in stream.piece.refs:
        parts = index if type(index) is tuple else (index,)
        if all(type(part) in (int, slice) for part in parts) and not streaming.tensors_in(index):
            return func(tensor, index)
    return _select(stream, func, args, kwargs)


def _select(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Rows of a data set in NumPy's memory, all of which a recorded call would have to copy."""
    is_data = args and type(args[0]) is Tensor and not args[0].requires_grad and "out" not in kwargs
    if is_data and args[0].layout is torch.strided and streaming.has_foreign_memory(args[0]):
        return _read(stream, func, args, kwargs)
    return stream.call(func, args, kwargs)


def _is_leaf(stream: Stream, func: Any, args: Sequence[Any], _: dict[str, Any]) -> Any:
    note = note_of(args[0])
    return func(*args) if note is None else note[2].is_leaf


def _literal(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """It is made at once and is an input, so that its numbers may change."""
    if func is Tensor.new_tensor:
        kwargs = {
            "dtype": args[0].dtype,
            "device": stream.recorder.kind(args[0]).spec.device,
        } | kwargs
        func, args = torch.tensor, args[1:]
    if args and isinstance(args[0], Tensor):
        return stream.call(func, args, kwargs)
    made = _read(stream, func, args, kwargs)
    is_own = not (made.requires_grad or made.is_meta or streaming.has_foreign_memory(made))
    # The copy is the piece's own, so that it may be written to and made again.
    if not (is_own and stream.is_recording):
        return made
    return stream.call(Tensor.clone, (stream.as_literal(made),))


def _expose(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Code that no one sees may write to the tensor, which no recomputation could repeat."""
    tensor, piece = args[0], stream.piece
    with compat.no_torch_function():
        is_weight = isinstance(tensor, torch.nn.Parameter) and id(tensor) not in piece.refs
    # Libraries compare the addresses of weights, to see whether they are tied.
    if (
        is_weight
        and not stream.function_depth
        and func.__name__ in ("data_ptr", "const_data_ptr", "untyped_storage")
    ):
        return func(*args, **kwargs)
    if func.__name__ in ("numpy", "__array__") and not stream.has_read([tensor]):
        return stream.run_now(func, args, kwargs, "hands a tensor to NumPy")
    error = Overwrite(
        "hands a tensor's memory to code outside PyTorch",
        "Register the kernel with torch.library.custom_op.",
    )
    stream.fall_back(error)
    with stream.paused():  # The tape has patched the method, to hear of this.
        return getattr(tensor, func.__name__)(*args[1:], **kwargs)


def _watch(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The tensor gets a real place in autograd's graph, where a hook runs as the user wrote it."""
    if note_of(args[0]) is not None:
        # A hook makes a new gradient, and perhaps one temporary on the way.
        stream.handler.expect_backward(2 * stream.recorder.kind(args[0]).spec.nbytes)
        stream.cut_after(args[0], WATCHES)
    is_pending = type(args[0]) is Pending
    if func is Tensor.register_hook and len(args) == 2 and not stream.is_on_tape:
        args = args[0], stream.handler.counted_hook(args[1])
    with stream.paused(), compat.no_subclass_functions() if is_pending else stream.paused():
        return func(*args, **kwargs)


class _Node:
    """A pending tensor's `grad_fn`. Using it needs the operator's own node, and so the tape."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        stream = current()
        if stream is not None and note_of(self._tensor) is not None:
            stream.fall_back(CaptureError("uses the autograd node of a tensor"))
        return getattr(self._tensor.grad_fn, name)


def _grad_fn(stream: Stream, func: Any, args: Sequence[Any], _: dict[str, Any]) -> Any:
    note = note_of(args[0])
    return func(*args) if note is None else None if note[2].is_leaf else _Node(args[0])


def _offset(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if note_of(args[0]) is not None:
        stream.cut("asks where a tensor lies in memory")
    return func(*args, **kwargs)


def _set_requires_grad(
    stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    tensor = args[0]
    if note_of(tensor) is None:
        stream.piece.refs.pop(id(tensor), None)  # Later calls get it as another input.
        return func(*args, **kwargs)
    stream.call(Tensor.requires_grad_, args, kwargs)
    return None if func.__name__ == "__set__" else tensor


def _set(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if any(map(note_of, streaming.tensors_in(args))):
        stream.cut("sets an attribute of a tensor")
    with stream.paused():
        return func(*args, **kwargs)


def _set_data(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Autograd reads a weight's new data in the backward, and a plan would read the old."""
    error = LeakError("changes a tensor through data", "Do that outside the forward.")
    if stream.runs_updates and not stream.piece.calls and not torch.is_grad_enabled():
        return func(*args, **kwargs)
    return stream.run_on_tape(func, args, kwargs, error)


def _backward(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    inputs = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
    if kwargs.get("create_graph"):
        return stream.run_on_tape(func, args, kwargs, CaptureError("is differentiated twice"))
    for tensor in streaming.tensors_in(inputs):
        if note_of(tensor) is not None:
            stream.cut_after(tensor, WATCHES)
    stream.cut(BACKWARD, streaming.tensors_in(args[0]))
    with stream.paused():
        retained = {"retain_graph": True} if stream.handler.joins_graphs() else {}
        return func(*args, **kwargs | retained)


def _attention(stream: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def call(each: Any, given: Sequence[Any], named: dict[str, Any]) -> Any:
        return stream.call(each, given, named) if stream.is_recording else each(*given, **named)

    return attention.in_parts(call, func, args, kwargs)


def _pass_through(_: Stream, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _methods(names: Sequence[str]) -> list[Any]:
    return [getattr(Tensor, name) for name in names if hasattr(Tensor, name)]


_ATTRIBUTES = streaming.tensor_attributes()
_PLACES = frozenset(_ATTRIBUTES[name].__get__ for name in streaming.PLACE_ATTRIBUTES)
RULES: dict[Any, Rule] = {
    **{a.__get__: _describe for n, a in _ATTRIBUTES.items() if n not in streaming.VIEW_ATTRIBUTES},
    **{attribute.__set__: _set for attribute in _ATTRIBUTES.values()},
    **dict.fromkeys((*_methods(_DESCRIBE), torch.is_floating_point, torch.numel), _describe),
    **dict.fromkeys(_methods(_SHOW), _read),
    **dict.fromkeys(_methods(_EXPOSE), _expose),
    **dict.fromkeys(_methods(_WATCH), _watch),
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor), _literal),
    **dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), _backward),
    **dict.fromkeys(streaming.unrecorded_functions(), _pass_through),
    _ATTRIBUTES["grad_fn"].__get__: _grad_fn,
    _ATTRIBUTES["is_leaf"].__get__: _is_leaf,
    _ATTRIBUTES["data"].__set__: _set_data,
    _ATTRIBUTES["requires_grad"].__set__: _set_requires_grad,
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.storage_offset: _offset,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    Tensor.__getitem__: _index,
    **dict.fromkeys((*_methods(("index_select", "gather")), torch.index_select), _select),
}

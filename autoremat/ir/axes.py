"""What each operator does to an axis of its operands: keeps it, sums over it, or mixes along it.

Dimensions have letters, as in `einsum`. A call may be run on parts of any letter's range. A result
that has the letter is then the parts side by side, and one that lacks it is their sum. An operand
that lacks it goes to every part whole. A dimension that is marked `MIXED` cannot be split, and
neither can any of an operator that is not in the table.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.ir import operators
from autoremat.ir.spec import Spec, named_arguments

MIXED = "."
QUERIES, QUERY_BLOCK, QUERY_COUNT = "q", 32, "max_q"
"""Attention's letter for them, the multiple to which a kernel pads them, and their argument."""
NO_REDUCTION, MEAN, SUM = 0, 1, 2
FILLS = {
    **dict.fromkeys(("new_zeros", "zeros", "zeros_like"), 0),
    **dict.fromkeys(("new_ones", "ones", "ones_like"), 1),
}
UNFILLED = "empty_like", "new_empty", "new_empty_strided"
NLL_LOSSES = "nll_loss_forward", "nll_loss2d_forward"
_LETTERS = string.ascii_lowercase
_GENERATOR_STATE = "cum_seq_k", "cum_seq_q", "philox_offset", "philox_seed"

Given = Mapping[str, Any]
"""Every argument by name, with a `Spec` for each tensor."""


@dataclass(frozen=True)
class Axes:
    """The letters of one call. A tensor with too few is mixed in its last dimensions, and one with
    too many is broadcast along the first."""

    operands: Mapping[str, str]
    """By argument. A list of tensors shares its letters."""
    results: tuple[str, ...]
    """Any further result is blank: nothing depends on its values."""
    averaged: str = ""
    """Split along these, a part's results have to be scaled by its share."""
    shape: str | None = None
    """The argument that gives the result's shape."""
    blank: tuple[str, ...] = ()
    """The arguments whose values do not matter."""
    bounds: str | None = None
    """The argument that says where each group of the only letter's indices ends."""
    takes_gaps: bool = False
    """Whether its kernels are known to follow any strides."""


def of(op: Any, given: Given) -> Axes | None:
    if not isinstance(op, OpOverload) or op.namespace not in _TABLE or operators.may_write(op):
        return None
    name = operators.name(op)
    if name in _TABLE[op.namespace] and "other" not in given:  # As `max` of two tensors has.
        return _TABLE[op.namespace][name](name, given)
    is_random = operators.has_tag(op, torch.Tag.nondeterministic_seeded)
    is_pointwise = operators.has_tag(op, torch.Tag.pointwise) and not is_random
    return _pointwise(name, given) if is_pointwise else None


def with_defaults(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    passed = named_arguments(op, args, kwargs)
    return {a.name: passed.get(a.name, a.default_value) for a in compat.schema(op).arguments}


def dim_of(letter: str, letters: str, shape: Sequence[int]) -> int | None:
    """None if the tensor lacks the letter, or is broadcast along it."""
    dim = letters.find(letter) - max(len(letters) - len(shape), 0)
    return dim if letter in letters and dim >= 0 and shape[dim] > 1 else None


def _tensors(given: Given) -> dict[str, Spec]:
    return {name: value for name, value in given.items() if isinstance(value, Spec)}


def _letters(rank: int, mixed: Any = ()) -> str:
    return "".join(MIXED if dim in mixed else _LETTERS[dim] for dim in range(rank))


def _dims(dim: Any, rank: int) -> set[int]:
    """No dimension at all means every one, and so does one that is no plain number."""
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    is_plain = rank and dims and all(type(each) is int for each in dims)
    return {each % rank for each in dims} if is_plain else set(range(rank))


def _pointwise(_: str, given: Given) -> Axes:
    tensors = _tensors(given)
    letters = _letters(max((len(spec.shape) for spec in tensors.values()), default=0))
    return Axes(dict.fromkeys(tensors, letters), (letters, letters), takes_gaps=True)


def _fill(name: str, given: Given) -> Axes:
    if name.endswith("_like"):
        return _pointwise(name, given)
    return Axes({}, (_letters(len(given["size"])),), shape="size")


def _along(_: str, given: Given) -> Axes:
    """It mixes along `dim`, and its results have its operands' rank."""
    tensors = _tensors(given) or {"tensors": given["tensors"][0]}
    shapes = [spec.shape for spec in given.get("tensors") or tensors.values()]
    rank = len(shapes[0])
    if any(len(shape) != rank for shape in shapes):
        return Axes({}, ())
    # An index may be smaller than what it points into, without being broadcast.
    uneven = {dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1}
    letters = _letters(rank, uneven | _dims(given["dim"], rank))
    return Axes(dict.fromkeys(tensors, letters), (letters, letters), takes_gaps=True)


def _reduction(name: str, given: Given) -> Axes:
    rank = len(given["self"].shape)
    dims = _dims(given.get("dim"), rank)
    kept = _letters(rank, dims)
    letters = _letters(rank) if name in ("mean", "sum") else kept
    result = kept if given.get("keepdim") else kept.replace(MIXED, "")
    averaged = "".join(letters[dim] for dim in dims) if name == "mean" else ""
    return Axes({"self": letters}, (result, result), averaged, takes_gaps=True)


def _product(name: str, given: Given) -> Axes:
    """With a bias, the sum is the products' sum and that bias, once."""
    *bias, left, right = _tensors(given)
    batch = "b" * (len(given[left].shape) - 2)
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and "out_dtype" not in given
    inner = "j" if not bias or (name == "addmm" and is_plain) else MIXED
    operands = {left: f"{batch}i{inner}", right: f"{batch}{inner}k"}
    return Axes(operands | dict.fromkeys(bias, f"{batch}ik"), (f"{batch}ik",), takes_gaps=True)


def _grouped_product(_: str, given: Given) -> Axes | None:
    """By the rows that its groups share out. Only a tile of whole rows is sure to be aligned."""
    left, right = given["self"], given["mat2"]
    if given["offs"] is None or given["bias"] or given["out_dtype"] or len(left.shape) != 2:
        return None
    if len(right.shape) == 3:
        return Axes({"self": "i."}, ("i.",), bounds="offs") if left.stride[1] == 1 else None
    is_by_rows = left.stride[0] == right.stride[1] == 1
    return Axes({"self": ".j", "mat2": "j."}, ("",), bounds="offs") if is_by_rows else None


def _attention(name: str, given: Given) -> Axes | None:
    """By samples and heads. Keys may have fewer heads, and a part then has whole groups.

    Where only a mask says what each query sees, it goes by queries too.
    """
    if given["dropout_p"] or given.get("return_debug_mask") or len(given["query"].shape) != 4:
        return None
    masks = _tensors(given).keys() & {"attn_bias", "attn_mask"}
    own = "bh" + (QUERIES if masks and not given["is_causal"] else MIXED)
    operands = {n: own for n in _tensors(given) if n not in _GENERATOR_STATE}
    operands |= {"key": "bh", "value": "bh"} | dict.fromkeys(masks, own + MIXED)
    results = (own, "bh", "bh", own) if "backward" in name else (own, own)
    return Axes(operands, results, blank=_GENERATOR_STATE)


def _norm(name: str, given: Given) -> Axes:
    """Its backward also gives the sums for the weight and the bias."""
    tensors = {n: spec for n, spec in _tensors(given).items() if n not in ("bias", "weight")}
    rank = len(next(iter(tensors.values())).shape)
    letters = _letters(rank - len(given.get("normalized_shape", [0])))
    results = (letters, "", "") if "backward" in name else (letters,) * 4
    return Axes(dict.fromkeys(tensors, letters), results)


def _by_sample(name: str, given: Given) -> Axes:
    tensors = _tensors(given).keys() - {"bias", "weight"}
    results = ("b", "", "") if name == "convolution_backward" else ("b", "b")
    return Axes(dict.fromkeys(tensors, "b"), results)


def _rotary(name: str, given: Given) -> Axes:
    return Axes(dict.fromkeys(_tensors(given), "bht."), ("bht.",), takes_gaps=True)


def _embedding(name: str, given: Given) -> Axes | None:
    letters = _letters(len(given["indices"].shape))
    if name == "embedding":
        return Axes({"indices": letters}, (letters,))
    operands = dict.fromkeys(("grad_output", "indices"), letters)
    return None if given["scale_grad_by_freq"] else Axes(operands, ("",))


def _lookup(name: str, given: Given) -> Axes | None:
    """It reads or writes at positions, which have one shape and are for neighbouring dimensions."""
    rank = len(given["self"].shape)
    indices = given.get("indices") or [*[None] * (given["dim"] % max(rank, 1)), given["index"]]
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if not dims or any(indices[dim].dtype.itemsize == 1 for dim in dims):
        return None
    [shape, *others] = {indices[dim].shape for dim in dims}
    if others or not (shape and rank) or len(dims) != dims[-1] - dims[0] + 1:
        return None
    letters, own = _letters(rank, dims), _letters(len(shape)).upper()
    if name in ("index", "index_select"):
        operands = {"self": letters, "index": own, "indices": own}
        return Axes(operands, (letters.replace(MIXED * len(dims), own),), takes_gaps=True)
    written = letters.replace(MIXED * len(dims), MIXED * len(own))
    return Axes({"self": letters, "source": written, "values": written}, (letters,))


def _padding(_: str, given: Given) -> Axes:
    rank = len(given["self"].shape)
    letters = _letters(rank, range(rank - len(given["pad"]) // 2, rank))
    return Axes({"self": letters}, (letters,), takes_gaps=True)


def _among_zeros(name: str, given: Given) -> Axes:
    """The backward of a slice or a selection."""
    rank = len(given["input_sizes"])
    letters = _letters(rank, _dims(given["dim"], rank))
    operand = letters.replace(MIXED, "") if name == "select_backward" else letters
    return Axes({"grad_output": operand}, (letters,), shape="input_sizes", takes_gaps=True)


def _nll_loss(name: str, given: Given) -> Axes | None:
    """A mean is the sum of the losses over the sum of their weights, its second result."""
    rank, is_each = len(given["self"].shape), given["reduction"] == NO_REDUCTION
    scores, labels = ("n.hw", "nhw") if rank == 4 else ("n.", "n")
    operands = {"self": scores, "target": labels}
    if rank < 2:
        return None
    if name.endswith("_forward"):
        return Axes(operands, (labels,) if is_each else ("", ""))
    return Axes(operands | {"grad_output": labels}, (scores,), blank=("total_weight",) * is_each)


def _elementwise_loss(name: str, given: Given) -> Axes:
    axes = _pointwise(name, given)
    letters = axes.results[0]
    is_reduced = given["reduction"] != NO_REDUCTION and "backward" not in name
    averaged = letters if given["reduction"] == MEAN else ""
    return Axes(axes.operands, ("" if is_reduced else letters,), averaged, takes_gaps=True)


def _with_backward(*names: str) -> list[str]:
    return [name + ending for name in names for ending in ("", "_backward")]


_ATTENTION = (
    *("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_efficient_attention"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu"),
)
ATTENTION = frozenset(_ATTENTION)
_UNTAGGED_POINTWISE = (
    *("_to_copy", "elu_backward", "gelu", "gelu_backward", "hardsigmoid_backward"),
    *("hardswish", "hardswish_backward", "hardtanh_backward", "leaky_relu_backward"),
    *("masked_fill", "mish_backward", "silu", "silu_backward", "softplus_backward"),
)
_ALONG = (
    *("_log_softmax", "_log_softmax_backward_data", "_safe_softmax", "_softmax"),
    *("_softmax_backward_data", "cat", "cumsum", "gather", "scatter", "scatter_add", "topk"),
)
_REDUCTIONS = (
    *("all", "amax", "amin", "any", "argmax", "argmin", "linalg_vector_norm", "logsumexp"),
    *("max", "mean", "min", "sum", "var"),
)
_BY_SAMPLE = "_adaptive_avg_pool2d", "avg_pool2d", "convolution", "max_pool2d_with_indices"

_TABLE: dict[str, dict[str, Callable[[str, Given], Axes | None]]] = {
    "aten": {
        **dict.fromkeys(_UNTAGGED_POINTWISE, _pointwise),
        **dict.fromkeys(FILLS, _fill),
        **dict.fromkeys(_ALONG, _along),
        **dict.fromkeys(_REDUCTIONS, _reduction),
        **dict.fromkeys(("addmm", "baddbmm", "bmm", "mm"), _product),
        **dict.fromkeys(_with_backward(*_ATTENTION), _attention),
        **dict.fromkeys(_with_backward("_fused_rms_norm", "native_layer_norm"), _norm),
        **dict.fromkeys(_with_backward(*_BY_SAMPLE), _by_sample),
        **dict.fromkeys(("embedding", "embedding_dense_backward"), _embedding),
        **dict.fromkeys(("index", "index_add", "index_copy", "index_put", "index_select"), _lookup),
        "constant_pad_nd": _padding,
        **dict.fromkeys(("select_backward", "slice_backward"), _among_zeros),
        **dict.fromkeys((*NLL_LOSSES, "nll_loss_backward", "nll_loss2d_backward"), _nll_loss),
        "_grouped_mm": _grouped_product,
        **dict.fromkeys(
            _with_backward("huber_loss", "mse_loss", "smooth_l1_loss"), _elementwise_loss
        ),
    },
    "autoremat": {
        **dict.fromkeys(_with_backward("gated"), _pointwise),
        **dict.fromkeys(_with_backward("layer_norm", "rms_norm"), _norm),
        "rotary": _rotary,
    },
}

"""What is true of every `JointGraph`, as code. Tests run it on each graph that a pass makes."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.ir import operators
from autoremat.ir.graph import JointGraph
from autoremat.ir.spec import Result, Spec, leaves, view_specs

_WITH_EXACT_META_KERNELS = frozenset(
    ("_log_softmax", "_softmax", "addmm", "bmm", "cat", "embedding", "mean", "mm", "sum")
)
"""Besides the pointwise ones. Others' meta kernels may differ from the device's, or be absent."""

_inferred: dict[str, Any] = {}


class GraphError(AssertionError):
    """A pass has made a graph that breaks a rule. It is a fault in autoremat, not in the model."""


def check(joint: JointGraph) -> None:
    """Raise `GraphError` at the first node that breaks a rule."""
    for rule in (_defined_before_use, _storages, _computations, _gradients, _specs):
        rule(joint)


def _require(holds: object, node: object, fault: str) -> None:
    if not holds:
        raise GraphError(f"{node} {fault}")


def _defined_before_use(joint: JointGraph) -> None:
    defined, seen = set(joint.inputs), set()
    for given, nodes, returned in (
        ((), joint.forward, joint.outputs),
        (joint.tangents.values(), joint.backward, joint.gradients.values()),
    ):
        defined.update(given)
        for node in nodes:
            _require(node not in seen, node, "runs twice")
            seen.add(node)
            for source in node.all_input_nodes:
                # Sizes and generators are handed in by name.
                is_named = source.op == "placeholder" and source not in joint.values
                if source not in defined and not is_named:
                    raise GraphError(f"{node} reads {source} before it is defined")
            if node.op != "placeholder":
                _require(node in joint.origins, node, "has no origin")
                defined.add(node)
        for node in returned:
            _require(node in defined, node, "is returned before it is defined")
    for node in (*_given(joint), *joint.outputs, *joint.gradients.values()):
        _require(node in joint.values, node, "is no tensor")


def _storages(joint: JointGraph) -> None:
    made = set(_given(joint))
    for node in dict.fromkeys((*_given(joint), *joint.forward, *joint.backward)):
        made.update(joint.computations[node].results if node in joint.computations else ())
        if (value := joint.values.get(node)) is None:
            continue
        if operators.is_view(_call_of(node).target):  # type: ignore[arg-type]
            base = joint.values.get(_call_of(node).all_input_nodes[0])
            _require(base and base.root is value.root, node, "is a view without its base's root")
        else:
            _require(value.root is node, node, "is no view, but has another node for its root")
        root = joint.values[value.root]
        _require(value.root in made, node, "has a root that nothing allocates")
        _require(value.nbytes == root.nbytes, node, "and its root differ on the storage's size")
        fits = value.spec.extent * value.spec.dtype.itemsize <= value.nbytes
        # FSDP owns the memory of the weights that it gathers, so they have none here. Nor has what
        # the tape sees on a device that the budget does not cover.
        op = _call_of(value.root).target
        is_lent = not value.nbytes and (operators.is_shared(op) or type(op) is operators.Observed)
        _require(fits or is_lent, node, "reaches past the end of its storage")


def _computations(joint: JointGraph) -> None:
    for node in (*joint.forward, *joint.backward):
        if (computation := joint.computations.get(node)) is None:
            continue
        written = leaves(operators.written(node.target, node.args, node.kwargs), fx.Node)  # type: ignore[arg-type]
        roots = {joint.values[target].root for target in written}
        _require(roots == set(computation.writes), node, "does not list the roots that it writes")
        # A graph at other sizes keeps the outcomes of the traced ones, so shapes may differ.
        kinds = [_kind(result.spec) for result in leaves(computation.outcome.returns, Result)]
        for result in computation.results:
            value = joint.values.get(result)
            if value is None or value.root is not result or _call_of(result) is not node:
                raise GraphError(f"{node} lists {result}, which is not its result")
            _require(_kind(value.spec) in kinds, result, "is of a kind that its call never gave")


def _gradients(joint: JointGraph) -> None:
    seeded = {index for index, layout in enumerate(joint.seeds.layouts) if layout is not None}
    _require(seeded == joint.tangents.keys(), "the tangents", "are not those of the seeds")
    for index, node in joint.tangents.items():
        given, output = joint.values[node].spec, joint.values[joint.outputs[index]].spec
        agrees = (given.shape, given.dtype) == (output.shape, output.dtype)
        _require(agrees, node, "is not shaped and typed as its output")
    # Across ranks, a shard's gradient can be whole or cut another way, as in plain PyTorch.
    is_local = not any(operators.is_shared(node.target) for node in joint.computations)
    for slot, node in joint.gradients.items():
        _require(slot in range(len(joint.slot_inputs)), node, "is the gradient of no input")
        source = joint.inputs[joint.slot_inputs[slot]]
        # The types may differ, as a tensor can ask for any `grad_dtype`.
        given, wanted = joint.values[node].spec, joint.values[source].spec
        agrees = given.shape == wanted.shape if is_local else len(given.shape) == len(wanted.shape)
        agrees = agrees and given.device.type == wanted.device.type
        _require(agrees, node, f"is not shaped and placed as {source}, whose gradient it is")


def _specs(joint: JointGraph) -> None:
    for node in (*joint.forward, *joint.backward):
        call = _call_of(node)
        if node not in joint.values or (expected := _infer(joint, call)) is None:
            continue
        expected = expected if node is call else expected[node.args[1]]
        spec = joint.values[node].spec
        agrees = (spec.shape, spec.dtype) == (expected.shape, expected.dtype)
        if joint.values[node].root is not node and spec.numel:
            agrees = agrees and spec.same_layout(expected) and spec.offset == expected.offset
        if not agrees:
            raise GraphError(f"{node} is {spec}, but {call.target} gives {expected}")


def _infer(joint: JointGraph, call: fx.Node) -> Any:
    """The specs that the operator gives for its arguments', where that can be told without data."""
    op = call.target
    if not isinstance(op, OpOverload) or not all(n in joint.values for n in call.all_input_nodes):
        return None
    is_view, is_pointwise = operators.is_view(op), operators.has_tag(op, torch.Tag.pointwise)
    if not (is_view or is_pointwise or operators.name(op) in _WITH_EXACT_META_KERNELS):
        return None
    specs = [joint.values[source].spec for source in call.all_input_nodes]
    places = fx.map_arg((call.args, call.kwargs), lambda n: f"%{call.all_input_nodes.index(n)}")
    key = f"{op}{specs}{places}{torch.get_default_dtype()}"
    if key not in _inferred:
        try:
            if is_view:
                _inferred[key] = view_specs(op, specs[0], call.args[1:], dict(call.kwargs))
            else:
                _inferred[key] = _on_meta(joint, op, call)
        except NotImplementedError:
            _inferred[key] = None
        except (RuntimeError, IndexError) as error:
            raise GraphError(f"{call} has arguments that {op} refuses: {error}") from None
    return _inferred[key]


def _on_meta(joint: JointGraph, op: OpOverload, call: fx.Node) -> Spec | list[Spec]:
    def empty(source: fx.Node) -> torch.Tensor:
        spec = joint.values[source].spec
        return torch.empty(spec.shape, dtype=spec.dtype, device="meta")

    with compat.real_tensors():
        args, kwargs = fx.map_arg((call.args, call.kwargs), empty)
        found = op(*args, **kwargs)
        return Spec.of(found) if isinstance(found, torch.Tensor) else list(map(Spec.of, found))


def _given(joint: JointGraph) -> tuple[fx.Node, ...]:
    return (*joint.inputs, *joint.tangents.values())


def _call_of(node: fx.Node) -> fx.Node:
    """The node itself, or the one that has it among several results."""
    while node.target is operator.getitem:
        node = node.all_input_nodes[0]
    return node


def _kind(spec: Spec) -> object:
    return len(spec.shape), spec.dtype

"""The checker passes a traced graph, and names the fault in each kind of broken one."""

import copy
import dataclasses

import graph_checks
import pytest
import torch
from torch import nn

import autoremat
from autoremat.ir.check import GraphError, check


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(3, 5)

    def forward(self, x):
        left, right = self.first(x).relu_().chunk(2, 1)
        return self.second(left.sin() * right)


@pytest.fixture(scope="module")
def joint():
    """Taken from the hook, which shows that the hook sees a capture."""
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph_checks, "check", seen.append)
        autoremat.plan(Small(), "1GiB", (torch.randn(8, 4),), exact=True, hardware="a100")
    return seen[0]


def named(joint, name):
    return next(node for node in (*joint.forward, *joint.backward) if node.name == name)


def without(nodes, name):
    return tuple(node for node in nodes if node.name != name)


def value(joint, name, **changes):
    node = named(joint, name)
    return {"values": {**joint.values, node: dataclasses.replace(joint.values[node], **changes)}}


def spec(joint, name, **changes):
    return value(joint, name, spec=joint.values[named(joint, name)].spec._replace(**changes))


def computation(joint, name, **changes):
    changed = dataclasses.replace(joint.computations[named(joint, name)], **changes)
    return {"computations": {**joint.computations, named(joint, name): changed}}


def reading(joint, name, source):
    """Nodes are shared, so the test puts the arguments back."""
    node = named(joint, name)
    node.args = (source, *node.args[1:])
    return {}


FAULTS = {
    "reads sin before it is defined": lambda j: {"forward": without(j.forward, "sin")},
    "mul reads sin before": lambda j: {"forward": (*without(j.forward, "sin"), named(j, "sin"))},
    "sin reads tangent_0 before": lambda j: reading(j, "sin", j.tangents[0]),
    "sin runs twice": lambda j: {"backward": (*j.backward, named(j, "sin"))},
    "is returned before": lambda j: {"outputs": (j.gradients[0],)},
    "split is no tensor": lambda j: {"outputs": (named(j, "split"),)},
    "has no origin": lambda j: {"origins": {}},
    "t is a view without its base's root": lambda j: value(j, "t", root=named(j, "t")),
    "getitem is a view without": lambda j: value(j, "getitem", root=j.inputs[0]),
    "sin is no view": lambda j: value(j, "sin", root=named(j, "addmm")),
    "sin has a root that nothing allocates": lambda j: computation(j, "sin", results=()),
    "t and its root differ": lambda j: value(j, "t", nbytes=1000),
    "sin reaches past the end": lambda j: value(j, "sin", nbytes=4),
    "relu_ does not list the roots": lambda j: computation(j, "relu_", writes=()),
    "relu_ lists sin": lambda j: computation(j, "relu_", results=(named(j, "sin"),)),
    "sin is of a kind": lambda j: spec(j, "sin", dtype=torch.float16),
    r"sin is Spec\(shape=\(8, 2\).*gives": lambda j: spec(j, "sin", shape=(8, 2)),
    "getitem_1 is Spec.*offset=0.*gives.*offset=3": lambda j: spec(j, "getitem_1", offset=0),
    "t is Spec.*gives": lambda j: spec(j, "t", stride=(6, 1)),
    "addmm_1 has arguments that .* refuses": lambda j: reading(j, "addmm_1", named(j, "sin")),
    "not those of the seeds": lambda j: {"seeds": dataclasses.replace(j.seeds, layouts=(None,))},
    "tangent_0 is not shaped": lambda j: spec(j, "tangent_0", shape=(8, 4)),
    "gradient of no input": lambda j: {"gradients": {9: j.gradients[0]}},
    "whose gradient it is": lambda j: {"gradients": {0: j.gradients[1], 1: j.gradients[0]}},
}


def test_a_traced_graph_passes(joint):
    assert joint.backward and len(joint.gradients) == 4
    check(joint)


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_graph_is_named(joint, message):
    arguments = {node: node.args for node in joint.forward}
    broken = copy.copy(joint)
    vars(broken).update(FAULTS[message](joint))
    try:
        with pytest.raises(GraphError, match=message):
            check(broken)
    finally:
        for node, args in arguments.items():
            node.args = args


def test_a_fault_fails_the_test_even_if_the_product_catches_it(joint):
    with pytest.raises(AssertionError, match="a pass made a broken graph"):  # noqa: SIM117
        with graph_checks.no_fault_unseen(), pytest.raises(GraphError):
            dataclasses.replace(joint, origins={})

"""A seeded slice of PyTorch's own samples. `benchmarks/operators.py` runs them all."""

import random

import operators
import pytest

pytest.importorskip("expecttest")


def test_the_graph_and_the_tape_match_plain_pytorch_within_the_budget():
    names = [*random.Random(0).sample(sorted(operators.entries()), 16), "resize_"]
    checked = {case: f for name in names for case, f in operators.check(name, 1, 0).items() if f}
    assert not {case: operators.faults(f) for case, f in checked.items() if operators.faults(f)}
    for way in ("graph", "tape"):
        assert sum("recomputed" in found[way] for found in checked.values()) >= 5

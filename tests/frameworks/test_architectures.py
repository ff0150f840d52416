"""A quick part of the sweep in benchmarks/sweep.py."""

import pytest
import sweep
from architectures import ARCHITECTURES

from helpers import QUICK


@pytest.mark.parametrize("name", ["transformers/qwen2", "timm/vit", "torch/conv_batchnorm"])
def test_right_and_within_sixty_percent(name):
    pytest.importorskip(ARCHITECTURES[name].library)
    row = sweep.examine(ARCHITECTURES[name], QUICK, quick=True)
    assert row.is_right, str(row)
    assert row.default is not None


def test_the_sweep_notices_a_wrong_gradient():
    model, draw = ARCHITECTURES["torch/conv_batchnorm"].build()
    batch = draw(0)
    right = sweep.results(model, batch, 0)
    assert sweep.difference(right, right) == 0
    for wrong in (None, right["gradient 10.weight"] * 1.01):
        assert sweep.difference(right | {"gradient 10.weight": wrong}, right) > sweep.ROUNDING

"""benchmarks/sizing.py, with one layer."""

import pytest
import sizing

pytestmark = pytest.mark.mock_gpu


def test_the_predicted_peak_is_just_above_the_allocators(tmp_path):
    shape = sizing.SHAPES["llama"]
    shape = shape | {"config": shape["config"] | {"num_hidden_layers": 1}}
    predicted = sizing.predicted(shape, tmp_path / "config.json", ["min"])
    sizing.start_libraries()
    counted = sizing.counted(shape, ["min"])
    for figure in ("plain", "min"):
        assert counted[figure] <= predicted[figure] <= 1.03 * counted[figure]
    assert predicted["held"] == pytest.approx(counted["held"], rel=0.005)

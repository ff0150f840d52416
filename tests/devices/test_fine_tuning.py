"""benchmarks/fine_tuning.py, with few layers."""

import fine_tuning
import pytest

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("error::autoremat.kernels.dispatch.KernelWarning"),
]
TINY = ["--tiny", "--time-limit", "1", "--batches", "6", "--longest", "4096"]


def test_lora_on_padded_batches_fits_a_small_card():
    run = fine_tuning.fine_tune(0.75, fine_tuning.arguments(TINY))
    assert run.passed and not run.untraced, run
    assert {"rms_norm", "gated", "rotary"} & set(run.variants), run


@pytest.mark.parametrize("name", fine_tuning.HALVED)
def test_half_the_peak(name):
    run = fine_tuning.halve(name, fine_tuning.arguments(TINY))
    assert run.passed and not run.untraced, run

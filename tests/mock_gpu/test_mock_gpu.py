"""The mock is right about what the other tests rely on it for."""

import json
import os
import subprocess
import sys

import pytest
import torch

import autoremat
from autoremat.kernels import ops

from mock_gpu import build, kit


@pytest.mark.mock_gpu(MOCK_MIB=100, MOCK_GPUS=2, MOCK_MAJOR=8)
@pytest.mark.parametrize(
    "expandable",
    [
        False,
        pytest.param(
            True, marks=pytest.mark.mock_gpu(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
        ),
    ],
)
def test_each_device_runs_out_of_its_own_memory(expandable):
    held = [torch.empty(60 * kit.MIB, dtype=torch.uint8, device=f"cuda:{i}") for i in (0, 1)]
    assert torch.cuda.get_device_capability() == (8, 0)
    assert torch.cuda.mem_get_info(1) == (40 * kit.MIB, 100 * kit.MIB)
    assert {part["is_expandable"] for part in torch.cuda.memory_snapshot()} == {expandable}
    with pytest.raises(torch.OutOfMemoryError):
        held[0].clone()


@pytest.mark.mock_gpu
def test_counters_and_the_peak():
    x = torch.zeros(kit.MIB, device="cuda")
    assert kit.count("launches", lambda: x.sin().cos()) == 2
    assert kit.count("syncs", x.sum().item) == 1
    assert kit.peak(lambda: (x.sin().sum(), torch.cuda.reset_peak_memory_stats())) // 1 == 4
    assert x.all()
    with kit.masks_have_padding():
        assert not x.all()


@pytest.mark.mock_gpu
def test_the_host_reads_the_count_that_is_set():
    x = torch.zeros(100, 3, dtype=torch.int64, device="cuda")
    mask = x[:, 0] > 0
    assert len(mask.nonzero()) == x.sum().item() == 0
    kit.counter("count").value = 70
    try:
        assert mask.nonzero().shape == (70, 1) and x[mask].shape == (70, 3)
        assert x.sum().item() == x.sum().int().item() == 70
        assert x[0].tolist() == [0, 0, 0] and mask.all()
    finally:
        kit.counter("count").value = 0


@pytest.mark.mock_gpu
def test_costs_are_the_data_sheets_and_triton_kernels_run(tmp_path):
    model = kit.Net([torch.nn.Linear(8192, 8192, False, "cuda", torch.bfloat16)])
    x = torch.zeros(8192, 8192, device="cuda", dtype=torch.bfloat16)
    autoremat.plan(model, "100%", (x,), time_limit=1).save_graph(tmp_path / "graph.json")
    graph = json.loads((tmp_path / "graph.json").read_text())
    seconds = max(op["cost"] for op in graph["ops"] if op["name"] == "mm")
    assert 400e12 < 2 * 8192**3 / seconds < 1000e12
    assert kit.count("launches", lambda: ops.gated(x, x, "silu")) == 1


INNER = """
import os, pytest
pytestmark = pytest.mark.mock_gpu
def test_fails():
    assert 1 + 1 == 3
def test_crashes():
    os.abort()
def test_skips():
    pytest.skip("for a reason")
def test_passes(tmp_path):
    assert tmp_path.exists()
"""


@pytest.mark.skipif(bool(build.unavailable()), reason=str(build.unavailable()))
def test_failures_and_crashes_come_back_from_the_tests_process(tmp_path):
    (tmp_path / "test_inner.py").write_text(INNER)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-ra", "-p", "mock_gpu.plugin"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(build.HERE.parent), "LD_PRELOAD": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    for expected in ("2 failed, 1 passed, 1 skipped", "(1 + 1) == 3", "status -6", "for a reason"):
        assert expected in done.stdout, done.stdout + done.stderr

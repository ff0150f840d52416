import json
import time

import pytest

pytest.importorskip("transformers")

import gpu_check

from autoremat.kernels import ops


def rows_of(log):
    return {row["check"]: row for row in map(json.loads, log.read_text().splitlines())}


def test_the_toy_run_passes_every_part(tmp_path, capsys):
    log = tmp_path / "rows.jsonl"
    assert gpu_check.main(["--device", "cpu", "--log", str(log)]) == 0, capsys.readouterr()
    rows = rows_of(log)
    assert {row["part"] for row in rows.values()} == {"kernels", "training", "race"}
    assert rows["generator replay, gpt2"]["dropouts rerun"] > 0
    assert rows["fused, gpt2"]["allocated MiB"] < rows["fused, gpt2"]["eager allocated MiB"]
    assert rows["checkpoint 100%"]["our peak"] <= rows["checkpoint 100%"]["their peak"]


def test_a_wrong_or_broken_operator_fails_its_rows_alone(tmp_path, monkeypatch):
    rotary, log = ops.rotary, tmp_path / "rows.jsonl"
    monkeypatch.setattr(ops, "rotary", lambda x, cos, sin, inverse: rotary(x, cos, sin, False))
    monkeypatch.setattr(ops, "layer_norm", None)
    assert gpu_check.main(["--device", "cpu", "--only", "kernels", "--log", str(log)]) == 1
    for name, row in rows_of(log).items():
        assert (row["status"] == "FAILED") == name.startswith(("rotary", "layer_norm"))


def test_checks_stop_at_the_time_limit(capsys):
    assert gpu_check.attempt(lambda: time.sleep(60), time.monotonic() + 0.01) == ("no time", {})
    assert gpu_check.main(["--device", "cpu", "--minutes", "0"]) == 2
    assert "0 ok, 0 FAILED" in capsys.readouterr().out

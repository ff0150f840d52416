import json
import os
import subprocess
import sys
import time

import pytest

pytest.importorskip("transformers")

import gpu_check

from autoremat.kernels import ops

from mock_gpu import build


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


@pytest.mark.skipif(bool(build.unavailable()), reason=str(build.unavailable()))
def test_it_runs_to_its_end_on_the_mock_and_vouches_for_no_value(tmp_path):
    """The parts that are left out take minutes. tests/devices and the toy run have their like."""
    log, parts = tmp_path / "rows.jsonl", gpu_check.PARTS.keys() - {"lengths", "budgets", "race"}
    options = "--log", log, "--minutes", "60", "--only", *sorted(parts)
    done = subprocess.run(
        [sys.executable, build.HERE, gpu_check.__file__, *options],
        env=os.environ | {"MOCK_GPUS": "2"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.stdout.startswith("Can I trust this card? Not known."), done.stdout
    assert done.returncode == 0
    rows = rows_of(log).values()
    assert {row["part"] for row in rows} == parts
    for row in rows:
        assert row["status"] == ("unchecked" if "values" in row else "ok"), row


@pytest.mark.parametrize(
    ("status", "answer"),
    [("ok", "Yes."), ("skipped", "Yes."), ("no time", "Not known in full."), ("FAILED", "No.")],
)
def test_the_answer_on_a_card(status, answer):
    rows = [{"part": part, "check": "passes", "status": "ok"} for part in gpu_check.PARTS]
    assert gpu_check.verdict(rows[1:], on_a_card=True).startswith("Not known in full.")
    rows.append({"part": "budgets", "check": "odd one", "status": status})
    said = gpu_check.verdict(rows, on_a_card=True)
    assert said.startswith(answer) and ("odd one" in said) == (status != "ok")


def test_wrong_values_fail_a_row_that_is_within_its_budget():
    assert gpu_check.judged({"ok": True, "values": {"right": False}})[0] == "FAILED"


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

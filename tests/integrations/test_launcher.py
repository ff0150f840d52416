"""`autoremat run`, as a command. Few of these processes import torch, which takes seconds."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import training_scripts as scripts
from click.testing import CliRunner

import autoremat
from autoremat.cli import main

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "autoremat", "run"]
UNSEEN = "no training step was seen"


def environment(*folders):
    paths = [*folders, ROOT, ROOT / "benchmarks", os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def launched(folder, text, *arguments, command=RUN, path=()):
    (folder / "script.py").write_text(text)
    command = [*command, *(arguments or ["script.py"])]
    return subprocess.run(
        command, cwd=folder, env=environment(*path), capture_output=True, text=True
    )


def test_unedited_scripts_fit_from_their_first_step(tmp_path):
    pytest.importorskip("lightning"), pytest.importorskip("transformers")
    kinds = "trainer", "lightning", "loop"
    options = "--budget", "3MiB", "--exact", "--time-limit", "1", "--report", "loop"
    done = launched(tmp_path, "", *options, "-m", "training_scripts", ".", *kinds)
    assert done.returncode == 0 and UNSEEN not in done.stderr, done.stderr
    assert "autoremat: 3 steps with a budget of 3" in done.stderr
    for kind in kinds:
        ours = json.loads((tmp_path / f"{kind}.0.json").read_text())
        plain, _ = scripts.run(kind, tmp_path / "plain")
        assert ours["losses"] == pytest.approx(plain.losses, rel=1e-5)  # Threads may differ.
        assert max(ours["peaks"]) <= 3 * 2**20 <= 0.3 * max(plain.peaks)
        assert autoremat.load_plan(tmp_path / kind / "autoremat_report.json").overhead > 0


def test_a_step_in_a_process_that_the_script_starts(tmp_path):
    (tmp_path / "child.py").write_text(
        "from torch import nn, randn\n"
        "nn.Sequential(nn.Linear(4, 4), nn.Tanh())(randn(4)).sum().backward()\n"
    )
    text = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    done = launched(tmp_path, text)
    assert done.returncode == 0 and UNSEEN not in done.stderr, done.stderr
    assert "autoremat: 1 step with" in done.stderr


def test_the_script_sees_what_it_would_without_the_launcher(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("print('customized')")
    text = "import sys; print(__name__, sys.argv, sys.path, 'torch' in sys.modules); sys.exit(7)"
    ours, plain = (
        launched(tmp_path, text, "script.py", "--budget", "-h", "--", command=command, path=[site])
        for command in (RUN, [sys.executable])
    )
    assert (ours.returncode, ours.stdout.splitlines()[-2:]) == (7, plain.stdout.splitlines())
    assert ours.stderr.count(UNSEEN) == 1


def test_an_exception_keeps_its_traceback(tmp_path):
    text = "def train():\n    raise KeyError('mine')\ntrain()"
    ours, plain = (launched(tmp_path, text, command=each) for each in (RUN, [sys.executable]))
    assert ours.returncode == 1 and ours.stderr.startswith(plain.stderr) and "mine" in plain.stderr


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
@pytest.mark.parametrize(
    ("handler", "status"), [("lambda *_: exit(5)", 5), ("signal.SIG_DFL", -15)]
)
def test_a_signal_reaches_the_script(handler, status, tmp_path):
    text = f"import signal, time; signal.signal(15, {handler}); print(flush=True); time.sleep(60)"
    (tmp_path / "script.py").write_text(text)
    command = [*RUN, tmp_path / "script.py"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "6", __file__], "has no unit"),
        (["--total", "40%", __file__], "takes bytes"),
        (["--budget", "auto", "--total", "6GiB", __file__], "not both"),
        (["--exact", "--compile", __file__], "exclude each other"),
        (["--time-limit", "0", __file__], "not in the range"),
        (["--offload", "40%", __file__], "a size with its unit"),
        (["absent.py"], "no Python script 'absent.py'"),
    ],
)
def test_bad_input(arguments, message, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("It was launched."))
    done = CliRunner().invoke(main, ["run", *arguments])
    assert done.exit_code == 2 and message in done.output


def test_park_takes_the_place_of_a_scripts_own_move(tmp_path):
    text = (
        "import torch; from torch import nn\n"
        "model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))\n"
        "model[1:].requires_grad_(False)\n"
        "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
        "model.to(device, memory_format=torch.channels_last).to(device, torch.float64)\n"
        "print(repr(model[1].weight))\n"
        "model(torch.ones(512).to(model[0].weight)).sum().backward()\n"
    )
    done = launched(tmp_path, text, "--park", "--budget", "8MiB", "script.py")
    assert done.returncode == 0 and "Parked" in done.stdout and "float64" in done.stdout
    assert "autoremat: 1 step with a budget of 8" in done.stderr

import json
import subprocess
import sys

import pytest
import report_kit as kit
from click.testing import CliRunner

import autoremat
from autoremat.cli import main

V1 = kit.FIXTURES / "plan-v1.json"
LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
FUNCTIONS = """
import torch
from torch import nn

def sized(batch):
    print("building")
    layers = [m for _ in range(4) for m in (nn.Linear(32, 32), nn.GELU())]
    return nn.Sequential(*layers), (torch.randn(batch, 32),)

def fixed():
    return sized(64)

def alone():
    return nn.Linear(2, 2)

def broken():
    raise KeyError("width")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1))
    (tmp_path / "nets.py").write_text(FUNCTIONS)
    yield tmp_path
    sys.modules.pop("nets", None)


def run(line, *more):
    return CliRunner().invoke(main, [*line.split(), *map(str, more)], catch_exceptions=False)


def answer(line):
    result = run(f"{line} --time-limit 0.3 --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_help_and_show_do_not_import_torch():
    script = (
        "import sys\nfrom autoremat.cli import main\n"
        "for line in (['--help'], ['plan', '--help']): main(line, standalone_mode=False)\n"
        "assert not {'torch', 'ortools', 'rich'} & set(sys.modules)\n"
        f"main(['show', {str(V1)!r}], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=V1.parents[3], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"max-batch" in done.stdout and b"predicted peak" in done.stdout


def test_a_folder_is_planned_saved_and_shown(folder):
    (folder / "config.json").write_text(json.dumps(LLAMA, indent=1), "utf-8-sig", newline="\r\n")
    plan = answer("plan . --budget 60% --batch 4 --seq 128 --hardware A100 --html plan.html")
    assert (plan["device"], plan["estimated"], plan["model"]) == ("a100", True, "LlamaForCausalLM")
    assert plan["predicted_peak"] <= plan["budget"] == int(0.6 * plan["unplanned_peak"])
    assert [4, 128, 64] in [tensor["shape"] for tensor in plan["tensors"]]
    assert "Memory over the step" in (folder / "plan.html").read_text()
    (folder / "plan.json").write_text(json.dumps(plan))
    assert "batch 4, 128 tokens, float32" in run("show plan.json").stdout


def test_a_hub_name_fetches_only_its_configuration(folder, monkeypatch):
    fetched = []

    def download(*request):
        fetched.append(request)
        return folder / "config.json"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert answer("plan maker/tiny --budget 1GiB --seq 8")["device"] == "h100"
    assert fetched == [("maker/tiny", "config.json")]


def test_lora_counts_state_for_the_adapters_alone():
    pytest.importorskip("peft")
    plan = answer("plan config.json --budget 1GiB --total --seq 32 --lora 4 --dtype bfloat16")
    adapters = 2 * 4 * (4 * (64 + 64) + 3 * (64 + 128))
    assert plan["memory"]["optimizer_state"] == pytest.approx(2 * 4 * adapters, rel=0.01)
    assert plan["budget"] == 2**30 - plan["memory"]["weights"] - plan["memory"]["optimizer_state"]


@pytest.mark.parametrize(
    ("config", "model"),
    [
        ({"model_type": "bert"}, "BertForMaskedLM"),
        ({"model_type": "vit", "image_size": 32}, "ViTForImageClassification"),
        (
            {"model_type": "t5", "num_layers": 1, "decoder_start_token_id": 0},
            "T5ForConditionalGeneration",
        ),
        (
            {"model_type": "roberta", "architectures": ["RobertaForSequenceClassification"]},
            "RobertaForSequenceClassification",
        ),
    ],
)
def test_other_kinds_of_model(folder, config, model):
    (folder / "config.json").write_text(json.dumps(TINY | config))
    assert answer("plan config.json --budget 100GiB --batch 2")["model"] == model


def test_a_function_is_planned_for_this_machine():
    plan = answer("plan nets:sized --budget 90% --batch 256")
    assert (plan["device"], plan["estimated"]) == ("cpu", False)
    assert plan["tensors"][0]["shape"] == [256, 32]


def test_the_frontier_falls():
    points = answer("frontier nets.py:fixed --hardware l4 --points 3")["points"]
    assert len(points) == 3 and points[0]["overhead"] > points[-1]["overhead"]
    assert "added time" in run("frontier nets.py:fixed --hardware l4 --points 2").stdout


def test_the_largest_batch_fits_and_the_next_does_not():
    options = "nets:sized --budget 100KiB --hardware l4 --time-limit 0.3"
    size = int(run(f"max-batch {options}").stdout)
    assert run(f"plan {options} --batch {size}").exit_code == 0
    assert "The least that works is" in run(f"plan {options} --batch {size + 1}").stderr


def test_show_gives_each_view():
    report = autoremat.load_plan(V1)
    assert run("show", V1).stdout == f"{report}\n"
    assert run("show --json", V1).stdout == V1.read_text()
    assert run("show --explain head", V1).stdout == f"{report.explain('head')}\n"
    assert run("show", V1, "--diff", V1).stdout == f"{report.diff(report)}\n"


def test_remote_code_is_never_run(folder):
    (folder / "remote.py").write_text("open('ran', 'w')")
    hooks = {"auto_map": {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}}
    (folder / "config.json").write_text(json.dumps(hooks | {"model_type": "home_made"}))
    assert "remote code, which is never run" in run("plan . --budget 1GiB").stderr
    (folder / "config.json").write_text(json.dumps(hooks | LLAMA))
    assert answer("plan . --budget 1GiB --seq 8")["model"] == "LlamaForCausalLM"
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan config.json --budget lots", "cannot be read. A budget is"),
        ("plan config.json --budget 8", 'Did you mean "8GiB"?'),
        ("plan config.json --budget 1GiB --hardware h101", "Did you mean 'h100'?"),
        ("plan config.json --budget 1GiB --html no/plan.html", "its folder does not exist"),
        ("plan config.json --budget 1GiB --html config.json", "would overwrite"),
        ("plan config.json --budget 1GiB --json --explain x", "Give one of them"),
        ("plan absent.json --budget 1GiB", "'absent.json' does not exist"),
        ("plan comma.json --budget 1GiB", "line 3 column"),
        ("plan weights.bin --budget 1GiB", "has 128.0 MiB. Give a model's config.json"),
        ("plan list.json --budget 1GiB", 'has no "model_type"'),
        ("plan heads.json --budget 1GiB", "Cannot build a model from 'heads.json'"),
        ("plan nets:absent --budget 1GiB", "has no function named 'absent'"),
        ("plan absent:build --budget 1GiB", "No module named 'absent'"),
        ("plan nets:alone --budget 1GiB", "must return a model and its example inputs"),
        ("plan nets:broken --budget 1GiB", "nets:broken failed with KeyError: 'width'"),
        ("plan nets:fixed --budget 1GiB --seq 8", "--seq would have no effect"),
        ("max-batch config.json --budget 50%", "grows with the batch"),
        ("show config.json", "is not an autoremat plan"),
        ("show absent.json", "No such file"),
        ("show \x1b[2J.json", "\\x1b[2J.json"),
    ],
)
def test_an_error_is_one_message(folder, line, message):
    (folder / "comma.json").write_text('{\n"model_type": "llama"\n"vocab_size": 1}')
    with (folder / "weights.bin").open("wb") as file:
        file.truncate(128 << 20)
    (folder / "list.json").write_text("[]")
    (folder / "heads.json").write_text(json.dumps(LLAMA | {"hidden_size": "wide"}))
    result = run(line)
    assert result.exit_code != 0 and result.stdout == ""
    last = result.stderr.splitlines()[-1]
    assert last.startswith("Error: ") and message in last

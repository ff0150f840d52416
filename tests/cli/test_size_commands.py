import json
import sys

import pytest
import torch
from click.testing import CliRunner

from autoremat.api.capacity import Sizes
from autoremat.cli import main, optimizers, sizes, subjects
from autoremat.devices import HOST, of
from autoremat.planning import resident
from autoremat.values import hardware

LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "dtype": "bfloat16",
}
SHARES = sizes._SHARES
BLOCK = 2 * 256 * 256 + 2 * 256 * 128 + 3 * 256 * 512
WEIGHTS = BLOCK + 2 * 512 * 256
FUNCTIONS = """
import torch
from torch import nn

class Deep(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 256))
            for _ in range(depth)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.sum()

def deep(batch=1, seq=64):
    with torch.device("meta"):
        return Deep(13), (torch.empty(batch, seq, 256),)

def fixed():
    return deep()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sizes, "_SHARES", ())  # Their search takes most of a command's time.
    (tmp_path / "nets.py").write_text(FUNCTIONS)
    configure(LLAMA)


def configure(settings):
    with open("config.json", "w") as file:
        json.dump(settings, file)


def run(line):
    return CliRunner().invoke(main, f"{line} --time-limit 0.3".split(), catch_exceptions=False)


def answer(line):
    result = run(f"{line} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def loaded(lora=None, quantize=None):
    return subjects.load("config.json", None, 16, lora, None, quantize).model


def test_a_length_from_a_few_blocks_holds_for_the_whole_model():
    options = "nets.py:deep --budget 256MiB --exact"
    found = answer(f"max-seq {options}")
    assert (found["format"], found["traced_blocks"]) == ("autoremat-max-seq", [3, 13])
    assert found["line"] == 'autoremat.optimize(model, "256MiB", exact=True)'
    assert 0 < found["plain"] < found["checkpointing"] < found["seq"]
    assert answer(f"plan {options} --seq {found['seq']}")["predicted_peak"] <= 2**28
    assert "The least that works" in run(f"plan {options} --seq {found['seq'] * 21 // 20}").stderr
    roomy = "plan nets.py:deep --budget 1TiB --exact --seq"
    plain = answer(f"{roomy} {found['plain']}")["unplanned_peak"]
    assert 0.99 * 2**28 < plain <= 2**28


def test_offload_is_planned_and_puts_off_the_steep_part():
    options = "nets.py:deep --seq 4096 --budget 256MiB --exact"
    without, found = (answer(f"max-batch {options} {more}") for more in ("", "--offload 8GiB"))
    assert without["steep_from"] < without["batch"] <= found["batch"]
    assert found["steep_from"] is None and 'offload="8GiB"' in found["line"]
    plan = answer(f"plan {options} --offload 8GiB --batch {found['batch']}")
    assert plan["predicted_peak"] <= 2**28
    assert "offload" in json.dumps(plan["tensors"])


def test_the_answer_alone_goes_to_standard_output():
    result = run(
        "max-batch nets.py:deep --seq 4096 --budget auto --gpu-memory 1GiB --hardware t4 --exact"
    )
    assert int(result.stdout) > 1
    for part in ("t4 (1.00 GiB)", "plain PyTorch", "full checkpointing", "optimizer=optimizer"):
        assert part in result.stderr


def test_the_answer_has_its_added_time_and_the_sizes_that_add_less(monkeypatch):
    monkeypatch.setattr(sizes, "_SHARES", SHARES)
    configure(LLAMA | {"vocab_size": 16384, "num_hidden_layers": 2})
    options = "config.json --budget 256MiB"
    result = run(f"max-seq {options} --json")
    found, within = json.loads(result.stdout), json.loads(result.stdout)["within"]
    assert "Sizing the largest size" in result.stderr
    assert found["plain"] <= found["checkpointing"] < found["chunked"] < found["seq"]
    assert found["plain"] < within["10%"] <= within["25%"] <= found["seq"]
    assert (found["overhead"] > 0.25) == (within["25%"] < found["seq"])
    assert 0.95 * 2**28 < found["predicted_peak"] <= 2**28
    assert answer(f"plan {options} --seq {within['10%']}")["overhead"] <= 0.12


def test_learned_positions_end_the_search():
    configure({"model_type": "gpt2", "n_layer": 1, "n_embd": 48, "n_positions": 96})
    found = answer("max-seq config.json --budget auto --exact")
    assert found["seq"] == found["plain"] == 96 and "can take no more" in found["notes"][-1]


def test_a_loop_over_tokens_is_not_unrolled_at_the_full_length(monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    def in_chunks(self, x):
        assert x.shape[1] < 1024
        return torch.cat([self.down_proj(self.up_proj(part)) for part in x.split(256, 1)], 1)

    monkeypatch.setattr(LlamaMLP, "forward", in_chunks)
    found = answer("max-seq config.json --budget 32MiB --exact")
    assert found["seq"] > 2048
    assert "pieces of 256" in found["notes"][1]


def test_a_mesh_shards_what_is_held():
    pytest.importorskip("bitsandbytes")
    plan = answer("plan . --budget auto --seq 16 --exact --mesh dp=4 --optimizer adamw8bit")
    assert plan["memory"]["optimizer_state"] == pytest.approx(2.04 * WEIGHTS / 4, rel=0.1)


def test_auto_leaves_room_for_the_context():
    plan = answer("plan nets.py:fixed --budget auto --hardware rtx5090 --exact --autocast")
    assert 30 * 2**30 < plan["budget"] / 0.9 < 31.25 * 2**30
    assert "bfloat16" in {tensor["dtype"] for tensor in plan["tensors"]}


@pytest.mark.parametrize(("kind", "bits"), [("nf4", 4 + 8 / 64), ("int8", 8 + 32 / 256)])
def test_quantized_weights_are_counted_with_their_scales(kind, bits):
    pytest.importorskip("bitsandbytes")
    plain, packed = (resident.total_bytes(loaded(4, each), None, of(HOST)) for each in (None, kind))
    assert plain - packed == pytest.approx(BLOCK * (16 - bits) / 8, rel=0.01)


def test_eight_bits_are_promised_only_what_checkpointing_fits():
    pytest.importorskip("bitsandbytes")
    found = answer("max-batch config.json --budget 8MiB --seq 64 --lora 4 --quantize int8")
    assert found["batch"] == (found["checkpointing"] or found["plain"]) > 0
    assert "gradient_checkpointing_enable" in found["line"] and "8-bit" in found["notes"][-1]


@pytest.mark.parametrize(
    ("name", "nbytes"),
    [
        ("adamw", 4 * WEIGHTS),
        ("adamw8bit", 2.04 * WEIGHTS),
        ("muon", 4 * WEIGHTS - 2 * BLOCK),
        ("adafactor", 2 * (2 * 512 + 2 * 384 + 5 * 768 + 3 * 256)),
    ],
)
def test_each_optimizer_has_its_own_state(name, nbytes):
    pytest.importorskip("bitsandbytes")
    model, host = loaded(), of(HOST)
    held = [resident.total_bytes(model, each, host) for each in (optimizers.of(model, name), None)]
    assert held[0] - held[1] == pytest.approx(nbytes, rel=0.03)


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
EXPERTS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {
            "model_type": "smolvlm",
            "pad_token_id": 0,
            "text_config": LLAMA,
            "vision_config": VISION | {"num_attention_heads": 2},
        },
        LLAMA | EXPERTS | {"quantization_config": {"quant_method": "mxfp4"}},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_vision_language_and_expert_models_are_planned(settings):
    configure(settings)
    plan = answer("plan config.json --budget 1GiB --seq 32 --exact")
    assert "32 tokens, bfloat16" in " ".join(plan["notes"])


@pytest.mark.parametrize(
    ("kind", "vision", "tokens"),
    [
        ("llava", VISION | {"num_attention_heads": 2, "image_size": 56, "patch_size": 14}, 16),
        (
            "qwen2_5_vl",
            {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 256},
            256,
        ),
    ],
)
def test_images_are_sized_with_the_towers_activations(kind, vision, tokens):
    rope = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}}
    text = LLAMA if kind == "llava" else LLAMA | rope | {"model_type": "qwen2_5_vl_text"}
    key = "image_token_index" if kind == "llava" else "image_token_id"
    configure({"model_type": kind, "text_config": text, "vision_config": vision, key: 7})
    options = "plan config.json --budget 4GiB --seq 1024 --exact --images"
    one, three = answer(f"{options} 1"), answer(f"{options} 3")
    assert f"and {tokens} tokens" in " ".join(three["notes"])
    assert three["unplanned_peak"] > one["unplanned_peak"]
    assert "has no room for the images" in run(f"{options} 100").stderr


@pytest.mark.filterwarnings("ignore:The inputs are text alone")
def test_a_nested_configuration_gives_its_dtype():
    text = {key: value for key, value in LLAMA.items() if key != "model_type"}
    configure({"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}})
    assert {weight.dtype for weight in loaded().parameters()} == {torch.bfloat16}


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    result = run("max-seq config.json --budget auto --lora 4 --quantize nf4")
    assert 'needs bitsandbytes: pip install "autoremat[sizing]"' in result.stderr


def test_sizes_keep_their_leading_digits_and_their_unit():
    grid = Sizes(bits=4, unit=256)
    assert [grid.below(size) for size in (0.5, 13, 255, 700, 100_000)] == [0, 13, 240, 512, 98_304]
    assert [grid.after(size) for size in (13, 240, 256, 98_304)] == [14, 256, 512, 106_496]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max-seq config.json --budget min", "grows with the length"),
        ("max-seq config.json --budget auto --hardware v100", ", ".join(hardware.KNOWN)),
        ("max-seq config.json --budget auto --optimizer lion", "'adamw8bit', 'adafactor', 'muon'"),
        ("max-seq config.json --budget auto --quantize nf4", "give --lora with --quantize"),
        ("max-seq config.json --budget auto --offload 50%", "--offload takes a size"),
        ("max-seq config.json --budget auto --gpu-memory 24", "--gpu-memory takes a size"),
        ("max-seq config.json --budget auto --mesh 8", "as in dp=8,tp=2"),
        ("max-seq config.json --budget auto --mesh ep=8", "one each of dp"),
        ("max-seq config.json --budget auto --mesh pp=2", "Leave pp out"),
        ("max-seq config.json --budget auto --images 1", "takes none with text"),
        ("max-seq config.json --budget auto --image-size 64", "without --images"),
        ("max-seq nets.py:fixed --budget auto", "has no length to vary"),
        ("max-batch nets.py:deep --budget 20MiB --total --exact", "even for a batch of one"),
    ],
)
def test_an_error_is_one_message(line, message):
    result = run(line)
    assert result.exit_code != 0 and result.stdout == ""
    last = result.stderr.splitlines()[-1]
    assert last.startswith("Error: ") and message in last


def test_park_is_suggested_and_says_what_it_needs():
    configure(LLAMA | {"num_hidden_layers": 3})
    options = "config.json --lora 1 --budget 3MiB --total --exact"
    assert "--park" in run(f"plan {options} --seq 64").stderr
    found = answer(f"plan {options} --seq 64 --park")
    assert found["parked"]["bytes"] == 2 * (WEIGHTS + 2 * BLOCK) and found["overhead"] > 0
    assert answer(f"plan {options} --seq 64 --park --quantize nf4")["parked"]["bytes"] < 2 << 20
    assert "--park" in run(f"max-seq {options}").stderr
    found = answer(f"max-seq {options} --park")
    assert found["seq"] > 64 and "autoremat.park(" in found["line"]
    assert "3.9 MiB of weights parked in host memory" in found["notes"][0]
    assert "there are none" in run("plan config.json --budget 1GiB --park").stderr

import pytest
from checkpoint_kit import Rank, command, convert, refusal


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Rank.trained(10, mixed=True).save("saved")


def test_inspect_lists_layout_layers_and_sizes():
    convert("saved", "split", "--pp", 2, "--vpp", 2, "--format", "ranks")
    # A block has 76 bf16 parameters and an 8-byte buffer; Adam adds two moments and a step.
    assert command("inspect", "split").output.splitlines() == [
        "checkpoint  'split'",
        "format      ranks",
        "layout      10 layers, pp=2, vpp=2, boundaries 0,2,4,7,10",
        "step        2",
        "optimizer   2 parameter groups",
        "scheduler   yes",
        "generators  'torch.cpu', 'data'",
        "tied        'head.weight' = 'embed.weight'",
        "",
        "rank  layers    weights   master  optimizer",
        "0     0-1, 4-6    856 B  1.6 KiB    3.3 KiB",
        "1     2-3, 7-9    872 B  1.6 KiB    3.3 KiB",
        "",
        "layer    weights   master  optimizer",
        "'embed'     56 B    112 B      228 B",
        "0-9      1.6 KiB  3.0 KiB    6.1 KiB",
        "'norm'      16 B     32 B       72 B",
        "'head'         -        -          -",
        "total    1.6 KiB  3.1 KiB    6.4 KiB",
    ]


def test_the_layer_method_carries_over():
    convert("saved", "a", "--pp", 2, "--method", "layer", "--blocks", "1:7")
    assert "boundaries 0,3,5,10" in command("convert", "a", "b", "--pp", 3).output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--pp", 4, "--vpp", 3], "12 chunks, more than the 10 layers"),
        ([], "Give the new layout with --pp"),
        (["--pp", 0], "--pp"),
        (["--pp", 2, "--format", "merged"], "no layout"),
        (["--pp", 2, "--method", "even"], "'even' is not uniform, layer or boundaries"),
        (["--pp", 2, "--method", "0,4,9"], "end at 10"),
        (["--pp", 2, "--method", "layer", "--blocks", "1-9"], "such as 1:11"),
        (["--pp", 2, "--from-pp", 2], "describes itself"),
    ],
)
def test_bad_options_get_one_message(tmp_path, options, message):
    assert message in refusal("convert", "saved", "out", *options)
    assert not (tmp_path / "out").exists()


def test_paths_are_shown_as_text():
    name = "a\x1b[31m\nb"
    outputs = [
        refusal("inspect", name),
        command("convert", "saved", name, "--pp", 2).output,
        command("inspect", name).output,
    ]
    assert all(repr(name) in output for output in outputs)

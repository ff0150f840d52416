import itertools
import subprocess
import sys

import pytest

from autoremat.distributed import PipelineLayout


def test_the_last_chunks_take_the_remainder_and_chunks_go_round_the_ranks():
    layout = PipelineLayout(layers=10, pp=2, vpp=2)
    assert layout.chunks(0) == [range(2), range(4, 7)]
    assert layout.chunks(1) == [range(2, 4), range(7, 10)]


def test_the_layer_method_splits_only_the_blocks():
    assert PipelineLayout(layers=12, pp=4, method="layer").boundaries == (0, 3, 5, 8, 12)
    long_tail = PipelineLayout(layers=12, pp=4, method="layer", blocks=range(1, 9))
    assert long_tail.boundaries == (0, 3, 5, 7, 12)


def test_layouts_are_equal_when_they_place_layers_alike():
    explicit = PipelineLayout(layers=10, pp=4, method=[0, 2, 4, 7, 10])
    assert {explicit} == {PipelineLayout(layers=10, pp=4)}
    assert explicit != PipelineLayout(layers=10, pp=2, vpp=2)
    assert explicit != PipelineLayout(layers=10, pp=4, method=[0, 1, 4, 7, 10])


def test_every_uniform_split_covers_each_layer_once_and_evenly():
    for layers, pp, vpp in itertools.product(range(15, 40), range(1, 6), range(1, 4)):
        layout = PipelineLayout(layers=layers, pp=pp, vpp=vpp)
        chunks = [layout.chunks(c % pp)[c // pp] for c in range(pp * vpp)]
        assert [layer for chunk in chunks for layer in chunk] == list(range(layers))
        assert max(map(len, chunks)) - min(map(len, chunks)) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 4, "vpp": 2}, "8 chunks, more than the 6 layers"),
        ({"pp": 5, "method": "layer"}, "5 chunks, more than the 4 blocks"),
        ({"pp": 0}, "pp must be an integer of 1 or more"),
        ({"pp": 2.0}, "pp must be an integer"),
        ({"pp": 2, "method": "balanced"}, "PipelineLayout.balanced"),
        ({"pp": 2, "method": [0, 6]}, "Give 3 rising integers"),
        ({"pp": 2, "method": [0, 0, 6]}, "Give 3 rising integers"),
        ({"pp": 2, "method": [0, 3, 5]}, "end at 6"),
        ({"pp": 2, "blocks": range(1, 5)}, 'method="layer" only'),
        ({"pp": 2, "method": "layer", "blocks": range(1, 9)}, "within 6 layers"),
    ],
)
def test_a_bad_layout_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        PipelineLayout(layers=6, **options)


@pytest.mark.parametrize("rank", [-1, 2])
def test_a_rank_outside_the_pipeline_is_refused(rank):
    with pytest.raises(ValueError, match="from 0 to 1"):
        PipelineLayout(layers=6, pp=2).chunks(rank)


def test_layouts_and_help_need_no_torch(pytestconfig):
    code = (
        "import sys; from autoremat.cli import main\n"
        "main(['checkpoint', 'convert', '--help'], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "--vpp" in result.stdout

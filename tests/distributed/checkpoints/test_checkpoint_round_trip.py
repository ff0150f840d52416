"""Any layout to any other and back, checked against the live model that it all started from."""

import random

import pytest
import torch
from checkpoint_kit import Rank, bits, convert, digests

from autoremat.distributed import PipelineLayout, load_checkpoint

FORMATS = ("distributed", "ranks")


def random_layout(rng, layers):
    while True:
        pp, vpp = rng.randint(1, 5), rng.randint(1, 3)
        if pp * vpp <= layers - 2:
            edges = [0, *sorted(rng.sample(range(1, layers), pp * vpp - 1)), layers]
            method = rng.choice(["uniform", "layer", edges])
            return PipelineLayout(layers=layers, pp=pp, vpp=vpp, method=method)


def random_case(seed):
    rng = random.Random(seed)
    layers = rng.randint(3, 26)
    layouts = [random_layout(rng, layers) for _ in range(2)]
    return pytest.param(*layouts, rng.choices(FORMATS, k=2), rng.random() < 0.4, id=f"seed{seed}")


def named_case(name, layers, first, second, formats):
    layouts = [PipelineLayout(layers=layers, pp=pp, vpp=vpp) for pp, vpp in (first, second)]
    return pytest.param(*layouts, formats, True, id=name)


def to(source, destination, layout, format):
    method = layout.method if isinstance(layout.method, str) else ",".join(map(str, layout.method))
    options = ["--pp", layout.pp, "--vpp", layout.vpp, "--method", method, "--format", format]
    return convert(source, destination, *options)


def check_every_rank(folder, layout, format, whole):
    for index in range(layout.pp):
        rank = Rank(layout, index, seed=99, mixed=bool(whole.masters))
        if format == "ranks":
            assert rank.take(folder / f"rank_{index}.pt") == 2
        else:
            assert load_checkpoint(folder, rank.chunks, layout, **rank.state) == 2
        assert rank.differences(whole.facts()) == []


@pytest.mark.parametrize(
    ("first", "second", "formats", "mixed"),
    [
        named_case("10 blocks in 4 chunks", 10, (4, 1), (2, 2), ("ranks", "ranks")),
        named_case("chunks of 12 and 13", 25, (2, 1), (1, 2), ("ranks", "distributed")),
        *map(random_case, range(1, 5)),
    ],
)
def test_there_and_back_is_bit_identical(tmp_path, first, second, formats, mixed):
    whole = Rank.trained(first.layers, mixed=mixed)
    start = to(whole.save(tmp_path / "saved"), tmp_path / "start", first, formats[0])
    before = digests(start)
    there = to(start, tmp_path / "there", second, formats[1])
    back = to(there, tmp_path / "back", first, formats[0])

    check_every_rank(there, second, formats[1], whole)
    check_every_rank(back, first, formats[0], whole)
    assert digests(start) == before
    for path in start.glob("*.pt"):
        assert bits(torch.load(back / path.name)) == bits(torch.load(path))


def test_tied_copies_in_two_chunks_of_a_rank_do_not_share_optimizer_state(tmp_path):
    layout = PipelineLayout(layers=4, pp=1, vpp=2)
    rank = Rank(layout)
    rank.take(
        to(Rank.trained(4).save(tmp_path / "a"), tmp_path / "b", layout, "ranks") / "rank_0.pt"
    )
    copies = rank.chunks[0].embed.weight, rank.chunks[1].head.weight
    first, second = (rank.optimizer.state[weight]["exp_avg"] for weight in copies)
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()


def test_the_merged_file_is_the_whole_models_state_dict(tmp_path):
    whole = Rank.trained(12)
    split = convert(whole.save(tmp_path / "a"), tmp_path / "b", "--pp", 3, "--format", "ranks")
    merged = torch.load(convert(split, tmp_path / "m.pt", "--format", "merged"), weights_only=True)
    assert list(bits(merged).items()) == list(bits(whole.whole.state_dict()).items())
    assert merged["head.weight"].data_ptr() == merged["embed.weight"].data_ptr()

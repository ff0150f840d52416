"""Per-rank files that a training script wrote with torch.save."""

import pytest
import torch
from checkpoint_kit import Rank, bits, command, convert, refusal
from torch import nn

from autoremat.distributed import PipelineLayout, load_checkpoint

LAYOUT = PipelineLayout(layers=10, pp=2, vpp=2)
HINTS = ("--from-pp", 2, "--tie", "embed.weight", "head.weight")


@pytest.fixture
def whole():
    return Rank.trained(10)


@pytest.fixture
def foreign(tmp_path, whole):
    folder = tmp_path / "foreign"
    convert(whole.save(tmp_path / "saved"), folder, "--pp", 2, "--vpp", 2, "--format", "ranks")
    (folder / "autoremat.json").unlink()
    return folder


def edit(path, change):
    saved = torch.load(path)
    change(saved)
    torch.save(saved, path)


def test_the_layout_is_read_from_the_local_numbers(tmp_path, whole, foreign):
    convert(foreign, tmp_path / "out", "--pp", 3, *HINTS)
    for index in range(3):
        rank = Rank(PipelineLayout(layers=10, pp=3), index, seed=5)
        rank.take(tmp_path / "out" / f"rank_{index}.pt")
        assert rank.differences(whole.facts()) == []


@pytest.mark.parametrize("dropped", [["scheduler"], ["optimizer"], ["optimizer", "scheduler"]])
def test_files_without_optimizer_or_scheduler_convert(tmp_path, foreign, dropped):
    for path in foreign.iterdir():
        edit(path, lambda saved: [saved.pop(section) for section in dropped])
    convert(foreign, tmp_path / "between", "--pp", 5, "--format", "distributed", *HINTS)
    convert(tmp_path / "between", tmp_path / "back", "--pp", 2, "--vpp", 2, "--format", "ranks")
    assert bits(torch.load(tmp_path / "back/rank_1.pt")) == bits(torch.load(foreign / "rank_1.pt"))


def test_an_unnamed_optimizer_is_matched_by_order_past_buffers(tmp_path):
    chunks = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False)) for _ in range(2)]
    chunks = [nn.Sequential(*chunk[::-1]) for chunk in chunks]
    optimizers = [torch.optim.Adam(chunk.parameters()) for chunk in chunks]
    nn.Sequential(*chunks)(torch.rand(5, 3)).square().sum().backward()
    (tmp_path / "in").mkdir()
    for rank, (chunk, optimizer) in enumerate(zip(chunks, optimizers, strict=True)):
        optimizer.step()
        saved = {"model": chunk.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}
        torch.save(saved, tmp_path / "in" / f"stage-{rank:02}.pth")
    options = ("--from-pp", 2, "--pp", 1, "--format", "distributed")
    result = command("convert", tmp_path / "in", tmp_path / "out", *options)
    assert "also has 'epoch', which is left out" in result.output

    model = nn.Sequential(*chunks[0], *chunks[1])
    loaded = torch.optim.Adam(model.parameters())
    load_checkpoint(tmp_path / "out", model, PipelineLayout(layers=4, pp=1), optimizer=loaded)
    expected = [state for optimizer in optimizers for state in optimizer.state.values()]
    assert bits([loaded.state[p] for p in model.parameters()]) == bits(expected)


def test_layers_without_weights_need_the_boundaries(tmp_path):
    (tmp_path / "in").mkdir()
    for rank in range(2):
        chunk = nn.Sequential(nn.Dropout(), nn.Linear(2, 2), nn.ReLU())
        torch.save(chunk.state_dict(), tmp_path / "in" / f"rank_{rank}.pt")
    arguments = (tmp_path / "in", tmp_path / "m.pt", "--format", "merged", "--from-pp", 2)
    assert "--from-boundaries" in refusal("convert", *arguments)
    merged = torch.load(convert(*arguments, "--from-boundaries", "0,3,6"))
    assert list(merged) == ["1.weight", "1.bias", "4.weight", "4.bias"]


def test_one_state_dict_splits(tmp_path, whole):
    torch.save(whole.whole.state_dict(), tmp_path / "model.pt")
    convert(tmp_path / "model.pt", tmp_path / "out", "--pp", 2)
    last = torch.load(tmp_path / "out" / "rank_1.pt")
    assert list(last) == ["model"]
    assert torch.equal(last["model"]["layers.0.up.bias"], whole.whole.layers[5].up.bias)
    assert torch.equal(last["model"]["head.weight"], whole.whole.embed.weight)


def test_a_state_dict_without_layers_is_refused(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    assert "model.pt' has no numbered layers" in refusal("inspect", tmp_path / "model.pt")


def test_groups_that_only_some_ranks_have_stay_in_the_models_order(tmp_path):
    (tmp_path / "in").mkdir()
    for rank in range(2):
        chunks = nn.ModuleList(nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
        named = list(chunks.named_parameters())
        groups = [{"params": named[:2], "lr": 1 + rank}, {"params": named[2:], "lr": 3 + rank}]
        optimizer = torch.optim.SGD(groups).state_dict()
        saved = {"model": [chunk.state_dict() for chunk in chunks], "optimizer": optimizer}
        torch.save(saved, tmp_path / "in" / f"rank_{rank}.pt")
    convert(tmp_path / "in", tmp_path / "out", "--from-pp", 2, "--pp", 2, "--method", "0,1,4")
    groups = torch.load(tmp_path / "out" / "rank_1.pt")["optimizer"]["param_groups"]
    assert [(g["lr"], g["param_names"][0]) for g in groups] == [
        (2, "0.weight"),
        (3, "1.weight"),
        (4, "2.weight"),
    ]


def nudge_tied_moment(saved):
    group = saved["optimizer"]["param_groups"][0]
    number = group["params"][group["param_names"].index("1.head.weight")]
    saved["optimizer"]["state"][number]["exp_avg"][0, 0] += 1


def unname(saved):
    for group in saved["optimizer"]["param_groups"]:
        del group["param_names"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["model"][1]["head.weight"].add_(1), "differs from 'model.head.weight' in"),
        (nudge_tied_moment, "differs from 'optimizer.head.weight.exp_avg' in"),
        (lambda s: s.update(step=3), "is at step 3"),
        (lambda s: s.pop("optimizer"), "has no 'optimizer', though other"),
        (lambda s: s["model"].pop(), "has 1 chunks"),
        (lambda s: s.pop("model"), "neither a state dict nor"),
        (lambda s: s.update(optimizer={"lr": 1}), "not in the expected form"),
        (lambda s: s.update(args=LAYOUT), "PipelineLayout', which torch.load refuses"),
        (unname, "does not name its parameters"),
    ],
)
def test_a_bad_file_is_named(tmp_path, foreign, change, message):
    edit(foreign / "rank_1.pt", change)
    output = refusal("convert", foreign, tmp_path / "out", "--pp", 1, *HINTS)
    assert message in output and "rank_1.pt" in output
    assert not (tmp_path / "out").exists()


def test_a_missing_or_truncated_file_is_named(foreign):
    assert "--from-pp" in refusal("inspect", foreign)
    assert "rank_1.pt' is beyond --from-pp 1" in refusal("inspect", foreign, "--from-pp", 1)
    path = foreign / "rank_1.pt"
    path.write_bytes(path.read_bytes()[:-100])
    assert "rank_1.pt' is truncated" in refusal("inspect", foreign, *HINTS)
    path.unlink()
    assert "missing the file of rank 1" in refusal("inspect", foreign, *HINTS)

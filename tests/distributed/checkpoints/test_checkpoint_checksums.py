"""Flipped bits are refused by the file's name or do no harm, and a refusal changes nothing."""

import hashlib
import json
import os
import random

import pytest
import torch
from checkpoint_kit import Rank, as_version_1, bits, command, convert, flip, refusal
from torch import nn

from autoremat.distributed import CheckpointError, PipelineLayout, load_checkpoint, save_checkpoint
from autoremat.distributed.checkpoints import manifest as manifests

FILES = ["__0_0.distcp", ".metadata", "state.pt", "autoremat.json"]


@pytest.fixture
def whole():
    return Rank.trained(2, mixed=True)


@pytest.fixture
def saved(tmp_path, whole):
    return whole.save(tmp_path / "saved")


def flips(paths, count):
    """Gives each path in turn, while one bit of it is flipped."""
    draw = random.Random(0)
    for number in range(count):
        path = paths[number % len(paths)]
        place = draw.randrange(path.stat().st_size), draw.randrange(8)
        flip(path, *place)
        yield path
        flip(path, *place)


def count_refusals(saved, whole, names, count):
    expected, refused, rank = whole.facts(), 0, Rank(whole.layout, mixed=True, seed=5)
    for path in flips([saved / name for name in names], count):
        rank.train(1)
        before, generator = rank.facts(), torch.get_rng_state()
        try:
            assert load_checkpoint(saved, rank.whole, rank.layout, **rank.state) == 2
        except CheckpointError as error:
            assert f"{path.name}' " in str(error)
            assert rank.facts() == before and torch.get_rng_state().equal(generator)
            refused += 1
        else:
            assert rank.facts() == expected
    return refused


def test_forty_flipped_bits_are_all_refused(saved, whole):
    assert sorted(os.listdir(saved)) == sorted(FILES)
    assert count_refusals(saved, whole, FILES, 40) == 40


def test_flipped_bits_in_version_1_are_refused_or_harmless(saved, whole):
    assert count_refusals(as_version_1(saved), whole, ["__0_0.distcp", "state.pt"], 16) > 4


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("place", ["a weight", "the last header", "a folder's flag"])
def test_a_failed_load_leaves_everything_as_it_was(saved, whole, place, version):
    file = (as_version_1(saved) if version == 1 else saved) / "__0_0.distcp"
    data = file.read_bytes()
    flip(
        file,
        *{
            "a weight": (data.index(bits(whole.whole.layers[1].up.weight)[2]) + 3,),
            "the last header": (data.rindex(b"PK\x01\x02"),),
            "a folder's flag": (data.rindex(b"archive/data/0") - 8, 4),
        }[place],
    )
    rank = Rank.trained(2, mixed=True, seed=5)
    before = rank.facts()
    with pytest.raises(CheckpointError, match=r"__0_0\.distcp' is .*damaged"):
        load_checkpoint(saved, rank.whole, rank.layout, **rank.state)
    assert rank.facts() == before


def test_a_generator_of_another_kind_is_refused_before_the_load(tmp_path, whole):
    class Other:
        def get_state(self):
            return torch.zeros(16, dtype=torch.uint8)

    saved = whole.save(tmp_path / "saved", generators={"data": Other()})
    rank = Rank(whole.layout, mixed=True)
    before = rank.facts()
    with pytest.raises(CheckpointError, match="generator 'data' does not fit"):
        load_checkpoint(saved, rank.whole, rank.layout, generators={"data": rank.data})
    assert rank.facts() == before


@pytest.mark.parametrize("format", ["distributed", "ranks"])
def test_the_commands_refuse_a_flipped_bit_in_any_file(tmp_path, saved, format):
    source = convert(saved, tmp_path / "source", "--pp", 2, "--format", format)
    for path in flips(sorted(source.iterdir()), 12):
        assert f"{path.name}' " in refusal("inspect", source)
        assert f"{path.name}' " in refusal("convert", source, tmp_path / "out", "--pp", 1)
    assert sorted(os.listdir(tmp_path)) == ["saved", "source"]


@pytest.mark.parametrize("kind", ["merged", "version 1", "your own"])
def test_files_without_checksums_are_held_to_their_crcs(tmp_path, whole, saved, kind):
    options = ("--format", "merged") if kind == "merged" else ("--format", "ranks", "--pp", 1)
    source = convert(saved, tmp_path / "source", *options)
    file = source if kind == "merged" else as_version_1(source) / "rank_0.pt"
    hints = ("--from-pp", 1) if kind == "your own" else ()
    if hints:
        (source / "autoremat.json").unlink()
    flip(file, file.read_bytes().index(bits(whole.whole.layers[1].up.weight)[2]))
    assert f"{file.name}' is" in refusal("inspect", source, *hints)
    assert "Bad CRC" in refusal("convert", source, tmp_path / "out", "--pp", 2, *hints)
    assert command("inspect", source, "--quick", *hints).exit_code == 0


def test_files_saved_without_crcs_are_not_taken_for_damaged(tmp_path, whole):
    torch.serialization.set_crc32_options(False)
    try:
        saved = as_version_1(whole.save(tmp_path / "saved"))
    finally:
        torch.serialization.set_crc32_options(True)
    convert(saved, tmp_path / "new", "--pp", 2)
    assert json.loads((tmp_path / "new" / "autoremat.json").read_text())["version"] == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_manifest_may_be_laid_out_again_but_not_edited(saved, encoding):
    path = saved / "autoremat.json"
    manifest = dict(reversed(json.loads(path.read_text()).items()))
    path.write_bytes(json.dumps(manifest, indent=2).replace("\n", "\r\n").encode(encoding))
    assert command("inspect", saved).exit_code == 0
    for lost in ("sha256", "checksums"):
        path.write_text(json.dumps({k: v for k, v in manifest.items() if k != lost}))
        assert "autoremat.json' is damaged or edited" in refusal("inspect", saved)


def test_a_stage_hashes_its_own_blocks_once_and_no_others(tmp_path, monkeypatch):
    def layers(count):
        return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(count)))

    monkeypatch.setattr(manifests, "BLOCK_BYTES", 4096)
    model, stage, file = layers(8), layers(2), tmp_path / "saved" / "__0_0.distcp"
    save_checkpoint(file.parent, model, PipelineLayout(layers=8, pp=1))
    monkeypatch.undo()
    flip(file, file.read_bytes().index(bits(model[7].weight)[2]) + 16383)
    hashed, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data: hashed.append(data) or sha256(data))
    load_checkpoint(file.parent, stage, PipelineLayout(layers=8, pp=4), rank=1)
    assert stage[1].weight.equal(model[3].weight)
    data = file.read_bytes()
    blocks = [block for block in hashed if len(block) == 4096 and block in data]
    assert len(set(blocks)) == len(blocks)
    assert len(data) / 4 <= 4096 * len(blocks) <= len(data) / 4 + 2 * 4096
    with pytest.raises(CheckpointError, match=r"distcp' is damaged: the [\d,]+ bytes from byte"):
        load_checkpoint(file.parent, stage, PipelineLayout(layers=8, pp=4), rank=3)

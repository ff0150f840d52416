"""Damaged checkpoints, and writes that fail or are killed."""

import contextlib
import json
import os
import pathlib
import signal

import pytest
from checkpoint_kit import Rank, command, convert, digests, refusal

from autoremat.distributed import CheckpointError, load_checkpoint
from autoremat.distributed.checkpoints import staging

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and resource limits")


@pytest.fixture
def whole():
    return Rank.trained(4)


@pytest.fixture
def saved(tmp_path, whole):
    return whole.save(tmp_path / "saved")


def load(path, whole):
    rank = Rank(whole.layout, seed=5)
    step = load_checkpoint(path, rank.whole, rank.layout, **rank.state)
    assert rank.differences(whole.facts()) == []
    return step


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past `size` bytes fail in the kernel, as they do on a full disk."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def killed(work, at_call, number=None):
    """Run `work` in a child that is killed at its nth flush or rename. False if it got through."""
    child = os.fork()
    if child == 0:
        calls = iter(range(1, 1000))

        def fatal(function):
            def call(*args, **kwargs):
                if next(calls) == at_call:
                    os.kill(os.getpid(), number or signal.SIGKILL)
                return function(*args, **kwargs)

            return call

        os.fsync = fatal(os.fsync)
        pathlib.Path.rename = fatal(pathlib.Path.rename)
        pathlib.Path.replace = fatal(pathlib.Path.replace)
        code = 1
        try:
            work()
            code = 0
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.pt"])
def test_a_truncated_or_missing_file_is_named(tmp_path, whole, saved, name):
    path = saved / name
    for damage, message in [
        (lambda: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (path.unlink, "missing"),
    ]:
        damage()
        with pytest.raises(CheckpointError, match=f"{name}' is {message}"):
            load(saved, whole)
        assert f"{name}' is {message}" in refusal("convert", saved, tmp_path / "out", "--pp", 2)
    assert os.listdir(tmp_path) == ["saved"]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.pt", "autoremat.json"])
def test_a_file_of_zeros_is_named(tmp_path, whole, saved, name):
    (saved / name).write_bytes(bytes((saved / name).stat().st_size))
    with pytest.raises(CheckpointError, match=f"{name}' is"):
        load(saved, whole)
    assert f"{name}' is" in refusal("convert", saved, tmp_path / "out", "--pp", 2)
    assert os.listdir(tmp_path) == ["saved"]


def test_a_newer_format_is_refused(whole, saved):
    manifest = json.loads((saved / "autoremat.json").read_text())
    assert (manifest["format"], manifest["version"]) == ("autoremat-checkpoint", 2)
    (saved / "autoremat.json").write_text(json.dumps(manifest | {"version": 3}))
    with pytest.raises(CheckpointError, match=r"version 3, newer .* Upgrade"):
        load(saved, whole)


def test_nothing_is_overwritten_unasked(tmp_path, whole, saved):
    other = convert(saved, tmp_path / "other", "--pp", 2)
    merged = convert(saved, tmp_path / "m.pt", "--format", "merged")
    before = digests(tmp_path)
    with pytest.raises(CheckpointError, match="already exists"):
        whole.save(saved)
    assert "--overwrite" in refusal("convert", saved, other, "--pp", 4)
    assert "--overwrite" in refusal("convert", saved, merged, "--format", "merged")
    assert digests(tmp_path) == before
    convert(saved, other, "--pp", 4, "--overwrite")
    assert "pp=4" in command("inspect", other).output
    assert sorted(os.listdir(tmp_path)) == ["m.pt", "other", "saved"]


def test_overwriting_spares_the_source_and_other_files(tmp_path, saved):
    other = convert(saved, tmp_path / "other", "--pp", 2)
    (other / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(saved)
    before = digests(tmp_path)
    for destination in (saved, saved / "inside", tmp_path, tmp_path / "link"):
        assert "change the source" in refusal(
            "convert", saved, destination, "--pp", 2, "--overwrite"
        )
    assert "would delete 'notes.txt'" in refusal("convert", saved, other, "--pp", 4, "--overwrite")
    assert digests(tmp_path) == before


@posix
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, whole, saved):
    other = convert(saved, tmp_path / "other", "--pp", 2)
    before = digests(tmp_path)
    with files_limited_to(3000):
        with pytest.raises(CheckpointError, match="saved' could not be written: File too large"):
            whole.save(saved, overwrite=True)
        for arguments in [
            (other, "--pp", 4, "--overwrite"),
            (tmp_path / "new", "--pp", 4, "--format", "ranks"),
            (tmp_path / "m.pt", "--format", "merged"),
        ]:
            assert "could not be written: File too large" in refusal("convert", saved, *arguments)
    assert digests(tmp_path) == before
    assert sorted(os.listdir(tmp_path)) == ["other", "saved"]


@posix
@pytest.mark.filterwarnings("ignore:Replacing .* was interrupted", "ignore:.*use of fork")
def test_a_save_killed_at_any_point_leaves_a_checkpoint_that_loads(whole, saved):
    steps, was_aside = [], False
    while killed(lambda: whole.save(saved, step=3, overwrite=True), len(steps) + 1):
        was_aside |= not saved.exists()
        steps.append(load(saved, whole))
        if not saved.exists():
            whole.save(saved, overwrite=True)
    assert steps == sorted(steps) and set(steps) == {2, 3} and was_aside


@posix
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_killed_conversion_leaves_nothing_that_looks_finished(tmp_path, saved):
    def work():
        command("convert", saved, tmp_path / "out", "--pp", 2, "--format", "ranks")

    killed(work, 3, signal.SIGTERM)
    assert os.listdir(tmp_path) == ["saved"]
    assert killed(work, 3)
    (left,) = set(tmp_path.iterdir()) - {saved}
    assert "does not exist" in refusal("inspect", tmp_path / "out")
    assert "interrupted write" in refusal("inspect", left)


@pytest.mark.parametrize("options", [("--pp", 1, "--format", "ranks"), ("--format", "merged")])
def test_verification_catches_one_wrong_value(tmp_path, saved, monkeypatch, options):
    write = staging.write_file

    def faulty(path, value):
        value.get("model", value)["layers.2.up.bias"][3] += 1e-6
        write(path, value)

    monkeypatch.setattr(staging, "write_file", faulty)
    output = refusal("convert", saved, tmp_path / "out", *options)
    assert "differs from the source" in output and "layers.2.up.bias" in output
    assert os.listdir(tmp_path) == ["saved"]

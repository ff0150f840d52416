"""Four gloo processes. They are started once, and each case reports what every rank saw."""

import datetime
import functools
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from checkpoint_kit import TIED, Rank, as_version_1, bits, convert, flip
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from autoremat.distributed import CheckpointError, PipelineLayout, load_checkpoint, save_checkpoint
from autoremat.distributed.checkpoints.manifest import Checker, Digests

LAYERS = 10
ONE, FOUR = PipelineLayout(layers=LAYERS, pp=1), PipelineLayout(layers=LAYERS, pp=4)
INTERLEAVED = PipelineLayout(layers=LAYERS, pp=2, vpp=2)


def loaded(path, layout, rank, **options):
    stage = Rank(layout, rank, seed=7 + dist.get_rank(), **options)
    assert load_checkpoint(path, stage.chunks, layout, **stage.state) == 2
    return stage


def original(folder):
    """The facts that were saved. Training again on fewer threads would round differently."""
    return pickle.loads((folder / "facts.pickle").read_bytes())


def tensor_parallel(mesh):
    def shard(chunk):
        for block in chunk.layers:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        # The tied copies are cut along different dimensions.
        ends = {"embed": ColwiseParallel(), "head": ColwiseParallel()}
        parallelize_module(chunk, mesh, {n: s for n, s in ends.items() if getattr(chunk, n)})

    return shard


def resharding(folder, rank):
    """One process -> pp 2 x tensor 2 -> 4-way FSDP -> pp 2 x FSDP 2 -> pp 4."""
    whole, mesh = original(folder), init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "x"))
    source, wrong = folder / "whole", []
    for name, layout, place, shard in [
        ("tensor", INTERLEAVED, rank // 2, tensor_parallel(mesh["x"])),
        ("fsdp", ONE, 0, lambda chunk: fully_shard(chunk, mesh=init_device_mesh("cpu", (4,)))),
        ("both", INTERLEAVED, rank // 2, lambda chunk: fully_shard(chunk, mesh=mesh["x"])),
        ("four", FOUR, rank, None),
    ]:
        stage = loaded(source, layout, place, shard=shard)
        wrong += stage.differences(whole)
        source = stage.save(folder / name, tied=TIED)
        if name == "fsdp":
            assert stage.train(2) == pytest.approx(Rank.trained(LAYERS).train(2), rel=1e-4)
    return wrong


def own_generators(folder, rank):
    stage = loaded(folder / "whole", INTERLEAVED, rank % 2)
    torch.manual_seed(rank)
    stage.save(folder / "random", tied=TIED)
    expected = torch.rand(()).item()
    loaded(folder / "random", INTERLEAVED, rank % 2)
    return [expected, torch.rand(()).item()]


def replicas(folder, rank):
    stage = loaded(folder / "whole", ONE, 0)
    wrapped = torch.nn.parallel.DistributedDataParallel(stage.whole)
    stage.whole.layers[0].count += rank
    save_checkpoint(folder / "ddp", wrapped, ONE, step=2, **stage.state)
    return loaded(folder / "ddp", ONE, 0).differences(original(folder))


def damaged(folder, rank):
    """Only rank 2 reads the file that is damaged."""
    found = []
    for version in (2, 1):
        copy = folder / f"damaged-{version}"
        stage = loaded(folder / "four", FOUR, rank)
        if rank == 2:
            shutil.copytree(folder / "four", copy)
            file, weight = copy / "__2_0.distcp", bits(stage.whole.layers[0].up.weight)[2]
            flip(file, file.read_bytes().index(weight))
            if version == 1:
                as_version_1(copy)
        dist.barrier()
        stage = Rank(FOUR, rank, seed=3)
        before = stage.facts()
        with pytest.raises(CheckpointError) as caught:
            load_checkpoint(copy, stage.chunks, FOUR, **stage.state)
        found.append([str(caught.value), stage.differences(before)])
    return found


def hashing(folder, rank):
    """The files of tensors that this rank hashes to save, and to load."""
    shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (4,)))
    stage = loaded(folder / "fsdp", ONE, 0, shard=shard)
    names, digests, check = [[], []], Digests.of, Checker.check_span
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Digests, "of", lambda path: names[0].append(path.name) or digests(path))
        patch.setattr(Checker, "check_span", lambda *a: names[1].append(a[1]) or check(*a))
        stage.save(folder / "hashed")
        loaded(folder / "hashed", ONE, 0, shard=shard)
    return [sorted({name for name in some if name.endswith(".distcp")}) for some in names]


def failing(change):
    def case(folder, rank):
        stage = loaded(folder / "whole", FOUR, rank)
        with pytest.raises(CheckpointError) as caught, torch.no_grad():
            change(stage, folder, rank)
            stage.save(folder / "never", tied=TIED)
        assert not (folder / "never").exists()
        return str(caught.value)

    return case


def tied_differ(stage, folder, rank):
    if rank == 3:
        stage.whole.head.weight[0, 0] += 1


def replicas_differ(stage, folder, rank):
    vars(stage).update(vars(loaded(folder / "whole", INTERLEAVED, rank % 2)))
    stage.chunks[0].layers[0].up.bias += rank == 2


def layouts_differ(stage, folder, rank):
    if rank == 1:
        vars(stage).update(vars(Rank(INTERLEAVED, 1)))


def one_mismatch(stage, folder, rank):
    if rank == 2:
        stage.whole.layers[0].up.bias = torch.nn.Parameter(torch.zeros(3))
    load_checkpoint(folder / "whole", stage.whole, FOUR)


def one_full_disk(stage, folder, rank):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000 if rank == 2 else before[0], before[1]))
    try:
        stage.save(folder / "whole", tied=TIED, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


FAILURES = {
    tied_differ: "'model.embed.weight' in rank 0 differs from 'model.head.weight' in rank 3",
    replicas_differ: "'model.layers.0.up.bias' in rank 0 differs",
    layouts_differ: "Give all the same layout",
    one_mismatch: "'model.layers.4.up.bias' is float32[8] in the checkpoint",
    one_full_disk: "could not be written: File too large",
}


def run_rank(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store, timeout = dist.FileStore(str(folder / "store"), 4), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=timeout)
    cases = {change.__name__: failing(change) for change in FAILURES}
    cases |= {case.__name__: case for case in (resharding, own_generators, replicas)}
    cases |= {case.__name__: case for case in (damaged, hashing)}
    results = {name: case(folder, rank) for name, case in cases.items()}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    whole = Rank.trained(LAYERS)
    whole.save(folder / "whole")
    (folder / "facts.pickle").write_bytes(pickle.dumps(whole.facts()))
    multiprocessing.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo"])
    torch.multiprocessing.start_processes(run_rank, (folder,), 4, start_method="forkserver")
    return folder


def seen(folder, case):
    return [json.loads((folder / f"{r}.json").read_text())[case.__name__] for r in range(4)]


def test_state_survives_changes_of_pipeline_tensor_and_sharding_degree(folder):
    assert seen(folder, resharding) == [[]] * 4


@pytest.mark.parametrize("name", ["tensor", "fsdp", "both", "four"])
def test_sharded_checkpoints_convert_offline(folder, tmp_path, name):
    convert(folder / name, tmp_path / "out", "--pp", 1, "--format", "ranks")
    rank = Rank(ONE, seed=5)
    rank.take(tmp_path / "out" / "rank_0.pt")
    assert rank.differences(original(folder)) == []


def test_each_process_gets_its_own_generator_back(folder):
    draws = seen(folder, own_generators)
    assert all(expected == found for expected, found in draws)
    assert len({found for _, found in draws}) == 4


def test_generators_of_ranks_that_a_layout_lacks_survive_conversion(folder, tmp_path):
    convert(folder / "random", tmp_path / "one", "--pp", 1, "--format", "ranks")
    convert(tmp_path / "one", tmp_path / "back", "--pp", 2, "--format", "distributed")
    states = [torch.load(f / "state.pt") for f in (folder / "random", tmp_path / "back")]
    assert bits(states[0]["generators"]) == bits(states[1]["generators"])


def test_data_parallel_replicas_save_the_first_ones_buffers(folder):
    assert seen(folder, replicas) == [[]] * 4


def test_damage_that_one_rank_finds_leaves_every_rank_as_it_was(folder):
    for rank, versions in enumerate(seen(folder, damaged)):
        for message, changed in versions:
            assert "__2_0.distcp' is" in message and changed == []
            assert message.startswith("On rank 2") == (rank != 2)


def test_a_rank_hashes_only_what_it_writes_or_reads(folder):
    for rank, (saving, loading) in enumerate(seen(folder, hashing)):
        assert saving == [f"__{rank}_0.distcp"]
        # Rank 0 wrote what is not sharded: buffers and counts of steps.
        assert set(loading) == {f"__{rank}_0.distcp", "__0_0.distcp"}


@pytest.mark.parametrize("case", FAILURES, ids=lambda case: case.__name__)
def test_a_failure_on_one_rank_is_raised_on_all(folder, case):
    assert all(FAILURES[case] in message for message in seen(folder, case))
    assert not list(folder.glob(".*"))


def test_the_example_resumes_under_three_layouts(pytestconfig):
    root = pytestconfig.rootpath
    result = subprocess.run(
        [sys.executable, root / "examples" / "pipeline_resume.py"],
        env=os.environ | {"PYTHONPATH": str(root), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("identical") == 3

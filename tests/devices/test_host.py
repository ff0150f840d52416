"""The host's free memory, and how many ranks share it."""

from pathlib import Path

import pytest

from autoremat.devices import host, pool

GIB = 2**30
LAUNCHERS = {
    "torchrun": {"LOCAL_WORLD_SIZE": 8, "WORLD_SIZE": 64},
    "lightning": {"LOCAL_RANK": 7, "NODE_RANK": 0, "WORLD_SIZE": 8},
    "lightning on several hosts": {"LOCAL_RANK": 0, "NODE_RANK": 1, "WORLD_SIZE": 32},
    "deepspeed": {"LOCAL_RANK": 7, "LOCAL_SIZE": 8, "WORLD_SIZE": 16},
    "slurm": {"SLURM_LOCALID": 7, "SLURM_TASKS_PER_NODE": "8(x2),4"},
    "mpi": {"OMPI_COMM_WORLD_LOCAL_SIZE": 8},
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Sets what the kernel's files hold."""
    read = host._text
    monkeypatch.setattr(host, "_text", lambda path: read(tmp_path / Path(path).relative_to("/")))

    def write(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_eight_ranks_share_the_hosts_memory(launcher, monkeypatch):
    whole = pool.capacity(None, 640 * GIB, "memory")
    for name, value in LAUNCHERS[launcher].items():
        monkeypatch.setenv(name, str(value))
    assert pool.capacity(None, 640 * GIB, "memory") == whole // 8 == 64 * GIB


def test_the_tightest_of_nested_cgroups_counts(files):
    job = "sys/fs/cgroup/slurm/job_1"
    files({"proc/self/cgroup": "0::/slurm/job_1/step_0"})
    files({f"{job}/memory.max": GIB, f"{job}/memory.current": GIB // 4})
    files({f"{job}/step_0/memory.max": "max", f"{job}/step_0/memory.current": GIB // 8})
    assert host.free_bytes() == 3 * GIB // 4


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "prefix"),
    [
        ("0::/job", "job", "max", "current", ""),
        ("4:memory:/job", "memory/job", "limit_in_bytes", "usage_in_bytes", "total_"),
    ],
    ids=["version 2", "version 1"],
)
def test_the_page_cache_counts_as_free(files, line, folder, limit, used, prefix):
    group, quarter = f"sys/fs/cgroup/{folder}/memory", GIB // 4
    stat = f"anon {2 * quarter}\n{prefix}active_file {quarter}\n{prefix}inactive_file {quarter}"
    files({"proc/self/cgroup": line, f"{group}.stat": stat})
    files({f"{group}.{limit}": GIB, f"{group}.{used}": GIB})
    assert host.free_bytes() == 2 * quarter

"""The host's free memory, within this process's cgroups, and the ranks that share it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""By controller, for cgroups of version 2 and 1: the limit, the use, and the statistics' prefix."""
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",  # torchrun and accelerate
    "LOCAL_SIZE",  # DeepSpeed
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"),
)
_USUAL_CARDS = 8


def free_bytes() -> int:
    """The page cache counts as free, since the kernel gives it up before it kills a process."""
    return min([int(psutil.virtual_memory().available), *_free_in_cgroups()])


def resident_bytes() -> int:
    """Of this process."""
    return int(psutil.Process().memory_info().rss)


def ranks() -> int:
    """How many processes of this job run on this host. Where launchers do not say, it errs high."""
    for name in _LOCAL_RANKS:
        if name in os.environ:
            return max(int(os.environ[name]), 1)
    # As in "8(x2),4". It is 1 where one task starts the ranks itself, as Lightning's may.
    tasks = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_TASKS_PER_NODE", "1"))
    is_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    world = torch.distributed.get_world_size() if is_joined else os.environ.get("WORLD_SIZE", 1)
    cards = max(torch.cuda.device_count(), _USUAL_CARDS, int(os.environ.get("LOCAL_RANK", 0)) + 1)
    most = max([1, *map(int, tasks)])
    return most if most > 1 else min(int(world), cards)


def is_in_memory(folder: str) -> bool:
    """Whether the folder's files take the host's memory, as on a tmpfs."""
    path = Path(folder).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")


def _free_in_cgroups() -> Iterator[int]:
    """A limit holds for all the groups below it, and a container sees its own as the root."""
    for controller, (limit, used, prefix) in _CGROUP_FILES.items():
        own = re.search(rf"(?m)^\d+:{controller}:/(.*)$", _text(Path("/proc/self/cgroup")))
        group = PurePosixPath(own[1] if own else "")
        for folder in (Path("/sys/fs/cgroup", controller, g) for g in (group, *group.parents)):
            most, now = _text(folder / limit).strip(), _text(folder / used).strip()
            if most.isdecimal() and now.isdecimal():
                pattern = rf"(?m)^{prefix}(?:in)?active_file (\d+)$"
                cached = re.findall(pattern, _text(folder / "memory.stat"))
                yield int(most) - int(now) + sum(map(int, cached))


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""

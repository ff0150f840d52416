"""Compiles the mock, and gives the environment in which a process runs on it."""

import functools
import hashlib
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "runtime"
TORCH = Path(importlib.util.find_spec("torch").origin).parent
TRITON = TORCH.parent / "triton/backends/nvidia"
COMPILER = os.environ.get("CXX", "c++")

_REPLACED = re.compile(r"__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas|cudnn")
_LAUNCHES = re.compile(r"LaunchKernel|[gG]emm|LtMatmul$|BackendExecute")


@functools.cache
def unavailable():
    """Why the mock cannot be built here, or None."""
    cuda = runpy.run_path(TORCH / "version.py")["cuda"]  # Importing torch would take seconds.
    needs = {
        "Linux": sys.platform == "linux",
        "a C++ compiler and nm": shutil.which(COMPILER) and shutil.which("nm"),
        "a build of torch for CUDA 13": (cuda or "").startswith("13."),
        "the headers in pip's nvidia and triton packages": (
            any(TORCH.parent.glob("nvidia/*/include/cudnn.h")) and TRITON.exists()
        ),
    }
    return next((f"the mock GPU needs {need}" for need, met in needs.items() if not met), None)


def environment():
    """This process's variables, and those that put a new process on the mock."""
    path = library()
    first = {
        "LD_PRELOAD": [path],
        "LD_LIBRARY_PATH": [path.parent],
        "PYTHONPATH": [HERE / "site", HERE.parent],
    }
    searched = {
        name: os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
        for name, paths in first.items()
    }
    return {
        **os.environ,
        **searched,
        "TRITON_LIBCUDA_PATH": str(path.parent),
        # What Inductor tunes here must not reach a real card.
        "TORCHINDUCTOR_CACHE_DIR": str(path.parent / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Sharing segments between processes takes file descriptors from a real driver.
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    }


def library():
    """The mock's shared library, which is built once for these sources and this torch."""
    import fcntl

    inputs = [*sorted(SOURCES.iterdir()), Path(__file__), TORCH / "version.py"]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:12]
    folder = HERE.parents[1] / "build/mock_gpu" / key
    folder.mkdir(parents=True, exist_ok=True)
    # Triton links against the first name and loads the second.
    link, target = folder / "libcuda.so", folder / "libcuda.so.1"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not link.exists():  # It is made last, so an interrupted build starts again.
            _compile(target)
            link.symlink_to(target.name)
    return target


def _compile(target):
    stubs = target.with_name("stubs.cpp")
    stubs.write_text("\n".join(['#include "mock.h"', *map(_stub, sorted(_called()))]) + "\n")
    headers = [SOURCES, *TORCH.parent.glob("nvidia/*/include"), TRITON / "include"]
    _output(
        COMPILER,
        *("-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{target.name}", "-o", target),
        *(f"-I{folder}" for folder in headers),
        *SOURCES.glob("*.cpp"),
        stubs,
        "-ldl",
    )


def _called():
    """Every function of CUDA, cuBLAS and cuDNN that torch or Triton calls."""
    imported = _output("nm", "--dynamic", "--undefined-only", *TORCH.glob("lib/*.so"))
    names = set(re.findall(r"^ +[Uw] (\w+)", imported, re.MULTILINE))
    names |= set(re.findall(r"\bcu[A-Z]\w+", (TRITON / "driver.c").read_text()))
    names |= {"cuInit", "cuCtxGetLimit", "cuCtxSetLimit", "cuCtxGetDevice", "cuLaunchKernelEx"}
    return filter(_REPLACED.match, names)


def _stub(name):
    """Returns success. It is weak, so a definition in runtime/ takes its place."""
    count = "++mock_launches; " if _LAUNCHES.search(name) else ""
    return f'extern "C" __attribute__((weak)) long {name}() {{ {count}return 0; }}'


def _output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed to build the mock GPU:\n{done.stderr[-4000:]}")
    return done.stdout

"""Real gloo processes on loopback. They are forked from one interpreter that has imported torch."""

import datetime
import gc
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
import types
import warnings
import weakref
from pathlib import Path

import pytest

TIMEOUT = 120
_PRELOADED = (
    "torch._dynamo",
    "torch._inductor.config",
    "torch.distributed.pipelining",
    "ortools.linear_solver.pywraplp",
    "ortools.sat.python.cp_model",
    "autoremat.api.optimizing",
    "autoremat.distributed.ranks.resharding",
)


class Results:
    """What each rank's call of a case returns. A case runs when it is first asked for."""

    def __init__(self, module, world, timeout=TIMEOUT):
        self._temporary = tempfile.TemporaryDirectory()
        self._arguments, self._world = (module, str(world), str(timeout)), world
        self._found, self._ranks = {}, None

    def __getitem__(self, case):
        found = self._run(case)
        errors = [entry[1] for entry in found if entry and entry[1]]
        if errors or None in found:
            log = Path(self._temporary.name, "log").read_text()
            pytest.fail(errors[0] if errors else log[-3000:], pytrace=False)
        return [entry[0] for entry in found]

    def of_rank(self, case, rank):
        return self._run(case)[rank][0]

    def _run(self, case):
        if case not in self._found:
            self._ranks = self._ranks or self._start()
            print(case, file=self._ranks.stdin, flush=True)
            if not self._ranks.stdout.readline():  # A rank has failed, and all have ended.
                self._ranks = None
            paths = (Path(self._temporary.name, f"{case}.{n}") for n in range(self._world))
            files = [path.exists() and path.read_bytes() for path in paths]
            self._found[case] = [pickle.loads(data) if data else None for data in files]
        return self._found[case]

    def _start(self):
        paths = os.pathsep.join(filter(None, sys.path))
        environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        command = [sys.executable, __file__, *self._arguments, self._temporary.name]
        with Path(self._temporary.name, "log").open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            ranks = subprocess.Popen(command, env=environment, text=True, **pipes)
        weakref.finalize(self, ranks.communicate)
        return ranks


def raised(work):
    """The type's name, the message and the `minimum` of what `work` raises."""
    try:
        work()
    except Exception as error:
        return type(error).__name__, str(error), getattr(error, "minimum", None)
    return None, "", None


def _rank(module, rank, world, timeout, folder, pipe):
    import graph_checks
    import torch.distributed as dist

    from autoremat.planner.search import clock

    # Ranks share the cores, so a planner's time limit counts only its own time.
    clock.time = types.SimpleNamespace(monotonic=time.process_time)
    warnings.simplefilter("ignore")
    graph_checks.install()
    store = dist.FileStore(f"{folder}/store {os.getppid()}", world)
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=limit)
    while True:
        case = pipe.recv()
        try:
            with graph_checks.no_fault_unseen():
                result = module.CASES[case](rank), None
        except BaseException:
            result = None, f"rank {rank}: {traceback.format_exc()}"
        Path(folder, f"{case}.{rank}").write_bytes(pickle.dumps(result))
        if result[1]:
            os._exit(1)  # The others may be waiting in a collective.
        pipe.send(None)


def _main(name, world, timeout, folder):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for heavy in _PRELOADED:
        importlib.import_module(heavy)
    module, context = importlib.import_module(name), multiprocessing.get_context("fork")
    gc.freeze()  # Or each rank's collector would walk, and so copy, all that is loaded.
    pipes, processes = [], []
    for rank in range(int(world)):
        ours, theirs = context.Pipe()
        given = module, rank, int(world), int(timeout), folder, theirs
        processes.append(context.Process(target=_rank, args=given))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    for line in sys.stdin:
        for pipe in pipes:
            pipe.send(line.removesuffix("\n"))
        if not all([_has_answered(pipe) for pipe in pipes]):  # noqa: C419
            break
        print(file=answers)
    for process in processes:
        process.kill()


def _has_answered(pipe):
    try:
        return pipe.recv() is None
    except (EOFError, OSError):
        return False


if __name__ == "__main__":
    _main(*sys.argv[1:])

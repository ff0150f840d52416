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
    """What each rank's call of each case returned."""

    def __init__(self, module, world, cases, timeout=TIMEOUT):
        with tempfile.TemporaryDirectory() as folder:
            paths = os.pathsep.join(filter(None, sys.path))
            environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
            environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            command = [sys.executable, __file__, module, str(world), str(timeout), folder, *cases]
            self._log = subprocess.run(command, env=environment, capture_output=True, text=True)
            self._found = {p.name: pickle.loads(p.read_bytes()) for p in Path(folder).glob("*.*")}
        self._world = world

    def __getitem__(self, case):
        found = [self._found.get(f"{case}.{rank}") for rank in range(self._world)]
        errors = [entry[1] for entry in found if entry and entry[1]]
        if errors or None in found:
            pytest.fail(errors[0] if errors else self._log.stderr[-3000:], pytrace=False)
        return [entry[0] for entry in found]

    def of_rank(self, case, rank):
        return self._found[f"{case}.{rank}"][0]


def raised(work):
    """The type's name, the message and the `minimum` of what `work` raises."""
    try:
        work()
    except Exception as error:
        return type(error).__name__, str(error), getattr(error, "minimum", None)
    return None, "", None


def _rank(module, rank, world, timeout, folder, cases):
    import graph_checks
    import torch.distributed as dist

    from autoremat.planner.search import clock

    # Ranks share the cores, so a planner's time limit counts only its own time.
    clock.time = types.SimpleNamespace(monotonic=time.process_time)
    warnings.simplefilter("ignore")
    graph_checks.install()
    store = dist.FileStore(f"{folder}/store", world)
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=limit)
    for case in cases:
        start = time.process_time()
        try:
            with graph_checks.no_fault_unseen():
                result = module.CASES[case](rank), None
        except BaseException:
            result = None, f"rank {rank}: {traceback.format_exc()}"
        print(f"{case} on rank {rank}: {time.process_time() - start:.1f} s", flush=True)
        Path(folder, f"{case}.{rank}").write_bytes(pickle.dumps(result))
        if result[1]:
            os._exit(1)  # The others may be waiting in a collective.
    if "_dies" not in cases[-1]:
        dist.barrier()
    os._exit(0)


def _main(name, world, timeout, folder, *cases):
    for heavy in _PRELOADED:
        importlib.import_module(heavy)
    module, context = importlib.import_module(name), multiprocessing.get_context("fork")
    gc.freeze()  # Or each rank's collector would walk, and so copy, all that is loaded.
    arguments = [(module, r, int(world), int(timeout), folder, cases) for r in range(int(world))]
    processes = [context.Process(target=_rank, args=given) for given in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""The pytest markers `cuda`, `mock_gpu` and `real_gpu`.

The mock must be loaded as a process starts, so a marked test is swapped for an item that has
server.py run it in a process of its own, fixtures and all.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import mock_gpu
from mock_gpu import build

_MARKERS = {
    "cuda": "runs on a real card if there is one, or else on the mock",
    "mock_gpu": "runs on the mock, because it reads the mock's counters or sets up its card",
    "real_gpu": "runs only on a real card, because it depends on values",
}
_CHILD = "MOCK_GPU_TEST_PROCESS"
_servers = {}


def pytest_configure(config):
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}(**environment): {meaning}")


@pytest.hookimpl(trylast=True)  # After -k and -m have chosen.
def pytest_collection_modifyitems(items):
    if os.environ.pop(_CHILD, None):
        return
    for index, item in enumerate(items):
        marks = [mark for mark in item.iter_markers() if mark.name in _MARKERS]
        if not marks:
            continue
        names = {mark.name for mark in marks}
        settings = {k: str(v) for mark in reversed(marks) for k, v in mark.kwargs.items()}
        needs_mock = "mock_gpu" in names or any(name.startswith("MOCK_") for name in settings)
        on_mock = needs_mock or not has_real_card()
        if on_mock and "real_gpu" in names:
            item.add_marker(pytest.mark.skip("compares values, so it needs a real CUDA device"))
        elif on_mock and build.unavailable():
            item.add_marker(pytest.mark.skip(build.unavailable()))
        elif settings or not mock_gpu.is_active():  # Or it runs here, where --pdb works.
            items[index] = Forked.from_parent(
                item.parent, name=item.name, test=item, on_mock=on_mock, settings=settings
            )


def pytest_unconfigure():
    while _servers:
        _, server = _servers.popitem()
        server.communicate()


@functools.cache
def has_real_card():
    return not mock_gpu.is_active() and torch.cuda.is_available()


class Forked(pytest.Item):
    def __init__(self, *, test, on_mock, settings, **kwargs):
        super().__init__(**kwargs)
        self.test, self.on_mock, self.settings = test, on_mock, settings

    def reportinfo(self):
        return self.test.reportinfo()

    def runtest(self):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "phases").touch()
            status = self._run_in(folder)
            phases = dict(map(json.loads, reversed((folder / "phases").read_text().splitlines())))
            output = (folder / "output").read_text(errors="replace")
        if "failed" in phases:
            pytest.fail(output, pytrace=False)
        if status or not phases:
            pytest.fail(f"the test's process ended with status {status}\n{output}", pytrace=False)
        print(output, end="")
        if "xfailed" in phases:
            pytest.xfail(phases["xfailed"])
        if "skipped" in phases:
            pytest.skip(phases["skipped"])

    def _run_in(self, folder):
        request = {
            "arguments": [f"{self.path}::{self.nodeid.partition('::')[2]}"],
            "settings": {_CHILD: "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **self.settings},
            "folder": str(folder),
        }
        server = _server(self.on_mock)
        print(json.dumps(request), file=server.stdin, flush=True)
        answer = server.stdout.readline()
        if not answer:
            del _servers[self.on_mock]
            raise RuntimeError(f"the fork server ended with status {server.wait()}")
        return int(answer)


def _server(on_mock):
    if on_mock not in _servers:
        _servers[on_mock] = subprocess.Popen(
            [sys.executable, "-m", "mock_gpu.server"],
            env=_server_environment(on_mock),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
    return _servers[on_mock]


def _server_environment(on_mock):
    environment = build.environment() if on_mock else dict(os.environ)
    paths = [build.HERE.parents[1], build.HERE.parent, environment.get("PYTHONPATH")]
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}

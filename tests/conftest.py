import gc
import os
import time
import types

import pytest

pytest.register_assert_rewrite("helpers")
_LONGEST = (
    "tests/kernels/test_gpu_check.py",
    "tests/distributed/",
    "tests/stream/test_real_steps.py",
    "tests/frameworks/test_trl_on_cuda.py",
)
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers share the cores.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Files that take minutes start first."""
    items.sort(key=lambda item: not item.nodeid.startswith(_LONGEST))


def pytest_configure(config):
    config.option.loadscopereorder = False  # Or xdist starts with the files that have most tests.
    config.pluginmanager.import_plugin("mock_gpu.plugin")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _time_limits_ignore_the_load():
    """Tests give the planner fractions of a second, which a busy machine must not use up."""
    from autoremat.planner.search import clock

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "time", types.SimpleNamespace(monotonic=time.process_time))
        yield


@pytest.fixture(autouse=True, scope="module")
def _the_collector_skips_what_is_imported():
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _graph_checks():
    import graph_checks

    graph_checks.install()
    return graph_checks


@pytest.fixture(autouse=True)
def _every_graph_is_sound(_graph_checks):
    with _graph_checks.no_fault_unseen():
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOREMAT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"

import io
import multiprocessing
import sys

import pytest
import torch
from torch import nn

import autoremat
from autoremat import cache, progress
from autoremat.devices import costs
from autoremat.planner.search.search import Search
from autoremat.planning import solves

from helpers import QUICK


def planned(budget="50%"):
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(24, 24), nn.GELU())))
    return autoremat.plan(model, budget, (torch.randn(512, 24),), time_limit=QUICK)


@pytest.fixture
def work(monkeypatch, empty_cache):
    """Counts measurements and solves. Clearing it also forgets what is in memory."""

    class Work(list):
        def clear(self):
            super().clear()
            costs._OUTCOMES.clear()

    done = Work()

    def counted(real, name):
        return lambda *args, **kwargs: done.append(name) or real(*args, **kwargs)

    for owner, name in ((costs, "measure"), (solves, "solve")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name), name))
    return done


def test_a_warm_cache_measures_and_solves_nothing(work):
    cold = planned()
    assert {*work} == {"measure", "solve"}
    work.clear()
    assert str(planned()) == str(cold)
    assert not work


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda b: b[:-9], lambda b: b.replace(b"1", b"2")]
)
def test_damaged_entries_are_rebuilt(work, empty_cache, damage):
    planned()
    for path in empty_cache.rglob("*.json"):
        path.write_bytes(damage(path.read_bytes()))
    work.clear()
    report = planned()
    assert {*work} == {"measure", "solve"}
    assert report.predicted_peak <= report.budget
    work.clear()
    planned()
    assert not work


def test_another_version_has_its_own_entries(work, monkeypatch):
    planned()
    monkeypatch.setattr(autoremat, "__version__", "0.0.0")
    work.clear()
    planned()
    assert {*work} == {"measure", "solve"}


def test_a_folder_that_cannot_be_written_warns_and_plans(empty_cache):
    empty_cache.write_text("a file, not a folder")
    with pytest.warns(UserWarning, match="AUTOREMAT_CACHE_DIR"):
        assert planned().overhead > 0


def hammer(number):
    for _ in range(150):
        cache.store("test", "key", [number] * 2000)
        value = cache.load("test", "key")
        if value is None or len(set(value)) != 1:
            sys.exit(1)


def test_readers_never_see_half_an_entry(empty_cache):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=hammer, args=(number,)) for number in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(list(empty_cache.rglob("*.*"))) == 1


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_a_line_on_a_terminal_and_else_in_the_log(
    monkeypatch, empty_cache, caplog, is_terminal
):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", Stream())
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    caplog.set_level("WARNING", "autoremat.progress")
    planned()
    assert ("autoremat" in sys.stderr.getvalue()) == is_terminal
    assert caplog.text.count("solving") == (not is_terminal)


def test_an_interrupted_solve_leaves_the_model_as_it_was(monkeypatch, empty_cache):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(24, 24), nn.GELU())))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Search, "refine", interrupt)
        autoremat.optimize(model, "50%", example_inputs=(torch.randn(512, 24),))
    assert all("forward" not in vars(module) for module in model.modules())
    assert planned().overhead > 0

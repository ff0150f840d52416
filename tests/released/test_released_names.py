"""Every name, argument and flag of release 0.1.0, from the listing that it wrote."""

import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import released_kit as kit
import torch

import autoremat
from autoremat import _released
from autoremat.cli import main

LISTING = json.loads((kit.FIXTURES / "listing.json").read_text())
PICKLES = sorted(kit.FIXTURES.glob("*.pt"))
HOMES = set((Path(__file__).parent / "pickled_names.txt").read_text().split())
"""All that pickles have named since 0.1.0. Lines are only ever added."""


def assert_takes(now, then, name):
    """The old arguments keep their kinds, defaults and places. New ones are optional."""
    if then is None:
        return
    positional = [entry for entry in then if entry[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional, name
    assert [entry for entry in then if entry not in now] == [], name
    required = [e for e in now if e[2] is None and not e[1].startswith("VAR")]
    assert [entry for entry in required if entry not in then] == [], name


@pytest.mark.parametrize("name", LISTING["names"])
def test_a_released_name_takes_what_it_took(name):
    value = kit.resolve(name)
    now, then = kit.describe(value), LISTING["names"][name]
    assert_takes(now["parameters"], then["parameters"], name)
    assert set(then.get("bases", ())) <= set(now.get("bases", ()))
    for member, parameters in then.get("members", {}).items():
        assert member in now["members"]
        assert_takes(now["members"][member], parameters, member)


def test_every_command_and_flag():
    now = kit.flags(main)
    for command, flags in LISTING["commands"].items():
        for flag, then in flags.items():
            found = now[command][flag]
            assert set(then["choices"]) <= set(found["choices"]), (command, flag)
            assert found | {"choices": []} == then | {"choices": []}, (command, flag)
        assert not [f for f, new in now[command].items() if new["required"] and f not in flags]


def test_every_operator():
    kit.resolve("autoremat.kernels.ops:uses_triton")
    for name, schema in LISTING["operators"].items():
        now = getattr(torch.ops.autoremat, name).default._schema
        assert now.is_backward_compatible_with(torch._C.parse_schema(schema)), name


def test_old_modules_import_without_torch():
    script = """
import sys
from autoremat.distributed.layout import PipelineLayout
from autoremat.passes.errors import CaptureError
from autoremat.budgets import Budget
import autoremat.patch, autoremat.planner
assert Budget is autoremat.Budget and CaptureError is autoremat.CaptureError
assert "torch" not in sys.modules
"""
    root = Path(autoremat.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_tables_are_true():
    root = Path(autoremat.__file__).parent
    for module in (*_released._GONE, *autoremat.__all__):
        path = root / module.replace(".", "/")
        assert not path.with_suffix(".py").exists() and not (path / "__init__.py").exists(), module
    for module, names in _released._HOMES.items():
        for name in names:
            assert _released.load(name).__module__ == f"autoremat.{module}"
    stored = (kit.names_in(path.read_bytes()) for path in kit.FIXTURES.rglob("*.pt"))
    modules = {name.partition(":")[0] for names in stored for name in names}
    assert {f"autoremat.{module}" for module in _released._GONE} <= modules
    with pytest.raises(ImportError, match="cannot import name 'absent'"):
        from autoremat.policy import absent  # noqa: F401


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.stem)
def test_a_pickle_made_today_names_only_recorded_homes(path):
    """If not, add the name to pickled_names.txt. If it has moved, tell _released.py as well."""
    again = kit.saved(torch.load(path, weights_only=False))
    assert kit.names_in(again) - HOMES == set()


def test_every_recorded_home_is_still_found():
    for name in sorted(HOMES):
        assert callable(kit.resolve(name)), name


def test_a_new_pickle_of_a_model_a_step_or_a_report_names_one_function():
    policy = autoremat.Policy(recompute_granularity="full")
    report = autoremat.load_plan(kit.FIXTURES / "plan-head.json")
    options = {"policy": policy, "offload": "1GiB"}
    model = autoremat.optimize(kit.build(kit.Stack), "min", plan=report, **options)
    plain = kit.build(kit.Stack)
    step = autoremat.compile_step(plain, "min", optimizer=kit.adamw(plain), **options)
    data = kit.saved([model, model.forward.__func__, step, report])
    assert kit.names_in(data) == {"autoremat._released:unpickle"}
    again, _, _, copied = torch.load(io.BytesIO(data), weights_only=False)
    assert again.forward.options == model.forward.options and copied == report
    with pytest.raises(TypeError, match="DataParallel"):
        again._replicate_for_data_parallel()


def test_a_pickle_from_a_newer_release_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_released, "VERSION", _released.VERSION + 1)
        data = pickle.dumps(autoremat.optimize(torch.nn.Linear(2, 2), "min"))
    with pytest.raises(pickle.UnpicklingError, match="Upgrade autoremat"):
        pickle.loads(data)

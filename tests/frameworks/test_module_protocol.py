"""An optimized model is still a module: it saves, copies, moves and compiles like one."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

import autoremat

import models
from helpers import assert_same, assert_trains_alike, outcome, train_step, twins

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")


def unchanged(model, x):
    return x


def reads_a_value(model, x):
    return models.to_the_tape(x)


def step(model):
    return train_step(model, models.rows())


@pytest.fixture(params=[unchanged, reads_a_value], ids=["whole", "regions"])
def trained(request):
    model, plain = twins(models.Wrapped(request.param), "1MB")
    outcome(model, step)
    return model, plain


def _saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_names_and_types_stay(trained):
    model, plain = trained
    assert type(model) is type(plain)
    assert repr(model) == repr(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert list(model.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_loading_weights(trained, assign):
    for twin in trained:
        twin.load_state_dict({k: 2 * v for k, v in twin.state_dict().items()}, assign=assign)
    assert_trains_alike(*trained, step, steps=1)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), _saved_and_loaded],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_zeroing_a_copy_changes_only_the_copy(trained, duplicate):
    model, plain = trained
    twin = duplicate(model)
    assert_trains_alike(twin, plain, step, steps=1)
    for weight in twin.after.parameters():
        nn.init.zeros_(weight)
    assert twin(*models.rows()) == 0
    with torch.no_grad():
        assert twin(*models.rows()) == 0
    assert_trains_alike(model, plain, step, steps=1)


def test_a_copy_of_a_child_is_plain(trained):
    child = copy.deepcopy(trained[0].before)
    nn.init.zeros_(child[2].weight), nn.init.zeros_(child[2].bias)
    assert not child(*models.rows()).any()
    assert_trains_alike(*trained, step, steps=1)


def test_a_moving_average(trained):
    def averaged(model):
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            step(model)
            optimizer.step()
            average.update_parameters(model)
        return {"loss": average(*models.rows())}

    assert_same(*map(averaged, trained))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to(trained, dtype):
    inputs = (models.rows()[0].to(dtype),)
    assert_trains_alike(*(twin.to(dtype) for twin in trained), lambda m: train_step(m, inputs))


def test_to_channels_last():
    model, inputs = models.dense()
    model, plain = twins(model, "90%", example_inputs=inputs)
    moved = (twin.to(memory_format=torch.channels_last) for twin in (model, plain))
    assert_trains_alike(*moved, lambda m: train_step(m, inputs), steps=1)


@pytest.mark.parametrize("in_place", [False, True])
def test_torch_compile_runs_the_plan(trained, in_place):
    model, plain = trained
    torch.compiler.reset()
    compiled = model if in_place else torch.compile(model, backend="eager")
    if in_place:
        model.compile(backend="eager")
    assert_trains_alike(model, plain, lambda m: step(compiled if m is model else m))
    with torch.no_grad():
        assert compiled(*models.rows()) == plain(*models.rows())


def test_optimizing_a_compiled_model():
    model, plain = (torch.compile(models.Wrapped(unchanged), backend="eager") for _ in range(2))
    autoremat.optimize(model, "90%", exact=True)
    with pytest.warns(UserWarning, match="runs it uncompiled"):
        assert_trains_alike(model, plain, step)


def test_restore_leaves_nothing_behind(trained):
    model, plain = trained
    autoremat.restore(model)
    assert [list(vars(m)) for m in model.modules()] == [list(vars(m)) for m in plain.modules()]
    assert b"autoremat" not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "export",
    [
        pytest.param(
            lambda model, inputs: torch.jit.trace(model, inputs),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript"),
        ),
        lambda model, inputs: torch.export.export(model, inputs).module(),
        lambda model, inputs: torch.fx.symbolic_trace(model),
    ],
    ids=["jit.trace", "export", "fx"],
)
def test_exporting_sees_the_model_as_written(export):
    model, plain = twins(models.Wrapped(unchanged), "90%")
    exported = export(model, models.rows())
    with torch.no_grad():
        assert exported(*models.rows()) == plain(*models.rows())
    assert_trains_alike(model, plain, step, steps=1)
    assert not autoremat.report(model).opaque


def test_a_copy_leaves_the_optimizer_behind():
    model = models.Wrapped(unchanged)
    autoremat.optimize(model, "auto", optimizer=torch.optim.Adam(model.parameters()))
    assert b"Adam" not in pickle.dumps(model)

"""Saving and loading in one process."""

import numpy as np
import pytest
import torch
from checkpoint_kit import Chunk, Rank, bits, convert
from torch import nn
from torch.optim import lr_scheduler

import autoremat
from autoremat.distributed import CheckpointError, PipelineLayout, load_checkpoint, save_checkpoint

ONE = PipelineLayout(layers=3, pp=1)


def stack(count=3):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


def step(model, optimizer, scheduler=None):
    model(torch.ones(2, 4, dtype=next(model.parameters()).dtype)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if scheduler is not None:
        scheduler.step()


@pytest.mark.parametrize("mixed", [False, True])
def test_training_continues_as_if_uninterrupted(tmp_path, mixed):
    first = Rank.trained(3, mixed=mixed)
    first.save(tmp_path / "c")
    expected = first.train(3), torch.rand(2).tolist()
    second = Rank(ONE, seed=5, mixed=mixed)
    assert load_checkpoint(tmp_path / "c", second.whole, ONE, **second.state) == 2
    assert (second.train(3), torch.rand(2).tolist()) == expected


def test_optimized_and_plain_models_load_each_other(tmp_path):
    plain, planned = Rank.trained(3), Rank(ONE, seed=5)
    autoremat.optimize(planned.whole, "1MiB", exact=True)
    planned.train(1)
    load_checkpoint(plain.save(tmp_path / "a"), planned.whole, ONE, **planned.state)
    assert planned.train(2) == plain.train(2)
    other = Rank(ONE, seed=6)
    load_checkpoint(planned.save(tmp_path / "b"), other.whole, ONE, **other.state)
    assert other.differences(plain.facts()) == []


def test_saving_before_the_first_step_adds_no_optimizer_state(tmp_path):
    fresh, used = Rank(ONE), Rank.trained(3, seed=5)
    load_checkpoint(fresh.save(tmp_path / "c"), used.whole, ONE, **used.state)
    assert not fresh.optimizer.state and not used.optimizer.state
    assert used.train(2) == fresh.train(2)


def test_layers_may_be_numbered_globally_or_left_as_placeholders(tmp_path):
    whole, layout = stack(4), PipelineLayout(layers=4, pp=2)
    save_checkpoint(tmp_path / "c", whole, PipelineLayout(layers=4, pp=1))
    for chunk in (stack(4)[2:], nn.Sequential(nn.Identity(), nn.Identity(), *stack(2)), stack(2)):
        load_checkpoint(tmp_path / "c", chunk, layout, rank=1)
        assert bits(list(chunk.parameters())) == bits(list(whole[2:].parameters()))


def test_compile_wrappers_do_not_enter_the_names(tmp_path):
    saved, loaded = stack(), stack()
    saved[1] = torch.compile(saved[1], backend="eager")
    save_checkpoint(tmp_path / "c", torch.compile(saved, backend="eager"), ONE)
    load_checkpoint(tmp_path / "c", loaded, ONE)
    assert bits(list(loaded.parameters())) == bits(list(saved.parameters()))


def test_extra_state_is_restored(tmp_path):
    class Noted(nn.Linear):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    saved, loaded = (nn.Sequential(*stack(2), Noted(4, 4)) for _ in range(2))
    saved[2].note = {"scale": 3}
    save_checkpoint(tmp_path / "c", saved, ONE)
    load_checkpoint(tmp_path / "c", loaded, ONE)
    assert loaded[2].note == {"scale": 3}


def test_a_loading_hook_that_raises_is_said_to_leave_the_state_partly_loaded(tmp_path):
    model = stack()
    save_checkpoint(tmp_path / "c", model, ONE)
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(CheckpointError, match=r"ZeroDivisionError.* partly loaded"):
        load_checkpoint(tmp_path / "c", model, ONE)


def test_fp32_state_of_bf16_weights_is_not_rounded(tmp_path):
    models = [stack().bfloat16() for _ in range(2)]
    saved, loaded = (torch.optim.SGD(model.parameters(), momentum=0.9) for model in models)
    for parameter in models[0].parameters():
        saved.state[parameter]["momentum_buffer"] = torch.rand(parameter.shape)
    save_checkpoint(tmp_path / "c", models[0], ONE, optimizer=saved)
    load_checkpoint(tmp_path / "c", models[1], ONE, optimizer=loaded)
    assert bits(loaded.state_dict()) == bits(saved.state_dict())


SCHEDULERS = {
    "numpy lambda": lambda o: lr_scheduler.LambdaLR(o, lambda n: np.cos(n / 10)),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [9 * g["lr"] for g in o.param_groups], 9),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.MultiStepLR(o, [1])], [3]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_group_for_each_layer_follows_its_layer(tmp_path, schedule):
    def build(layers, rate):
        model = stack(len(layers))
        pairs = zip(layers, model, strict=True)
        groups = [{"params": m.parameters(), "lr": rate * (i + 1)} for i, m in pairs]
        optimizer = torch.optim.Adam(groups)
        return model, optimizer, schedule(optimizer)

    whole = build(range(4), 0.01)
    step(*whole)
    one, two = (PipelineLayout(layers=4, pp=pp) for pp in (1, 2))
    save_checkpoint(tmp_path / "c", whole[0], one, optimizer=whole[1], scheduler=whole[2])
    late = build(range(2, 4), 0.5)
    load_checkpoint(tmp_path / "c", late[0], two, optimizer=late[1], scheduler=late[2], rank=1)
    for _ in range(4):
        step(*whole)
        step(*late)
        assert late[2].get_last_lr() == whole[2].get_last_lr()[2:]


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.NAdam])
def test_an_optimizer_for_each_chunk_loads_into_one(tmp_path, kind):
    chunks, whole = [stack(2), stack(2)], stack(4)
    optimizers = [kind(chunk.parameters()) for chunk in chunks]
    for pair in zip(chunks, optimizers, strict=True):
        step(*pair)
    layout = PipelineLayout(layers=4, pp=1, vpp=2)
    save_checkpoint(tmp_path / "c", chunks, layout, optimizer=optimizers)
    optimizer = kind(whole.parameters())
    load_checkpoint(tmp_path / "c", whole, PipelineLayout(layers=4, pp=1), optimizer=optimizer)
    expected = [state for each in optimizers for state in each.state.values()]
    assert bits([optimizer.state[p] for p in whole.parameters()]) == bits(expected)


def test_plain_torch_reads_the_weights(tmp_path):
    saved, loaded = stack(), stack()
    save_checkpoint(tmp_path / "a", saved, ONE)
    folder = convert(tmp_path / "a", tmp_path / "b", "--pp", 3)
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.load({"model": loaded.state_dict()}, checkpoint_id=folder)
    assert bits(loaded.state_dict()) == bits(saved.state_dict())


def widen(rank):
    rank.whole.layers[2].up = nn.Linear(4, 9)


def regroup(rank):
    rank.optimizer = torch.optim.AdamW(rank.whole.parameters())
    rank.scheduler = None


def use_sgd(rank):
    rank.optimizer = torch.optim.SGD([{"params": g["params"]} for g in rank.optimizer.param_groups])
    rank.scheduler = None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (widen, r"'model.layers.2.up.weight' is float32\[8, 4\] in the checkpoint, but .*\[9, 4\]"),
        (lambda r: r.whole.double(), r"'model.embed.weight' is float32.* but float64"),
        (lambda r: r.whole.add_module("gate", nn.PReLU()), "has no 'model.gate.weight'"),
        (lambda r: delattr(r.whole.layers[1], "count"), "'layers.1.count', which the model lacks"),
        (lambda r: r.whole.layers.pop(2), "3 layers 0 to 2, but its module has 2 under 'layers'"),
        (regroup, "one parameter group here, but were saved with different 'lr'"),
        (use_sgd, "which SGD lacks"),
        (lambda r: setattr(r, "scheduler", lr_scheduler.StepLR(r.optimizer, 2)), "StepLR lacks"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_changed(tmp_path, change, message):
    Rank.trained(3).save(tmp_path / "c")
    rank = Rank(ONE, seed=5)
    change(rank)
    before = bits(rank.whole.state_dict())
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path / "c", rank.whole, ONE, **rank.state)
    assert bits(rank.whole.state_dict()) == before


def test_state_that_was_not_saved_cannot_be_asked_for(tmp_path):
    rank = Rank.trained(3, mixed=True)
    save_checkpoint(tmp_path / "weights", rank.whole, ONE)
    rank.save(tmp_path / "most", scheduler=None)
    for folder, state, message in [
        ("weights", {"optimizer": torch.optim.SGD(rank.whole.parameters())}, "no optimizer state"),
        ("weights", {"master_weights": rank.masters}, "no 'master.embed.weight'"),
        ("weights", {"generators": {"data": rank.data}}, "no generator 'data'"),
        ("most", rank.state, "no scheduler"),
        ("most", {"optimizer": torch.optim.AdamW(rank.whole.parameters())}, "lose precision"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(tmp_path / folder, rank.whole, ONE, **state)
    with pytest.raises(CheckpointError, match="has 3 layers, but the layout has 4"):
        load_checkpoint(tmp_path / "most", rank.whole, PipelineLayout(layers=4, pp=1))


def test_tied_copies_that_differ_are_refused(tmp_path):
    untied = Rank.trained(3, tie=False)
    with pytest.raises(CheckpointError, match=r"'model.embed.weight' in rank 0 differs from"):
        untied.save(tmp_path / "c", tied=[("embed.weight", "head.weight")])
    with pytest.raises(CheckpointError, match=r"No rank has the tied name 'lm_head.weight'"):
        untied.save(tmp_path / "c", tied=[("embed.weight", "lm_head.weight")])
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(CheckpointError, match=r"ties 'embed.weight' to 'head.weight'"):
        load_checkpoint(untied.save(tmp_path / "c"), Chunk(range(3), 3), ONE)


def test_a_save_that_could_not_be_resumed_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="No process is saving pipeline rank 1"):
        Rank(PipelineLayout(layers=4, pp=2)).save(tmp_path / "c")
    with pytest.raises(CheckpointError, match="master_weights="):
        Rank(ONE, mixed=True).save(tmp_path / "c", master_weights=None)
    rank = Rank(ONE)
    rank.scheduler.where = tmp_path
    with pytest.raises(CheckpointError, match="scheduler's state would not load"):
        rank.save(tmp_path / "c")
    twins = nn.ModuleDict({"encoder": stack(), "decoder": stack()})
    with pytest.raises(CheckpointError, match=r"'decoder', 'encoder' could be .* layer_prefix="):
        save_checkpoint(tmp_path / "c", twins, ONE)
    assert list(tmp_path.iterdir()) == []

"""Parked weights on the CPU, where a folder holds them and their values can be compared."""

import copy
import functools
import io
import json
import multiprocessing
import pickle
import platform
import shutil
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import autoremat
from autoremat.devices import HOST, folder, homes
from autoremat.devices.parked import is_parked

import meter
from helpers import QUICK, assert_same, outcome, peak


def llama(layers=2, **settings):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=256, num_hidden_layers=layers,
        num_attention_heads=4, num_key_value_heads=2, **settings,
    )  # fmt: skip
    lora = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(hf.LlamaForCausalLM(config), lora)


def step(model, length=24):
    ids = torch.randint(256, (2, length), generator=torch.Generator().manual_seed(length))
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


def frozen_bytes(model):
    return sum(weight.nbytes for weight in model.parameters() if is_parked(weight))


def staying():
    return homes.residents(HOST).nbytes


def whole_peak(model, step=step):
    """With the weights that earlier steps have left in memory."""
    before = staying()
    return before + peak(model, step)


@pytest.fixture
def pair(tmp_path):
    """A parked model and a plain one."""
    yield autoremat.park(llama(), "cpu", folder=tmp_path), llama()
    homes.residents(HOST).trim(0)


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of the copies that have been started."""

    def copy(self, storage, extents, is_out, plainly=folder.Folder.copy):
        sizes.extend([storage.nbytes()] * (not is_out))
        return plainly(self, storage, extents, is_out)

    sizes = []
    monkeypatch.setattr(folder.Folder, "copy", copy)
    return sizes


def test_without_a_budget_each_weight_is_fetched_as_it_is_used(pair):
    model, plain = pair
    assert_same(outcome(model, step), outcome(plain, step))
    largest = max(weight.nbytes for weight in model.parameters())
    assert peak(model, step) <= peak(plain, step) + largest
    assert frozen_bytes(model) > 10 * largest


@pytest.mark.parametrize(
    "options",
    [{"exact": True}, {"exact": True, "offload": True}, {}],
    ids=["exact", "offload", "default"],
)
def test_a_budget_far_below_the_weights_holds_at_every_length(options, pair):
    model, plain = pair
    budget = frozen_bytes(model) // 3
    autoremat.optimize(model, budget, time_limit=QUICK, **options)
    close = {} if options else {"rtol": 1e-4, "atol": 1e-6}
    for length in (24, 24, 17, 20):
        each = functools.partial(step, length=length)
        assert whole_peak(model, each) <= budget
        assert_same(outcome(model, each), outcome(plain, each), **close)
    assert not autoremat.report(model).opaque


def test_when_everything_fits_nothing_is_fetched_after_the_first_step(pair, fetched):
    model, plain = pair
    autoremat.optimize(model, "64MiB", exact=True, time_limit=QUICK)
    step(model)
    model.zero_grad()
    assert sum(fetched) == frozen_bytes(model) == staying()
    fetched.clear()
    for length in (24, 17, 20):
        each = functools.partial(step, length=length)
        assert_same(outcome(model, each), outcome(plain, each))
    with torch.no_grad():
        model(torch.ones(1, 5, dtype=torch.long))
    assert fetched == []


def test_the_report_has_the_weights_traffic(pair, fetched, tmp_path):
    model, _ = pair
    autoremat.optimize(model, frozen_bytes(model) * 3 // 4, exact=True, time_limit=QUICK)
    step(model)
    fetched.clear()
    step(model)
    autoremat.report(model).save(tmp_path / "plan.json")
    report = autoremat.load_plan(tmp_path / "plan.json")
    figures = json.loads(report.to_json())
    assert figures["version"] == 4 and staying() > 0
    assert figures["parked"] == {
        "bytes": frozen_bytes(model),
        "staying": staying(),
        "fetched": sum(fetched),
    }
    assert "parked weights" in str(report) and "fetched weights" in str(report)
    report.to_html(tmp_path / "plan.html", time_limit=0.1)
    twin = autoremat.park(llama(), "cpu", folder=tmp_path)
    assert torch.equal(step(autoremat.optimize(twin, report.budget, plan=report)), step(model))


@pytest.mark.parametrize("has_pointer", [False, True], ids=["in pieces", "on the tape"])
def test_a_block_with_a_parked_teacher(has_pointer, pair, tmp_path):
    def distil(model, teacher):
        ids = torch.arange(48).view(2, 24)
        if has_pointer:
            torch.zeros(1).data_ptr()
        with torch.no_grad():
            wanted = teacher(ids, use_cache=False).logits
        loss = (model(ids, use_cache=False).logits - wanted).square().mean()
        (loss * (loss.item() > 0)).backward()
        return loss.detach()

    def within(model):
        with autoremat.within(budget, exact=True, time_limit=QUICK):
            return distil(model, parked)

    (model, plain), teacher = pair, llama(1).requires_grad_(False)
    parked = autoremat.park(copy.deepcopy(teacher), "cpu", folder=tmp_path)
    budget, expected = frozen_bytes(model) // 2, outcome(plain, lambda m: distil(m, teacher))
    with pytest.warns(UserWarning, match="tape") if has_pointer else torch.enable_grad():
        assert whole_peak(model, within) <= budget
    for _ in range(2):
        assert whole_peak(model, within) <= budget
        assert_same(outcome(model, within), expected)


@pytest.mark.parametrize("budget", [None, "1200KiB"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_and_generate(mode, budget, pair):
    model, plain = pair
    if budget:
        step(autoremat.optimize(model, budget, exact=True, time_limit=QUICK))
    ids, made = torch.arange(16).view(2, 8), []
    with mode():
        assert torch.equal(model(ids).logits, plain(ids).logits)
        before = staying()
        used = meter.peak(lambda: made.append(model.generate(ids, max_new_tokens=4)))
        assert torch.equal(made[0], plain.generate(ids, max_new_tokens=4))
    assert min(before, staying()) + used <= 1200 << 10


def test_reading_the_model_gives_its_values(tmp_path):
    plain = llama(1, tie_word_embeddings=True).base_model.unload().requires_grad_(False)
    model = autoremat.park(copy.deepcopy(plain), "cpu", folder=tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert is_parked(model.to("cpu").float().lm_head.weight)
    model.save_pretrained(tmp_path / "saved")
    torch.save(model.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    for found in (
        model.state_dict(),
        hf.LlamaForCausalLM.from_pretrained(tmp_path / "saved").state_dict(),
        torch.load(io.BytesIO(file.getvalue())),
        pickle.loads(pickle.dumps(model)).state_dict(),
        twin.state_dict(),
    ):
        assert found.keys() == plain.state_dict().keys()
        assert all(torch.equal(found[name], value) for name, value in plain.state_dict().items())
    twin.lm_head.weight.zero_()
    weight, expected = model.lm_head.weight, plain.lm_head.weight
    assert weight.tolist() == expected.tolist() and (weight.numpy() == expected.numpy()).all()
    assert weight[3, 5].item() == expected[3, 5].item() and "tensor([[" in repr(weight)
    assert torch.equal(weight.T[2:5, ::3].contiguous(), expected.T[2:5, ::3])


def doubled_by_setting(model):
    weight = model.get_input_embeddings().weight
    weight.data = weight.data * 2


def set_and_put_back(model):
    weight = model.get_input_embeddings().weight
    old, weight.data = weight.data, torch.zeros(weight.shape)
    weight.data = old


def pickled_and_doubled(model):
    weight = model.get_input_embeddings().weight
    ForkingPickler.dumps(weight)
    weight.mul_(2)
    assert weight.tolist() == weight.clone().tolist()


WRITES = {
    "merge": lambda model: model.merge_adapter(),
    "safe merge": lambda model: model.merge_adapter(safe_merge=True),
    "load": lambda model: model.load_state_dict(
        {k: v * 2 for k, v in llama().state_dict().items()}
    ),
    "through a view": lambda model: model.get_input_embeddings().weight[3:200:2].T.mul_(3),
    "state_dict": lambda model: [value.add_(0.01) for value in model.state_dict().values()],
    "after sharing": lambda model: model.share_memory().get_input_embeddings().weight.mul_(2),
    "after pickling": pickled_and_doubled,
    "foreach": lambda model: torch._foreach_mul_([w.data for w in model.parameters()], 0.9),
    "set": doubled_by_setting,
    "put back": set_and_put_back,
    "unfreeze": lambda model: model.get_output_embeddings().requires_grad_(),
    "cast": lambda model: model.double(),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_never_lost_though_a_copy_stays_in_memory(name, pair):
    def ask(model):
        """A merged model has nothing to train."""
        return model(torch.arange(8)[None]).logits.detach() if "merge" in name else step(model)

    model, plain = pair
    step(autoremat.optimize(model, "64MiB", exact=True, time_limit=QUICK))
    assert staying() == frozen_bytes(model)
    for each in pair:
        each.zero_grad()
        WRITES[name](each)
    assert_same(outcome(model, ask), outcome(plain, ask))


def test_a_cast_leaves_them_parked_and_an_update_of_all_takes_one_at_a_time(pair):
    model, plain = pair
    before = frozen_bytes(model)
    assert frozen_bytes(model.bfloat16()) == before // 2
    ours, theirs = ([w.data for w in m.parameters()] for m in (model, plain.bfloat16()))
    assert meter.peak(lambda: torch._foreach_lerp_(ours, theirs, 0.5)) < before // 8


def test_weights_that_share_memory_with_others_stay_where_they_are():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    model[1:].requires_grad_(False)
    model[1].weight.data = model[0].weight.data.T
    assert [is_parked(layer.weight) for layer in autoremat.park(model, "cpu")] == [0, 0, 1]


def test_a_forked_worker_can_use_them(pair):
    weight = pair[0].get_input_embeddings().weight
    weight.clone()
    worker = multiprocessing.get_context("fork").Process(target=weight[0].clone, daemon=True)
    worker.start(), worker.join(20)
    assert worker.exitcode == 0


def test_a_write_between_the_passes_is_an_error_as_in_plain_pytorch(pair):
    model = autoremat.optimize(pair[0], "64MiB", exact=True, time_limit=QUICK)
    loss = model(torch.ones(1, 4, dtype=torch.long), use_cache=False).logits.sum()
    model.get_output_embeddings().weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def test_no_operator_writes_over_a_copy_that_stays(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight[0] += x.sum() * 0 + 1 if self.counts else 0
            return x @ (self.weight * 2).tanh() + self.bias

    for counts in (False, True):
        plain = Scaled(64, 64)
        plain.counts, plain.weight.requires_grad = counts, False
        model = autoremat.park(copy.deepcopy(plain), "cpu", folder=tmp_path)
        autoremat.optimize(model, "1MiB", time_limit=QUICK)
        for _ in range(3):
            assert torch.equal(model(torch.ones(2, 64)), plain(torch.ones(2, 64)))


def test_a_refusal_names_park_where_weights_are_the_cause(recwarn):
    model = autoremat.optimize(llama(), autoremat.Budget(total="2MiB"), time_limit=QUICK)
    with pytest.raises(autoremat.BudgetError, match=r"autoremat\.park"):
        step(model)
    assert whole_peak(autoremat.park(model, "cpu")) <= 2 << 20
    assert not [each for each in recwarn if each.category is autoremat.BudgetWarning]


def test_too_little_room_is_refused_before_anything_moves(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    model = llama()
    with pytest.raises(autoremat.BudgetError, match=r"room for 768\.0 KiB.* take 3\.5 MiB"):
        autoremat.park(model, "cpu", folder=tmp_path)
    assert frozen_bytes(model) == 0
    with pytest.raises(FileNotFoundError, match="not a folder"):
        autoremat.park(model, "cpu", folder=tmp_path / "none")
    with pytest.raises(ValueError, match="meta"):
        autoremat.park(model.to("meta"), "cpu")


def in_4_bits(model):
    bnb = pytest.importorskip("bitsandbytes")
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            old = layer.base_layer
            new = bnb.nn.Linear4bit(*old.weight.shape[::-1], False, torch.float32, quant_type="nf4")
            new.weight = bnb.nn.Params4bit(old.weight.data, quant_type="nf4", module=new)
            layer.base_layer = new
    return model.train()


def test_4_bit_weights_are_parked_with_their_scales(tmp_path):
    model = autoremat.park(in_4_bits(llama()), "cpu", folder=tmp_path)
    plain = in_4_bits(llama()).to("cpu")
    weight = model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
    assert type(weight).__name__ == "Params4bit" and is_parked(weight.quant_state.absmax)
    assert_same(outcome(model, step), outcome(plain, step))
    autoremat.optimize(model.to("cpu"), "1500KiB", exact=True, time_limit=QUICK)
    assert whole_peak(model) <= 1500 << 10 and not autoremat.report(model).opaque
    assert_same(outcome(model, step), outcome(plain, step))
    assert_same(dict(model.state_dict()), dict(plain.state_dict()))


def convolutional():
    torch.manual_seed(0)
    layers = (m for _ in range(10) for m in (nn.Conv2d(64, 64, 3, padding=1), nn.GELU()))
    model = nn.Sequential(*layers)
    for layer in model[::2]:
        layer.weight.requires_grad_(False)
    return model


@pytest.mark.parametrize("way", ["compile", "compile_step", "example_inputs", "autocast"])
def test_other_ways_to_run_a_step(way, tmp_path):
    def step(model):
        with torch.autocast("cpu", enabled=way == "autocast"):
            loss = model(x).float().square().mean()
        loss.backward()
        return loss.detach()

    model, x = autoremat.park(convolutional(), "cpu", folder=tmp_path), torch.randn(2, 64, 8, 8)
    options = {"compile": way == "compile", "time_limit": QUICK}
    options |= {"example_inputs": (x,)} if way == "example_inputs" else {}
    ours = step
    if way == "compile_step":
        whole = autoremat.compile_step(model, "1MiB", loss_fn=lambda m: m(x).square().mean())
        ours = lambda _: whole()  # noqa: E731
    else:
        autoremat.optimize(model, "1MiB", **options)
    for _ in range(2):
        assert_same(outcome(model, ours), outcome(convolutional(), step), rtol=1e-4, atol=1e-7)
        assert whole_peak(model, ours) <= 1 << 20
    if way == "example_inputs":
        assert autoremat.verify(model, (x,)).ok


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's heap.")
def test_fetched_weights_do_not_pile_up_in_the_heap():
    script = """
import re, torch, autoremat
resident = lambda: int(re.findall(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[0]) << 10
torch.empty(30 << 20, dtype=torch.uint8)  # From now on, glibc takes such blocks from its heap.
model = autoremat.park(torch.nn.Linear(1024, 1024).requires_grad_(False), "cpu")
x = model(torch.ones(1, 1024))
before, kept = resident(), []
for _ in range(200):
    kept += [model(x), *(torch.empty(size) for size in range(1, 200, 8))]
print(resident() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 128 << 20

import pytest

from autoremat.values.layers import largest_stack, layers_of, numbered

ATTENTION = ["norm", "attn", "attn.q", "attn.k", "attn.v", "attn.o", "attn.drop"]
MLP = ["norm", "mlp", "mlp.up", "mlp.act", "mlp.drop", "mlp.down", "mlp.gate"]


def inside(outer, parts):
    return [f"{module}.{part}" for module in outer for part in parts]


def listed(name, count=2):
    return [f"{name}.{index}".lstrip(".") for index in range(count)]


BLOCKS = listed("blocks")
STAGED = inside(listed("stages"), listed("blocks"))
CASES = {
    "blocks": (inside(BLOCKS, ATTENTION + MLP), BLOCKS),
    "one block": (inside(BLOCKS[:1], ATTENTION + MLP), BLOCKS[:1]),
    "numbered halves": (inside(BLOCKS, inside(["0"], ATTENTION) + inside(["1"], MLP)), BLOCKS),
    "experts": (inside(BLOCKS, ATTENTION + inside(listed("experts", 4), MLP)), BLOCKS),
    "stages": (inside(STAGED, ATTENTION + MLP), STAGED),
    "convolutions": (inside(STAGED, inside(listed("units", 3), ["conv", "norm"])), STAGED),
    "flat": (listed("", 3), listed("", 3)),
    "a list in a list": (["0", *inside(listed("1"), ["0", "1"]), "2"], ["0", *listed("1"), "2"]),
}


@pytest.mark.parametrize(("modules", "layers"), CASES.values(), ids=CASES)
def test_a_layer_is_the_block_that_repeats(modules, layers):
    found = layers_of(["", "head", *modules])
    assert (found[""], found["head"]) == ("", "head")
    assert sorted(filter(numbered, set(found.values()))) == layers


def test_the_largest_stack():
    sizes = {"vision.0.up": 1, "vision.1.up": 1, "text.0.up": 2, "text.1.up": 2, "head": 9}
    assert largest_stack(sizes) == ("text", {"text.0.up": 0, "text.1.up": 1})
    assert largest_stack({"head": 9}) == ("", {})

"""`autoremat max-batch` and `max-seq`."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from autoremat.cli import flags
from autoremat.cli.console import echo_json, reporting
from autoremat.cli.questions import UNTRACEABLE, Question, asking, limit_of
from autoremat.values import budgets

if TYPE_CHECKING:
    from autoremat.api.capacity import Capacity

_PIECE = 256
"""The first length that is traced."""
_LENGTH_BITS = 8
"""A length is rounded down by less than 1%."""
_STEEP = 0.9
"""Where the added time climbs is told only below this share of the answer."""
_SHARES = 0.25, 0.1
"""Of added time. The search for the second starts from the plans of the first."""
_FEW_BLOCKS = 12
"""A model with no more blocks than this is quick to plan whole."""
_CHECKPOINTING = 'model.gradient_checkpointing_enable({"use_reentrant": True})'
"""The other kind cannot free the inputs that 8-bit layers hold on to."""
_WORDS = {"batch": ("batch", "samples", "a batch of one"), "seq": ("length", "tokens", "one token")}
"""For each size: its name, its unit and the smallest."""

_whole = click.option(
    "--whole", is_flag=True, help="Confirm with plans of the whole model, however deep. Slower."
)


@click.command("max-batch", epilog=flags.MODEL_NOTE)
@flags.together(flags.budget, flags.seq, flags.model, _whole, flags.as_json)
def max_batch(**request: Any) -> None:
    """Print the largest batch that fits a budget."""
    _answer("batch", **request)


@click.command("max-seq", epilog=flags.MODEL_NOTE)
@flags.together(flags.budget, flags.batch, flags.model, _whole, flags.as_json)
def max_seq(**request: Any) -> None:
    """Print the longest sequence that fits a budget."""
    _answer("seq", **request)


@reporting(Exception)
def _answer(key: str, budget: str, total: bool, whole: bool, as_json: bool, **request: Any) -> None:
    limit = limit_of(budget, total)
    if budgets.parse(limit).kind in ("share", "min"):
        raise click.UsageError(
            f"--budget {budget} grows with the {_WORDS[key][0]}. Give a size or auto."
        )
    with asking(sought=key, **request) as asked:
        if key == "seq" and "seq" not in asked.subject.sizes:
            raise click.UsageError(
                f"{request['model']} has no length to vary. Give a language model, or a function "
                "with the parameter seq."
            )
        size, found, notes = _search(key, asked, limit, whole, request.get("batch") or 1)
    card, line = asked.settings["hardware"], asked.line(limit)
    rows = [
        ("plain PyTorch", found["plain"], ""),
        ("full checkpointing", found["checkpointing"], ""),
        ("with a chunked loss", found["chunked"], ""),
    ]
    if asked.subject.is_traceable:
        for share, fits in sorted(found["within"].items()):
            rows += [("autoremat", fits, f"within {share} of added time")] * (0 < fits < size)
        rows += [("autoremat", size, f"with {found['overhead']:.0%} of added time")]
    else:
        line, notes = _CHECKPOINTING, [*notes, f"The answer is checkpointing's: {UNTRACEABLE}"]
    if as_json:
        answer = {key: size, "estimated": card is not None, **found}
        echo_json(f"max-{key}", **answer, line=line, notes=[asked.assumed, *notes])
        return
    click.echo(size)
    unit = _WORDS[key][1]
    lines = [f"An estimate for {card.name}. {asked.assumed}" if card else asked.assumed]
    for name, fits, time in rows:
        figure = f"{fits:>11,} {unit}" if fits else "does not fit".rjust(18)
        lines += [] if fits is None else [f"  {name:<20}{figure}  {time}".rstrip()]
    if found["steep_from"] is not None:
        lines += [
            f"Above about {found['steep_from']:,} {unit} the blocks' inputs no longer all fit, and "
            "the added time climbs. More host memory for them, by --offload, puts that off."
        ]
    if found["traced_blocks"] is not None:
        traced, blocks = found["traced_blocks"]
        lines += [f"The rows without autoremat come from {traced} of the {blocks} blocks."]
    click.echo("\n".join([*lines, *notes, f"To train so: {line}"]), err=True)


def _search(
    key: str, asked: Question, limit: budgets.BudgetLike, whole: bool, batch: int
) -> tuple[int, dict[str, Any], list[str]]:
    """The largest size, the JSON's other figures, and notes."""
    from autoremat.api.capacity import Capacity, Sizes
    from autoremat.api.estimates import options_of, resizer
    from autoremat.cli import huggingface
    from autoremat.devices import prices

    subject, settings, notes = asked.subject, dict(asked.settings), []
    mesh, options = settings.pop("mesh"), options_of(budgets.parse(limit), **settings)
    has_tokens = key == "seq" and subject.is_made_up
    positions, is_firm = huggingface.positions(subject.model) if has_tokens else (None, False)
    most = positions if positions and is_firm else Sizes.most
    least = subject.images.least_length if subject.images else 0
    first = min(max(_PIECE, least), most)
    sizes = Sizes(first, most, _LENGTH_BITS, least=least or 1) if key == "seq" else Sizes()

    def whole_samples(size: int) -> Any:
        return subject.inputs_at(**{key: size})

    def pieces(length: int) -> Any:
        return subject.inputs_at(batch=batch * -(-length // _PIECE), seq=min(length, _PIECE))

    inputs_of = whole_samples if key in subject.sizes else resizer(subject.inputs)
    capacity = Capacity(subject.model, options, inputs_of, sizes, mesh)
    if has_tokens and not least and capacity.is_unrolled():
        sizes, inputs_of = dataclasses.replace(sizes, unit=_PIECE), pieces
        capacity = Capacity(subject.model, options, inputs_of, sizes, mesh)
        notes += [
            f"The model loops over its tokens in Python, so a long sample was traced as pieces of "
            f"{_PIECE}. That leaves out whatever grows with the square of the length."
        ]

    def trl_bytes(size: int) -> int:
        if not subject.is_made_up:
            return 0
        each = huggingface.trl_bytes(subject.model, capacity.has_tiles_of_heads(size))
        return each and each * size * whole_samples(sizes.first)["input_ids"].numel() // sizes.first

    size, found = _figures(capacity, subject.is_traceable, whole, _WORDS[key][2], trl_bytes)
    with huggingface.as_under_trl(subject.model) as is_changed:
        rival = Capacity(subject.model, options, inputs_of, sizes, mesh) if is_changed else capacity
        found["chunked"] = rival.chunked()
    if options.hardware and (basis := prices.of(options.hardware).basis):
        notes += [basis]
    if size == Sizes.most:
        what = "length" if key == "seq" else "batch size"
        raise ValueError(f"The step's memory does not grow with the {what}.")
    if is_firm and size == positions:
        notes += [f"The model has {positions:,} learned positions, and can take no more."]
    elif positions and size > positions:
        notes += [f"The model is configured for {positions:,} positions."]
    return size, found, notes


def _figures(
    capacity: Capacity,
    is_traceable: bool,
    whole: bool,
    smallest: str,
    trl_bytes: Callable[[int], int],
) -> tuple[int, dict[str, Any]]:
    """The largest size, with room for `trl_bytes(size)` more, and the JSON's figures."""
    stack = capacity.stack
    is_quick = is_traceable and stack is not None and len(stack.blocks) > _FEW_BLOCKS and not whole
    _announce("plain PyTorch and checkpointing")
    plain, checkpointing = capacity.plain(), capacity.checkpointed()
    found: dict[str, Any] = dict.fromkeys(("overhead", "predicted_peak", "within", "steep_from"))
    found |= {"plain": plain, "checkpointing": checkpointing}
    found["traced_blocks"] = (stack.kept, len(stack.blocks)) if stack and is_quick else None
    if not is_traceable:
        if not (checkpointing or plain):
            raise ValueError(f"Not even {smallest} fits with checkpointing. {UNTRACEABLE}")
        return checkpointing or plain, found
    _announce("the largest size")
    size = capacity.by_least_peak() if is_quick else capacity.by_plans()
    size = capacity.with_room_for(trl_bytes(size), size) or size
    if (report := capacity.plan(size) if size else None) is None:
        raise capacity.shortfall(smallest)
    steep, fitting = capacity.with_inputs_kept(size) or size, {}
    for share in _SHARES:
        _announce(f"the largest within {share:.0%} of added time")
        fitting[share] = capacity.within(share, min(plain, size), size)
    return size, found | {
        "overhead": report.overhead,
        "predicted_peak": report.predicted_peak,
        "within": {f"{s:.0%}": max(n for less, n in fitting.items() if less <= s) for s in _SHARES},
        "steep_from": steep if steep < _STEEP * size else None,
    }


def _announce(stage: str) -> None:
    """Name the stage on standard error, in place of a line in the log for each of its plans."""
    logging.getLogger("autoremat.progress").setLevel(logging.ERROR)
    click.echo(f"Sizing {stage} ...", err=True)

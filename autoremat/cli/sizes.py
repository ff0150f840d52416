"""`autoremat max-batch` and `max-seq`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from autoremat.cli import flags
from autoremat.cli.console import answering, echo_json
from autoremat.cli.questions import UNTRACEABLE, Question, asking, limit_of
from autoremat.values import budgets

if TYPE_CHECKING:
    from autoremat.api.capacity import Capacity

_PIECE = 256
"""The first length that is traced."""
_LENGTH_BITS = 8
"""A length is rounded down by less than 1%."""
_STEEP = 0.9
_FEW_BLOCKS = 12
"""So many are quick to plan whole."""
_CHECKPOINTING = 'model.gradient_checkpointing_enable({"use_reentrant": True})'
"""The other kind cannot free the inputs that 8-bit layers hold on to."""

_whole = click.option(
    "--whole", is_flag=True, help="Confirm with plans of the whole model, however deep. Slower."
)


@click.command("max-batch", epilog=flags.MODEL_NOTE)
@flags.together(flags.budget, flags.seq, flags.model, _whole, flags.as_json)
def max_batch(budget: str, total: bool, whole: bool, as_json: bool, **request: Any) -> None:
    """Print the largest batch that fits a budget."""
    with answering():
        limit = _fixed(budget, total, "batch")
        with asking(**request) as asked:
            from autoremat.api import estimates
            from autoremat.api.capacity import Sizes

            batch_of = asked.subject.batch_of or estimates.resizer(asked.subject.inputs)
            capacity = estimates.capacity_of(
                asked.model, limit, batch_of, Sizes(), **asked.settings
            )
            found = _Answer.of(asked, capacity, whole, "a batch of one")
            if found.size == Sizes.most:
                raise ValueError("The step's memory does not grow with the batch size.")
        found.show("batch", "samples", asked, limit, as_json, [])


@click.command("max-seq", epilog=flags.MODEL_NOTE)
@flags.together(flags.budget, flags.batch, flags.model, _whole, flags.as_json)
def max_seq(budget: str, total: bool, whole: bool, as_json: bool, **request: Any) -> None:
    """Print the longest sequence that fits a budget."""
    with answering():
        limit = _fixed(budget, total, "length")
        with asking(is_length_open=True, **request) as asked:
            from autoremat.api.capacity import Sizes

            if asked.subject.length_of is None:
                raise click.UsageError(
                    f"{request['model']} has no length to vary. Give a language model, or a "
                    "function with the parameter seq."
                )
            capacity, notes = _lengths(asked, asked.subject.length_of, limit)
            found = _Answer.of(asked, capacity, whole, "one token")
            if found.size == Sizes.most:
                raise ValueError("The step's memory does not grow with the length.")
        positions, is_firm = asked.subject.positions
        if is_firm and found.size == positions:
            notes += [f"The model has {positions:,} learned positions, and can take no more."]
        elif positions and found.size > positions:
            notes += [f"The model is configured for {positions:,} positions."]
        found.show("seq", "tokens", asked, limit, as_json, notes)


def _lengths(
    asked: Question, length_of: Callable[[int], Any], limit: budgets.BudgetLike
) -> tuple[Capacity, list[str]]:
    from autoremat.api.capacity import Sizes
    from autoremat.api.estimates import capacity_of

    (positions, is_firm), cut = asked.subject.positions, asked.subject.cut
    most = positions if positions and is_firm else Sizes.most
    sizes = Sizes(min(_PIECE, most), most, _LENGTH_BITS)
    capacity = capacity_of(asked.model, limit, length_of, sizes, **asked.settings)
    if cut is None or not capacity.is_unrolled():
        return capacity, []

    def pieces(length: int) -> Any:
        return cut(-(-length // _PIECE), min(length, _PIECE))

    sizes = dataclasses.replace(sizes, unit=_PIECE)
    return capacity_of(asked.model, limit, pieces, sizes, **asked.settings), [
        f"The model loops over its tokens in Python, so a long sample was traced as pieces of "
        f"{_PIECE}. That leaves out whatever grows with the square of the length."
    ]


def _fixed(budget: str, total: bool, what: str) -> budgets.BudgetLike:
    limit = limit_of(budget, total)
    if budgets.parse(limit).kind in ("share", "min"):
        raise click.UsageError(f"--budget {budget} grows with the {what}. Give a size or auto.")
    return limit


@dataclass(frozen=True)
class _Answer:
    size: int
    plain: int
    checkpointing: int | None
    steep_from: int | None
    """About where the blocks' inputs stop fitting, if that is well below the answer."""
    traced_blocks: tuple[int, int] | None
    """How many of how many, if the whole model has not been planned."""

    @classmethod
    def of(cls, asked: Question, capacity: Capacity, whole: bool, smallest: str) -> _Answer:
        if not asked.subject.is_traceable:
            plain, checkpointed = capacity.plain(), capacity.checkpointed()
            if not (size := checkpointed or plain):
                raise ValueError(f"Not even {smallest} fits with checkpointing. {UNTRACEABLE}")
            return cls(size, plain, checkpointed, None, None)
        stack = capacity.stack
        stack = None if whole or (stack and len(stack.blocks) <= _FEW_BLOCKS) else stack
        size = capacity.estimate if stack else capacity.confirmed()
        if not size:
            raise capacity.shortfall(smallest)
        steep = capacity.with_inputs_kept()
        return cls(
            size,
            capacity.plain(),
            capacity.checkpointed(),
            steep if steep is not None and steep < _STEEP * size else None,
            (stack.kept, len(stack.blocks)) if stack else None,
        )

    def show(
        self,
        key: str,
        unit: str,
        asked: Question,
        limit: budgets.BudgetLike,
        as_json: bool,
        notes: list[str],
    ) -> None:
        card, line = asked.settings["hardware"], asked.line(limit)
        rows = {"plain PyTorch": self.plain, "full checkpointing": self.checkpointing}
        if asked.subject.is_traceable:
            rows["autoremat"] = self.size
        else:
            line, notes = _CHECKPOINTING, [*notes, f"The answer is checkpointing's: {UNTRACEABLE}"]
        if as_json:
            body = dataclasses.asdict(self)
            answer = {key: body.pop("size"), "estimated": card is not None}
            echo_json(f"max-{key}", **answer, **body, line=line, notes=[asked.assumed, *notes])
            return
        click.echo(self.size)
        lines = [f"An estimate for {card.name}. {asked.assumed}" if card else asked.assumed]
        lines += [
            f"  {name:<20}" + (f"{size:>11,} {unit}" if size else "does not fit".rjust(18))
            for name, size in rows.items()
            if size is not None
        ]
        if self.steep_from is not None:
            lines += [
                f"Above about {self.steep_from:,} {unit} the blocks' inputs no longer all fit, and "
                "the added time climbs. More host memory for them, by --offload, puts that off."
            ]
        if self.traced_blocks is not None:
            traced, blocks = self.traced_blocks
            lines += [f"Worked out from {traced} of the {blocks} blocks. --whole plans them all."]
        click.echo("\n".join([*lines, *notes, f"To train so: {line}"]), err=True)

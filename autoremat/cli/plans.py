"""`autoremat plan`, `frontier`, `max-batch` and `show`."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import autoremat
from autoremat.cli.console import reporting
from autoremat.values import budgets

if TYPE_CHECKING:
    from autoremat.cli.subjects import Subject
    from autoremat.reports import PlanReport

Command = Callable[..., None]
_COUNT = click.IntRange(min=1)
_PATH = click.Path(path_type=Path)
_DEFAULT_HARDWARE = "h100"
_MODEL_NOTE = (
    "MODEL is a Hugging Face name, a folder or a config.json, of which only the configuration is "
    "read. Or it is module:function or file.py:function, where the function returns a model and "
    "its example inputs, and may have the parameters batch and seq."
)


def _options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_budget = _options(
    click.option("--budget", required=True, metavar="SIZE", help="20GiB, 40%, min or auto."),
    click.option("--total", is_flag=True, help="Weights and optimizer state count against SIZE."),
    click.option(
        "--optimizer",
        type=click.Choice(["adamw", "momentum", "sgd"]),
        default="adamw",
        show_default=True,
        help="Whose state to count.",
    ),
)
_batch = click.option("--batch", type=_COUNT, metavar="N", help="Samples a step.  [default: 1]")
_model = _options(
    click.argument("model"),
    click.option("--seq", type=_COUNT, metavar="N", help="Tokens a sample.  [default: up to 1024]"),
    click.option(
        "--hardware",
        metavar="GPU",
        help="a100, h100, h200, l4 or rtx4090.  [default: h100; this machine for real weights]",
    ),
    click.option("--lora", type=_COUNT, metavar="R", help="Train only rank-R adapters."),
    click.option(
        "--dtype",
        type=click.Choice(["bfloat16", "float16", "float32"]),
        help="Of the weights.  [default: the configuration's, or float32]",
    ),
    click.option("--exact", is_flag=True, help="Allow only bit-identical plans."),
    click.option("--all-outputs", is_flag=True, help="Keep the logits as well as the loss."),
    click.option(
        "--time-limit",
        type=click.FloatRange(min=0, min_open=True),
        default=5.0,
        show_default=True,
        metavar="SECONDS",
        help="For each solve.",
    ),
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
_views = _options(
    click.option("--explain", metavar="MODULE", help="Print the module's tensors instead."),
    click.option("--html", type=_PATH, metavar="FILE", help="Also write the report as a page."),
    _json,
)


@click.command(epilog=_MODEL_NOTE)
@_options(_budget, _batch, _model, _views)
def plan(
    budget: str,
    total: bool,
    explain: str | None,
    html: Path | None,
    as_json: bool,
    **request: Any,
) -> None:
    """Plan MODEL's training step within a budget."""
    with _answering():
        limit = _limit(budget, total)
        _check_views(html, [request["model"]], explain=explain is not None, json=as_json)
        with _asking(**request) as (subject, settings, setting):
            report = autoremat.plan(subject.model, limit, subject.inputs, **settings)
        report = dataclasses.replace(report, notes=(*report.notes, setting))
        _show(report, explain, html, as_json)


@click.command(epilog=_MODEL_NOTE)
@_options(_batch, _model)
@click.option("--points", type=click.IntRange(min=2), default=8, show_default=True, metavar="N")
@_json
def frontier(points: int, as_json: bool, **request: Any) -> None:
    """List added time against peak, from the minimum up."""
    with _answering():
        with _asking(**request) as (subject, settings, setting):
            reports = autoremat.frontier(subject.model, subject.inputs, points=points, **settings)
        from autoremat.reports import listing, summary

        if as_json:
            sizes = "budget", "predicted_peak", "unplanned_peak"
            fields = *sizes, "overhead", "lower_bound", "saving"
            found = [{name: getattr(report, name) for name in fields} for report in reports]
            _echo_json(
                "frontier", device=reports[0].device, estimated=reports[0].estimated, points=found
            )
        else:
            click.echo(listing.Listing.of([*summary.frontier(reports), setting]))


@click.command("max-batch", epilog=_MODEL_NOTE)
@_options(_budget, _model, _json)
def max_batch(budget: str, total: bool, as_json: bool, **request: Any) -> None:
    """Print the largest batch that fits a budget."""
    with _answering():
        limit = _limit(budget, total)
        if budgets.parse(limit).kind in ("share", "min"):
            raise click.UsageError(f"--budget {budget} grows with the batch. Give a size or auto.")
        with _asking(**request) as (subject, settings, setting):
            inputs = subject.batch_of or subject.inputs
            size = autoremat.max_batch_size(subject.model, limit, inputs, **settings)
        if as_json:
            _echo_json("max-batch", batch=size, estimated=settings["hardware"] is not None)
        else:
            click.echo(size)
            estimate = f"An estimate for {settings['hardware']}. " if settings["hardware"] else ""
            click.echo(estimate + setting, err=True)


@click.command()
@click.argument("path", type=_PATH, metavar="PLAN.json")
@click.option("--diff", type=_PATH, metavar="OTHER.json", help="Print how another plan differs.")
@_views
def show(
    path: Path, diff: Path | None, explain: str | None, html: Path | None, as_json: bool
) -> None:
    """Print a plan that was saved, or written by --json."""
    with _answering():
        _check_views(
            html,
            [path, diff or path],
            diff=diff is not None,
            explain=explain is not None,
            json=as_json,
        )
        report = autoremat.load_plan(path)
        _show(report, explain, html, as_json, autoremat.load_plan(diff) if diff else None)


def _limit(budget: str, total: bool) -> budgets.BudgetLike:
    """Checked at once, so that a slip does not wait for the model to load."""
    budgets.parse(budget)
    return budgets.Budget(total=budget) if total else budget


def _check_views(html: Path | None, inputs: list[Any], **asked: bool) -> None:
    from autoremat.reports.report import destination

    if sum(asked.values()) > 1:
        flags = " and ".join(f"--{name}" for name, is_asked in asked.items() if is_asked)
        raise click.UsageError(f"{flags} each choose what is printed. Give one of them.")
    if html is not None and destination(html) in (Path(name).resolve() for name in inputs):
        raise click.UsageError("--html would overwrite the file that is being read.")


@contextlib.contextmanager
def _asking(
    model: str,
    seq: int | None,
    hardware: str | None,
    lora: int | None,
    dtype: str | None,
    all_outputs: bool,
    batch: int | None = None,
    optimizer: str | None = None,
    **settings: Any,
) -> Iterator[tuple[Subject, dict[str, Any], str]]:
    """The model, the keywords for planning it, and a sentence that says what was assumed."""
    from autoremat.values.hardware import find

    hardware = None if hardware is None else find(hardware).name
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler that measures is talkative.
    # Whatever the model's code prints must stay out of the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        with _uncollected():
            from autoremat.cli import subjects

            subject = subjects.load(model, batch, seq, lora, dtype)
        if hardware is None and any(weight.is_meta for weight in subject.model.parameters()):
            hardware = _DEFAULT_HARDWARE
        settings |= {"hardware": hardware, "outputs": None if all_outputs else subject.outputs}
        if optimizer is not None:
            settings["optimizer"] = subjects.optimizer_for(subject.model, optimizer)
        assumed = (
            batch and f"batch {batch}",
            subject.description,
            lora and f"LoRA rank {lora}",
            optimizer,
            settings["outputs"] and 'outputs=["loss"]',
        )
        listed = ", ".join(str(part) for part in assumed if part)
        yield subject, settings, f"Planned for {model}{listed and ': '}{listed}."


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Importing torch and transformers makes a million lasting objects. Searching them for garbage
    over and over would take seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _show(
    report: PlanReport,
    explain: str | None,
    html: Path | None,
    as_json: bool,
    other: PlanReport | None = None,
) -> None:
    if other is not None:
        click.echo(report.diff(other))
    elif explain is not None:
        click.echo(report.explain(explain))
    else:
        click.echo(report.to_json() if as_json else str(report))
    if html is not None:
        report.to_html(html)
        click.echo(f"Wrote {str(html)!r}", err=True)


def _echo_json(kind: str, **body: Any) -> None:
    click.echo(json.dumps({"format": f"autoremat-{kind}", "version": 1, **body}, indent=1))


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    """A model's own code can raise anything, and each error becomes one message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with reporting():
        try:
            yield
        except (click.ClickException, OSError):
            raise
        except Exception as error:
            from autoremat.values.text import printable

            is_worded = isinstance(error, ValueError | RuntimeError) and str(error)
            message = str(error) if is_worded else f"{type(error).__name__}: {error}"
            raise click.ClickException(printable(message.replace("\n", " "))) from None

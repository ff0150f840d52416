"""`autoremat plan`, `frontier` and `show`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import autoremat
from autoremat.cli import flags
from autoremat.cli.console import echo_json, reporting
from autoremat.cli.questions import asking, limit_of

if TYPE_CHECKING:
    from autoremat.reports import PlanReport

_PATH = click.Path(path_type=Path)
_views = flags.together(
    click.option("--explain", metavar="MODULE", help="Print the module's tensors instead."),
    click.option("--html", type=_PATH, metavar="FILE", help="Also write the report as a page."),
    flags.as_json,
)


@click.command(epilog=flags.MODEL_NOTE)
@flags.together(flags.budget, flags.batch, flags.seq, flags.model, _views)
@reporting(Exception)
def plan(
    budget: str, total: bool, explain: str | None, html: Path | None, as_json: bool, **request: Any
) -> None:
    """Plan MODEL's training step within a budget."""
    limit = limit_of(budget, total)
    _check_views(html, [request["model"]], explain=explain, json=as_json)
    with asking(**request) as asked:
        report = autoremat.plan(asked.subject.model, limit, asked.subject.inputs, **asked.settings)
    notes = *report.notes, asked.assumed, f"To train so: {asked.line(limit)}"
    _show(dataclasses.replace(report, notes=notes), None, explain, html, as_json)


@click.command(epilog=flags.MODEL_NOTE)
@flags.together(flags.batch, flags.seq, flags.model)
@click.option("--points", type=click.IntRange(min=2), default=8, show_default=True, metavar="N")
@flags.as_json
@reporting(Exception)
def frontier(points: int, as_json: bool, **request: Any) -> None:
    """List added time against peak, from the minimum up."""
    with asking(**request) as asked:
        subject = asked.subject
        reports = autoremat.frontier(subject.model, subject.inputs, points=points, **asked.settings)
    from autoremat.reports import listing, summary

    if as_json:
        keys = "budget", "predicted_peak", "unplanned_peak", "overhead", "lower_bound", "saving"
        found = [{key: getattr(report, key) for key in keys} for report in reports]
        echo_json(
            "frontier", device=reports[0].device, estimated=reports[0].estimated, points=found
        )
    else:
        click.echo(listing.Listing.of([*summary.frontier(reports), asked.assumed]))


@click.command()
@click.argument("path", type=_PATH, metavar="PLAN.json")
@click.option("--diff", type=_PATH, metavar="OTHER.json", help="Print how another plan differs.")
@_views
@reporting(Exception)
def show(
    path: Path, diff: Path | None, explain: str | None, html: Path | None, as_json: bool
) -> None:
    """Print a plan that was saved, or written by --json."""
    _check_views(html, [path, diff or path], diff=diff, explain=explain, json=as_json)
    _show(autoremat.load_plan(path), diff, explain, html, as_json)


def _check_views(html: Path | None, inputs: list[Any], **views: object) -> None:
    from autoremat.reports.report import destination

    asked = [f"--{name}" for name, given in views.items() if given not in (None, False)]
    if len(asked) > 1:
        raise click.UsageError(
            f"{' and '.join(asked)} each choose what is printed. Give one of them."
        )
    if html is not None and destination(html) in (Path(name).resolve() for name in inputs):
        raise click.UsageError("--html would overwrite the file that is being read.")


def _show(
    report: PlanReport, diff: Path | None, explain: str | None, html: Path | None, as_json: bool
) -> None:
    if diff is not None:
        click.echo(report.diff(autoremat.load_plan(diff)))
    elif explain is not None:
        click.echo(report.explain(explain))
    else:
        click.echo(report.to_json() if as_json else str(report))
    if html is not None:
        report.to_html(html)
        click.echo(f"Wrote {str(html)!r}", err=True)

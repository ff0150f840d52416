"""`autoremat run`."""

from __future__ import annotations

import os
import shutil
from typing import Any

import click

from autoremat.integrations.launcher import launch
from autoremat.values.budgets import Budget, parse
from autoremat.values.offload import offload_of


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--budget", help='For a step: "auto" (the default), "6GiB", "40%" or "min".')
@click.option("--total", help="In place of --budget: bytes for the weights and the optimizer too.")
@click.option(
    "--offload", metavar="SIZE", help='Host memory for offloaded tensors, such as "64GiB".'
)
@click.option(
    "--park", is_flag=True, help="Leave frozen weights in host memory when a model moves."
)
@click.option("--exact", is_flag=True, help="Only plans whose results are bit-identical.")
@click.option("--compile", is_flag=True, help="Run the light operators through Inductor.")
@click.option(
    "--time-limit", type=click.FloatRange(0, min_open=True), help="Seconds for each solve."
)
@click.option(
    "--report",
    type=click.Path(file_okay=False, resolve_path=True),
    help="A folder for a plain loop's report. A trainer's goes beside its output.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    script: str,
    arguments: tuple[str, ...],
    budget: str | None,
    total: str | None,
    report: str | None,
    is_module: bool,
    park: bool,
    **options: Any,
) -> None:
    """Run a training script, unedited, within a memory budget.

    All that follows SCRIPT is the script's own. Processes that it starts are covered too.
    """
    if budget is not None and total is not None:
        raise click.UsageError("Give --budget or --total, not both.")
    if options["exact"] and options["compile"]:
        raise click.UsageError("--exact and --compile exclude each other. Leave one of them out.")
    budget = "auto" if budget is None else budget
    try:
        parse(budget if total is None else Budget(total=total))
        offload_of(options["offload"] or False)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not is_module and not os.path.exists(script):
        found = shutil.which(script)
        if found is None or not _is_python(found):
            raise click.UsageError(f"There is no Python script {script!r}. For a module, use -m.")
        script = found
    given = {name: value for name, value in options.items() if value not in (None, False)}
    settings = {"budget": budget, "total": total, "options": given, "report": report, "park": park}
    launch([*["-m"] * is_module, script, *arguments], settings)


def _is_python(command: str) -> bool:
    """As the commands that pip installs are, such as torchrun."""
    with open(command, "rb") as file:
        start = file.read(512)
    return start.startswith(b"#!") and b"python" in start

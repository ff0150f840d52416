"""The costed graph as versioned JSON, and the careful reading and writing of such files."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from autoremat.planner.problem import MAX_OPS, Problem

VERSION = 4
"""Of graphs and plans. Version 1 has no constraints: their bytes are workspaces and storages.
Version 2 has no link, and version 3 no parked weights. Each is written where it will do."""
_MOST_BYTES = 1000 * MAX_OPS

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class FileError(ValueError):
    """A stored graph or plan cannot be used."""

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return f"{os.fspath(self.args[0])!r} {self.args[1]}."


def write_atomically(path: PathLike, text: str) -> None:
    """Readers see the old file or the new one, never part of it."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_document(path: PathLike, kind: str, body: dict[str, Any], version: int = VERSION) -> None:
    document = {"format": f"autoremat-{kind}", "version": version, **body}
    write_atomically(path, json.dumps(document, allow_nan=False) + "\n")


def read_document(path: PathLike, kind: str, newest: int = VERSION) -> dict[str, Any]:
    """The body of a file that `write_document` wrote, in any Unicode encoding."""
    try:
        document = json.loads(Path(path).read_bytes())
    except json.JSONDecodeError as error:
        ends_early = error.pos >= len(error.doc.rstrip()) or not error.doc.rstrip().endswith("}")
        cause = "is cut short" if ends_early and error.doc.lstrip()[:1] in "{" else "is not JSON"
        place = f"{error.msg}, line {error.lineno} column {error.colno}"
        raise FileError(path, f"{cause} ({place}). Save the {kind} again") from None
    except (ValueError, RecursionError):
        raise FileError(path, f"is not JSON text. Save the {kind} again") from None
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"autoremat-{kind}":
        raise FileError(path, f"is not an autoremat {kind}: its format is {found!r}")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise FileError(path, f"has the invalid format version {version!r}")
    if version > newest:
        raise FileError(
            path,
            f"has format version {version}, newer than this release's {newest}. Upgrade autoremat",
        )
    return {key: value for key, value in document.items() if key not in ("format", "version")}


def decode(kind: type[T], body: Any, path: PathLike) -> T:
    """The dataclass `kind` from its JSON form, with every field checked against its type."""
    try:
        return pydantic.TypeAdapter(kind).validate_json(
            json.dumps(body), strict=True, extra="forbid"
        )
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise FileError(path, f"is invalid{place and ' at '}{place}: {cause}") from None


def encode(value: Any) -> dict[str, Any]:
    return pydantic.TypeAdapter(type(value)).dump_python(value, mode="json")


def save_graph(problem: Problem, path: PathLike) -> None:
    """Write the costed graph as JSON."""
    body = {key: value for key, value in encode(problem).items() if value is not None}
    if problem.link and not problem.link.weights:
        del body["link"]["weights"]
    write_document(path, "graph", body, version_for(problem))


def version_for(problem: Problem) -> int:
    return 2 if problem.link is None else VERSION if problem.link.weights else 3


def load_graph(path: PathLike) -> Problem:
    """Read a costed graph, refusing one that is malformed, cyclic or too large."""
    if Path(path).stat().st_size > _MOST_BYTES:
        raise FileError(path, f"is too large: the planner takes up to {MAX_OPS:,} operators")
    body = read_document(path, "graph")
    if isinstance(body.get("ops"), list) and len(body["ops"]) > MAX_OPS:
        raise FileError(path, f"has {len(body['ops']):,} operators; the planner takes {MAX_OPS:,}")
    return decode(Problem, body, path)

"""Draws race.py's rows, and says how many were predicted well. Needs matplotlib.

python benchmarks/race_plot.py docs/benchmarks.md docs/images/frontier.png
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

SERIES = {
    "autoremat compiled": ("autoremat, compile=True", "#0b5cad", "o"),
    "autoremat": ("autoremat", "#4aa3df", "o"),
    "inductor": ("torch.compile", "#c2410c", "^"),
    "accumulation": ("gradient accumulation", "#15803d", "D"),
    "": ("checkpointing, or by hand", "#6b7280", "s"),
}
"""By the start of a setting's name: the label, colour and marker."""
ROW = re.compile(
    r"^\| (?P<workload>\w+) \| (?P<setting>[^|]+) \| (?P<peak>[\d.]+) \| [\d.]+ \| "
    r"(?P<time>[\d.]+) "
    r"\((?P<low>[\d.]+) to (?P<high>[\d.]+)\) \| (?P<predicted>[\d.]*) \|",
    re.MULTILINE,
)


def rows_in(text: str) -> list[dict[str, Any]]:
    found = (match.groupdict().items() for match in ROW.finditer(text))
    return [{k: float(v) if v[0].isdigit() else v for k, v in row if v} for row in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    rows = rows_in(args.tables.read_text())
    names = list(dict.fromkeys(row["workload"] for row in rows))

    misses = [abs(r["time"] - r["predicted"]) for r in rows if "predicted" in r]
    print(f"Predicted within 5 points: {sum(miss <= 0.0501 for miss in misses)} of {len(misses)}")

    columns = min(len(names), 4)
    lines = -(-len(names) // columns)
    figure = Figure(figsize=(2.8 * columns, 0.5 + 2.6 * lines), dpi=110, layout="constrained")
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    for panel in panels[len(names) :]:
        panel.remove()
    for name, panel in zip(names, panels, strict=False):
        left = [row for row in rows if row["workload"] == name]
        for start, (label, colour, marker) in SERIES.items():
            own = [row for row in left if row["setting"].startswith(start)]
            left = [row for row in left if row not in own]
            peaks, times, lows, highs = (
                [row[key] for row in own] for key in ("peak", "time", "low", "high")
            )
            panel.vlines(peaks, lows, highs, color=colour, lw=1)
            panel.plot(peaks, times, color=colour, marker=marker, ls="", ms=5, label=label)
        panel.axhline(1, color="#d1d5db", zorder=0)
        panel.set(title=name, xlabel="peak over eager", xlim=(0, 1.05))
        panel.spines[["top", "right"]].set_visible(False)
    for panel in panels[::columns]:
        panel.set_ylabel("step time over eager")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()

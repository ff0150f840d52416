"""Draws the rows that race.py logged, and says how many were predicted well. Needs matplotlib.

python benchmarks/race_plot.py race.jsonl docs/images/frontier.png
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

SERIES = {
    "autoremat compiled": ("autoremat, compile=True", "#0b5cad", "o"),
    "autoremat": ("autoremat", "#4aa3df", "o"),
    "inductor": ("torch.compile", "#c2410c", "^"),
    "": ("checkpointing, or by hand", "#6b7280", "s"),
}
"""By the start of a setting's name: the label, colour and marker."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.log.read_text().splitlines()]
    names = list(dict.fromkeys(row["workload"] for row in rows))

    timed = [row for row in rows if "time" in row]
    misses = [abs(r["time"] - r["predicted time"]) for r in timed if "predicted time" in r]
    print(f"Predicted within 5 points: {sum(miss <= 0.05 for miss in misses)} of {len(misses)}")

    columns = min(len(names), 4)
    lines = -(-len(names) // columns)
    figure = Figure(figsize=(2.8 * columns, 0.5 + 2.6 * lines), dpi=110, layout="constrained")
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    for panel in panels[len(names) :]:
        panel.remove()
    for name, panel in zip(names, panels, strict=False):
        left = [row for row in timed if row["workload"] == name]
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
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()

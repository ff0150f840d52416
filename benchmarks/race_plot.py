"""Draws the rows that race.py logged, one panel a workload. Needs matplotlib.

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
    "": ("torch.utils.checkpoint", "#6b7280", "s"),
}
"""By the start of a setting's name: the label, colour and marker."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.log.read_text().splitlines()]
    names = list(dict.fromkeys(row["workload"] for row in rows))

    figure = Figure(figsize=(2.6 * len(names), 3.3), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for name, panel in zip(names, panels, strict=True):
        left = [row for row in rows if row["workload"] == name and "time" in row]
        for start, (label, colour, marker) in SERIES.items():
            points = [(r["peak"], r["time"]) for r in left if r["setting"].startswith(start)]
            left = [row for row in left if not row["setting"].startswith(start)]
            peaks, times = [peak for peak, _ in points], [time for _, time in points]
            panel.plot(peaks, times, color=colour, marker=marker, ls="", ms=5, label=label)
        panel.axhline(1, color="#d1d5db", zorder=0)
        panel.set(title=name, xlabel="peak over eager", xlim=(0, 1.05))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("step time over eager")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()

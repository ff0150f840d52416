"""Fits the cards' curves to measured times, and checks the estimates on shapes that were left out.

    python benchmarks/fit_prices.py FOLDER          # check the curves that autoremat has
    python benchmarks/fit_prices.py FOLDER --fit    # print new ones for devices/prices.py

FOLDER has a sample of the timings in NVIDIA's ai-dynamo/aiconfigurator, as products.csv (card, m,
n, k, ms) and attention.csv (card, batch, tokens, heads, kv_heads, head_dim, ms). Every third row of
a card is left out of the fit. The exit status is 1 if under 75% of those are within 15%.
"""

from __future__ import annotations

import argparse
import csv
import dataclasses
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autoremat.devices import prices
from autoremat.values.hardware import KNOWN

Row = dict[str, Any]
START = {
    "products": prices.ProductCurve(0.7, 1.02, 0.8, 0.8, 10, 1, 3, 0.3),
    "attention": prices.AttentionCurve(0.65, 600, 0.6, 4, 15, 10),
}
FIELD = {"products": "products", "attention": "attentions"}


def rows_of(path: Path) -> dict[str, list[Row]]:
    by_card: dict[str, list[Row]] = {}
    with path.open(newline="") as file:
        for text in csv.DictReader(file):
            card, ms = text.pop("card"), float(text.pop("ms"))
            row: Row = {name: int(size) for name, size in text.items()} | {"ms": ms}
            for name, heads in (("query", "heads"), ("key", "kv_heads")) if "heads" in row else ():
                shape = row["batch"], row[heads], row["tokens"], row["head_dim"]
                row[name] = torch.empty(shape, dtype=torch.bfloat16, device="meta")
            by_card.setdefault(card, []).append(row)
    return by_card


def ratios(card: prices.Prices, rows: list[Row]) -> np.ndarray:
    """Estimated over measured."""

    def seconds(row: Row) -> float:
        if "query" in row:
            return card.attention(row["query"], row["key"], is_causal=True, is_backward=False)
        return card.product(row["m"], row["n"], row["k"], torch.bfloat16)

    return np.array([1e3 * seconds(row) / row["ms"] for row in rows])


def fitted(card: prices.Prices, kind: str, rows: list[Row]) -> prices.Prices:
    from scipy.optimize import least_squares

    def with_curve(logs: np.ndarray) -> prices.Prices:
        curve = START[kind]._make(float(number) for number in np.exp(logs))
        return dataclasses.replace(card, **{FIELD[kind]: curve})

    def errors(logs: np.ndarray) -> np.ndarray:
        """What the rows do not settle stays near its start."""
        return np.append(np.log(ratios(with_curve(logs), rows)), 0.03 * (logs - start))

    start = np.log(START[kind])
    return with_curve(least_squares(errors, start, loss="cauchy", f_scale=0.15).x)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", action="store_true", help="needs scipy")
    args, shares = parser.parse_args(), []
    for kind in START:
        hits = []
        for name, rows in rows_of(args.folder / f"{kind}.csv").items():
            card = prices.Prices(KNOWN[name], *START.values())
            trained = [row for number, row in enumerate(rows) if number % 3]
            card = fitted(card, kind, trained) if args.fit else prices.of(KNOWN[name])
            hits.append(abs(ratios(card, rows[::3]) - 1) <= 0.15)
            curve = getattr(card, FIELD[kind])
            numbers = f"{type(curve).__name__}({', '.join(f'{x:.3g}' for x in curve)})"
            print(f"{kind:10}{name:6}{hits[-1].mean():5.0%}  {numbers}")
        shares.append(np.concatenate(hits).mean())
        print(f"{kind:10}{'all':6}{shares[-1]:5.0%} of {sum(map(len, hits))} are within 15%")
    return int(min(shares) < 0.75)


if __name__ == "__main__":
    sys.exit(main())

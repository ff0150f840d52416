"""Writes the page for a Llama's estimated plan, and times it in headless Chromium.

python benchmarks/report_page.py --layers 80
python benchmarks/report_page.py --screenshot docs/images/report.png
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import autoremat

import shapes

_WIDTH = 1280
_TIMED = """action => new Promise(done => {
    const start = performance.now();
    eval(action);
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
})"""
_ACTIONS = {
    "sort": "document.querySelector('#tensors th').click()",
    "search": "search.value = 'mlp kept'; search.dispatchEvent(new Event('input'))",
}


def browse(path: Path, screenshot: Path | None, scheme: str) -> None:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": _WIDTH, "height": 900}, device_scale_factor=1.25)
        page.emulate_media(color_scheme="dark" if scheme == "dark" else "light")
        page.goto(path.as_uri())
        loaded = page.evaluate("performance.getEntriesByType('navigation')[0].loadEventEnd")
        print(f"load    {loaded:6.0f} ms")
        if screenshot is not None:
            bottom = page.evaluate("maps.parentNode.getBoundingClientRect().bottom + 12")
            clip = {"x": 0, "y": 0, "width": _WIDTH, "height": bottom}
            page.screenshot(path=screenshot, full_page=True, clip=clip)
        for name, action in _ACTIONS.items():
            print(f"{name:8}{page.evaluate(_TIMED, action):6.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--budget", default="30GiB")
    parser.add_argument("--scheme", choices=("light", "dark"), default="light")
    parser.add_argument("--html", type=Path, help="keep the page here")
    parser.add_argument("--screenshot", type=Path, help="write a picture of its top here")
    args = parser.parse_args()

    model, inputs = shapes.llama3(args.layers)
    optimizer = torch.optim.AdamW(model.parameters())
    report = autoremat.plan(
        model, args.budget, inputs, hardware="h100", outputs=["loss"], optimizer=optimizer
    )
    print(report, end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        path = (args.html or Path(folder, "plan.html")).resolve()
        start = time.perf_counter()
        report.to_html(path)
        print(f"write   {time.perf_counter() - start:6.1f} s")
        print(f"size    {path.stat().st_size / 1e6:6.2f} MB")
        browse(path, args.screenshot, args.scheme)


if __name__ == "__main__":
    main()

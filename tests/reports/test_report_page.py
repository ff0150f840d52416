"""Loads the page in headless Chromium: the one on PATH, or else Playwright's own."""

import contextlib
import dataclasses
import random
import shutil

import pytest
import report_kit as kit

import autoremat

playwright = pytest.importorskip("playwright.sync_api")

ODD = '</script><img src=x onerror="alert(1)"><!-- {{7*7}} \'&amp;\u2028\udc80'


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
        path = next(found, None) or shutil.which(driver.chromium.executable_path)
        if path is None:
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser, tmp_path):
    @contextlib.contextmanager
    def show(report):
        path = tmp_path / "plan.html"
        report.to_html(path, time_limit=0.3)
        requests, complaints = [], []
        with browser.new_context(offline=True) as context:
            page = context.new_page()
            page.on("request", lambda request: requests.append(request.url))
            for event in ("console", "pageerror"):
                page.on(event, complaints.append)
            page.goto(path.as_uri())
            yield page
        assert requests == [path.as_uri()] and complaints == []
        assert path.stat().st_size < 3e6

    return show


def column(page, number):
    return page.locator(f"#tensors td:nth-child({number})").all_inner_texts()


def contrast(page, selector, colour):
    def luminance(css):
        channels = [int(part) / 255 for part in css[4:-1].split(",")]
        return sum(w * c**2.2 for w, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    ink = page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{colour}")
    card = page.locator("section").first.evaluate("node => getComputedStyle(node).backgroundColor")
    return (luminance(card) + 0.05) / (luminance(ink) + 0.05)


def test_a_stored_plan_shows_everything_and_can_be_explored(opened):
    with opened(autoremat.load_plan(kit.FIXTURES / "plan-v1.json")) as page:
        assert page.inner_text("h1") == "Fits in 80.0 MiB and takes 4.7% more time"
        assert "73.0 MiB" in page.inner_text(".tiles")
        planned, unplanned, budget = (
            page.locator(f"#memory {part}").evaluate("node => node.getBBox().y")
            for part in (".curve.kept", ".curve.plain", ".budget")
        )
        assert (planned - budget) / (budget - unplanned) == pytest.approx(6 / 26, rel=0.02)
        labels = page.locator("#frontier .label").all_text_contents()
        assert labels == ["this plan", "block checkpointing"]
        cells = {
            s: page.locator(f"#maps .{s}").count() for s in ("recomputed", "fused", "resharded")
        }
        assert cells == {"recomputed": 4, "fused": 4, "resharded": 4}

        assert column(page, 4)[0] == "12.0 MiB"
        page.click("#tensors th:has-text('size')")
        assert column(page, 4)[0] == "4 B"
        page.fill("input", "RECOMPUTED gelu")
        assert column(page, 1) == ["layers.0.act", "layers.1.act", "layers.2.act"]
        page.locator("#maps .recomputed").first.click()
        assert set(column(page, 1)) == {"layers.0.up"}
        assert "8.0 MiB, recomputed" in page.text_content("#tip")

        for scheme, power in (("light", 1), ("dark", -1)):
            page.emulate_media(color_scheme=scheme)
            for selector, colour in (("h2", "color"), (".hint", "color"), ("svg text", "fill")):
                assert contrast(page, selector, colour) ** power >= 4.5


def test_names_are_text(opened):
    report = kit.plan(kit.graph(family=ODD), lambda module: module.endswith("act"))
    report = dataclasses.replace(report, device=ODD, notes=(ODD,), _model=ODD)
    shown = ODD[:-2] + "\\u2028\\udc80"
    with opened(report) as page:
        assert page.locator("img").count() == 0
        assert page.title().endswith(shown) and f"{shown}.0.up" in column(page, 1)
        assert page.inner_text(".remark") == shown and page.inner_text("h3") == f"{shown}.*"


def test_eighty_layers_on_a_phone(opened):
    rng = random.Random(0)
    report = kit.plan(kit.graph(80), lambda m: m.startswith("layers") and rng.random() < 0.3)
    with opened(report) as page:
        assert len(column(page, 1)) == 50
        page.click("#more")
        assert len(column(page, 1)) == 200
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400

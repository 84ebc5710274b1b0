"""The HTML report, in a real browser."""

import os
import re
import shutil

import numpy as np
import pytest

import backlit as bl
from backlit.tools import run

HOSTILE = "</script><img src=x onerror=document.title=1>"


def loss(weights, x):
    for w in weights:
        x = bl.checkpoint(lambda x, w: bl.sin(bl.tanh(x @ w) @ w))(x, w)
    return bl.mean(bl.exp(x))


@pytest.fixture(scope="module")
def browser():
    program = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    if program is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("needs Chromium on the PATH, or named by CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser):
    """Opens a file, and fails the test on a script error or a request for anything else."""
    page, faults = browser.new_page(viewport={"width": 1500, "height": 900}), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.endswith(".html") or faults.append(request.url))
    yield lambda path: (page.goto(path.as_uri()), page)[1]
    page.close()
    assert not faults


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    weights, x = [np.ones((24, 24), np.float32)] * 3, np.ones((500, 24), np.float32)
    step = bl.jit(bl.value_and_grad(loss), target="cpu", memory_budget="512KiB")
    executable, path = step.compile(weights, x), tmp_path_factory.mktemp("report") / "step.html"
    executable.report(path)
    return executable, path


def lit(page, level):
    return "\n".join(page.locator(f"#level-{level} .lit").all_text_contents())


def test_a_click_lights_up_what_an_op_became(report, open_page):
    page = open_page(report[1])
    page.get_by_label("grad").check()
    page.locator("#level-grad p", has_text="ten.exp").click()
    assert "bl.mean(bl.exp(x))" in lit(page, "source")
    for level in ("ten", "kern", "simd"):
        assert "exp" in lit(page, level) and "tanh" not in lit(page, level).replace("_tanh", "")
    assert page.locator("#level-kern .lit").first.evaluate(
        """row => { const [a, b] = [row, row.closest(".rows")].map(x => x.getBoundingClientRect());
                    return b.top <= a.top && a.bottom <= b.bottom }"""
    ), "it is scrolled into view"
    assert "exp" in page.locator("tr.lit").first.inner_text() and "void" in lit(page, "C")


def test_an_op_whose_kernel_was_merged_lights_the_shared_one(report, open_page):
    page = open_page(report[1])
    page.locator("#level-ten p", has_text="ten.tanh").nth(1).click()
    assert "ten.tanh" in lit(page, "kern")


def test_memory_shows_the_budget_and_what_was_recomputed(report, open_page):
    page = open_page(report[1])
    assert page.locator("text.budget").text_content() == "budget: 512 KiB"
    page.locator("rect[data-recomputed]").first.click()
    assert page.locator("#level-ten .lit[data-recomputed]").count()
    assert page.locator("rect:not([data-recomputed])").count()


def test_large_blocks_are_labelled_inside_their_bounds(report, open_page):
    blocks = open_page(report[1]).evaluate(
        """() => [...document.querySelectorAll("rect")].map(rect => {
            const a = rect.getBBox();
            const inside = [...document.querySelectorAll("text.label")].filter(label => {
                const b = label.getBBox(), middle = b.y + b.height / 2;
                return a.x <= b.x && b.x + b.width <= a.x + a.width
                    && a.y < middle && middle < a.y + a.height });
            return [a.width, a.height, rect.textContent, inside.map(x => x.textContent)] })"""
    )
    large = [each[2:] for each in blocks if each[0] > 80 and each[1] > 12]
    assert large and all(title.startswith(label.split(", ")[0]) for title, (label,) in large)
    assert any(re.search(r", test_report.py:\d+, tensor<", label) for _, (label,) in large)
    labelled = [each for each in blocks if each[3]]
    assert len(labelled) == report[1].read_text().count('<text class="label') < len(blocks)


def test_source_lines_are_sorted_as_numbers(tmp_path):
    text = """func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
      %a = ten.exp %x : tensor<3xf32> loc("model.py":100:1)
      %b = ten.sin %a : tensor<3xf32> loc("model.py":9:1)
      %c = ten.tanh %b : tensor<3xf32> loc("model.py":10:1)
      return %c : tensor<3xf32> loc("model.py":10:1)
    }"""
    bl.compile(text, target="cpu").report(tmp_path / "r.html")
    assert "<td>model.py:9,10,100</td>" in (tmp_path / "r.html").read_text()


def test_kernels_have_times_and_reasons(report, open_page):
    executable, page = report[0], open_page(report[1])
    rows = page.locator("tr[data-kernel]")
    cells = [row.split("\t") for row in rows.all_inner_texts()]
    assert {row[0] for row in cells} == set(executable.plan.kernels)
    assert sum(int(row[4].replace(",", "")) for row in cells) == executable.stats.flops
    assert all(float(row[5]) >= 0 for row in cells) and float(cells[0][5]) > 0
    assert any("at test_report.py:" in row[-1] for row in cells)
    rows.first.click()
    assert f"kern.kernel @{cells[0][0]}(" in lit(page, "kern")


@pytest.mark.parametrize("target", ["numpy", "cuda-sim"])
def test_names_stay_text(tmp_path, open_page, target):
    source = tmp_path / "f.mlir"
    source.write_text(f"""func.func @"{HOSTILE}"(%x: tensor<3xf32>) -> tensor<3xf32> {{ // {HOSTILE}
      %y = ten.exp %x : tensor<3xf32> loc("\\"{HOSTILE}":1:1)
      return %y : tensor<3xf32>
    }}""")
    assert run.main([str(source), "--target", target, "--report", str(tmp_path / "r.html")]) == 0
    page = open_page(tmp_path / "r.html")
    assert HOSTILE in page.title() and HOSTILE in page.locator("#level-source").inner_text()
    assert page.locator("img").count() == 0

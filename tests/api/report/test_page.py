"""The page, driven in headless Chromium."""

import os
import runpy
import shutil

import pytest
import torch

import stepwell

HOSTILE = "</script><img src=x onerror=alert(1)><!-- &amp;"
MODEL = f"""import torch
def network(x, weight):
    y = x @ weight  # {HOSTILE}
    y = y.sqrt()
    print(end="{HOSTILE}"[:0])
    return torch.linalg.eigvalsh(y.float().softmax(-1))
"""
FILE = "<img src=x onerror=alert(2)>.py"
PANES = ["Source", "Graph", "Loop", "GPU", "PTX"]


@pytest.fixture(scope="module")
def browser():
    found = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not found and not os.environ.get("STEPWELL_TEST_BROWSER"):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found or "chromium", args=["--disable-gpu"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    (source := tmp_path_factory.mktemp("page") / FILE).write_text(MODEL)
    network = runpy.run_path(str(source))["network"]
    report = stepwell.inspect(network, (torch.ones(64, 128).half(), torch.ones(128, 64).half()))
    report.save_html(path := source.with_name("report.html"))
    return report, path


@pytest.fixture
def visit(browser):
    """Opens a page. Afterwards no script may have failed, and nothing else may have been asked for."""
    page, trouble = browser.new_page(viewport={"width": 1500, "height": 900}), []
    page.set_default_timeout(60_000)
    for event in ("pageerror", "console", "dialog", "request"):
        page.on(event, lambda what: trouble.append(getattr(what, "url", what)))

    def go(path):
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        trouble.remove(path.as_uri())
        return page

    yield go
    page.close()
    assert trouble == []


@pytest.fixture
def page(visit, saved):
    return visit(saved[1])


def lines(page, pane, relation=""):
    return page.locator(f"[data-pane={pane}] .line{relation and '.'}{relation}")


def text_of(locator):
    return "\n".join(locator.all_text_contents())


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    return page.locator(f"#tab-{name.lower()}")


def test_a_click_lights_descendants_and_ancestors(page):
    assert page.locator(".pane .title").all_text_contents() == PANES
    lines(page, "Source").filter(has_text="y.sqrt()").click()
    page.check("#narrow")
    for pane in ("Graph", "Loop", "GPU"):
        lit = text_of(lines(page, pane, "descendant"))
        assert "= sqrt" in lit and "graph.matmul" not in lit and "gpu.wgmma" not in lit
    assert lines(page, "PTX", "descendant").count() > 10

    page.fill("#search", "wgmma.mma_async")
    lines(page, "PTX").first.click()
    page.fill("#search", "")
    assert "x @ weight" in text_of(lines(page, "Source", "ancestor")) and lines(page, "Source").count() == 1
    for pane, word in (("Graph", "graph.matmul"), ("Loop", "reduce("), ("GPU", "gpu.wgmma")):
        assert word in text_of(lines(page, pane, "ancestor"))


def test_search_counts_marks_and_steps(page, saved):
    page.keyboard.press("/")
    page.keyboard.type("ST.GLOBAL")
    assert page.locator("[data-pane=PTX] .count").text_content() == str(saved[0].ir("ptx").count("st.global"))
    assert "st.global" in "".join(page.locator("[data-pane=PTX] mark").all_text_contents())
    page.keyboard.press("Shift+Enter")
    assert page.locator("[data-pane=PTX] .section").text_content() == saved[0].kernels[-1].name


def test_the_kernel_table_sorts_filters_and_leads_to_the_code(page, saved):
    tab = open_tab(page, "Kernels")
    names = tab.locator("tbody tr:visible td:first-child")
    by_flops = [kernel.name for kernel in sorted(saved[0].kernels, key=lambda kernel: -kernel.flops)]
    for order in (by_flops, by_flops[::-1]):
        tab.get_by_role("button", name="FLOPs").first.click()
        assert names.all_text_contents() == order
    page.fill("#search", "softmax")
    names.get_by_role("button").click()
    assert "softmax(-1)" in text_of(lines(page, "Source", "ancestor"))


def test_each_pass_has_its_diff(page, saved):
    tab = open_tab(page, "Passes")
    assert tab.locator(".steps button").count() == len(saved[0].steps)
    tab.get_by_role("button", name="select-dots").first.click()
    tab.locator(".title", has_text="gpu/select-dots").wait_for()
    assert "tile.dot" in text_of(tab.locator(".removed")) and "gpu.wgmma" in text_of(tab.locator(".added"))


def test_the_graph_shows_each_launch(page, saved):
    tab, launches = open_tab(page, "Graph"), saved[0].networkx()
    assert (tab.locator(".node").count(), tab.locator(".edge").count()) == (len(launches), launches.size())
    tab.locator(".node").first.click()
    assert saved[0].kernels[0].name in tab.locator(".details").text_content()


def test_names_and_source_stay_text_in_every_tab(page, saved):
    assert HOSTILE in text_of(lines(page, "Source")) and FILE in text_of(lines(page, "Source"))
    for name in ("Kernels", "Graph", "Passes", "Fusion", "Memory", "Events"):
        assert open_tab(page, name).text_content()
    assert f"{FILE}:5" in page.locator("#tab-events").text_content()
    assert page.locator("img").count() == 0 and "<img" not in saved[0]._repr_html_()


def test_light_and_dark(page):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.click("#theme")
    assert brightness() > 200


def test_a_page_for_the_cpu_from_a_file(visit, command, tmp_path):
    text = stepwell.inspect(torch.sqrt, (torch.ones(64),)).ir("graph")
    (source := tmp_path / "root.sw").write_text(text)
    command("opt", source, "--target", "cpu", "--html", tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    lines(page, "Source").filter(has_text="= sqrt").click()
    assert "llvm.sqrt" in text_of(lines(page, "LLVM", "descendant"))


def test_the_page_says_when_nothing_was_compiled(visit, tmp_path):
    with stepwell.watch() as report:
        report.save_html(tmp_path / "page.html")
    assert "Nothing was compiled" in visit(tmp_path / "page.html").locator("main").text_content()

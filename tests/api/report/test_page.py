"""The page, driven in headless Chromium."""

import re
import runpy
from itertools import pairwise

import pytest
import torch
from playwright.sync_api import expect

import stepwell
from stepwell.backends.cuda.resources import resources_of
from stepwell.dialects.targets.gpu import GPUS

HOSTILE = "</script><img src=x onerror=alert(1)><!-- &amp;"
MODEL = f"""import torch
class Block:
    def project(self, x, weight):
        y = x @ weight  # {HOSTILE}
        return y.sqrt()
def network(x, weight):
    y = Block().project(
        x, weight
    )
    z = y @ weight.T
    z = (z.softmax(-1).cumsum(0) * z)[:, :64] + y
    print(end="{HOSTILE}"[:0])
    return torch.linalg.eigvalsh(z.float())
"""
FILE = "<img src=x onerror=alert(2)> & #1.py"
PANES = ["Source", "Graph", "Loop", "GPU", "PTX"]
TABS = ["Kernels", "Choices", "Graph", "Passes", "Fusion", "Memory", "Events"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    (source := tmp_path_factory.mktemp("page") / FILE).write_text(MODEL)
    network = runpy.run_path(str(source))["network"]
    report = stepwell.inspect(network, (torch.ones(64, 128).half(), torch.ones(128, 64).half()))
    report.save_html(path := source.with_name("report.html"))
    return report, path


@pytest.fixture
def report(saved):
    return saved[0]


@pytest.fixture
def page(visit, saved):
    return visit(saved[1])


def lines(page, pane, relation=""):
    return page.locator(f"[data-pane={pane}] .line{relation and '.'}{relation}")


def click(line):
    line.click(position={"x": 20, "y": 9})


def text_of(locator):
    return "\n".join(locator.all_text_contents())


def header(page, pane):
    return page.locator(f"[data-pane={pane}] .section")


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    tab = page.locator(f"#tab-{name.lower()}")
    expect(tab).not_to_be_empty()
    return tab


def open_kernel(page, kernel):
    open_tab(page, "Kernels").get_by_role("link", name=kernel.name).click()


def reload(page):
    page.reload()
    page.wait_for_selector("body[data-ready]")


def cells(tab, column):
    heads = tab.locator("th").all_text_contents()
    return tab.locator(f"tbody tr:visible td:nth-child({heads.index(column) + 1})").all_text_contents()


def test_a_click_lights_descendants_and_ancestors(page):
    assert page.locator(".pane .title").all_text_contents() == PANES
    click(lines(page, "Source").filter(has_text="y.sqrt()"))
    page.check("#narrow")
    for pane in ("Graph", "Loop", "GPU"):
        lit = text_of(lines(page, pane, "descendant"))
        assert "= sqrt" in lit and "graph.matmul" not in lit and "gpu.wgmma" not in lit
    assert lines(page, "PTX", "descendant").count() > 10


def test_a_click_works_during_a_search(page):
    page.fill("#search", "wgmma.mma_async")
    click(lines(page, "PTX", "current"))
    assert "x @ weight" in text_of(lines(page, "Source", "ancestor"))
    assert "Block().project(" in text_of(lines(page, "Source", "caller"))
    for pane, word in (("Graph", "graph.matmul"), ("Loop", "reduce("), ("GPU", "gpu.wgmma")):
        expect(lines(page, pane, "ancestor").filter(has_text=word)).to_be_in_viewport()


@pytest.mark.parametrize("text", ["Block().project(", "        x, weight", "def project", "class Block"])
def test_a_call_or_a_definition_lights_all_that_it_led_to(page, text):
    click(lines(page, "Source").filter(has_text=re.compile(re.escape(text))))
    lit = text_of(lines(page, "Graph", "descendant"))
    assert lit.count("graph.matmul") == 1 and "= sqrt" in lit and "softmax" not in lit
    assert lines(page, "PTX", "descendant").count()


def test_the_address_keeps_the_view(page, report):
    kernel, tab = report.kernels[1], open_tab(page, "Kernels")
    tab.get_by_role("button", name="FLOPs").click()
    page.fill("#search", "matmul")
    table = cells(tab, "Kernel")
    tab.get_by_role("link", name=kernel.name).click()
    assert page.url.endswith(f"#tab=code&kernel={kernel.name}")
    for again in (lambda: None, lambda: reload(page)):
        again()
        expect(lines(page, "Loop", "selected").filter(has_text=f"@{kernel.name}")).to_be_in_viewport()
    page.go_back()
    expect(page.locator("#search")).to_have_value("matmul")
    expect(tab).to_be_visible()
    assert cells(tab, "Kernel") == table


def test_an_address_from_another_report_says_what_is_missing(page):
    for state in ("kernel=gone", "tab=choices&kernel=gone", "source=gone", "line=gone:1", "value=gone"):
        page.evaluate("state => location.hash = state", state)
        expect(page.locator("section:visible")).to_contain_text("This page has no gone")
    for tab in ("code", "graph", "passes", "memory", "gone"):
        page.evaluate(
            "tab => location.hash = `tab=${tab}&q=(&match=x&step=999&sort=-&widths=x&launch=x`", tab
        )
        expect(page.locator("#found")).not_to_be_empty()


def test_enter_steps_through_the_matches(page, report):
    total = sum("wgmma" in line for level in ("gpu", "ptx") for line in report.ir(level).splitlines())
    page.keyboard.press("/")
    page.keyboard.type("WGMMA")
    seen = set()
    for number in range(1, total + 1):
        expect(page.locator("#found")).to_have_text(f"{number} of {total}")
        expect(page.locator(".current mark").first).to_be_in_viewport(ratio=1)
        seen.add(
            page.locator(".current").evaluate("row => row.closest('.pane').dataset.pane + row.dataset.n")
        )
        page.keyboard.press("Enter")
    assert len(seen) == total > 10
    page.keyboard.press("Shift+Enter")
    reload(page)
    expect(page.locator("#found")).to_have_text(f"{total} of {total}")
    colours = page.locator("mark").evaluate_all(
        "marks => marks.map(m => getComputedStyle(m).backgroundColor)"
    )
    assert len(set(colours)) == 2


def test_the_search_goes_on_from_a_match_that_was_clicked(page):
    page.fill("#search", "wgmma")
    page.press("#search", "Enter")
    click(page.locator(".line.current"))
    expect(page.locator(".line.current.selected")).to_be_in_viewport()
    page.press("#search", "Enter")
    expect(page.locator("#found")).to_contain_text("3 of")


def test_a_match_far_along_its_line_is_brought_into_view(page):
    page.fill("#search", "resident_blocks")
    expect(page.locator(".current mark")).to_be_in_viewport(ratio=1)


def test_each_tab_has_its_own_search(page):
    page.fill("#search", "wgmma")
    assert cells(open_tab(page, "Kernels"), "Kernel") and page.input_value("#search") == ""
    page.fill("#search", "no such thing")
    expect(page.locator("#tab-kernels")).to_contain_text("No row here matches")
    open_tab(page, "Code")
    assert page.input_value("#search") == "wgmma"


def test_headers_name_what_was_jumped_to(page, report):
    for kernel in report.kernels:
        open_kernel(page, kernel)
        assert [header(page, pane).text_content() for pane in PANES[2:]] == [kernel.name] * 3
    open_tab(page, "Kernels").get_by_role("link", name=f"{FILE}:4").click()
    assert header(page, "Source").text_content() == f"Block.project · {FILE}"
    assert header(page, "PTX").text_content() == report.kernels[0].name


def test_the_keyboard_selects_lines_tabs_and_boxes(page, report):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    def tab_to(selector):
        for _ in range(20):
            if not page.evaluate("selector => document.activeElement.matches(selector)", selector):
                press("Tab")

    tab_to("[data-pane=Source] .lines")
    press(*["ArrowDown"] * 4, "Enter")
    assert "y.sqrt()" in text_of(lines(page, "Source", "selected"))
    assert "= sqrt" in text_of(lines(page, "Graph", "descendant"))
    press("Escape", "/", "Shift+Tab", *["ArrowRight"] * 3)
    assert page.locator(".selected").count() == 0
    expect(page.get_by_role("tab", selected=True)).to_have_text("Graph")
    tab_to(".node")
    press("ArrowDown", "Enter")
    assert page.locator("#tab-graph .details h2 a").first.text_content() == report.kernels[1].name


def test_a_kernels_code_can_be_copied_and_saved(page, report):
    def clipboard():
        return page.evaluate("navigator.clipboard.readText()")

    def save(pane):
        with page.expect_download() as download:
            page.locator(f"[data-pane={pane}]").get_by_role("button", name="Save").click()
        return download.value.suggested_filename, download.value.path().read_text()

    open_kernel(page, kernel := report.kernels[1])
    name, ptx = save("PTX")
    assert name == f"{kernel.name}.ptx" and resources_of(ptx, GPUS["sm_90"]).registers == kernel.registers
    assert [op.label for op in stepwell.parse(save("Loop")[1])] == [kernel.name]
    page.locator("[data-pane=PTX]").get_by_role("button", name="Copy").click()
    assert clipboard() == ptx

    lines(page, "PTX").filter(has_text=".version").dblclick(position={"x": 30, "y": 9})
    scroller = page.locator("[data-pane=PTX] .lines")
    scroller.evaluate("list => list.scrollTop += 2000")
    expect(lines(page, "PTX").filter(has_text=".target")).to_have_count(0)
    scroller.click(position={"x": 100, "y": 200}, modifiers=["Shift"])
    scroller.evaluate("list => list.scrollTop += 2000")
    page.keyboard.press("Control+c")
    assert clipboard().startswith("version") and clipboard() in ptx and clipboard().count("\n") > 100


def test_panes_resize_and_fold(page):
    def widths():
        return page.locator(".pane").evaluate_all("panes => panes.map(pane => pane.offsetWidth)")

    before, handle = widths(), page.locator(".splitter").first.bounding_box()
    page.mouse.move(x := handle["x"] + handle["width"] / 2, 300)
    page.mouse.down()
    page.mouse.move(x + 100, 300)
    page.mouse.up()
    page.locator(".splitter").last.press("ArrowLeft")
    reload(page)
    assert [now - then for now, then in zip(widths(), before, strict=True)] == pytest.approx(
        [100, -100, 0, -40, 40], abs=3
    )
    page.get_by_role("button", name="Loop").click()
    assert widths()[2] == 30


def test_the_kernel_table_sorts_and_labels_tiles(page, report):
    tab = open_tab(page, "Kernels")
    assert re.fullmatch(r"M=64 N=\d+ K=\d+", cells(tab, "Tile")[0])
    flops = {f"{kernel.name} choices": kernel.flops for kernel in report.kernels}
    for descends in (True, False):
        tab.get_by_role("button", name="FLOPs").click()
        assert [flops[name] for name in cells(tab, "Kernel")] == sorted(flops.values(), reverse=descends)


def test_a_kernel_links_to_its_choices(page, report):
    kernel = report.kernels[0]
    open_tab(page, "Kernels").get_by_role("link", name="choices").first.click()
    details = page.locator("#tab-choices .details")
    table = details.locator(".comparison").first
    assert cells(table, "Tile") == [
        " ".join(f"{a}={n}" for a, n in c.tile.items()) for c in kernel.candidates
    ]
    assert all(cost.endswith("cycles") for cost in cells(table, "Estimate")) and len(kernel.candidates) > 1
    assert table.locator("tbody tr").first.text_content().startswith("chosen")
    for reason in (kernel.declined[0], kernel.splits[0].reason, "mm + sqrt", report.kernels[1].name):
        assert reason in details.text_content()


def test_fusion_tells_why_a_kernel_ends_where_it_does(page, report):
    tab, (first, second, *_) = open_tab(page, "Fusion"), report.kernels
    rows = tab.locator("tbody tr:visible").all_text_contents()
    assert len(set(rows)) == len(rows) and "superseded" not in cells(tab, "Outcome")
    page.fill("#search", first.name)
    row = tab.locator("tbody tr:visible", has_text=second.name)
    assert "apart" in row.text_content() and "would compute its operand many times" in row.text_content()
    page.fill("#search", "")
    page.check("#superseded")
    assert "superseded" in cells(tab, "Outcome")


def test_passes_sort_and_have_diffs(page, report):
    tab = open_tab(page, "Passes")
    assert len(cells(tab, "Pass")) == len(report.steps)
    tab.get_by_role("button", name="Time").click()
    slowest = max(report.steps, key=lambda step: step.seconds)
    assert cells(tab, "Pass")[0] == f"{slowest.level}/{slowest.name}"
    tab.get_by_role("link", name="select-dots").first.click()
    assert "tile.dot" in text_of(tab.locator(".removed")) and "gpu.wgmma" in text_of(tab.locator(".added"))
    page.fill("#search", "gpu.tma_load")
    expect(tab.locator(".current mark").first).to_be_in_viewport()


def test_arrows_run_clear_of_boxes_and_of_each_other(page, report):
    tab, launches = open_tab(page, "Graph"), report.networkx()
    assert (tab.locator(".node").count(), tab.locator(".edge").count()) == (len(launches), launches.size())
    boxes = tab.locator(".node rect").evaluate_all(
        "all => all.map(r => r.getBBox()).map(b => [b.x, b.y, b.width, b.height])"
    )
    paths = tab.locator(".edge[marker-end]").evaluate_all(
        """all => all.map(path => Array.from({length: path.getTotalLength()}, (_, n) => {
             const { x, y } = path.getPointAtLength(n);
             return [Math.round(x), Math.round(y)];
           }))"""
    )
    assert len(paths) == launches.size() and sum(min(path)[0] < 0 for path in paths) > 1
    writers = {}
    for (writer, _), path in zip(launches.edges, paths, strict=True):
        for (x, y), (next_x, next_y) in pairwise(path):
            assert not any(left < x < left + w and top < y < top + h for left, top, w, h in boxes)
            assert writers.setdefault((writer[0], x, y, next_x, next_y), writer) == writer
    tab.locator(".node").first.click()
    assert tab.locator(".edge.lit").count() == launches.degree[next(iter(launches))]
    assert report.kernels[0].name in tab.locator(".details").text_content()


def test_memory_shows_the_saved_tensors(visit, tmp_path):
    def loss(x):
        for _ in range(4):
            x = (x @ x).tanh()
        return x.sum()

    report = stepwell.inspect(loss, (torch.ones(32, 32, requires_grad=True),), target="cpu")
    report.save_html(tmp_path / "page.html")
    tab = open_tab(page := visit(tmp_path / "page.html"), "Memory")
    bundle, part = report.buffers[0], next(buffer for buffer in report.buffers if buffer.holder)
    assert cells(tab, "Buffer")[0] == bundle.name == part.holder and "saved tensors" in cells(tab, "Place")[0]
    assert tab.locator(".buffer").count() == len(cells(tab, "Buffer")) >= len(report.buffers)
    row = tab.locator("tr", has=page.get_by_role("link", name=part.name, exact=True))
    assert part.writer.startswith("matmul") and part.writer in row.text_content()
    assert f"test_page.py:{loss.__code__.co_firstlineno + 2}" in row.text_content()
    row.get_by_role("link").first.click()
    assert f"{part.name} = host.alloc in {bundle.name}" in text_of(lines(page, "Loop", "selected"))


def test_timed_kernels_come_worst_first(visit, tmp_path):
    report = stepwell.inspect(
        lambda x: (x @ x).softmax(0).sum(), (torch.randn(256, 256),), target="cpu", measure=True
    )
    report.save_html(tmp_path / "page.html")
    tab = visit(tmp_path / "page.html").locator("#tab-speed")
    worst = sorted(report.kernels, key=lambda kernel: -kernel.lost_seconds)
    assert cells(tab, "Kernel") == [f"{kernel.name} choices" for kernel in worst]
    assert cells(tab, "Bound") == [kernel.bound for kernel in worst] and all(cells(tab, "Roofline"))
    assert list(map(bool, cells(tab, "Estimate"))) == [kernel.name.startswith("matmul") for kernel in worst]


def test_names_and_source_stay_text_in_every_tab(page, report):
    assert HOSTILE in text_of(lines(page, "Source")) and FILE in text_of(lines(page, "Source"))
    for name in TABS:
        open_tab(page, name)
    assert f"{FILE}:12" in page.locator("#tab-events").text_content()
    assert page.locator("img").count() == 0 and "<img" not in report._repr_html_()


def test_line_numbers_are_legible_in_light_and_dark(page):
    def luminance(selector, part, pseudo=None):
        colour = page.locator(selector).first.evaluate(
            f"(node, pseudo) => getComputedStyle(node, pseudo).{part}", pseudo
        )
        channels = (((int(n) / 255 + 0.055) / 1.055) ** 2.4 for n in re.findall(r"\d+", colour))
        return sum(share * n for share, n in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    def is_dark():
        paper, ink = luminance(".pane", "backgroundColor"), luminance("[data-gutter]", "color", "::before")
        assert (max(paper, ink) + 0.05) / (min(paper, ink) + 0.05) > 5  # WCAG asks for a contrast of 4.5.
        return paper < ink

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.click("#theme")
    assert not is_dark()


def test_a_page_for_the_cpu_from_a_file(visit, command, tmp_path):
    text = stepwell.inspect(torch.sqrt, (torch.ones(64),)).ir("graph")
    (source := tmp_path / "root.sw").write_text(text)
    command("opt", source, "--target", "cpu", "--html", tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    click(lines(page, "Source").filter(has_text="= sqrt"))
    assert "llvm.sqrt" in text_of(lines(page, "LLVM", "descendant"))


def test_the_page_says_when_nothing_was_compiled(visit, tmp_path):
    with stepwell.watch() as report:
        report.save_html(tmp_path / "page.html")
    assert "Nothing was compiled" in visit(tmp_path / "page.html").locator("main").text_content()

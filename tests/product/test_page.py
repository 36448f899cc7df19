"""The page of `kernlet profile`, in Chromium."""

import os
import shutil

import numpy as np
import pytest
from onnx_files import proto
from processes import python
from selenium import webdriver
from selenium.webdriver.common.by import By

NAME = "</td></script><img src=x onerror=\"document.title='broken'\">&amp; é"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    text = "(float[64, 256] x) => (y) { a = MatMul(x, w) b = MatMul(a, w) y = Softmax(b) }"
    model = proto(text, w=np.eye(256, dtype=np.float32))
    model.graph.node[0].name = NAME
    (path := folder / "<b>model.onnx").write_bytes(model.SerializeToString())
    done = python("-m", "kernlet", "profile", path, "--html", folder / "page.html")
    assert done.returncode == 0, done.stderr

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("--headless", "--window-size=1200,1400", "--host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium's sandbox refuses root
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get((folder / "page.html").as_uri())
        yield browser


def find(page, selector):
    return page.find_elements(By.CSS_SELECTOR, selector)


def test_the_page_needs_nothing_else(page):
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.get_log("browser") == []


def test_the_timeline_is_filled_and_the_roofline_holds_its_points(page):
    timeline, roofline = (chart.rect for chart in find(page, "svg"))
    slots = [slot.rect for slot in find(page, "#timeline .slot")]
    assert len(slots) == len(find(page, "tbody tr")) >= 3
    assert sum(slot["width"] for slot in slots) == pytest.approx(timeline["width"], abs=len(slots) + 1)
    points = [circle.rect for circle in find(page, "#roofline circle")]
    assert len(points) == 2
    for start, size in (("x", "width"), ("y", "height")):
        assert all(0 < point[start] - roofline[start] < roofline[size] - point[size] for point in points)


def test_pointing_at_a_kernel_shows_its_nodes_as_text(page):
    webdriver.ActionChains(page).move_to_element(find(page, "#timeline g")[0]).perform()
    assert f"MatMul {NAME!r}" in find(page, "#details")[0].text
    assert [part.tag_name for part in find(page, ".chosen")] == ["g", "circle", "tr"]
    assert (page.title, find(page, "img"), len(find(page, "script"))) == ("Profile of <b>model.onnx", [], 1)

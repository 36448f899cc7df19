"""A profile as one HTML page that loads nothing else. It is built as a tree, so all text stays text."""

from __future__ import annotations

import importlib.resources
import math
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from kernlet.cli import profile
from kernlet.cli.terminal import as_count, as_seconds

_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 1000, 400, 60, 40  # of the charts


def _add(parent: Element, tag: str, text: str | None = None, **attributes: Any) -> Element:
    named = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}
    child = ElementTree.SubElement(
        parent, tag, {key: f"{x:.2f}" if isinstance(x, float) else str(x) for key, x in named.items()}
    )
    child.text = text
    return child


def page(report: dict[str, Any]) -> str:
    assets = importlib.resources.files("kernlet.cli")
    html = Element("html", lang="en")
    head, body = _add(html, "head"), _add(html, "body")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width")
    _add(head, "title", f"Profile of {report['model']}")
    _add(head, "link", rel="icon", href="data:,")
    _add(head, "style", (assets / "page.css").read_text())
    _add(body, "h1", report["model"])
    for line in profile.summary(report):
        _add(body, "p", line)
    _timeline(body, report)
    _roofline(body, report)
    _table(body, report)
    _add(body, "aside", "Point at a kernel to see its nodes.", id="details")
    _add(body, "script", (assets / "page.js").read_text())
    return "<!doctype html>\n" + ElementTree.tostring(html, "unicode", method="html")


def _timeline(body: Element, report: dict[str, Any]) -> None:
    _add(body, "h2", "Timeline")
    legend = _add(body, "p", "A launch is filled as far as it reaches its limit, which is ")
    _add(legend, "b", "arithmetic", class_="arithmetic").tail = " or "
    _add(legend, "b", "memory", class_="memory").tail = "."
    chart, total = _add(body, "svg", id="timeline", viewBox=f"0 0 {_WIDTH} 125"), report["kernel_seconds"]
    for number, kernel in enumerate(report["kernels"]):
        group = _add(chart, "g", class_=kernel["bound"], data_kernel=number)
        across = {"x": kernel["start"] / total * _WIDTH, "width": kernel["seconds"] / total * _WIDTH}
        filled = 100 * min(kernel["floor_seconds"] / kernel["seconds"], 1.0)
        _add(group, "rect", y=0, height=100, class_="slot", **across)
        _add(group, "rect", y=100 - filled, height=filled, **across)
    for part, anchor in enumerate(["start", "middle", "middle", "middle", "end"]):
        _add(chart, "text", as_seconds(total * part / 4), x=_WIDTH * part / 4, y=118, text_anchor=anchor)


class _Axis:
    """Logarithmic, from a power of ten to a power of ten."""

    def __init__(self, values: list[float], start: float, end: float) -> None:
        self.powers = range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2)
        self._start, self._step = start, (end - start) / (len(self.powers) - 1)
        self.lowest, self.highest = 10.0 ** self.powers[0], 10.0 ** self.powers[-1]

    def __call__(self, value: float) -> float:
        return self._start + (math.log10(value) - self.powers[0]) * self._step


def _roofline(body: Element, report: dict[str, Any]) -> None:
    limits = report["limits"]
    peaks = limits["operations_per_second"]
    slopes = {"memory": limits["bytes_per_second"], "caches": limits["cached_bytes_per_second"]}
    points = {
        number: (kernel["operations"] / kernel["bytes"], kernel["operations"] / kernel["seconds"])
        for number, kernel in enumerate(report["kernels"])
        if kernel["operations"] and kernel["bytes"]
    }
    top = max(peaks.values())
    ridges = [min(peaks.values()) / slopes["caches"] / 2, 2 * top / slopes["memory"]]
    x = _Axis([*ridges, *(point[0] for point in points.values())], _LEFT, _WIDTH - 20)
    rates = [top, x.lowest * slopes["memory"], *(point[1] for point in points.values())]
    y = _Axis(rates, _HEIGHT - _BOTTOM, 20)

    _add(body, "h2", "Roofline")
    _add(body, "p", "Operations a second against operations a byte, for convolutions and matrix products.")
    chart = _add(body, "svg", id="roofline", viewBox=f"0 0 {_WIDTH} {_HEIGHT}")

    def line(start: tuple[float, float], end: tuple[float, float], kind: str) -> None:
        _add(chart, "line", x1=x(start[0]), y1=y(start[1]), x2=x(end[0]), y2=y(end[1]), class_=kind)

    for value in (10.0**power for power in x.powers):
        line((value, y.lowest), (value, y.highest), "grid")
        _add(chart, "text", f"{value:g}", x=x(value), y=_HEIGHT - _BOTTOM + 18, text_anchor="middle")
    for value in (10.0**power for power in y.powers):
        line((x.lowest, value), (x.highest, value), "grid")
        _add(chart, "text", as_count(value), x=_LEFT - 8, y=y(value) + 4, text_anchor="end")
    for name, slope in slopes.items():
        line((x.lowest, x.lowest * slope), (top / slope, top), "roof")
        at = math.sqrt(x.lowest * min(peaks.values()) / slopes["caches"])
        shift, anchor = (12, "start") if name == "memory" else (-6, "end")
        _add(chart, "text", name, x=x(at) + shift, y=y(at * slope) + shift, text_anchor=anchor)
    for kind, peak in peaks.items():
        line((peak / slopes["caches"], peak), (x.highest, peak), "roof")
        _add(chart, "text", kind, x=x(x.highest) - 6, y=y(peak) - 5, text_anchor="end")
    for number, (intensity, rate) in points.items():
        kernel = report["kernels"][number]
        radius = 3 + 12 * math.sqrt(kernel["seconds"] / report["kernel_seconds"])
        _add(
            chart, "circle", cx=x(intensity), cy=y(rate), r=radius, class_=kernel["bound"], data_kernel=number
        )


def _table(body: Element, report: dict[str, Any]) -> None:
    _add(body, "h2", "Kernels")
    table = _add(body, "table")
    headings = _add(_add(table, "thead"), "tr")
    for heading in profile.HEADINGS:
        _add(headings, "th", heading.lstrip(">~"))
    rows = _add(table, "tbody")
    for number, kernel in sorted(enumerate(report["kernels"]), key=lambda item: -item[1]["seconds"]):
        row = _add(rows, "tr", data_kernel=number)
        for cell in [*profile.cells(kernel, report["kernel_seconds"]), "\n".join(kernel["nodes"])]:
            _add(row, "td", cell)

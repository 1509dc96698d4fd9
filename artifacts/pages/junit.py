"""A run as JUnit XML, by the junit-10 schema: a test case for each cell."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from opgap.artifacts.report import change_wording, sections, wording
from opgap.artifacts.report.blocks import Block, Bullet, Listing, Section, Text
from opgap.artifacts.report.schema import CellReport, Report

_NOT_ALLOWED_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def write_junit(path: Path, report: Report, failing: Iterable[CellReport]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_render(report, {cell.name for cell in failing}), encoding="utf-8")


def _render(report: Report, failing: set[str]) -> str:
    root = ElementTree.Element("testsuites", name="opgap")
    suite = ElementTree.SubElement(root, "testsuite", name=report.sweep, id=report.run)
    suite.set("timestamp", report.started.strftime("%Y-%m-%dT%H:%M:%S"))
    if any(cell.metrics for cell in report.cells):
        _add_metrics(ElementTree.SubElement(suite, "properties"), report)
    unjudged = {
        (it.model, it.target): f"The gate could not judge it: {it.reason}."
        for it in report.unjudged
    }
    for cell in report.cells:
        seconds = f"{sum(cell.seconds.values()):.2f}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=cell.model, name=cell.target, time=seconds
        )
        change = report.change_of(cell)
        news = change_wording.change_lines(change) if change and change.is_news else []
        told = [*_lines(sections.whole_cell(cell, in_full=False))]
        if cell.verdict != "pass" or cell.name in failing:
            is_gated = bool(change and change.trips(report.fail_on))
            is_failure = cell.verdict == "gap" or (is_gated and cell.verdict == "pass")
            tag = "skipped" if cell.name not in failing else "failure" if is_failure else "error"
            message = unjudged.pop((cell.model, cell.target), wording.verdict_text(cell))
            message = ". ".join(news[:-1][:2]) if is_gated else message
            lines = [*news * is_gated, *told]
            ElementTree.SubElement(case, tag, message=message).text = "\n".join(lines)
        if news or cell.metrics or any(wording.notes(cell)):
            ElementTree.SubElement(case, "system-out").text = "\n".join([*news, *told])
    for (model, target), message in unjudged.items():
        case = ElementTree.SubElement(suite, "testcase", classname=model, name=target, time="0")
        ElementTree.SubElement(case, "error", message=message)
    counted = {"tests": "testcase", "failures": "testcase/failure", "errors": "testcase/error"}
    for attribute, path in counted.items():
        for element in (root, suite):
            element.set(attribute, str(len(suite.findall(path))))
    suite.set("skipped", str(len(suite.findall("testcase/skipped"))))
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{_NOT_ALLOWED_IN_XML.sub("?", text)}\n'


def _add_metrics(properties: ElementTree.Element, report: Report) -> None:
    for cell in report.cells:
        for metric in cell.metrics:
            for side, value in (("", metric.device), (".reference", metric.reference)):
                name = f"{cell.name}:{metric.name}{side}"
                ElementTree.SubElement(properties, "property", name=name, value=str(value))


def _lines(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Text(text, _, label):
                yield f"{label}: " * bool(label) + text
            case Listing():
                for row in (block.names, *block.rows):
                    yield " | ".join(it.text if isinstance(it, Text) else it for it in row)
            case Bullet(title, rest, lines):
                yield from (title + rest.text, *(f"  {it}" for it in _lines(lines)))
            case Section(title, parts, status, reason):
                yield from filter(None, [f"{title}: {status.text if status else ''}", reason])
                yield from _lines(parts)

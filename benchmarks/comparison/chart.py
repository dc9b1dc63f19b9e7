"""The results as an SVG chart: a panel for each model and precision, and a group of bars for each workload."""

from collections.abc import Iterator
from html import escape
from itertools import groupby

from comparison.engines import JUMAR
from comparison.results import RATES, Row
from comparison.table import LABELS

COLOURS = ("#0969da", "#8c959f", "#d4a72c", "#57606a", "#9a6700")
MARGIN, LINE, BAR, GAP = 16, 26, 12, 8
LABEL_WIDTH, BAR_WIDTH, PANEL_WIDTH = 120, 210, 430
WIDTH = 2 * (MARGIN + PANEL_WIDTH)


def svg(all_rows: list[Row]) -> str:
    rows = [row for row in all_rows if row.figure in RATES and any(map(row.value, row.cells))]
    engines = sorted(
        {name for row in rows for name in row.cells}, key=lambda name: (name != JUMAR, name.lower())
    )
    colours = dict(zip(engines, COLOURS, strict=False))
    elements = list(_legend(colours))
    top = MARGIN + 2 * LINE
    panels = [(key, list(panel)) for key, panel in groupby(rows, lambda row: (row.shape, row.bits))]
    for first in range(0, len(panels), 2):
        bottom = top
        for column, ((shape, bits), panel) in enumerate(panels[first : first + 2]):
            left, y = MARGIN + column * PANEL_WIDTH, top + LINE
            elements.append(_text(left, y - 10, f"{shape}, {bits} bits", bold=True))
            for row in panel:
                elements += _bars(row, left, y, colours)
                y += len(colours) * BAR + GAP
            bottom = max(bottom, y)
        top = bottom + GAP
    size = f'width="{WIDTH}" height="{top}"'
    # An opaque background keeps the text readable on a dark page.
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {top}" '
        f'font-family="sans-serif" font-size="11" fill="#1f2328">\n<rect {size} fill="white"/>'
    )
    return "\n".join([opening, *elements, "</svg>\n"])


def _legend(colours: dict[str, str]) -> Iterator[str]:
    yield _text(MARGIN, MARGIN + 10, "Tokens a second; each group is scaled to its fastest engine", bold=True)
    for index, (engine, colour) in enumerate(colours.items()):
        left = MARGIN + index * 160
        yield _bar(left, MARGIN + LINE, BAR, colour)
        yield _text(left + BAR + 4, MARGIN + LINE + BAR - 3, engine)


def _bars(row: Row, left: int, top: int, colours: dict[str, str]) -> Iterator[str]:
    yield _text(left, top + BAR - 3, LABELS[row.figure])
    fastest = max(filter(None, map(row.value, colours)))
    for index, (engine, colour) in enumerate(colours.items()):
        if value := row.value(engine):
            x, y, width = left + LABEL_WIDTH, top + index * BAR, round(BAR_WIDTH * value / fastest)
            ratio = f" ({row.ratio:.2f}×)" if engine == JUMAR and row.ratio else ""
            yield _bar(x, y, width, colour)
            yield _text(x + width + 4, y + BAR - 3, f"{value:.{0 if value >= 100 else 1}f}{ratio}")


def _bar(x: int, y: int, width: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{BAR - 2}" fill="{colour}"/>'


def _text(x: int, y: int, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}"{weight}>{escape(text)}</text>'

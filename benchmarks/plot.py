"""The share of faults named against their size, as an SVG that needs nothing else."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

Curves = Mapping[str, Mapping[float, float | None]]
"""For each tool, its share at each size; None where it has no trial."""

_LEFT, _TOP, _WIDTH, _HEIGHT, _GAP, _INSET = 64, 56, 180, 150, 20, 18
# Told apart without colour too.
_STYLES = (("#0b62c4", "none"), ("#d1600a", "5 3"), ("#555555", "1 3"))


def write_panels(path: Path, panels: Mapping[str, Curves], targets: Mapping[str, float]) -> None:
    width, height = _LEFT + len(panels) * (_WIDTH + _GAP), _TOP + _HEIGHT + 46
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" '
        'text-anchor="middle" fill="#222">',
        "<title>The share of planted faults that are named, against their size</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(-_y(0.5), 16, "Named, and nothing else", 'transform="rotate(-90)"'),
        _text((_LEFT + width) / 2, height - 8, "Size of the fault; the target is shaded"),
        *(_text(_LEFT - 6, _y(s) + 4, f"{s:.0%}", 'text-anchor="end"') for s in (0, 0.5, 1)),
    ]
    for index, (tool, style) in enumerate(zip(next(iter(panels.values())), _STYLES, strict=True)):
        x = _LEFT + 140 * index
        parts += _curve([(x, 16), (x + 26, 16)], *style)
        parts.append(_text(x + 34, 20, tool, 'text-anchor="start"'))
    for index, (title, curves) in enumerate(panels.items()):
        parts += _panel(_LEFT + index * (_WIDTH + _GAP), title, curves, targets[title])
    path.write_text("\n".join([*parts, "</svg>\n"]))


def _panel(left: float, title: str, curves: Curves, target: float) -> Iterator[str]:
    sizes = sorted({size for curve in curves.values() for size in curve})

    def x(size: float) -> float:
        return (
            left + _INSET + (_WIDTH - 2 * _INSET) * math.log(size / sizes[0], sizes[-1] / sizes[0])
        )

    yield _text(left + _WIDTH / 2, _TOP - 12, title, 'font-weight="bold"')
    yield f'<path d="M{x(target):.1f} {_TOP}v{_HEIGHT}" stroke="#eee" stroke-width="20"/>'
    for share in (0, 0.25, 0.5, 0.75, 1):
        yield f'<path d="M{left} {_y(share)}h{_WIDTH}" stroke="#ddd"/>'
    for size in sizes:
        yield _text(x(size), _y(0) + 18, f"{size * 100:g}%")
    # The first tool is drawn last, on top.
    for curve, style in reversed(list(zip(curves.values(), _STYLES, strict=True))):
        yield from _curve([(x(s), _y(v)) for s, v in curve.items() if v is not None], *style)


def _curve(points: list[tuple[float, float]], colour: str, dashes: str) -> Iterator[str]:
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    yield (
        f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2" '
        f'stroke-dasharray="{dashes}"/>'
    )
    yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points)


def _y(share: float) -> float:
    return _TOP + _HEIGHT * (1 - share)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'

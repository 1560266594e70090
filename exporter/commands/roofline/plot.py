"""Draws a roofline, with kernels on it, as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping
from html import escape

from exporter.roofline.model import Cost, Roofline
from exporter.util.text import printable

WIDTH, HEIGHT = 800, 500
LEFT, RIGHT, TOP, BOTTOM = 80, 770, 60, 440
COLOURS = {"compute": "#0f766e", "memory": "#b45309"}


def draw(
    title: str,
    roofline: Roofline,
    points: Mapping[str, Cost],
    speeds: Mapping[str, float],
    *,
    in_percent: bool = False,
) -> str:
    """A point is drawn at its speed in GFLOP/s, or without one on the roof. `in_percent`: the peak is 100, the ridge 1."""
    ridge, peak, bandwidth = roofline.ridge_point(), roofline.peak_gflops, roofline.mem_bw_gbs
    logs = [math.log10(i) for i in (ridge, *(c.intensity for c in points.values())) if 0 < i < math.inf]
    x_low, x_high = math.floor(min(min(logs) - 0.5, math.log10(ridge) - 2)), math.ceil(max(logs) + 1)
    heights = [math.log10(speed) for speed in (peak, *speeds.values()) if speed > 0]
    y_low, y_high = math.floor(min(x_low + math.log10(bandwidth), *heights)), math.ceil(max(heights) + 0.2)

    def at(intensity: float, gflops: float) -> tuple[float, float]:
        across = (math.log10(intensity) - x_low) / (x_high - x_low)
        up = (math.log10(gflops) - y_low) / (y_high - y_low)
        return round(LEFT + across * (RIGHT - LEFT), 1), round(BOTTOM - up * (BOTTOM - TOP), 1)

    def roof(height: float, style: str) -> str:
        corners = (10.0**x_low, max(height / bandwidth, 10.0**x_low), 10.0**x_high)
        path = " ".join("{},{}".format(*at(i, max(min(height, i * bandwidth), 10.0**y_low))) for i in corners)
        return f'<polyline points="{path}" fill="none" stroke="#1e293b" {style}/>'

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        _text(LEFT, 32, title, 'font-size="17"'),
    ]
    for power in range(x_low, x_high + 1, 1 + (x_high - x_low) // 10):
        x = at(10.0**power, peak)[0]
        parts += (
            f'<path d="M{x} {TOP}V{BOTTOM}" stroke="#e2e8f0"/>',
            _text(x, BOTTOM + 18, f"{10.0**power:g}", _MID),
        )
    for power in range(y_low, y_high + 1, 1 + (y_high - y_low) // 10):
        y = at(ridge, 10.0**power)[1]
        parts += (
            f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#e2e8f0"/>',
            _text(LEFT - 8, y + 4, f"{10.0**power:g}", _END),
        )
    x, y = at(ridge, peak)
    across, up, figures = (
        "Intensity (FLOP per byte)",
        "GFLOP/s",
        f"{peak:,.6g} GFLOP/s, {bandwidth:,.6g} GB/s, ridge at {ridge:.3g}",
    )
    if in_percent:
        across, up, figures = (
            "Intensity, as a multiple of each device's ridge point",
            "% of each device's peak",
            "",
        )
    parts += (
        _text((LEFT + RIGHT) / 2, HEIGHT - 18, across, _MID),
        _text(-(TOP + BOTTOM) / 2, 18, up, f'{_MID} transform="rotate(-90)"'),
        roof(peak, 'stroke-width="2.5"'),
        _text(RIGHT, 32, figures, _END),
        f'<path d="M{x} {y}V{BOTTOM}" stroke="#94a3b8" stroke-dasharray="2 4"/>',
    )
    if 10.0**y_low < roofline.single_core_gflops < peak:
        parts += (
            roof(roofline.single_core_gflops, 'stroke-dasharray="6 5"'),
            _text(RIGHT - 4, at(ridge, roofline.single_core_gflops)[1] + 16, "one core", _END),
        )
    for number, (name, cost) in enumerate(points.items()):
        # No FLOP, or no bytes, lies off a logarithmic scale and is drawn at its edge.
        intensity = min(max(cost.intensity, 10.0**x_low), 10.0**x_high)
        x, y = at(intensity, max(speeds.get(name, min(peak, intensity * bandwidth)), 10.0**y_low))
        colour = COLOURS[roofline.bottleneck(cost)]
        parts += (
            f'<circle cx="{x}" cy="{y}" r="6" fill="{colour}"/>',
            _text(
                x + 6,
                y + 20 + 15 * (number % 4),
                name,
                f'style="fill:{colour}" {_END if x > RIGHT - 120 else ""}',
            ),
        )
    body = "\n".join(parts)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'font-family="sans-serif" font-size="12" fill="#1e293b">\n{body}\n</svg>\n'
    )


_MID, _END = 'text-anchor="middle"', 'text-anchor="end"'


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(printable(text))}</text>'

"""A profile as one HTML file. Its plots are SVG written here, so that a device needs no plotting library."""

from collections.abc import Sequence
from html import escape
from typing import Any

from edge_cil.pages import document, html_table
from edge_cil.profiling.measure import PACED
from edge_cil.profiling.profile import Profile
from edge_cil.profiling.tables import tables

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
WIDTH, HEIGHT, LEFT = 880, 240, 60

Series = dict[str, list[tuple[float, float]]]


def page(profile: Profile) -> str:
    report = profile.report
    facts, *details, overview = (html_table(table.headings, table.rows) for table in tables(report))
    runs = {one.label: one.runs[PACED] for one in profile.measurements if PACED in one.runs}
    latencies = {
        label: [(span.start, 1000 * span.seconds) for span in run.spans if span.stage == "frame"]
        for label, run in runs.items()
    }
    plots = [_bars(report["backends"]), _lines("Each frame's latency, ms", latencies, report["budget_ms"])]
    for name, heading in (("watts", "Power, W"), ("celsius", "Temperature, °C"), ("gpu_mhz", "GPU clock, MHz")):
        sensed = {
            label: [(time, value) for time, reading in run.readings if (value := getattr(reading, name)) is not None]
            for label, run in runs.items()
        }
        plots.append(_lines(heading, sensed) if all(sensed.values()) else "")
    body = [overview, *plots, "<h2>Stages</h2>", *details, "<h2>Set-up</h2>", facts]
    return document(f"Profile of {report['model']}", body)


def _figure(heading: str, labels: Sequence[str], shapes: Sequence[str], height: float) -> str:
    keys = (f'<span style="color:{COLOURS[n]}">■</span> {escape(label)} &ensp;' for n, label in enumerate(labels))
    svg = f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{escape(heading)}">{"".join(shapes)}</svg>'
    return f"<h2>{escape(heading)}</h2><p>{''.join(keys)}</p>{svg}"


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bars(backends: Sequence[dict[str, Any]]) -> str:
    stages = [one["paces"][PACED]["stages"] for one in backends]
    left, y, shapes = 190, 0, []
    scale = (WIDTH - left - 110) / max(figures["p99"] for one in stages for figures in one.values())
    for name in dict.fromkeys(name for one in stages for name in one):
        shapes.append(_text(left - 8, y + 11, name, "end"))
        for colour, one in zip(COLOURS, stages, strict=False):
            if figures := one.get(name):
                for rank, opacity in (("p99", 0.3), ("p50", 1)):
                    box = f'x="{left}" y="{y}" width="{scale * figures[rank]:.1f}" height="12"'
                    shapes.append(f'<rect {box} fill="{colour}" opacity="{opacity}"/>')
                label = f"{figures['p50']:.1f} / {figures['p99']:.1f}"
                shapes.append(_text(left + scale * figures["p99"] + 6, y + 11, label))
                y += 15
        y += 10
    return _figure("Stages at the camera's rate: p50 and p99, ms", [one["backend"] for one in backends], shapes, y)


def _lines(heading: str, series: Series, budget: float | None = None) -> str:
    """Plot each series against the time since its own start."""
    top = 1.1 * max(budget or 1e-3, *(value for points in series.values() for _, value in points))
    seconds = max(1e-3, *(points[-1][0] - points[0][0] for points in series.values()))

    def place(time: float, value: float) -> tuple[float, float]:
        return LEFT + (WIDTH - LEFT - 30) * time / seconds, 10 + (HEIGHT - 10) * (1 - value / top)

    def line(points: Sequence[tuple[float, float]], style: str) -> str:
        corners = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in points)
        return f'<polyline points="{corners}" fill="none" {style}/>'

    shapes = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        shapes.append(line([(0, share * top), (seconds, share * top)], 'stroke="#ddd"'))
        shapes.append(_text(LEFT - 8, place(0, share * top)[1] + 4, f"{share * top:.1f}", "end"))
        shapes.append(_text(place(share * seconds, 0)[0], HEIGHT + 18, f"{share * seconds:.1f} s", "middle"))
    if budget:
        shapes.append(line([(0, budget), (seconds, budget)], 'stroke="#222" stroke-dasharray="6 4"'))
        shapes.append(_text(LEFT + 4, place(0, budget)[1] - 4, "budget"))
    for colour, points in zip(COLOURS, series.values(), strict=False):
        shapes.append(line([(time - points[0][0], value) for time, value in points], f'stroke="{colour}"'))
    return _figure(f"{heading}, at the camera's rate", list(series), shapes, HEIGHT + 24)

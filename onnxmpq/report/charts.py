"""The pages' pictures, as SVG that takes its colours from the page. Layers go by number, so no name is ever drawn."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from onnxmpq.report.records import Report
from onnxmpq.report.text import Found

P = ParamSpec("P")

# Stand-ins, which become the style sheet's variables.
INK, LINE, BEFORE, AFTER, ACCENT = _COLOURS = "#010101", "#020202", "#030303", "#040404", "#050505"
_VARIABLES = dict(zip(_COLOURS, ("ink", "line", "before", "after", "accent"), strict=True))
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"], False),
    **{"svg.fonttype": "none", "svg.hashsalt": "onnxmpq", "font.size": 9.5, "axes.edgecolor": LINE, "grid.color": LINE},
    **{"legend.borderaxespad": 0.1, "legend.handletextpad": 0.4, "legend.columnspacing": 1.2},
}
_NO_METADATA = dict.fromkeys(["Date", "Creator", "Format", "Type"])
_COSTS = {"bytes": ("size in MB", 1e6), "latency_ms": ("latency in ms", 1), "energy_mj": ("energy in mJ", 1)}
WIDE, HALF = (10.0, 2.3), (4.8, 3.1)  # inches
DWARFING = 30  # a layer this many times the usual one calls for a logarithmic axis
DECADES = 6  # that the heat map tells apart


def _chart(
    size: tuple[float, float], left: float = 0.75
) -> Callable[[Callable[Concatenate[Axes, P], None]], Callable[P, Markup]]:
    def decorate(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, Markup]:
        @wraps(draw)
        def chart(*args: P.args, **kwargs: P.kwargs) -> Markup:
            with mpl.rc_context(_STYLE):
                figure, (width, height), svg = Figure(size), size, io.StringIO()
                axes = figure.add_axes((left / width, 0.5 / height, 1 - (left + 0.25) / width, 1 - 0.85 / height))
                draw(axes, *args, **kwargs)
                if axes.get_legend_handles_labels()[0]:
                    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
                figure.savefig(svg, format="svg", transparent=True, metadata=_NO_METADATA)
            text = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", svg.getvalue(), flags=re.S)
            text = re.sub("|".join(_COLOURS), lambda colour: f"var(--{_VARIABLES[colour[0]]})", text)
            return Markup(text[text.index("<svg") :])

        return chart

    return decorate


def _by_layer(axes: Axes, count: int, label: str) -> None:
    axes.set(xlim=(0.5, count + 0.5), xlabel="layer, by its number in the table", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _bars(axes: Axes, values: Sequence[float], colour: str, label: str) -> None:
    """One outline for all the layers, which stays quick and sharp at any count."""
    axes.stairs(values, np.arange(len(values) + 1) + 0.5, fill=True, color=colour, label=label)


def _logarithmic(axes: Axes, *which: str) -> None:
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 60 * low else (1, 2, 5), numticks=7))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(NullLocator())
    axes.grid(linewidth=0.6)
    axes.set_axisbelow(True)


@_chart(WIDE)
def bits(axes: Axes, report: Report) -> None:
    """float32 is drawn just above the next widest, which leaves the narrow widths room."""
    widths = [x for layer in report.layers for x in (layer.weight_bits, layer.activation_bits) if x < 32]
    top = 10 if max(widths, default=8) <= 8 else 20
    _bars(axes, [min(layer.weight_bits, top) for layer in report.layers], AFTER, "weights")
    inputs = [min(layer.activation_bits, top) for layer in report.layers]
    size = 5 if len(inputs) < 120 else 2
    axes.plot(np.arange(len(inputs)) + 1, inputs, "o", color=ACCENT, markersize=size, label="input")
    ticks = [bits for bits in (2, 4, 6, 8, 16) if bits < top]
    axes.set_yticks([*ticks, top], [*map(str, ticks), "float"])
    axes.set_ylim(0, 1.07 * top)
    _by_layer(axes, len(inputs), "bits")


@_chart((10.0, 2.9))
def heat_map(axes: Axes, prices: Sequence[Mapping[str, float | None]], in_decibels: bool = False) -> None:
    names = sorted({name for row in prices for name in row}, key=lambda x: (x[0], -float(x.lstrip("wa~"))))
    values = np.array([[row.get(name) for row in prices] for name in names], float)
    values = values / 10 if in_decibels else np.log10(np.maximum(values, 1e-30))
    top = float(np.ceil(np.nanmax(values, initial=-30)))
    extent = (0.5, len(prices) + 0.5, -0.5, len(names) - 0.5)
    layout: dict[str, Any] = {"aspect": "auto", "origin": "lower", "extent": extent, "interpolation": "none"}
    image = axes.imshow(values, "magma_r", vmin=top - DECADES, vmax=top, **layout)
    axes.set_yticks(range(len(names)), names)
    scale = axes.figure.colorbar(image, ax=axes, fraction=0.06, pad=0.01, ticks=top - np.arange(DECADES + 1))
    scale.ax.yaxis.set_major_formatter(lambda x, _: f"{10 * x:.0f} dB" if in_decibels else f"{10**x:g}")
    _by_layer(axes, len(prices), "")


@_chart(HALF)
def spending(axes: Axes, report: Report, quantity: str) -> None:
    label, unit = _COSTS[quantity]
    for prefix, colour, name in ("float_", BEFORE, "float"), ("", AFTER, "quantized"):
        _bars(axes, [getattr(layer, prefix + quantity) / unit for layer in report.layers], colour, name)
    _by_layer(axes, len(report.layers), label)
    floats = [value for layer in report.layers if (value := getattr(layer, f"float_{quantity}") / unit)]
    if floats and max(floats) > DWARFING * (usual := float(np.median(floats))):
        axes.set_ylim(usual / 30, 2 * max(floats))
        _logarithmic(axes, "y")


@_chart(HALF)
def front(axes: Axes, report: Report) -> None:
    points = report.search.front
    cost = report.search.front_cost
    label, unit = _COSTS[cost]
    tried = [x for x in report.attempts if getattr(x, cost) is not None]
    shown = sorted((x[cost] / unit, x["error"]) for x in points if x["error"] > 0)
    axes.plot(*np.reshape(shown, (-1, 2)).T, ".-", color=BEFORE, label="predicted front")
    for chosen, name, colour, marker, size in (False, "run", AFTER, "o", 36), (True, "written", ACCENT, "*", 170):
        places = [(getattr(x, cost) / unit, max(x.guide, 1e-12)) for x in tried if x.chosen == chosen]
        axes.scatter([x for x, _ in places], [y for _, y in places], size, colour, marker=marker, label=name, zorder=3)
    axes.set(xlabel=label, ylabel="priced error")
    _logarithmic(axes, "y")


@_chart(HALF)
def roofline(axes: Axes, report: Report) -> None:
    layers = [x for x in report.layers if x.macs and min(x.latency_ms, x.float_latency_ms, x.moved_bytes) > 0]
    for prefix, colour, name in ("float_", BEFORE, "float"), ("", AFTER, "quantized"):
        intensity = [x.macs / getattr(x, f"{prefix}moved_bytes") for x in layers]
        rates = [x.macs / getattr(x, f"{prefix}latency_ms") / 1e6 for x in layers]
        axes.scatter(intensity, rates, 16, colour, label=name)
    if report.roofline:
        rate = report.roofline.gb_per_s
        for index, peak in enumerate(report.roofline.gmacs_per_s.values()):
            x = np.array([min(*intensity, peak / rate) / 4, peak / rate, 2 * max(*intensity, peak / rate)])
            axes.plot(x, np.minimum(peak, rate * x), color=(BEFORE, AFTER)[index], linewidth=1)
    axes.set(xlabel="MACs per byte moved", ylabel="GMAC/s")
    _logarithmic(axes, "x", "y")


@_chart(HALF, left=1.25)
def recovery(axes: Axes, report: Report) -> None:
    steps, places = report.recovery[::-1], np.arange(len(report.recovery))
    before, after = np.clip([(x.error_before, x.error_after) for x in steps], 1e-12, 1e12).T
    axes.hlines(places, before, after, LINE, linewidth=3)
    axes.scatter(before, places, 45, BEFORE, label="without", zorder=3)
    axes.scatter(after, places, 45, AFTER, label="with", zorder=3)
    axes.set_yticks(places, [x.step + "\n(dropped)" * (not x.kept) for x in steps])
    axes.set(xlabel="priced error", ylim=(-0.6, len(steps) - 0.4))
    _logarithmic(axes, "x")


@_chart(HALF)
def sweep(axes: Axes, found: Found, cost: str) -> None:
    label, unit = _COSTS[cost]
    for name, colour in ("uniform", BEFORE), ("mixed", AFTER):
        rows = [x for x in found[name] if x["error"]]
        style = "o-" if cost == "bytes" else "o"
        axes.plot([x[cost] / unit for x in rows], [x["error"] for x in rows], style, color=colour, label=name)
        for x in rows * (name == "uniform"):
            axes.annotate(x["bits"], (x[cost] / unit, x["error"]), (5, 4), textcoords="offset points")
    axes.set(xlabel=label, ylabel="error", xlim=(0, 1.08 * axes.get_xlim()[1]))  # or the clock's noise would fill it
    _logarithmic(axes, "y")


@_chart(HALF)
def index(axes: Axes, found: Found) -> None:
    for name, label, colour in ("raw", "I", BEFORE), ("gated", "I′, gated by accuracy", AFTER):
        rows = found["uniform"]
        axes.plot([x["bits"] for x in rows], [x["index"][name] for x in rows], "o-", color=colour, label=label)
    if found["knee_bits"]:
        axes.axvline(found["knee_bits"], color=ACCENT, linestyle=":", label="knee")
    axes.set(xlabel="uniform weight bits", ylabel="intelligence index")


@_chart(HALF, left=1.4)
def targets(axes: Axes, found: Found, quantity: str) -> None:
    """As shares of the float model's, since the devices differ by orders of magnitude."""
    rows = [x for x in found["targets"][::-1] if x["float"][quantity] and x["quantized"][quantity]]
    shares = [100 * x["quantized"][quantity] / x["float"][quantity] for x in rows]
    axes.bar_label(axes.barh([x["target"][:18] for x in rows], shares, 0.6, color=AFTER), fmt=" %.0f%%")
    axes.set(
        xlabel=f"{_COSTS[quantity][0].split()[0]}, in % of the float model's", xlim=(0, 1.15 * max([100, *shares]))
    )

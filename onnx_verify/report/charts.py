"""The charts, as matplotlib figures."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogFormatter, MaxNLocator

from onnx_verify.arrays import Array
from onnx_verify.report.page import printable, tag

_BOUND, _SAMPLE, _BROKEN = "#b9d5ee", "#1d4f7c", "#d1490f"
_WIDTH = 9.0
_MOST_DOTS = 60


def embedded(figure: Figure, description: str) -> Element:
    """As an image, in which no script can run. The browser's fonts draw its text."""
    svg = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "onnx-verify"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return tag("img", src=source, alt=description)


def _axes(height: float, x_label: str, y_label: str = "") -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, height), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e9ecef")
    return figure, axes


def _legend(figure: Figure, axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper right", ncols=4, frameon=False)


def score_bounds(
    names: Sequence[str],
    bounds: tuple[Array, Array] | None,
    samples: Array | None,
    broken: Array | None,
) -> Figure:
    """A row for each class: its proved range, sampled scores, and score at the counterexample."""
    figure, axes = _axes(1.0 + 0.28 * len(names), "score")
    rows = np.arange(len(names))
    if bounds is not None:
        low, high = (np.where(np.isfinite(end), end, np.nan) for end in bounds)
        axes.hlines(rows, low, high, _BOUND, linewidth=13, label="proved bounds")
    if samples is not None and len(samples):
        shown = np.vstack([samples.min(0), samples.max(0), samples[:_MOST_DOTS]])
        heights = rows + np.random.default_rng(0).uniform(-0.16, 0.16, shown.shape)
        axes.plot(shown.ravel(), heights.ravel(), ".", c=_SAMPLE, ms=2.5, label="samples")
    if broken is not None:
        axes.plot(broken, rows, "D", c=_BROKEN, ms=5, label="counterexample")
    axes.set_yticks(rows, [printable(name)[:30] for name in names], parse_math=False)
    axes.set_ylim(len(names) - 0.4, -0.6)
    _legend(figure, axes)
    return figure


def tightness(ratios: Sequence[float], failed: Sequence[bool]) -> Figure:
    figure, axes = _axes(2.3, "tensor, from input to output", "bound / sampled")
    values = np.array([ratio if 0 < ratio < np.inf else np.nan for ratio in ratios])
    places = np.arange(1, len(values) + 1)
    axes.axhline(1, c="#9aa5b1", lw=1)
    axes.plot(places, values, ".-", c=_SAMPLE, lw=1)
    if any(failed):
        axes.plot(
            places[np.array(failed)], values[np.array(failed)], "X", c=_BROKEN, label="violation"
        )
    _log_scale(axes)
    _legend(figure, axes)
    return figure


def cactus(times: Mapping[str, Sequence[float]]) -> Figure:
    """For each named series of solving times, how many instances take at most so long."""
    figure, axes = _axes(3.4, "instances solved", "seconds for each")
    for name, seconds in times.items():
        ordered = np.maximum(sorted(seconds), 0.01)
        label = f"{name} ({len(ordered)})"
        axes.plot(np.arange(1, len(ordered) + 1), ordered, ".-", ms=3, lw=1.2, label=label)
    axes.set_xlim(left=0)
    _log_scale(axes)
    _legend(figure, axes)
    return figure


def _log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    chooser = LogFormatter()  # It knows how many minor ticks there is room to label.
    chooser.set_axis(axes.yaxis)
    chooser.set_locs()
    axes.yaxis.set_minor_formatter(FuncFormatter(lambda y, _: f"{y:g}" if chooser(y) else ""))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def pictures(broken: Array, centre: Array | None) -> Figure:
    """Both are height by width by 1 or 3 channels. One scale stretches both to full contrast."""
    figure = Figure((_WIDTH, 2.7), layout="constrained")
    panels = (
        {"counterexample": broken}
        if centre is None
        else {"input": centre, "counterexample": broken}
    )
    low, high = min(map(np.min, panels.values())), max(map(np.max, panels.values()))
    shown = {name: (values - low) / ((high - low) or 1) for name, values in panels.items()}
    if centre is not None:
        most = np.abs(broken - centre).max()
        shown[f"change (at most {most:.3g})"] = 0.5 + (broken - centre) / (2 * most or 1)
    for place, (name, values) in enumerate(shown.items(), 1):
        axes = figure.add_subplot(1, 3, place, xticks=[], yticks=[])
        axes.set_title(name, size=10)
        axes.imshow(values.clip(0, 1), "gray", vmin=0, vmax=1, interpolation="none")
    return figure


def entries(broken: Array, centre: Array | None) -> Figure:
    """For a flat input that is no picture."""
    figure, axes = _axes(2.4, "entry of the input", "value")
    size = 5 if broken.size < 100 else 2
    for values, colour, name in (
        (centre, _SAMPLE, "centre of the region"),
        (broken, _BROKEN, "counterexample"),
    ):
        if values is not None:
            axes.plot(values, "o", c=colour, ms=size, label=name, rasterized=broken.size > 2000)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure, axes)
    return figure

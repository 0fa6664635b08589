"""One figure of each op against its peers and the copy rate, from saved results."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from benchmarks.results import Record, Results, ratio

OURS, COPY = "jaxkern", "device copy"
STYLES = {
    OURS: {"color": "#0072b2", "marker": "o", "markersize": 4.5, "zorder": 4},
    # Larger and hollow, so that it shows where it ties with ours.
    "XLA": {"color": "#d55e00", "marker": "s", "markersize": 6.5, "mfc": "white", "zorder": 3},
    "sort": {"color": "#999999", "marker": "x", "markersize": 5},
    "Liger": {"color": "#009e73", "marker": "^", "markersize": 4.5},
    "tokamax": {"color": "#cc79a7", "marker": "v", "markersize": 4.5},
    "FlashInfer": {"color": "#e6b400", "marker": "D", "markersize": 4.5},
}
LABELS = {"XLA": "XLA, the fastest plain JAX", "sort": "a sort, as in model libraries"}
COPY_LINE = {"color": "#444444", "linestyle": "--", "linewidth": 1}
THEME = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
}


class Case(NamedTuple):
    labels: list[str]
    times: dict[str, float]  # of each library, at its best
    floor: float  # the time of its least traffic at the copy rate

    def share(self, library: str) -> float:
        return 100 * self.floor / self.times.get(library, float("nan"))


def _cases(records: list[Record]) -> Iterator[Case]:
    """Reads rows of labels, then our "µs", a "<library>... µs" for each peer, and "% of copy"."""
    for record in records:
        columns = record["columns"]
        for row in record["rows"] if {"µs", "% of copy"} <= set(columns) else []:
            cells = {c: cell for c, cell in zip(columns, row, strict=True) if cell != ""}
            if "% of copy" not in cells:
                continue
            times = {OURS: cells["µs"]}
            for peer in STYLES:
                if found := [
                    t for c, t in cells.items() if c.startswith(peer) and c.endswith("µs")
                ]:
                    times[peer] = min(found)
            yield Case(row[: columns.index("µs")], times, cells["µs"] * cells["% of copy"] / 100)


def _width(shape: str) -> str:
    _, width, *inner = json.loads(shape)
    return "inner" if inner else f"{width // 1024}k" if width % 1024 == 0 else str(width)


def _norms(direction: str, cases: list[Case], strip: SubFigure) -> None:
    ops = list(dict.fromkeys(case.labels[0] for case in cases))
    panels = strip.subplots(1, len(ops), sharey=True, squeeze=False)[0]
    for op, axes in zip(ops, panels, strict=True):
        own = [case for case in cases if case.labels[0] == op]
        widths = [_width(case.labels[1]) for case in own]
        joined = len(widths) - widths.count("inner")  # an inner axis is not a further width
        fastest = [min(case.times.keys() - {OURS}, key=case.times.__getitem__) for case in own]
        for libraries, color in ((fastest, "#999999"), ([OURS] * len(own), STYLES[OURS]["color"])):
            shares = [case.share(library) for case, library in zip(own, libraries, strict=True)]
            axes.plot(range(joined), shares[:joined], linewidth=1.3, color=color)
            for place, library in enumerate(libraries):
                axes.plot(place, shares[place], **STYLES[library])
        axes.axhline(100, **COPY_LINE)
        axes.set_xticks(range(len(own)), widths, rotation=45, fontsize=8)
        axes.set(title=f"{op}, {direction}", yticks=range(0, 101, 25))
        axes.grid(axis="y")
    panels[0].set(ylabel="% of the copy rate", ylim=(0, max(110, panels[0].get_ylim()[1])))


def _name_rows(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)


def _streams(cases: list[Case], axes: Axes) -> None:
    for library, style in STYLES.items():
        axes.plot([case.share(library) for case in cases], range(len(cases)), ls="", **style)
    axes.axvline(100, **COPY_LINE)
    _name_rows(axes, [case.labels[0] for case in cases])
    axes.set(title="Large arrays", xlabel="% of the copy rate", xlim=(-4, axes.get_xlim()[1] + 4))
    axes.grid()


def _with_flashinfer(cases: list[Case], records: list[Record]) -> list[Case]:
    """Adds the times of rows of settings, batch, ours and FlashInfer's."""
    found = {tuple(row[:2]): {"FlashInfer": row[3]} for table in records for row in table["rows"]}
    return [case._replace(times=case.times | found.get(tuple(case.labels), {})) for case in cases]


def _sampling(cases: list[Case], axes: Axes) -> None:
    rows = range(len(cases))
    for library, style in STYLES.items():
        axes.plot([case.times.get(library, float("nan")) for case in cases], rows, ls="", **style)
    axes.set_xscale("log")
    axes.set_xlim(axes.get_xlim())  # one row's floor is far below the cost of a launch
    for row, case in enumerate(cases):
        axes.plot([case.floor] * 2, [row - 0.45, row + 0.45], **COPY_LINE)
    _name_rows(axes, [" \N{MULTIPLICATION SIGN} ".join(case.labels) for case in cases])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set(title="sample, settings \N{MULTIPLICATION SIGN} rows", xlabel="µs (less is better)")
    axes.grid()


def _decoder(records: list[Record], axes: Axes) -> None:
    rows = [row for record in records for row in record["rows"]]
    names, batches, _, _, speed_ups, _ = zip(*rows, strict=True)
    libraries = [OURS if OURS in name else "sort" if "sort" in name else "XLA" for name in names]
    colors = [STYLES[library]["color"] for library in libraries]
    axes.bar_label(axes.barh(range(len(names)), speed_ups, 0.7, color=colors), fmt=ratio, padding=2)
    _name_rows(axes, [f"{name}, batch {batch}" for name, batch in zip(names, batches, strict=True)])
    axes.set(title="A 0.5B decoder with top-p", xlabel="speed-up over the fastest plain JAX")
    axes.set_xlim(0, 1.25 * max(speed_ups))


def _trees(record: Record, axes: Axes) -> None:
    bars = {
        f"{row[0]}, {column.removeprefix('speed-up ')}": cell
        for row in record["rows"][:-1]  # the last is XLA's
        for column, cell in zip(record["columns"], row, strict=True)
        if column.startswith("speed-up")
    }
    drawn = axes.barh(range(len(bars)), list(bars.values()), 0.6, color=STYLES[OURS]["color"])
    axes.bar_label(drawn, fmt=ratio, padding=2)
    axes.axvline(1, color=STYLES["XLA"]["color"], linewidth=1, zorder=0.5)
    _name_rows(axes, list(bars))
    axes.set(title="Two trees of 300 leaves", xlabel="speed-up over XLA's allclose")
    axes.set_xlim(0, 1.25 * max(1, *bars.values()))


def _side_by_side(panels: list[Callable[[Axes], None]], strip: SubFigure) -> None:
    for panel, axes in zip(panels, strip.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel(axes)


def draw(results: Results, path: Path) -> None:
    """Leaves out the panels of missing sections, and writes nothing if all are missing."""
    cases = {name: list(_cases(records)) for name, records in results.items()}
    strips = [
        (1.85, partial(_norms, direction, found))
        for direction in ("forward", "backward")
        if (found := cases.get(f"norms.{direction}"))
    ]
    times, speed_ups = [], []
    if found := cases.get("streams", []) + cases.get("comparison", []):
        times.append(partial(_streams, found))
    if found := cases.get("sampling.peers"):
        cases["sampling.peers"] = _with_flashinfer(found, results.get("sampling.flashinfer", []))
        times.append(partial(_sampling, cases["sampling.peers"]))
    for record in results.get("comparison", []):
        if "speed-up from Python" in record["columns"]:
            speed_ups.append(partial(_trees, record))
    if records := [found[0] for name, found in results.items() if name.startswith("decoder")]:
        speed_ups.append(partial(_decoder, records))
    for height, panels in ((2.6, times), (2.0, speed_ups)):
        if panels:
            strips.append((height, partial(_side_by_side, panels)))
    if not strips:
        return

    heights = [height for height, _ in strips]
    timed = {library for found in cases.values() for case in found for library in case.times}
    machines = dict.fromkeys(record["machine"] for found in results.values() for record in found)
    keys = [
        Line2D([], [], label=LABELS.get(name, name), ls="", **style)
        for name, style in STYLES.items()
        if name in timed
    ]
    keys.append(Line2D([], [], label=COPY, **COPY_LINE))
    with matplotlib.rc_context(THEME):
        figure = Figure((10, sum(heights) + 0.6), layout="constrained")
        places = figure.subfigures(len(strips), height_ratios=heights, squeeze=False)[:, 0]
        for (_, strip), place in zip(strips, places, strict=True):
            strip(place)
        title = f"{'; '.join(machines)}. The norms are bf16, beside the fastest peer at each width"
        figure.legend(
            handles=keys,
            loc="outside upper center",
            ncols=len(keys),
            title=title,
            frameon=False,
            columnspacing=1,
            handletextpad=0.3,
        )
        figure.savefig(path, dpi=170)

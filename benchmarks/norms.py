"""The norms against their peers and a device copy."""

import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

import jaxkern as jk
from benchmarks import baselines, norm_peers
from benchmarks.norm_cases import Case, Prepared, prepare
from benchmarks.norm_peers import Peer
from benchmarks.results import ratio
from benchmarks.table import Table
from benchmarks.timing import copy_rate, in_threads, large_size, loop_timer, on_gpu, slopes

PLAIN_OPS = ("rms_norm", "layer_norm")
ADD_OPS = ("add_rms_norm", "add_layer_norm")
INNER = "inner"  # in place of a width: axis 1 of [n, 256, 64, 64]
MEAN_WIDTHS = (128, 768, 4096, 4099, 16384, 65536)
FORWARD_WIDTHS = (*MEAN_WIDTHS, 262144, INNER)
BACKWARD_WIDTHS = (*sorted((*MEAN_WIDTHS, 8192)), INNER)
ODD_WIDTHS = (32771, 40001, 50257, 65537, 100003, 131073, 160001, 200001)

Widths = Sequence[int | str]


def _shape(width: int | str) -> tuple[int, ...]:
    if isinstance(width, str):
        return large_size() // (256 * 64 * 64), 256, 64, 64
    return large_size() // width, width


def _unless_refused(peer: Peer, case: Case) -> Prepared | None:
    try:
        return peer(case)
    except Exception as error:  # each library refuses in its own way
        print(f"{peer.__name__} failed on {case}: {error!r:.300}", file=sys.stderr)
        return None


def compare(title: str, cases: Sequence[Case], peers: Mapping[str, Peer]) -> dict[Case, float]:
    """Prints each peer's times and a summary. Returns the speed-ups over the fastest peers."""
    rate = copy_rate()
    # One library at a time, so that Liger's first calls do not disturb XLA's autotuning.
    columns = [in_threads(lambda case: prepare(getattr(jk, case.op), case), cases)]
    columns += [in_threads(functools.partial(_unless_refused, p), cases) for p in peers.values()]

    heading = f"{title}, {large_size()} elements; a copy moves {rate / 1e3:.0f} GB/s"
    names = [f"{name} µs" for name in peers]
    table = Table(heading, "op", "shape", "µs", *names, "speed-up over the best", "% of copy")
    speed_ups: dict[Case, float] = {}
    summary: dict[str, list[str]] = {}
    for case, *row in zip(cases, *columns, strict=True):
        ours, *others = slopes(*(prepared() for prepared in row if prepared))
        times = dict(zip(itertools.compress(peers, row[1:]), others, strict=True))
        best = min(times, key=times.__getitem__)
        speed_ups[case] = times[best] / ours
        share = 100 * case.least_traffic() / ours / rate
        cells = [times.get(name, "") for name in peers]
        table.row(case.op, str(list(case.shape)), ours, *cells, speed_ups[case], share)
        width = str(case.shape[1]) if len(case.shape) == 2 else f"axis 1 of {list(case.shape)}"
        peer = "" if best.startswith("XLA") else f" {best}"
        summary.setdefault(width, []).append(f"{share:.0f}%, {ratio(speed_ups[case])}{peer}")

    ops = dict.fromkeys(case.op for case in cases)
    table = Table("% of copy, and the speed-up over the fastest peer", f"{title}, width", *ops)
    for width, cells in summary.items():
        table.row(width, *cells)
    return speed_ups


def forward(ops: Sequence[str] = PLAIN_OPS + ADD_OPS, widths: Widths = FORWARD_WIDTHS) -> None:
    cases = [Case(op, _shape(width)) for op in ops for width in widths]
    compare("Forward, bf16", cases, norm_peers.XLA_FORWARD | norm_peers.installed())


def backward(
    ops: Sequence[str] = PLAIN_OPS + ADD_OPS,
    widths: Widths = BACKWARD_WIDTHS,
) -> None:
    cases = [Case(op, _shape(width), backward=True) for op in ops for width in widths]
    speed_ups = compare("Backward, bf16", cases, norm_peers.XLA_BACKWARD | norm_peers.installed())
    counted = [Case(op, _shape(width), backward=True) for op in PLAIN_OPS for width in MEAN_WIDTHS]
    if set(counted) <= set(cases):
        mean = statistics.geometric_mean(speed_ups[case] for case in counted)
        table = Table(f"Backward at widths {MEAN_WIDTHS}", "ops", "geometric mean of the speed-ups")
        table.row(" and ".join(PLAIN_OPS), mean)


def backward_f32(ops: Sequence[str] = PLAIN_OPS, widths: Widths = (768, 4096)) -> None:
    for title, dtype in (("f32", "float32"), ("bf16 with f32 parameters", "bfloat16")):
        cases = [Case(op, _shape(width), True, dtype, "float32") for op in ops for width in widths]
        compare(f"Backward, {title}", cases, norm_peers.XLA_BACKWARD)


def odd_row_cases() -> list[Case]:
    """Each op's forward pass and then its backward pass, width by width."""
    return [
        Case(op, _shape(width), backward)
        for width in ODD_WIDTHS
        for op in PLAIN_OPS + ADD_OPS[1:]
        for backward in (False, True)
    ]


def report_odd_rows(prepared: Mapping[Case, Prepared], repeats: int | None = None) -> None:
    rate, ops = copy_rate(), dict.fromkeys(case.op for case in prepared)
    table = Table("% of copy: forward, backward and both", "odd width, bf16", *ops)
    for shape, of_shape in itertools.groupby(prepared, lambda case: case.shape):
        cells = []
        for _, passes in itertools.groupby(of_shape, lambda case: case.op):
            cases = list(passes)
            times = slopes(*(prepared[case]() for case in cases), repeats=repeats)
            floors = [case.least_traffic() / rate for case in cases]
            pairs = *zip(floors, times, strict=True), (sum(floors), sum(times))
            cells.append(", ".join(f"{100 * floor / time:.0f}%" for floor, time in pairs))
        table.row(str(shape[1]), *cells)


def odd_rows() -> None:
    cases = odd_row_cases()
    prepared = in_threads(lambda case: prepare(getattr(jk, case.op), case), cases)
    report_odd_rows(dict(zip(cases, prepared, strict=True)))


def _loop(module: Any, case: Case) -> Callable[[], float]:
    def step(carry: Any, *parameters: jax.Array) -> tuple[Any, None]:
        return getattr(module, case.op)(*carry, *parameters), None

    x, residual, *parameters = case.arguments()
    measure = loop_timer(step, (x, residual), *parameters, unroll=32 if on_gpu() else 4)
    return lambda: measure((x, residual), *parameters)


def decoding() -> None:
    cases = [Case(op, (rows, 4096)) for op in ADD_OPS for rows in (1, 32, 256)]
    columns = [in_threads(functools.partial(_loop, module), cases) for module in (jk, baselines)]
    table = Table("Rows of 4096 bf16, a step of a loop", "op", "rows", "µs", "XLA µs", "speed-up")
    for case, *loops in zip(cases, *columns, strict=True):
        turns = [[measure() for measure in loops] for _ in range(5)]
        ours, xla = map(statistics.median, zip(*turns, strict=True))
        table.row(case.op, str(case.shape[0]), ours, xla, xla / ours)

"""Draws timings. Needs matplotlib, which Shoal does not otherwise depend on."""

import importlib
from collections.abc import Sequence

from shoal._cli.measure import Timing, format_size


def plot(timings: Sequence[Timing], title: str, path: str) -> None:
    """Writes a chart of time against size, with a panel for each operation."""
    timings = [timing for timing in timings if timing.part_bytes > 0]
    operations = list(dict.fromkeys(timing.operation for timing in timings))
    figure = importlib.import_module("matplotlib.figure").Figure(
        figsize=(4.6 * max(len(operations), 1), 3.6), layout="constrained"
    )
    figure.suptitle(title, fontsize=10)
    for index, operation in enumerate(operations):
        axes = figure.add_subplot(1, len(operations), index + 1, title=operation)
        own = [timing for timing in timings if timing.operation == operation]
        for contender in dict.fromkeys(timing.contender for timing in own):
            points = [(t.part_bytes, t.microseconds) for t in own if t.contender == contender]
            axes.loglog(*zip(*sorted(points), strict=True), marker=".", label=contender)
        sizes = sorted({timing.part_bytes for timing in own})
        axes.set_xticks(sizes, [format_size(size) for size in sizes], rotation=40, fontsize=8)
        axes.minorticks_off()
        axes.set_ylabel("microseconds (lower is better)")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=100)

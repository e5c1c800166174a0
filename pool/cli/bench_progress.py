"""Shows the progress of `pool bench`: as bars in a terminal, and otherwise as a few lines."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pool.bench.live import OnProgress
from pool.bench.results import Sample, SampleStatus
from pool.cli.output import printable


class Bars(Progress):
    def __init__(self) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[counts]}")
        console = Console(stderr=True)
        super().__init__(
            *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
        )

    def follow(self, label: str) -> OnProgress:
        """Adds a bar, and returns the function that updates it."""
        label = printable(label)
        bar, said = self.add_task(label, total=1, counts=""), -1

        def show(samples: list[Sample], share: float) -> None:
            nonlocal said
            served = sum(it.status is SampleStatus.SERVED for it in samples)
            refused = sum(it.status is SampleStatus.REFUSED for it in samples)
            counts = f"{len(samples)} sent, {served} served, {refused} refused"
            self.update(bar, completed=share, counts=counts + "; waiting for the rest" * (share == 1))
            if self.disable and int(4 * share) > said:
                said = int(4 * share)
                print(f"{label}: {share:.0%}, {counts}", file=sys.stderr, flush=True)

        return show

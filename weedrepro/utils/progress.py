"""Run long loops: report their progress, time them, and spread them over threads."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tqdm import tqdm

MAX_THREADS = 8
MAX_PENDING_PER_THREAD = 4

listeners: list[Callable[[float], None]] = []  # called with the completed fraction of the current job
_progress_ranges = [(0.0, 1.0)]  # nested (start, end) fractions, outermost first


def report_progress(fraction: float) -> None:
    """Map the completed `fraction` of a loop into the active progress ranges, and pass it to every listener."""
    for start, end in reversed(_progress_ranges):
        fraction = start + fraction * (end - start)
    for listener in listeners:
        listener(fraction)


@contextmanager
def set_progress_range(start: float, end: float) -> Iterator[None]:
    """Map progress that is reported inside the block to the fractions `start` to `end` of the enclosing range."""
    _progress_ranges.append((start, end))
    try:
        yield
    finally:
        _progress_ranges.pop()


def track_progress[Item](items: Sequence[Item]) -> Iterator[Item]:
    """Yield `items`, and report progress after each one."""
    for index, item in enumerate(items):
        yield item
        report_progress((index + 1) / len(items))


def show_progress_bar[Item](items: Iterable[Item], description: str, total: int, unit: str) -> Iterable[Item]:
    """Wrap `items` in a tqdm bar that counts to `total` in `unit`, for a loop that runs outside a job."""
    refresh_seconds = 0.3 if sys.stderr.isatty() else 10  # a log file keeps every refresh
    return tqdm(items, description, total, unit=f" {unit}", mininterval=refresh_seconds, smoothing=0.05)


class ProgressSample(NamedTuple):
    """The completed fraction of a loop at one `time.perf_counter` timestamp."""

    timestamp: float
    fraction: float


class LoopTimer:
    """Estimates the duration of a loop from its progress reports."""

    def __init__(self) -> None:
        self.samples: list[ProgressSample] = []

    def record_progress(self, fraction: float) -> None:
        """Record that `fraction` of the loop is complete now."""
        self.samples.append(ProgressSample(time.perf_counter(), fraction))

    def estimate_seconds(self) -> float:
        """Return the loop's duration at its median speed, which excludes loading and warm-up, or 0 if unknown."""
        estimates = [
            (current.timestamp - previous.timestamp) / (current.fraction - previous.fraction)
            for previous, current in pairwise(self.samples)
            if current.fraction > previous.fraction > 0
        ]
        return median(estimates) if estimates else 0.0


@contextmanager
def time_loops() -> Iterator[LoopTimer]:
    """Yield a timer that records the progress that is reported inside the block."""
    timer = LoopTimer()
    listeners.append(timer.record_progress)
    try:
        yield timer
    finally:
        listeners.remove(timer.record_progress)


def map_in_threads[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Yield `function(item)` for each of `items`, in order, computed in a thread pool.

    Pillow, OpenCV and torch release the GIL while they compute. The number of pending results is bounded, so memory
    does not grow with the number of items.
    """
    from joblib import cpu_count

    thread_count = min(MAX_THREADS, cpu_count())
    pending: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > MAX_PENDING_PER_THREAD * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

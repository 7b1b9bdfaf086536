"""Measure the time and peak memory of a baseline and of weedrepro, alternating so that both see the same load."""

import platform
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil

from weedrepro.workflow.machine import count_cores, get_gpu_names

MEMORY_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class BenchmarkOptions:
    """The options that `run.py` passes to each module's `run_benchmarks`."""

    working_directory: Path
    repeat_count: int
    is_full_size: bool  # False selects tiny networks


@dataclass
class Measurements:
    """The duration of each repeat of one implementation, and its peak memory over all repeats."""

    durations: list[float] = field(default_factory=list)
    peak_gb: float = 0.0

    def format_range(self) -> str:
        """Return the shortest and longest duration as text, or "" if there are fewer than two."""
        return f"{min(self.durations):.4g} to {max(self.durations):.4g}" if len(self.durations) > 1 else ""


@dataclass
class BenchmarkResult:
    """The measurements of one benchmark. `baseline` is empty if it has no baseline."""

    name: str
    baseline: Measurements
    weedrepro: Measurements
    uses_gpu: bool
    comment: str = ""

    def to_row(self) -> dict[str, object]:
        """Return the columns of `results.csv` and `details.csv`. Durations are medians."""
        seconds = median(self.weedrepro.durations)
        baseline_seconds = median(self.baseline.durations) if self.baseline.durations else None
        return {
            "baseline_seconds": float(f"{baseline_seconds:.4g}") if baseline_seconds else None,
            "seconds": float(f"{seconds:.4g}"),
            "ratio": round(baseline_seconds / seconds, 2) if baseline_seconds else None,
            "hardware": describe_hardware(self.uses_gpu),
            "baseline_spread": self.baseline.format_range(),
            "spread": self.weedrepro.format_range(),
            "baseline_peak_gb": round(self.baseline.peak_gb, 1) or None,
            "peak_gb": round(self.weedrepro.peak_gb, 1),
            "note": self.comment,
        }


def describe_hardware(uses_gpu: bool) -> str:
    """Return the CPU's core count and model, preceded by the first GPU's name if `uses_gpu`."""
    cpu_name = platform.processor()
    with suppress(OSError, TypeError):
        cpu_name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))[1]
    gpu_names = list(get_gpu_names().values())[:1] if uses_gpu else []
    return "; ".join([*gpu_names, f"{count_cores()} cores of {cpu_name}"])


@contextmanager
def track_gpu_memory(measurements: Measurements) -> Iterator[None]:
    """Record in `measurements` the block's peak GPU memory, excluding what was allocated before, such as weights."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    yield
    measurements.peak_gb = max(measurements.peak_gb, (torch.cuda.max_memory_allocated() - initial_bytes) / 1e9)


@contextmanager
def track_resident_memory(measurements: Measurements, in_subprocess: bool) -> Iterator[None]:
    """Record in `measurements` the block's peak RSS: of all child processes if `in_subprocess`, else of this one."""
    stop_event = threading.Event()

    def poll_memory() -> None:
        while not stop_event.wait(MEMORY_POLL_SECONDS):
            with suppress(psutil.Error):
                processes = psutil.Process().children(recursive=True) if in_subprocess else [psutil.Process()]
                resident_gb = sum(process.memory_info().rss for process in processes) / 1e9
                measurements.peak_gb = max(measurements.peak_gb, resident_gb)

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def time_call(function: Callable[[], object]) -> float:
    """Call `function`, and return its wall time in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_alternately(
    name: str,
    time_baseline: Callable[[], float] | None,
    time_weedrepro: Callable[[], float],
    repeat_count: int,
    *,
    uses_gpu: bool = False,
    in_subprocess: bool = True,
) -> BenchmarkResult:
    """Call `time_baseline` and `time_weedrepro` alternately, `repeat_count` times. Each returns its seconds.

    Peak memory is that of the GPU if `uses_gpu`, else of the child processes if `in_subprocess`, else of this process.
    """

    def measure_once(time_function: Callable[[], float], measurements: Measurements) -> None:
        with track_gpu_memory(measurements) if uses_gpu else track_resident_memory(measurements, in_subprocess):
            measurements.durations.append(time_function())

    result = BenchmarkResult(name, Measurements(), Measurements(), uses_gpu)
    for _ in range(repeat_count):
        if time_baseline:
            measure_once(time_baseline, result.baseline)
        measure_once(time_weedrepro, result.weedrepro)
    return result

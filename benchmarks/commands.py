"""Time `--help`, the demo from an empty store, and a rerun in which every job is cached."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from timing import BenchmarkOptions, BenchmarkResult, measure_alternately, time_call


def run_benchmarks(names: list[str], options: BenchmarkOptions) -> Iterator[BenchmarkResult]:
    """Yield the results of the benchmarks in `names`. "demo" and "nothing_to_do" always run together."""

    def time_command(*arguments: str) -> float:
        command = [sys.executable, "-m", "weedrepro", *arguments]
        return time_call(
            partial(subprocess.run, command, cwd=options.working_directory, check=True, capture_output=True)
        )

    if "help" in names:
        yield measure_alternately("help", None, partial(time_command, "--help"), options.repeat_count)
    if "demo" in names or "nothing_to_do" in names:
        demo_result = measure_alternately("demo", None, partial(time_command, "run"), repeat_count=1)
        demo_result.comment = "notebooks 00 to 08, with all eight arms"
        yield demo_result
        yield measure_alternately("nothing_to_do", None, partial(time_command, "run"), options.repeat_count)

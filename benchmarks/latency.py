"""Time each command, and each notebook executed alone, on a finished run. Start it where that run was started.

python benchmarks/latency.py RUN
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from timing import time_call

from weedrepro.stages.dataset import resolve_data_directory
from weedrepro.stages.run import open_run
from weedrepro.utils.io import NOTEBOOKS_DIRECTORY
from weedrepro.workflow.notebooks import execute_notebook


def build_calls(run_directory: Path, output_directory: Path) -> dict[str, Callable[[], object]]:
    """Return a call for each command and notebook on `run_directory`. The calls write to `output_directory`."""
    run = open_run(out=run_directory)
    profile_path = output_directory / f"{run.settings.profile}.yaml"
    profile_path.write_text(json.dumps(run.settings.model_dump()), encoding="utf-8")
    arguments_by_name = {
        "run --dry-run": ["run", "--dry-run", "--profile", profile_path, "--out", run_directory, "--store", run.store],
        "check": ["check", *(resolve_data_directory(run, source) for source in run.settings.data)],
        "report": ["report", run_directory, "--out", output_directory / "report"],
        "compare": ["compare", run_directory, run_directory],
        "export": ["export", run_directory, output_directory / "export"],
        "store": ["store", run.store],
    }
    calls = {}
    for name, arguments in arguments_by_name.items():
        command = [sys.executable, "-m", "weedrepro", *arguments]
        calls[name] = partial(subprocess.run, command, check=True, capture_output=True)
    for path in sorted(NOTEBOOKS_DIRECTORY.glob("0*.ipynb")):
        calls[path.stem] = partial(execute_notebook, path, output_directory / path.name, {"out": str(run_directory)})
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run_directory", type=Path, metavar="RUN")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as output_directory:
        for name, call in build_calls(arguments.run_directory, Path(output_directory)).items():
            with contextlib.redirect_stdout(io.StringIO()):
                seconds = time_call(call)
            print(f"{name:22}{seconds:6.1f} s", flush=True)


if __name__ == "__main__":
    main()

"""Measure each notebook's peak memory, with toy networks, on a simulated data set of the paper's size and on a third.

python benchmarks/memory.py NEW_DIRECTORY [--field DIRECTORY]
"""

import argparse
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

from weedrepro.dataset.simulated.field import SEASONS, write_field

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from toy import save_toy_models, write_toy_profile  # noqa: E402

PAPER_IMAGE_COUNT = 8436
MEMORY_POLL_SECONDS = 0.2


def measure_peak_memory(command: list[str], working_directory: Path) -> dict[tuple[str, str], float]:
    """Run `command`, and return the peak RSS in GB by notebook and process role.

    The role is "kernel" for the notebook's kernel, which holds the tables, or "worker" for its largest worker.
    """
    process = subprocess.Popen(command, cwd=working_directory, stdout=subprocess.PIPE, text=True)
    current_notebook = ""

    def read_notebook_headings() -> None:
        nonlocal current_notebook
        for line in process.stdout:
            if line.startswith("== "):
                current_notebook = line.split()[1]

    threading.Thread(target=read_notebook_headings, daemon=True).start()
    peak_gb = defaultdict(float)
    while process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                role = "kernel" if "ipykernel_launcher" in child.cmdline() else "worker"
                key = (current_notebook, role)
                peak_gb[key] = max(peak_gb[key], child.memory_info().rss / 1e9)
        time.sleep(MEMORY_POLL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return peak_gb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="a new directory; its runs are kept, for latency.py")
    parser.add_argument("--field", type=Path, help="an existing simulated data set to reuse")
    arguments = parser.parse_args()
    working_directory = arguments.directory.resolve()
    working_directory.mkdir()
    save_toy_models(working_directory)
    data_directory = (arguments.field or working_directory / "field").resolve()
    if not arguments.field:
        write_field(data_directory, image_count=PAPER_IMAGE_COUNT, seed=0)

    command = [sys.executable, "-m", "weedrepro", "run", "--profile", str(write_toy_profile(working_directory))]
    command += ["--arms", "real,synthetic_vit,fresh_paste", "--replications", "1", "--set", "photos.long_side_px=256"]
    datasets = {"third": data_directory / SEASONS[0], "whole": data_directory}
    peaks_by_dataset = {
        name: measure_peak_memory([*command, "--data", str(directory), "--out", name], working_directory)
        for name, directory in datasets.items()
    }
    table = pd.DataFrame(peaks_by_dataset).unstack().swaplevel(axis=1).sort_index(axis=1)
    print(table.round(2).to_string(na_rep=""))


if __name__ == "__main__":
    main()

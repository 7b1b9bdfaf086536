"""Measure how `weedrepro check` and data preparation scale from the paper's 8,400 images to ten times as many.

python benchmarks/scale.py
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from workloads import build_workload_command

IMAGE_COUNTS = (8_400, 84_000)
CLASS_NAMES = "abcdefghij"
WORKLOADS = {"check": "measure_check_memory", "downscale and split": "measure_preparation_memory"}


def write_random_dataset(data_directory: Path, image_count: int) -> None:
    """Write `image_count` small random images, with YOLO labels of imbalanced classes, to `data_directory`."""
    rng = np.random.default_rng(0)
    data_directory.mkdir()
    (data_directory / "classes.txt").write_text("\n".join(CLASS_NAMES), encoding="utf-8")
    class_weights = 1 / np.arange(1, len(CLASS_NAMES) + 1) ** 1.5
    for index in range(image_count):
        image = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((64, 48))
        image.save(data_directory / f"{index}.jpg")
        class_indices = rng.choice(len(CLASS_NAMES), rng.integers(1, 7), p=class_weights / class_weights.sum())
        lines = [
            f"{class_index} {rng.uniform(0.2, 0.8):.3f} {rng.uniform(0.2, 0.8):.3f} 0.2 0.2\n"
            for class_index in class_indices
        ]
        (data_directory / f"{index}.txt").write_text("".join(lines), encoding="utf-8")


def measure_workload(function_name: str, working_directory: str) -> tuple[float, float]:
    """Run the workload `function_name` in a new process, and return its seconds and its peak memory in GB."""
    start_time = time.perf_counter()
    output = subprocess.check_output(build_workload_command(function_name), cwd=working_directory)
    seconds = time.perf_counter() - start_time
    peak_kilobytes = int(output.split()[-1])
    return seconds, peak_kilobytes / 1e6


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    reference_seconds: dict[str, float] = {}  # of each workload on the smallest data set
    for image_count in IMAGE_COUNTS:
        with tempfile.TemporaryDirectory() as working_directory:
            write_random_dataset(Path(working_directory, "data"), image_count)
            for name, function_name in WORKLOADS.items():
                seconds, peak_gb = measure_workload(function_name, working_directory)
                reference_seconds.setdefault(name, seconds)
                ratio = seconds / reference_seconds[name]
                print(
                    f"{name}, {image_count} images: {seconds:.1f} s ({ratio:.1f} times), {peak_gb:.2f} GB", flush=True
                )


if __name__ == "__main__":
    main()

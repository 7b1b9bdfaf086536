"""Workloads that other benchmarks run in a fresh process, to measure its total time or peak memory.

python benchmarks/workloads.py FUNCTION [ARGUMENT ...]

Each function has its own imports, so that they count toward its time and no other's. Paths are relative to the
working directory, which has the data set in `data/` and receives outputs in `out/`.
"""

import sys
from pathlib import Path

DETECTOR_IMAGE_PX = 320


def build_workload_command(function_name: str, *arguments: str) -> list[str]:
    """Return the command line that calls this module's function `function_name` with `arguments`."""
    return [sys.executable, str(Path(__file__).resolve()), function_name, *arguments]


def resize_with_pillow() -> None:
    """Downscale every JPEG file to 1024 x 768 in a plain Pillow loop."""
    from PIL import Image

    for path in Path("data").rglob("*.jpg"):
        Image.open(path).resize((1024, 768), Image.Resampling.LANCZOS).save(Path("out", path.name), quality=95)


def prepare_large_images() -> None:
    """Read, downscale to a long side of 1024, group and split the data set, with the `cpu` profile."""
    from weedrepro.stages.dataset import prepare_all, read_data
    from weedrepro.stages.run import open_run

    run = open_run("cpu", "data", "out/run", "out/store", ["photos.long_side_px=1024"])
    prepare_all(run, read_data(run))


def convert_starter_detector() -> None:
    """Write the starter detector to `start.pt` in the Ultralytics format."""
    from weedrepro.detector.model import load_detector, save_for_ultralytics
    from weedrepro.stages.models import STARTER_DIRECTORY

    save_for_ultralytics(load_detector(STARTER_DIRECTORY / "detector.safetensors"), "start.pt", DETECTOR_IMAGE_PX)


def print_stock_detector_score(data_directory: str) -> None:
    """Print the test mAP@50:95 on `data_directory` of the detector that Ultralytics trained, with our scoring code."""
    from weedrepro.analysis.average_precision import score_detections
    from weedrepro.dataset.audit import box_table
    from weedrepro.dataset.reading import read_dataset
    from weedrepro.detector.inference import predict_detections
    from weedrepro.detector.model import load_detector
    from weedrepro.stages.detection import SCORING_NMS_OPTIONS

    test_images = [image for image in read_dataset(Path(data_directory)).photos if image.name.startswith("test")]
    detector = load_detector(Path("out/train/weights/last.pt"))
    detections = predict_detections(detector, test_images, DETECTOR_IMAGE_PX, **SCORING_NMS_OPTIONS)
    ground_truth = box_table(test_images)
    print(score_detections(detections, ground_truth, sorted(set(ground_truth["class"]))).ap50_95.iloc[-1])


def print_peak_memory() -> None:
    """Print the peak RSS of this process, which is in kilobytes on Linux."""
    import resource

    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def measure_check_memory() -> None:
    """Run `weedrepro check` on the data set, and print the peak memory."""
    from weedrepro.cli import check_labels

    check_labels([Path("data")])
    print_peak_memory()


def measure_preparation_memory() -> None:
    """Read, downscale, group and split the data set with the default profile, and print the peak memory."""
    from weedrepro.stages.dataset import prepare_all, read_data
    from weedrepro.stages.run import open_run

    run = open_run(data="data")
    prepare_all(run, read_data(run))
    print_peak_memory()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

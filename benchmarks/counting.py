"""Measure the counting error of `weedrepro predict` on a run's test images, and of the model card's `yolo` command.

python benchmarks/counting.py RUN [RUN ...]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from weedrepro.analysis.detection_errors import compute_count_errors, count_instances
from weedrepro.commands.export import find_source_files
from weedrepro.dataset.audit import box_table
from weedrepro.detector.options import COUNTING_NMS_IOU, MAX_DETECTIONS
from weedrepro.stages.dataset import photos_of
from weedrepro.stages.detection import convert_detector, get_results_by_arm
from weedrepro.stages.failures import create_counting_job
from weedrepro.stages.results import Results
from weedrepro.stages.run import open_run
from weedrepro.stages.run_state import Run
from weedrepro.stages.scale import hyperparameters
from weedrepro.utils.io import read_csv


def detect_with_ultralytics(
    weights_path: Path, image_paths: dict[str, Path], image_px: int, confidence_threshold: float
) -> pd.DataFrame:
    """Return the image id and class of each detection of stock Ultralytics, with the model card's arguments."""
    import weedrepro.detector  # noqa: F401, I001 (importing it first sets Ultralytics to offline mode)
    from ultralytics import YOLO

    model = YOLO(weights_path)
    rows = []
    for image_id, path in image_paths.items():
        (result,) = model.predict(
            path,
            imgsz=image_px,
            conf=confidence_threshold,
            iou=COUNTING_NMS_IOU,
            agnostic_nms=True,
            max_det=MAX_DETECTIONS,
            verbose=False,
        )
        rows += [(image_id, model.names[int(class_index)]) for class_index in result.boxes.cls]
    return pd.DataFrame(rows, columns=["photo", "class"])


def count_test_instances(run: Run, arm: str) -> pd.DataFrame:
    """Return the predicted and true counts of `arm`, indexed by command, replication, image and class."""
    source_files = find_source_files(run)
    image_px = hyperparameters(run.settings, run.numbers).imgsz
    tables = {}
    for replication in run.replications:
        detector = get_results_by_arm(run, "detector")[replication, arm]
        predict_job = create_counting_job(run, replication, detector, source_files)
        conversion_job = run.create_job(convert_detector, detector=detector, image_px=image_px)
        run.compute([predict_job, conversion_job])
        tables["predict", replication] = read_csv(predict_job.location / "counts.csv").set_index(["photo", "class"])

        test_images = photos_of(run, replication, "test")
        image_paths = {image.name: source_files.get(image.name, image.file).path for image in test_images}
        threshold = float(read_csv(predict_job.location / "threshold.csv").threshold[0])
        detections = detect_with_ultralytics(conversion_job.location / "detector.pt", image_paths, image_px, threshold)
        tables["yolo", replication] = count_instances(detections, box_table(test_images))
    return pd.concat(tables, names=["command", "replication"])


def print_counting_errors(run_directory: Path) -> None:
    """Print both commands' counting errors and class totals for the recommended arm of `run_directory`."""
    arm = Results.of(run_directory).recommended
    table = count_test_instances(open_run(out=run_directory), arm)

    print(f"\n{run_directory.name}, {arm}. Errors in percent: of the class totals, and per image")
    for command, command_rows in table.groupby("command", sort=False):
        errors = np.array([compute_count_errors(rows) for _, rows in command_rows.groupby("replication")]).round(1)
        print(f"{command}: mean {errors.mean(axis=0).round(1)}, by replication {errors.tolist()}")

    class_totals = table["counted"].groupby(["class", "command"]).sum().unstack()
    class_totals["ground_truth"] = table["true"]["predict"].groupby("class").sum()
    print(class_totals)

    counts_by_command = table["counted"].unstack("command").fillna(0)
    difference = (counts_by_command["predict"] - counts_by_command["yolo"]).abs().sum()
    print(f"predict and yolo differ by {difference:.0f} of {counts_by_command['predict'].sum():.0f} plants")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run_directories", type=Path, nargs="+", metavar="RUN")
    for run_directory in parser.parse_args().run_directories:
        print_counting_errors(run_directory)


if __name__ == "__main__":
    main()

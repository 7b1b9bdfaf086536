"""Time downscaling, detector training and prediction on 12-megapixel images, against Pillow and the stock `yolo`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from PIL import Image
from timing import BenchmarkOptions, BenchmarkResult, measure_alternately, time_call
from workloads import DETECTOR_IMAGE_PX, build_workload_command

from weedrepro.dataset.reading import read_dataset
from weedrepro.dataset.simulated.field import write_field
from weedrepro.detector.options import COUNTING_NMS_IOU, MAX_DETECTIONS

IMAGE_SIZE_WH = (4032, 3024)
SPLIT_SIZES = {"train": 160, "valid": 4, "test": 36}
IMAGE_COUNT = sum(SPLIT_SIZES.values())
PREDICTION_IMAGE_COUNTS = {"predict": IMAGE_COUNT, "predict_20": 20}
# 48 images are few enough for Ultralytics to keep them in memory.
TRAINING_IMAGE_COUNTS = {"detector_training": IMAGE_COUNT, "detector_training_48": 48}
EPOCHS = 8
# The values of Ultralytics' own options that suit the starter detector.
STOCK_TRAIN_ARGUMENTS = {
    "imgsz": DETECTOR_IMAGE_PX,
    "batch": 8,
    "nbs": 8,
    "optimizer": "AdamW",
    "lr0": 0.002,
    "lrf": 0.05,
    "warmup_epochs": 1,
    "warmup_bias_lr": 0,
    "epochs": EPOCHS,
    "close_mosaic": 2,
    "val": False,
    "plots": False,
    "device": "cpu",
}
STOCK_PREDICT_ARGUMENTS = (
    f"imgsz={DETECTOR_IMAGE_PX} conf=0.25 iou={COUNTING_NMS_IOU} agnostic_nms=True max_det={MAX_DETECTIONS}"
)
YOLO_COMMAND = [sys.executable, "-c", "from ultralytics.cfg import entrypoint; entrypoint()"]
WEEDREPRO_COMMAND = [sys.executable, "-m", "weedrepro"]


def write_large_dataset(working_directory: Path) -> None:
    """Write upscaled simulated images with YOLO labels to `data/` in `working_directory`.

    Added sensor noise gives the JPEG files the size of a camera's.
    """
    write_field(working_directory / "field", image_count=IMAGE_COUNT, seed=1)
    images = read_dataset(working_directory / "field").photos
    class_names = sorted({name for image in images for name in image.classes})
    width, height = IMAGE_SIZE_WH
    sensor_noise = np.random.default_rng(0).integers(0, 16, (height, width, 1), np.uint8)

    data_directory = working_directory / "data"
    for split, subdirectory in product(SPLIT_SIZES, ("images", "labels")):
        (data_directory / split / subdirectory).mkdir(parents=True)
    splits = [split for split, size in SPLIT_SIZES.items() for _ in range(size)]
    for image, split in zip(images, splits, strict=True):
        image_path = data_directory / split / "images" / Path(image.name).name
        clipped = Image.fromarray(image.read().clip(max=240))  # so that adding the noise cannot overflow
        upscaled = np.array(clipped.resize(IMAGE_SIZE_WH, Image.Resampling.BILINEAR))
        Image.fromarray(upscaled + sensor_noise).save(image_path, quality=92)

        corners = image.boxes_xyxy.reshape(-1, 2, 2) / image.size_wh
        class_indices = [class_names.index(name) for name in image.classes]
        labels = np.column_stack([class_indices, corners.mean(axis=1), np.ptp(corners, axis=1)])
        np.savetxt(data_directory / split / "labels" / f"{image_path.stem}.txt", labels, "%g")
    data_yaml = f"train: train/images\nval: valid/images\nnames: {class_names}"
    (data_directory / "data.yaml").write_text(data_yaml, encoding="utf-8")


def link_dataset_subset(source_directory: Path, subset_directory: Path, split_sizes: dict[str, int]) -> None:
    """Hard-link the first `split_sizes[split]` images and labels of each split into `subset_directory`."""
    for split, subdirectory in product(split_sizes, ("images", "labels")):
        (subset_directory / split / subdirectory).mkdir(parents=True)
        for path in sorted((source_directory / split / subdirectory).iterdir())[: split_sizes[split]]:
            (subset_directory / split / subdirectory / path.name).hardlink_to(path)
    shutil.copyfile(source_directory / "data.yaml", subset_directory / "data.yaml")


def run_command(command: list[str], working_directory: Path) -> str:
    """Run `command` in `working_directory` with Ultralytics offline, and return its standard output."""
    environment = os.environ | {"YOLO_CONFIG_DIR": str(working_directory), "YOLO_OFFLINE": "true"}
    return subprocess.run(
        command, cwd=working_directory, env=environment, check=True, capture_output=True, text=True
    ).stdout


def time_command(command: list[str], working_directory: Path) -> float:
    """Empty `out/` in `working_directory`, and return the seconds that `command` takes, including its imports."""
    shutil.rmtree(working_directory / "out", ignore_errors=True)
    (working_directory / "out").mkdir()
    return time_call(partial(run_command, command, working_directory))


def measure_preparation(options: BenchmarkOptions) -> BenchmarkResult:
    """Time weedrepro's data preparation against downscaling in a Pillow loop."""
    result = measure_alternately(
        "prepare_photos",
        partial(time_command, build_workload_command("resize_with_pillow"), options.working_directory),
        partial(time_command, build_workload_command("prepare_large_images"), options.working_directory),
        options.repeat_count,
    )
    result.comment = f"{IMAGE_COUNT} images; weedrepro also reads the labels, hashes, groups and splits"
    return result


def measure_prediction(name: str, image_count: int, options: BenchmarkOptions) -> BenchmarkResult:
    """Time `weedrepro predict` against `yolo predict` on `image_count` images. Both save boxes and annotated images."""
    directory = options.working_directory
    image_directory = directory / name
    image_directory.mkdir()
    for path in sorted(directory.glob("data/*/images/*"))[:image_count]:
        (image_directory / path.name).hardlink_to(path)
    # These two files make the working directory a minimal export.
    shutil.copyfile(directory / "start.pt", directory / "detector.pt")
    (directory / "README.md").write_text(f"yolo predict {STOCK_PREDICT_ARGUMENTS}", encoding="utf-8")

    stock_command = [*YOLO_COMMAND, "predict", "model=detector.pt", f"source={image_directory}"]
    stock_command += [f"project={directory / 'out'}", *STOCK_PREDICT_ARGUMENTS.split(), "save_txt", "device=cpu"]
    weedrepro_command = [*WEEDREPRO_COMMAND, "predict", ".", name, "--out", "out"]
    result = measure_alternately(
        name,
        partial(time_command, stock_command, directory),
        partial(time_command, weedrepro_command, directory),
        options.repeat_count,
    )

    # Read weedrepro's counts first: the next command empties `out/`.
    weedrepro_counts = pd.read_csv(directory / "out/counts.csv", index_col=0).sum(axis=1)
    labels_only_seconds = time_command([*stock_command, "save=False"], directory)
    label_paths = directory.glob("out/*/labels/*")
    stock_counts = pd.Series({f"{path.stem}.jpg": len(path.read_bytes().splitlines()) for path in label_paths})
    count_difference = weedrepro_counts.sub(stock_counts, fill_value=0).abs().sum()
    result.comment = (
        f"{image_count} images; yolo without annotated images {labels_only_seconds:.1f} s; "
        f"counts differ by {count_difference:g} of {weedrepro_counts.sum()}"
    )
    return result


def measure_training(name: str, image_count: int, options: BenchmarkOptions) -> BenchmarkResult:
    """Time `weedrepro run` against Ultralytics' training on a subset of `image_count` images.

    Both train on the same number of samples. weedrepro's samples are tiles, so the comparison is fair only if its
    mAP is no lower; the result's comment reports both.
    """
    directory = options.working_directory
    data_directory = directory / f"{name}_data"
    split_sizes = {split: max(2, round(size * image_count / IMAGE_COUNT)) for split, size in SPLIT_SIZES.items()}
    link_dataset_subset(directory / "data", data_directory, split_sizes)
    stock_scores: list[float] = []
    weedrepro_scores: list[float] = []

    def time_stock_training() -> float:
        arguments = STOCK_TRAIN_ARGUMENTS | {
            "data": str(data_directory / "data.yaml"),
            "project": str(directory / "out"),
            "seed": len(stock_scores),
        }
        script = f"from ultralytics import YOLO; YOLO('start.pt').train(**{arguments})"
        seconds = time_command([sys.executable, "-c", script], directory)
        scoring_command = build_workload_command("print_stock_detector_score", str(data_directory))
        stock_scores.append(float(run_command(scoring_command, directory)))
        return seconds

    def time_weedrepro_training() -> float:
        overrides = [
            f"detector.epochs={EPOCHS}",
            f"detector.tiles_per_epoch={split_sizes['train']}",
            "split.own=true",
            "detector.close_mosaic=2",
            "rehearse=false",
            f"seed={len(weedrepro_scores)}",
        ]
        command = [*WEEDREPRO_COMMAND, "run", "--profile", "cpu", "--arms", "real", "--replications", "1"]
        command += ["--data", str(data_directory), "--out", "out/run", "--store", "out/store"]
        for override in overrides:
            command += ["--set", override]
        seconds = time_command(command, directory)
        weedrepro_scores.append(pd.read_csv(directory / "out/run/scores.csv").ap50_95.iloc[-1])
        return seconds

    def format_scores(scores: list[float]) -> str:
        return f"{mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"

    result = measure_alternately(name, time_stock_training, time_weedrepro_training, options.repeat_count)
    result.comment = (
        f"{split_sizes['train']} images, {EPOCHS} epochs; weedrepro's time is the whole command; "
        f"mAP@50:95: stock {format_scores(stock_scores)}, weedrepro {format_scores(weedrepro_scores)}"
    )
    return result


def run_benchmarks(names: list[str], options: BenchmarkOptions) -> Iterator[BenchmarkResult]:
    """Write the data set, and yield the results of the benchmarks in `names`."""
    directory = options.working_directory
    write_large_dataset(directory)
    (directory / "Ultralytics").mkdir()
    (directory / "Ultralytics" / "Arial.ttf").touch()  # Ultralytics would otherwise download it

    if "prepare_photos" in names:
        yield measure_preparation(options)
    run_command(build_workload_command("convert_starter_detector"), directory)
    for name, image_count in PREDICTION_IMAGE_COUNTS.items():
        if name in names:
            yield measure_prediction(name, image_count, options)
    for name, image_count in TRAINING_IMAGE_COUNTS.items():
        if name in names:
            yield measure_training(name, image_count, options)

"""`weedrepro export`: write a run's augmented data set at full resolution, its detector, and a model card."""

import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, product
from math import ceil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from weedrepro.analysis.comparisons import rank_arms
from weedrepro.commands import stage_output_directory
from weedrepro.commands.predict import WEIGHTS_FILE_NAME, InferenceConfig, write_inference_config
from weedrepro.dataset.annotations import AnnotatedImage, Instance, Sample, scale_boxes
from weedrepro.dataset.audit import have_similar_pixels
from weedrepro.dataset.image_io import ImageFile, load_image, resize_image, save_jpeg
from weedrepro.dataset.writing import Format, write_dataset
from weedrepro.detector.options import TrainingSet
from weedrepro.errors import UserError, suggest_closest_name
from weedrepro.report.text import ExportContents, write_card
from weedrepro.stages.arms import FRESH_PASTE, build_training_set, disable_extra_backgrounds, find_arm, resolve_arms
from weedrepro.stages.dataset import Split, all_photos, photos_of, resolve_data_directories
from weedrepro.stages.detection import convert_detector, create_detector_job, get_results_by_arm
from weedrepro.stages.failures import create_counting_job
from weedrepro.stages.results import Results
from weedrepro.stages.run_state import Run
from weedrepro.stages.scale import hyperparameters, photo_px
from weedrepro.stages.staleness import MissingDataError, find_data_changes, get_source_path
from weedrepro.utils.progress import track_progress
from weedrepro.utils.seeds import derive_seed
from weedrepro.workflow.machine import count_cores
from weedrepro.workflow.record import Key, concat_result_tables
from weedrepro.workflow.store import Job, create_job

SPLITS_BY_DIRECTORY: dict[str, Split] = {"train": "train", "valid": "validation", "test": "test"}
MAX_IMAGES_PER_JOB = 2000  # large, because each job receives the whole instance bank

ImagesById = Mapping[str, AnnotatedImage]
RenderFunction = Callable[[AnnotatedImage, int], Sample]  # takes an image and the index of its copy


def write_samples(output_directory: Path, *, images: list[AnnotatedImage], render: RenderFunction, copies: int) -> None:
    """Write `copies` results of `render` for each of `images` as numbered JPEG files, and their labels.json."""
    labels = []
    for index, (image, copy_index) in enumerate(track_progress(list(product(images, range(copies))))):
        image_rgb, boxes_xyxy, classes = render(image, copy_index)
        save_jpeg(image_rgb, output_directory / f"{index}.jpg")
        height, width = image_rgb.shape[:2]
        labels.append([image.name, (width, height), boxes_xyxy.tolist(), classes])
    (output_directory / "labels.json").write_text(json.dumps(labels), encoding="utf-8")


def _read_samples(sample_job: Job) -> list[AnnotatedImage]:
    """Return the images that `sample_job`, a finished job of `write_samples`, wrote."""
    labels = json.loads((sample_job.location / "labels.json").read_bytes())
    images = []
    for index, (image_id, size_wh, boxes_xyxy, classes) in enumerate(labels):
        file = ImageFile(f"{sample_job.name}/{index}", sample_job.location / f"{index}.jpg")
        images.append(AnnotatedImage(image_id, file, tuple(size_wh), tuple(map(tuple, boxes_xyxy)), tuple(classes)))
    return images


def _render_in_parallel(
    run: Run, temporary_store: Path, title: str, images: list[AnnotatedImage], render: RenderFunction, copies: int = 1
) -> list[AnnotatedImage]:
    """Return `copies` results of `render` for each of `images`, computed on all cores.

    The files go to `temporary_store`, because full-size images are too large to keep in the run's store too.
    """
    images_per_job = min(MAX_IMAGES_PER_JOB, ceil(len(images) / count_cores())) or 1
    jobs = [
        create_job(temporary_store, write_samples, images=list(shard), render=render, copies=copies)
        for shard in batched(images, images_per_job)
    ]
    run.compute(jobs, title, light=True)
    return [image for sample_job in jobs for image in _read_samples(sample_job)]


def find_source_files(run: Run) -> dict[str, ImageFile]:
    """Return the source file of each image that `run` may have downscaled, by image id.

    If any of them is missing, print a warning and return none.
    """
    run_long_side_px = photo_px(run.settings, run.numbers)
    image_ids = [image.name for image in all_photos(run) if max(image.size_wh) == run_long_side_px]
    try:
        directories = resolve_data_directories(run) if image_ids else {}
        with run.cache_file_digests():
            return {image_id: ImageFile.from_path(get_source_path(directories, image_id)) for image_id in image_ids}
    except (UserError, OSError, KeyError) as error:
        print(f"Source images are missing, so the run's downscaled copies are used. {error}", file=sys.stderr)
        return {}


def _render_from_source(
    image: AnnotatedImage, _copy_index: int, *, source_files: Mapping[str, ImageFile], long_side_px: int
) -> Sample:
    """Return `image` decoded from its entry in `source_files` at up to `long_side_px`, with its boxes scaled to fit."""
    path = source_files.get(image.name, image.file).path
    image_rgb = np.asarray(load_image(path, long_side_px))
    if not have_similar_pixels(image_rgb, image.read()):
        raise UserError(f"{path} has changed since the run, so its boxes may not fit. Run again, and then export.")
    height, width = image_rgb.shape[:2]
    boxes_xyxy = np.reshape(scale_boxes(image, (width, height)), (-1, 4)).round(2)
    return Sample(image_rgb, boxes_xyxy, image.classes)


def restore_full_size(
    run: Run, temporary_store: Path, source_files: Mapping[str, ImageFile], long_side_px: int | None
) -> dict[str, AnnotatedImage]:
    """Return every image of `run` by id, at the size of its entry in `source_files`, limited to `long_side_px`.

    The files are EXIF-transposed and have no metadata.
    """
    images = all_photos(run)
    max_side_px = long_side_px or sys.maxsize
    images_to_resize = [image for image in images if image.name in source_files or max(image.size_wh) > max_side_px]
    render = partial(_render_from_source, source_files=source_files, long_side_px=max_side_px)
    resized_images = _render_in_parallel(run, temporary_store, "Copying images", images_to_resize, render)
    return {image.name: image for image in [*images, *resized_images]}


def _render_online_augmentation(
    image: AnnotatedImage, copy_index: int, *, training_set: TrainingSet, seed: int
) -> Sample:
    """Return `image` as `training_set` augments it, with a seed derived from `seed` and `copy_index`."""
    return training_set.load(image, derive_seed(seed, image.name, copy_index))


def _render_stored_insertions(
    image: AnnotatedImage,
    _copy_index: int,
    *,
    run_images: ImagesById,
    augmented_images: ImagesById,
    references: Mapping[str, list[Instance]],
) -> Sample:
    """Return the full-size `image` with the weeds that the run inserted at its lower resolution.

    `run_images` and `augmented_images` are the run's images without and with those weeds. Real `references` are
    pasted again at full size; generated weeds are upscaled.
    """
    augmented = augmented_images[image.name]
    image_rgb = image.read()
    is_kept = [box in augmented.boxes for box in run_images[image.name].boxes]  # inpainting can replace an instance
    inserted_xyxy = np.reshape(scale_boxes(augmented, image.size_wh), (-1, 4))[sum(is_kept) :]
    if image.size_wh == augmented.size_wh:
        image_rgb = augmented.read()
    elif image.name in references:
        inserted_xyxy = np.c_[np.floor(inserted_xyxy[:, :2]), np.ceil(inserted_xyxy[:, 2:])]
        for instance, (x0, y0, x1, y1) in zip(references[image.name], inserted_xyxy.astype(int), strict=True):
            image_rgb[y0:y1, x0:x1] = resize_image(instance.crop(), (x1 - x0, y1 - y0))
    elif augmented.overlays:
        augmented_rgb = augmented.read()
        change_mask = cv2.absdiff(augmented_rgb, augmented.file.read()).any(axis=2).astype(np.float32)
        weights = cv2.resize(change_mask, image.size_wh)  # bilinear, so the weights are exactly 0 away from the weeds
        image_rgb = cv2.blendLinear(resize_image(augmented_rgb, image.size_wh), image_rgb, weights, 1 - weights)
    return Sample(image_rgb, np.vstack([image.boxes_xyxy[is_kept], inserted_xyxy]), augmented.classes)


def _find_full_size_references(run: Run, arm_name: str, full_size_images: ImagesById) -> dict[str, list[Instance]]:
    """Return the real instances that `arm_name` pastes into each image, located in `full_size_images`."""
    arm, _ = find_arm(arm_name)
    if not arm.get_paste_sites:
        return {}
    run_images = {image.name: image for image in all_photos(run)}
    references = defaultdict(list)
    for site in arm.get_paste_sites(run, 1):
        instance = site.reference
        box_index = np.abs(run_images[instance.photo].boxes_xyxy - instance.box).sum(axis=1).argmin()
        source_image = full_size_images[instance.photo]
        references[site.photo.name].append(replace(instance, file=source_image.file, box=source_image.boxes[box_index]))
    return dict(references)


def insert_weeds(
    run: Run,
    temporary_store: Path,
    arm_name: str,
    full_size_images: ImagesById,
    train_images: list[AnnotatedImage],
    copies: int,
) -> list[AnnotatedImage]:
    """Return `copies` of each of `train_images`, a subset of `full_size_images`, with the weeds of `arm_name`."""
    run = disable_extra_backgrounds(run)
    training_set = build_training_set(run, arm_name)
    if training_set.each_step:
        full_size_set = build_training_set(run, arm_name, 1, train_images)
        render = partial(_render_online_augmentation, training_set=full_size_set, seed=run.settings.seed)
        return _render_in_parallel(run, temporary_store, "Inserting weeds", train_images, render, copies)
    render = partial(
        _render_stored_insertions,
        run_images={image.name: image for image in all_photos(run)},
        augmented_images={image.name: image for image in training_set.photos},
        references=_find_full_size_references(run, arm_name, full_size_images),
    )
    # For each inpainted close-up, the arm's training set has an extra entry, and the arm also trains on the original.
    close_up_originals = [full_size_images[image.name] for image in training_set.photos[len(train_images) :]]
    return (
        _render_in_parallel(run, temporary_store, "Inserting weeds", train_images, render, copies) + close_up_originals
    )


def select_augmentation_arm(detector_arm: str, ranked_arms: Sequence[str], copies: int | None) -> str | None:
    """Return the arm whose weeds are inserted into the exported training images, or None for the real images.

    With `copies` of None, that is `detector_arm` if it inserts weeds. With 1, the first of `ranked_arms` that inserts
    weeds is the fallback. Only the online copy-paste arm can produce several different copies.
    """
    if copies == 0:
        return None
    if copies is not None and copies > 1:
        return FRESH_PASTE
    candidates = [detector_arm] if copies is None else [detector_arm, *ranked_arms]
    return next((name for name, (arm, _) in resolve_arms(candidates).items() if arm.inserts), None)


def _select_detector_arm(results: Results, requested_arm: str | None, is_final: bool) -> str:
    """Return `requested_arm` or the recommended arm. Raise `UserError` if it cannot be exported."""
    scored_arms = list(results.scores.arm.unique())
    if requested_arm and requested_arm not in scored_arms:
        raise UserError(f"The run has no arm '{requested_arm}'. {suggest_closest_name(requested_arm, scored_arms)}")
    arm_name = requested_arm or results.recommended
    if is_final and not resolve_arms([arm_name]):
        raise UserError(
            f"The arm {arm_name} is defined in a notebook, so --final cannot train it. Choose another --arm."
        )
    return arm_name


def _check_data_unchanged(run: Run) -> None:
    """Raise `UserError` if the labels or images of `run` were edited. Report images that were only added or removed."""
    try:
        changes = find_data_changes(run)
    except MissingDataError as error:
        print(f"The run's labels are exported without a check against the data. {error}", file=sys.stderr)
        return
    if changes.relabeled or changes.modified:
        raise UserError(
            f"The results of {run.folder.name} are stale. Since the run, {changes.describe()}. "
            "Run the command or the notebooks that made it again, and then export."
        )
    if any(changes):
        print(f"The export has the images of the run, not the current ones: {changes.describe()}.", file=sys.stderr)


def _export_detector(
    run: Run, weights_path: Path, arm_name: str, is_final: bool, imgsz: int, source_files: dict[str, ImageFile]
) -> tuple[pd.Series, pd.DataFrame]:
    """Write the detector of `arm_name` to `weights_path`: the first replication's or, if `is_final`, a retrained one.

    Return each replication's confidence threshold, and its counts on the test split.
    """
    detectors = get_results_by_arm(run, "detector")
    detector = detectors[1, arm_name]
    if is_final:
        detector = create_detector_job(run, 1, build_training_set(run, arm_name, 1, all_photos(run)))
    conversion_job = run.create_job(convert_detector, detector=detector, image_px=imgsz)
    counting_jobs = {
        Key("counts", replication): create_counting_job(run, replication, replication_detector, source_files)
        for (replication, name), replication_detector in detectors.items()
        if name == arm_name
    }
    run.compute([conversion_job, *counting_jobs.values()], "Preparing the detector, and counting held-out plants")
    shutil.copyfile(conversion_job.location / "detector.pt", weights_path)
    thresholds = concat_result_tables(counting_jobs, "counts", "threshold.csv", "replication")["threshold"]
    return thresholds, concat_result_tables(counting_jobs, "counts", "counts.csv", "replication")


def export_run(
    run: Run,
    output_directory: Path,
    label_format: Format,
    requested_arm: str | None,
    is_final: bool,
    copies: int | None,
    long_side_px: int | None,
) -> None:
    """Write the first replication's data set, a detector and a model card to `output_directory`.

    Args:
        run: A finished run. Its directory is only read.
        output_directory: A new or empty directory.
        label_format: The format of the data set's labels.
        requested_arm: The arm whose detector is exported, or None for the recommended arm.
        is_final: Whether to retrain the detector on all images.
        copies: The number of augmented copies of each training image, or None for the exported arm's own images.
        long_side_px: The maximum long side of an image, or None for the source size.
    """
    run.check_output_path(output_directory, "output directory")
    run.get_results("detection")  # raises if the detectors are not in the store
    results = Results.of(run.folder)
    detector_arm = _select_detector_arm(results, requested_arm, is_final)
    augmentation_arm = select_augmentation_arm(detector_arm, list(rank_arms(results.scores).index), copies)
    copy_count = 1 if copies is None else copies
    _check_data_unchanged(run)
    with stage_output_directory(output_directory, "export") as staging_directory:
        temporary_store = staging_directory / "scratch"
        source_files = find_source_files(run)
        images = restore_full_size(run, temporary_store, source_files, long_side_px)
        splits = {
            directory_name: [images[image.name] for image in photos_of(run, 1, split)]
            for directory_name, split in SPLITS_BY_DIRECTORY.items()
        }
        real_images = splits["train"]
        if augmentation_arm:
            splits["train"] = insert_weeds(run, temporary_store, augmentation_arm, images, real_images, copy_count)
        write_dataset(staging_directory, splits, list(images.values()), label_format)
        shutil.rmtree(temporary_store, ignore_errors=True)

        imgsz = hyperparameters(run.settings, run.numbers).imgsz
        weights_path = staging_directory / WEIGHTS_FILE_NAME
        thresholds, counts = _export_detector(run, weights_path, detector_arm, is_final, imgsz, source_files)
        is_recommended = not requested_arm
        summary = ExportContents(
            detector_arm,
            is_recommended,
            is_final,
            thresholds,
            counts,
            augmentation_arm,
            real_images,
            splits["train"],
            copy_count,
        )
        write_inference_config(staging_directory, InferenceConfig(imgsz, round(float(summary.confidence_threshold), 2)))
        write_card(staging_directory / "README.md", results, summary)

"""Notebook 01: read the annotations, resize the images, and split them. Later stages load the result from here."""

import json
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
from PIL import Image

from weedrepro.dataset.annotations import AnnotatedImage, Instance, list_class_names, list_instances, scale_boxes
from weedrepro.dataset.groups import (
    find_groups,
    find_near_duplicate_pairs,
    find_overlapping_pairs,
    flag_duplicates,
    load_custom_groups,
)
from weedrepro.dataset.image_io import ImageFile, shrink_photos
from weedrepro.dataset.reading import (
    DataSet,
    merge_datasets,
    normalize_class_name,
    read_background_images,
    read_dataset,
    rename_dataset_classes,
    rename_image_classes,
    resolve_class_names,
)
from weedrepro.dataset.simulated.field import write_field
from weedrepro.dataset.sources import (
    GROWINGSOY_BYTES,
    GROWINGSOY_COMMIT,
    PAPER_DATASET_NAME,
    PUBLISHED_DATASETS,
    derive_source_names,
    download_zenodo_archives,
    fetch_growingsoy,
    find_data_root,
    is_archive,
    list_zenodo_archives,
    resolve_leave_out,
    unpack,
    unpack_each,
)
from weedrepro.dataset.splits import SplitOptions, split_images
from weedrepro.detector.options import PlantSizes, select_stored_image_size
from weedrepro.errors import UserError
from weedrepro.stages.run_state import Run
from weedrepro.stages.scale import PLANT_SIZES_FILE, photo_px
from weedrepro.utils.io import read_csv, write_csv
from weedrepro.workflow.record import Key
from weedrepro.workflow.store import External, StoredResult

Split = Literal["train", "validation", "test"]
BACKGROUNDS_SETTING = "fresh_paste.backgrounds"


class _ImageIndex(NamedTuple):
    """The contents of an `index_photos` result."""

    images: list[AnnotatedImage]
    splits: pd.DataFrame


def get_published_name(source: str) -> str | None:
    """Return the published data set that `source` names, or None. An existing path takes precedence."""
    return source.lower() if source.lower() in PUBLISHED_DATASETS and not Path(source).exists() else None


def _fetch_paper_dataset(run: Run) -> Path:
    """Download and unpack the paper's data set unless the store has it, and return its directory."""
    directory = run.downloads / PAPER_DATASET_NAME
    archives = list_zenodo_archives(directory)
    downloads = External(" ".join(archive.md5 for archive in archives), directory)
    unpack_job = run.create_job(unpack_each, directory=downloads, names=[archive.name for archive in archives])
    if not unpack_job.is_intact():  # the user may delete the archives once they are unpacked
        if missing_archives := [archive for archive in archives if not (directory / archive.name).exists()]:
            run.announce_download(PAPER_DATASET_NAME, sum(archive.size for archive in missing_archives))
        download_zenodo_archives(archives, directory)
    run.compute([unpack_job], "Unpacking archives", light=True)
    return find_data_root(unpack_job.location)


def _fetch_growingsoy_dataset(run: Run) -> Path:
    """Download GrowingSoy unless the store has it, and return its directory."""
    fetch_job = run.create_job(fetch_growingsoy, downloads=External(GROWINGSOY_COMMIT, run.downloads / "growingsoy"))
    if not fetch_job.is_intact():
        run.announce_download("growingsoy", GROWINGSOY_BYTES)
    run.compute([fetch_job], "Downloading GrowingSoy", light=True)
    return fetch_job.location


def resolve_data_directory(run: Run, source: str) -> Path:
    """Return the directory of `source`, an entry of the setting `data`. Render, unpack or download it if needed."""
    if source == "simulated":
        render_job = run.create_job(write_field, image_count=run.settings.photos.simulated, seed=0)
        run.compute([render_job], "Rendering the simulated data set", light=True)
        return render_job.location
    if is_archive(Path(source)):
        unpack_job = run.create_job(unpack, archive=External.from_path(Path(source)))
        run.compute([unpack_job], "Unpacking archives", light=True)
        return find_data_root(unpack_job.location)
    if name := get_published_name(source):
        return _fetch_paper_dataset(run) if name == PAPER_DATASET_NAME else _fetch_growingsoy_dataset(run)
    return Path(source)


def resolve_data_directories(run: Run) -> dict[str, Path]:
    """Return the directory of each data set of `run`, by its short name.

    Recorded paths take precedence over the setting `data`, so that they resolve from any working directory.
    """
    if len(run.data_paths) == len(run.settings.data):
        sources = [str(path) for path in run.data_paths]
    else:
        recorded_paths = {path.name: str(path) for path in run.data_paths}
        sources = [recorded_paths.get(Path(source).name, source) for source in run.settings.data]
    names = derive_source_names(sources)
    return {name: resolve_data_directory(run, source) for name, source in zip(names, sources, strict=True)}


def read_data(run: Run) -> DataSet:
    """Read and merge the annotations of the data sets of `run`. The images still have their original size.

    The result's `notes` hold messages for the user, which notebook 01 prints.
    """
    with run.cache_file_digests():
        directories = resolve_data_directories(run)
        dataset = merge_datasets({name: read_dataset(directory) for name, directory in directories.items()})
    dataset = rename_dataset_classes(dataset, run.settings.classes)
    excluded_classes = resolve_excluded_classes(run, dataset.photos)
    resolve_class_names(run.settings.crops, dataset.photos, "crops")  # raises for an unknown class
    messages = list(dataset.notes)
    if excluded_classes:
        messages.append(f"{', '.join(excluded_classes)}: detected, but never generated or pasted (leave_out).")
    if warning := describe_majority_class(dataset.photos, excluded_classes):
        messages.append(warning)
    return replace(dataset, notes=messages)


def describe_majority_class(images: list[AnnotatedImage], excluded_classes: list[str]) -> str:
    """Return a warning if one class has over half of the boxes and could be added to `excluded_classes`, else ""."""
    box_counts = Counter(name for image in images for name in image.classes)
    inserted_classes = [name for name, _ in box_counts.most_common() if name not in excluded_classes]
    if len(inserted_classes) < 2:
        return ""
    name = inserted_classes[0]
    box_fraction = box_counts[name] / box_counts.total()
    if box_fraction <= 0.5:
        return ""
    return (
        f"The class '{name}' holds {box_fraction:.0%} of the boxes, and will be generated and pasted as "
        f'a weed. If it is the crop, use --set "leave_out+={name}", or add "leave_out+={name}" to a notebook\'s '
        "`overrides`."
    )


def resolve_excluded_classes(run: Run, images: list[AnnotatedImage]) -> list[str]:
    """Return the classes of `images` that the setting `leave_out` selects. Raise `UserError` if it selects all."""
    class_names = list_class_names(images)
    requested_names = resolve_leave_out(run.settings.leave_out, class_names, run.settings.classes)
    excluded_classes = sorted(set(resolve_class_names(requested_names, images, "leave_out")))
    if len(excluded_classes) == len(class_names):
        raise UserError(
            f"leave_out names every class ({', '.join(class_names)}), which leaves none to generate or paste. "
            "Remove at least one class from it."
        )
    return excluded_classes


def _select_shard_size(image_count: int) -> int:
    """Return the number of images per resize job: few enough to use many cores, and enough to keep the record short."""
    return 20 if image_count < 2000 else 200


def _load_perceptual_hashes(shards: list[StoredResult]) -> np.ndarray:
    """Return the perceptual hashes of all images in `shards`, which are `shrink_photos` results."""
    return np.concatenate([np.load(shard.location / "hashes.npy") for shard in shards])


def index_photos(
    output_directory: Path,
    *,
    photos: list[AnnotatedImage],
    shards: list[StoredResult],
    groups: list[str] | None,
    predefined_splits: list[str] | None,
    options: SplitOptions,
    replications: int,
    seed: int,
) -> None:
    """Write the resized images' paths and boxes to `photos.json`, and every replication's split to `splits.csv`.

    Args:
        photos: The images at their original size. Change detection reads this keyword from stored manifests.
        shards: The `shrink_photos` results that hold the resized images, in the same order.
        groups: A user-defined group for each image, or None.
        predefined_splits: The data set's own split for each image, or None to ignore it.
    """
    shard_size = _select_shard_size(len(photos))
    entries = []
    resized_paths = []
    for index, image in enumerate(photos):
        shard = shards[index // shard_size]
        file = ImageFile.from_path(shard.location / f"{index % shard_size}.jpg")
        with Image.open(file.path) as resized_image:
            size_wh = resized_image.size
        resized_paths.append(file.path)
        path_in_store = f"{shard.name}/{file.path.name}"
        entries.append([image.name, file.digest, path_in_store, size_wh, scale_boxes(image, size_wh), image.classes])
    (output_directory / "photos.json").write_text(json.dumps(entries), encoding="utf-8")

    hashes = _load_perceptual_hashes(shards)
    image_ids = [image.name for image in photos]
    overlapping_pairs = find_overlapping_pairs([image.file.path for image in photos], resized_paths)
    image_groups = find_groups(image_ids, hashes, groups, overlapping_pairs)
    is_duplicate = flag_duplicates(image_ids, hashes, predefined_splits)
    split_table = split_images(photos, image_groups, options, replications, seed, is_duplicate, predefined_splits)
    write_csv(split_table, output_directory / "splits.csv")


def prepare_all(run: Run, data: DataSet) -> pd.DataFrame:
    """Resize and split the images of `data`. Return a table with the columns `replication, photo, group, split`."""
    settings = run.settings
    custom_groups = load_custom_groups([image.name for image in data.photos], settings.split.groups)
    plant_sizes = PlantSizes.of(data.photos)
    long_side_px = select_stored_image_size(settings.photos.long_side_px, plant_sizes, settings.photos.plant_px)
    files = [image.file for image in data.photos]
    shard_size = _select_shard_size(len(files))
    resize_jobs = [
        run.create_job(shrink_photos, files=files[start : start + shard_size], long_side_px=long_side_px)
        for start in range(0, len(files), shard_size)
    ]
    run.compute(resize_jobs, "Resizing images", light=True)

    predefined_splits = [data.predefined_splits.get(image.name, "train") for image in data.photos]
    index_job = run.create_job(
        index_photos,
        photos=data.photos,
        shards=resize_jobs,
        groups=custom_groups,
        predefined_splits=predefined_splits if settings.split.own else None,
        options=settings.split,
        replications=settings.replications,
        seed=settings.seed,
    )
    run.compute([index_job])
    shard_jobs = {Key("shard", part=index): resize_job for index, resize_job in enumerate(resize_jobs)}
    run.record_stage("dataset", {Key("index"): index_job} | shard_jobs)

    split_table = splits(run)
    write_csv(pd.DataFrame([plant_sizes]), run.folder / PLANT_SIZES_FILE)
    write_csv(split_table, run.folder / "splits.csv")
    write_csv(_count_classes(run), run.folder / "classes.csv")
    return split_table


def read_and_prepare(run: Run) -> pd.DataFrame:
    """Run the whole stage: `read_data`, then `prepare_all`."""
    return prepare_all(run, read_data(run))


@lru_cache(maxsize=2)
def _read_index(directory: Path) -> _ImageIndex:
    """Read the `index_photos` result in `directory`. The value is cached, so callers must not modify it."""
    entries = json.loads((directory / "photos.json").read_bytes())
    images = []
    for name, digest, path_in_store, size_wh, boxes, classes in entries:
        file = ImageFile(digest, directory.parent / path_in_store)
        images.append(AnnotatedImage(name, file, tuple(size_wh), tuple(map(tuple, boxes)), tuple(classes)))
    return _ImageIndex(images, read_csv(directory / "splits.csv"))


def _load_index(run: Run) -> _ImageIndex:
    return _read_index(run.get_results("dataset")[Key("index")].location)


def all_photos(run: Run) -> list[AnnotatedImage]:
    """Return the resized images of all splits of `run`."""
    return list(_load_index(run).images)


def splits(run: Run) -> pd.DataFrame:
    """Return the splits of `run`, as a table with the columns `replication, photo, group, split`."""
    return _load_index(run).splits.copy()


def groups_of(run: Run) -> dict[str, str]:
    """Return the group of each image of `run`, by image name. Groups are the same in every replication."""
    rows = splits(run).query("replication == 1")
    return dict(zip(rows.photo, rows.group, strict=True))


def photos_of(run: Run, replication: int, split: Split) -> list[AnnotatedImage]:
    """Return the resized images in `split` of `replication`."""
    table = splits(run)
    image_ids = set(table.photo[(table.replication == replication) & (table.split == split)])
    return [image for image in all_photos(run) if image.name in image_ids]


def get_excluded_classes(run: Run) -> list[str]:
    """Return the classes that the setting `leave_out` selects among the prepared images of `run`."""
    return resolve_excluded_classes(run, all_photos(run))


def weeds_of(run: Run, replication: int, split: Split = "train") -> list[Instance]:
    """Return the instances in `split` of `replication`, except those of the classes in the setting `leave_out`."""
    return list_instances(photos_of(run, replication, split), get_excluded_classes(run))


def strip_annotations(images: list[AnnotatedImage]) -> list[AnnotatedImage]:
    """Return `images` without boxes and classes, for a job that must not depend on them."""
    return [replace(image, boxes=(), classes=()) for image in images]


def _count_classes(run: Run) -> pd.DataFrame:
    """Return the number of boxes and of images for each replication, split and class."""
    class_names = list_class_names(all_photos(run))
    rows = []
    for replication in run.replications:
        for split in get_args(Split):
            images = photos_of(run, replication, split)
            box_counts = Counter(name for image in images for name in image.classes)
            image_counts = Counter(name for image in images for name in set(image.classes))
            rows += [(replication, split, name, box_counts[name], image_counts[name]) for name in class_names]
    return pd.DataFrame(rows, columns=["replication", "split", "class", "boxes", "photos"])


def _check_background_leakage(run: Run, backgrounds: list[AnnotatedImage], resized: StoredResult) -> None:
    """Raise `UserError` if one of `backgrounds`, whose hashes are in `resized`, duplicates an image of `run`."""
    images = all_photos(run)
    shards = [result for key, result in run.get_results("dataset").items() if key.kind == "shard"]
    hashes = _load_perceptual_hashes([*shards, resized])
    for low_index, high_index in np.sort(find_near_duplicate_pairs(hashes)):
        if low_index < len(images) <= high_index:
            raise UserError(
                f"{BACKGROUNDS_SETTING}: {backgrounds[high_index - len(images)].name} is a near-duplicate of the data "
                f"set's image {images[low_index].name}, which may be in a test split. Remove it."
            )


def load_backgrounds(run: Run) -> list[AnnotatedImage]:
    """Return the resized images of `fresh_paste.backgrounds`, or none if that setting is empty.

    They show another field, and weeds are pasted into them. Any annotations, of a crop for example, are kept.
    """
    directory = run.settings.fresh_paste.backgrounds
    if not directory:
        return []
    backgrounds = rename_image_classes(read_background_images(Path(directory)), run.settings.classes)
    if not backgrounds:
        raise UserError(f"{BACKGROUNDS_SETTING}: {directory} contains no image.")
    canonical_names = {normalize_class_name(name): name for name in list_class_names(all_photos(run))}
    for name in list_class_names(backgrounds):
        if normalize_class_name(name) not in canonical_names:
            raise UserError(
                f"{BACKGROUNDS_SETTING}: {directory} has the class '{name}', which is not in the data set. "
                "Rename it with the setting `classes`, or remove its boxes."
            )

    files = [background.file for background in backgrounds]
    resize_job = run.create_job(shrink_photos, files=files, long_side_px=photo_px(run.settings, run.numbers))
    run.compute([resize_job])
    _check_background_leakage(run, backgrounds, resize_job)

    resized_backgrounds = []
    for index, background in enumerate(backgrounds):
        path = resize_job.location / f"{index}.jpg"
        with Image.open(path) as resized_image:
            size_wh = resized_image.size
        classes = tuple(canonical_names[normalize_class_name(name)] for name in background.classes)
        boxes = scale_boxes(background, size_wh)
        resized_backgrounds.append(AnnotatedImage(background.name, ImageFile.from_path(path), size_wh, boxes, classes))
    return resized_backgrounds

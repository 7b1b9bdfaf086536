"""Detect changes to a run's labels and images: since the run was made, or against another run.

The name of a stored `index_photos` result also depends on the code, the seed and the replications. Equal names prove
equal data, but different names prove nothing, so the results' contents are compared.
"""

from collections.abc import Mapping
from pathlib import Path

from weedrepro.dataset.annotations import AnnotatedImage
from weedrepro.dataset.audit import DataChanges, compare_labels, is_copy_of
from weedrepro.dataset.reading import merge_datasets, read_dataset, rename_image_classes
from weedrepro.errors import UserError
from weedrepro.report.run_data import DataMismatch, RunData
from weedrepro.stages.dataset import all_photos, resolve_data_directories
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import read_csv
from weedrepro.utils.progress import map_in_threads
from weedrepro.workflow.fingerprint import compute_fingerprint
from weedrepro.workflow.record import Key, get_result_names


class MissingDataError(UserError):
    """Some of a run's source images are gone, and the remaining data cannot be read."""


def get_source_path(directories: Mapping[str, Path], image_id: str) -> Path:
    """Return the source file of the image `image_id`. `directories` maps each data source's name to its directory."""
    if len(directories) == 1:
        return next(iter(directories.values())) / image_id
    source_name, _, relative_path = image_id.partition("/")
    return directories[source_name] / relative_path


def _read_current_images(run: Run, directories: Mapping[str, Path], source_paths: list[Path]) -> list[AnnotatedImage]:
    """Read the images and labels in `directories` as `run` would now.

    Raise `MissingDataError` if that fails and one of `source_paths`, the run's image files, is missing.
    """
    try:
        with run.cache_file_digests():
            dataset = merge_datasets({name: read_dataset(directory) for name, directory in directories.items()})
    except UserError as error:
        if all(path.exists() for path in source_paths):
            raise
        raise MissingDataError(str(error)) from error
    return rename_image_classes(dataset.photos, run.settings.classes)


def _select_user_images(run: Run, source_names: list[str], images: list[AnnotatedImage]) -> list[AnnotatedImage]:
    """Return the `images` that come from the `data_paths` of `run`. `source_names` names all of its data sources."""
    if len(run.data_paths) >= len(source_names):
        return images
    path_names = {path.name for path in run.data_paths}
    sources = zip(source_names, run.settings.data, strict=True)
    user_source_names = {name for name, source in sources if Path(source).name in path_names}
    return [image for image in images if image.name.partition("/")[0] in user_source_names]


def find_data_changes(run: Run) -> DataChanges:
    """Compare the images and labels that `run` recorded with those in its `data_paths` now.

    Simulated and downloaded data sets are skipped: only a change of code can change them. Raise `MissingDataError`
    if the data cannot be read because images are missing, and `UserError` if they cannot be read for another reason.
    """
    if not run.data_paths:
        return DataChanges([], [], [], [])
    stored_images = all_photos(run)
    if missing_paths := [path for path in run.data_paths if not path.exists()]:
        raise MissingDataError(f"There is nothing at {missing_paths[0]}.")
    directories = resolve_data_directories(run)
    paths = {image.name: get_source_path(directories, image.name) for image in stored_images}
    current_images = _read_current_images(run, directories, list(paths.values()))
    input_fingerprints = run.get_results("dataset")[Key("index")].read_manifest().get("made_from", {})
    if input_fingerprints.get("photos") == compute_fingerprint(current_images):
        return DataChanges([], [], [], [])

    stored_images = _select_user_images(run, list(directories), stored_images)
    current_images = _select_user_images(run, list(directories), current_images)
    changes = compare_labels(stored_images, current_images)
    present_images = [image for image in stored_images if paths[image.name].exists()]
    is_unchanged = map_in_threads(lambda image: is_copy_of(image, paths[image.name]), present_images)
    unlabeled_ids = [image_id for image_id in changes.removed if paths[image_id].exists()]  # label file deleted
    return changes._replace(
        relabeled=changes.relabeled + unlabeled_ids,
        modified=[image.name for image, is_same in zip(present_images, is_unchanged, strict=True) if not is_same],
        removed=[image_id for image_id in changes.removed if not paths[image_id].exists()],
    )


def open_stored_run(data: RunData) -> Run:
    """Return the run that `data` was read from, exactly as its `run.json` defines it, for reading."""
    data_paths = [(data.folder / path).resolve() for path in data.record.get("data", [])]
    store = data.folder / data.record.get("store", "store")
    return Run(data.settings, data.folder, store, steps=data.record["steps"], data_paths=data_paths)


def _get_index_name(run: Run) -> str | None:
    """Return the name in the store of the image index of `run`, or None if it has none."""
    return get_result_names(run.read_record()["stages"].get("dataset", {})).get(Key("index"))


def _load_with_classes_of(run: Run, other: Run) -> list[AnnotatedImage]:
    """Return the images of `run`, with the `classes` entries applied that only `other` has."""
    renames = {old: new for old, new in other.settings.classes.items() if old not in run.settings.classes}
    return rename_image_classes(all_photos(run), renames)


def _have_same_pixels(first: AnnotatedImage, second: AnnotatedImage) -> bool:
    """Return whether `first` and `second` are the same image, possibly at different sizes."""
    if first.size_wh == second.size_wh:
        return first.file == second.file
    smaller, larger = sorted((first, second), key=lambda image: image.size_wh)
    return is_copy_of(smaller, larger.file.path)


def _compare_saved_counts(first: Run, second: Run) -> DataMismatch:
    """Compare the CSV files of `first` and `second`, whose store is unavailable. These show only some changes."""
    first_splits = read_csv(first.folder / "splits.csv")
    second_splits = read_csv(second.folder / "splits.csv")
    if set(first_splits.photo) != set(second_splits.photo):
        return DataMismatch("images differ", "their splits.csv list different images")
    first_counts = read_csv(first.folder / "classes.csv").query("replication == 1")
    second_counts = read_csv(second.folder / "classes.csv").query("replication == 1")
    is_same_split = first_splits.query("replication == 1").equals(second_splits.query("replication == 1"))
    if is_same_split and first.settings.classes == second.settings.classes and not first_counts.equals(second_counts):
        return DataMismatch("labels differ", "their classes.csv count different boxes")
    return DataMismatch(
        "data not verified", "the store lacks the images and labels of at least one", is_confirmed=False
    )


def find_data_mismatch(first: Run, second: Run) -> DataMismatch | None:
    """Return how the data of `first` and `second` differ, or None if their settings explain every difference."""
    if _get_index_name(first) == _get_index_name(second):
        return None
    is_simulated = first.settings.data == second.settings.data == ("simulated",)
    if is_simulated and first.settings.photos.simulated != second.settings.photos.simulated:
        return None
    try:
        first_images = _load_with_classes_of(first, second)
        second_images = _load_with_classes_of(second, first)
    except UserError:
        return _compare_saved_counts(first, second)
    second_by_id = {image.name: image for image in second_images}
    shared_images = [image for image in first_images if image.name in second_by_id]
    is_unchanged = map_in_threads(lambda image: _have_same_pixels(image, second_by_id[image.name]), shared_images)
    modified = [image.name for image, is_same in zip(shared_images, is_unchanged, strict=True) if not is_same]
    changes = compare_labels(first_images, second_images)._replace(modified=modified)
    if not any(changes):
        return None
    return DataMismatch("labels differ" if changes.relabeled else "images differ", changes.describe())

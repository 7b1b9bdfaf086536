"""Read a labeled directory in any supported format into validated, EXIF-transposed images, and rename its classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from weedrepro.dataset.annotations import AnnotatedImage, list_class_names
from weedrepro.dataset.image_io import AXIS_SWAPPING_ORIENTATIONS, ImageFile, get_transposed_size
from weedrepro.dataset.readers.coco import read_coco
from weedrepro.dataset.readers.labelme import read_labelme
from weedrepro.dataset.readers.listing import SPLIT_NAME_PATTERN, UNSUPPORTED_IMAGE_SUFFIXES, Annotation, Listing
from weedrepro.dataset.readers.voc import read_voc
from weedrepro.dataset.readers.yolo import read_yolo
from weedrepro.errors import UserError, suggest_closest_name

READERS = {"COCO": read_coco, "Pascal VOC": read_voc, "YOLO": read_yolo, "LabelMe": read_labelme}
# Formats that are recognized only so that the error can name them: a file suffix, and bytes near the file's start.
UNSUPPORTED_FORMATS = {
    "CVAT XML": (".xml", b"<annotations"),
    "VGG Image Annotator": (".json", b"region_attributes"),
    "Label Studio JSON": (".json", b"from_name"),
    "Supervisely": (".json", b"geometryType"),
    "CreateML": (".json", b'"coordinates"'),
    "TFRecord": (".tfrecord", b""),
    "CSV": (".csv", b""),
}
MEAN_CLASS = "all"  # reserved: the score tables use it for the mean over classes
# Whether x and y are mirrored after the axes are swapped, for each of AXIS_SWAPPING_ORIENTATIONS.
MIRRORED_XY_BY_ORIENTATION = {5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}
# The parts in which messages of one kind differ: quoted names, file names and numbers.
MESSAGE_VARIABLE_PATTERN = re.compile(r"'[^']*'|\S*[\d_.]\S+|\d|named \S+")
MAX_SIMILAR_MESSAGES = 3


@dataclass(frozen=True)
class DataSet:
    """The annotated images of one or more directories, with a log of how they were read."""

    format: str  # a key of READERS, or several joined by "and"
    photos: list[AnnotatedImage]
    notes: list[str]  # what was skipped or changed, the most serious first
    predefined_splits: dict[str, str]  # by image name, for each image whose directory or label file names a split


class NoLabelsError(UserError):
    """A directory has no boxes in a supported format."""


class UnsupportedFormatError(NoLabelsError):
    """A directory has labels, but only in one of UNSUPPORTED_FORMATS."""


def normalize_class_name(name: str) -> str:
    """Return a comparison key for the class `name` that ignores case, whitespace and Unicode composition."""
    return re.sub(r"\s", "", unicodedata.normalize("NFC", name)).casefold()


def join_truncated(items: list[str], max_items: int = 8, separator: str = ", ") -> str:
    """Join the first `max_items` of `items` with `separator`, followed by the count of any that are omitted."""
    if len(items) > max_items:
        items = [*items[:max_items], f"and {len(items) - max_items} more"]
    return separator.join(items)


def collapse_similar_messages(messages: list[str]) -> list[str]:
    """Group `messages` that differ only in file, names and numbers, and keep MAX_SIMILAR_MESSAGES of each group."""
    messages_by_template = defaultdict(list)
    for message in messages:
        body = message.partition(": ")[2] or message
        messages_by_template[MESSAGE_VARIABLE_PATTERN.sub("", body)].append(message)
    lines = []
    for similar_messages in messages_by_template.values():
        lines += similar_messages[:MAX_SIMILAR_MESSAGES]
        if len(similar_messages) > MAX_SIMILAR_MESSAGES:
            lines.append(f"... and {len(similar_messages) - MAX_SIMILAR_MESSAGES} more like these")
    return lines


def read_dataset(directory: Path) -> DataSet:
    """Read the images and labels in `directory`, in the format that labels the most images. Nothing is written.

    Raise NoLabelsError if there are no boxes, and a UserError that lists the errors if any label cannot be read.
    """
    if not directory.is_dir():
        raise UserError(
            f"{directory} is neither a directory nor a zip, tar or 7z archive. Specify one with images and labels."
        )
    listing = Listing(directory)
    annotations_by_format = {}
    errors_by_format = {}
    for name, reader in READERS.items():
        listing.errors = []
        annotations_by_format[name] = list(reader(listing))
        errors_by_format[name] = listing.errors

    def rank_format(name: str) -> tuple[int, int]:
        # The error count breaks ties, so that a format whose files are all invalid still reports them.
        return len({annotation.image for annotation in annotations_by_format[name]}), len(errors_by_format[name])

    format_name = max(READERS, key=rank_format)
    listing.errors = errors_by_format[format_name]

    images_by_path: dict[Path, AnnotatedImage] = {}
    predefined_splits = {}
    notes: list[str] = []
    for annotation in annotations_by_format[format_name]:
        with listing.collect_errors(annotation.source):
            image = _build_annotated_image(listing, annotation, notes)
            if images_by_path.setdefault(annotation.image, image) != image:
                raise ValueError(f"{image.name} has two different sets of labels. Keep one")
            if split := annotation.split or _infer_split(listing, annotation):
                predefined_splits[image.name] = split
    images = sorted(images_by_path.values(), key=lambda image: image.name)
    _validate_labels(listing, format_name, images)

    images = _unify_class_names(images, notes)
    notes += [
        f"There are also {name} labels; the {format_name} labels are used."
        for name, annotations in annotations_by_format.items()
        if annotations and name != format_name
    ]
    skipped_notes = _describe_skipped_images(listing, format_name, set(images_by_path))
    return DataSet(format_name, images, skipped_notes + notes, predefined_splits)


def read_background_images(directory: Path) -> list[AnnotatedImage]:
    """Read the images in `directory`, with their labels if it has any. Otherwise every image gets no boxes."""
    try:
        return read_dataset(directory).photos
    except UnsupportedFormatError:
        raise
    except NoLabelsError:
        listing = Listing(directory)
        # Without boxes to scale, the size is never used, so it is not read.
        return [
            AnnotatedImage(listing.name(path), ImageFile.from_path(path), (1, 1), (), ()) for path in listing.images
        ]


def merge_datasets(datasets: Mapping[str, DataSet]) -> DataSet:
    """Merge `datasets`, matching classes by name. With several, each image name is prefixed with its data set's key."""
    if len(datasets) == 1:
        return next(iter(datasets.values()))
    images = []
    notes = []
    predefined_splits: dict[str, str] = {}
    for prefix, dataset in datasets.items():
        images += [replace(image, name=f"{prefix}/{image.name}") for image in dataset.photos]
        notes += [f"{prefix}: {note}" for note in dataset.notes]
        predefined_splits |= {f"{prefix}/{name}": split for name, split in dataset.predefined_splits.items()}
    images = _unify_class_names(sorted(images, key=lambda image: image.name), notes)
    formats = " and ".join(dict.fromkeys(dataset.format for dataset in datasets.values()))
    return DataSet(formats, images, notes, predefined_splits)


def _build_annotated_image(listing: Listing, annotation: Annotation, notes: list[str]) -> AnnotatedImage:
    """Validate `annotation`, and convert its boxes to pixels of the EXIF-transposed image, clipped to its borders.

    A box with no area is skipped and logged in `notes`.
    """
    name = listing.name(annotation.image)
    with Image.open(annotation.image) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        size_wh = get_transposed_size(image)
    corners = _normalize_corners(annotation, size_wh, orientation).clip(0, 1) * size_wh
    boxes_xyxy = corners.reshape(-1, 4).round(3).tolist()
    boxes = []
    classes = []
    for (class_name, raw_box), (x0, y0, x1, y1) in zip(annotation.boxes, boxes_xyxy, strict=True):
        if normalize_class_name(class_name) in ("", MEAN_CLASS):
            raise ValueError(f"a class cannot be named '{class_name}'. Rename it")
        if x1 > x0 and y1 > y0:
            boxes.append((x0, y0, x1, y1))
            classes.append(" ".join(class_name.split()))
        elif raw_box[2] > raw_box[0] and raw_box[3] > raw_box[1]:
            raise ValueError(f"the {class_name} box at {raw_box} lies outside {name}. Correct or remove it")
        else:
            notes.append(f"{name}: a {class_name} box with no area is skipped.")
    return AnnotatedImage(name, ImageFile.from_path(annotation.image), size_wh, tuple(boxes), tuple(classes))


def _normalize_corners(annotation: Annotation, size_wh: tuple[int, int], orientation: int) -> np.ndarray:
    """Return the box corners of `annotation`, shaped (box count, 2, 2), as fractions of the EXIF-transposed image.

    `size_wh` is the transposed size, and `orientation` the image's EXIF tag.
    """
    corners = np.array([box for _, box in annotation.boxes], float).reshape(-1, 2, 2)
    if annotation.is_normalized:
        return corners
    has_area = np.ptp(corners, axis=1).all(axis=1)
    if has_area.any() and corners.max() <= 1.5:
        raise ValueError(f"the boxes of {annotation.image.name} look normalized, but this format requires pixels")
    labeled_wh = annotation.size_wh if min(annotation.size_wh) > 0 else size_wh
    labeled_aspect_ratio = labeled_wh[0] / labeled_wh[1]
    aspect_ratio = size_wh[0] / size_wh[1]
    corners /= labeled_wh
    if np.isclose(labeled_aspect_ratio, aspect_ratio, rtol=0.01):
        return corners
    if orientation in AXIS_SWAPPING_ORIENTATIONS and np.isclose(labeled_aspect_ratio, 1 / aspect_ratio, rtol=0.01):
        # The labeling tool ignored the EXIF orientation, so transpose the boxes as the image is transposed.
        mirrored_xy = np.array(MIRRORED_XY_BY_ORIENTATION[orientation])
        return np.sort(np.abs(mirrored_xy - corners[..., ::-1]), axis=1)
    raise ValueError(
        f"the labels are for an image of {labeled_wh[0]:g}x{labeled_wh[1]:g}, but {annotation.image.name} is "
        f"{size_wh[0]}x{size_wh[1]}. Use the image that was labeled"
    )


def _infer_split(listing: Listing, annotation: Annotation) -> str | None:
    """Return the split named by the directory of `annotation`'s image or by a multi-image label file, or None."""
    image_directory = Path(listing.name(annotation.image)).parent
    label_stem = "" if listing.has_image(annotation.source.stem) else annotation.source.stem
    matches = SPLIT_NAME_PATTERN.findall(f"{image_directory} {label_stem}".lower())
    if not matches:
        return None
    return "validation" if matches[-1] == "val" else matches[-1]


def _validate_labels(listing: Listing, format_name: str, images: list[AnnotatedImage]) -> None:
    """Raise a UserError if `listing` has errors, or if `images`, read as `format_name`, have no box."""
    if listing.errors:
        details = join_truncated(collapse_similar_messages(listing.errors), 30, "\n  ")
        raise UserError(f"Cannot read the {format_name} labels in {listing.root}:\n  {details}")
    if not images:
        summary = f"Found no labeled images in {listing.root}."
        remedy = f"Export boxes as one of: {', '.join(READERS)}."
        if cause := _describe_unsupported_format(listing):
            raise UnsupportedFormatError(f"{summary} {cause} {remedy}")
        raise NoLabelsError(f"{summary} {remedy}")
    if not any(image.boxes for image in images):
        raise NoLabelsError(
            f"Every {format_name} label file in {listing.root} is empty: "
            f"{len(images)} images have one, and none has a box."
        )


def _describe_unsupported_format(listing: Listing) -> str | None:
    """Return a sentence that names a file of `listing` in one of UNSUPPORTED_FORMATS, or None if none is found."""
    for format_name, (suffix, signature) in UNSUPPORTED_FORMATS.items():
        for path in listing.find_by_suffix(suffix)[:20]:
            with path.open("rb") as file:
                if signature in file.read(2**16):
                    return f"{listing.name(path)} looks like {format_name}, which is not supported."
    return None


def _describe_skipped_images(listing: Listing, format_name: str, labeled_paths: set[Path]) -> list[str]:
    """Return notes on the images of `listing` that have an unsupported format or are not in `labeled_paths`."""
    notes = []
    unsupported = [listing.name(path) for path in listing.find_by_suffix(*UNSUPPORTED_IMAGE_SUFFIXES)]
    if unsupported:
        notes.append(f"Skipped images in an unsupported format (save them as JPEG): {join_truncated(unsupported)}.")
    unlabeled = [listing.name(path) for path in listing.images if path not in labeled_paths]
    if unlabeled:
        notes.append(
            f"Skipped images without {format_name} labels (empty labels mean no plants): {join_truncated(unlabeled)}."
        )
    return notes


def _unify_class_names(images: list[AnnotatedImage], notes: list[str]) -> list[AnnotatedImage]:
    """Return `images` with each class under its most frequent spelling, and log the other spellings in `notes`."""
    name_counts = Counter(name for image in images for name in image.classes)
    canonical_by_key: dict[str, str] = {}
    canonical_by_name = {}
    for name, _ in name_counts.most_common():
        canonical_by_name[name] = canonical_by_key.setdefault(normalize_class_name(name), name)
        if canonical_by_name[name] != name:
            notes.append(f"The class '{name}' is read as '{canonical_by_name[name]}'.")
    return [replace(image, classes=tuple(canonical_by_name[name] for name in image.classes)) for image in images]


def resolve_class_names(names: Iterable[str], images: list[AnnotatedImage], setting: str) -> list[str]:
    """Return the class `names` as `images` spell them. Raise a UserError that cites `setting` for an unknown name."""
    canonical_by_key = {normalize_class_name(name): name for name in list_class_names(images)}
    resolved = []
    for name in names:
        key = normalize_class_name(name)
        if key not in canonical_by_key:
            suggestion = suggest_closest_name(name, list(canonical_by_key.values()))
            raise UserError(f"{setting}: the data have no class '{name}'. {suggestion}")
        resolved.append(canonical_by_key[key])
    return resolved


def map_class_name(name: str, class_mapping: Mapping[str, str]) -> str:
    """Return the new name that `class_mapping` gives the class `name`, or "" if the class is dropped.

    The mapping is applied once, not transitively, so two classes can swap names.
    """
    key = normalize_class_name(name)
    mapped_name = next((new for old, new in class_mapping.items() if normalize_class_name(old) == key), name)
    # Classes that are merged take the spelling that the mapping uses first.
    mapped_key = normalize_class_name(mapped_name)
    spelling = next((new for new in class_mapping.values() if normalize_class_name(new) == mapped_key), mapped_name)
    return " ".join(spelling.split())


def rename_image_classes(images: list[AnnotatedImage], class_mapping: Mapping[str, str]) -> list[AnnotatedImage]:
    """Return `images` with their classes renamed by `class_mapping`. Boxes of a class mapped to "" are dropped."""
    new_names = {name: map_class_name(name, class_mapping) for name in list_class_names(images)}
    renamed_images = []
    for image in images:
        kept_indices = [index for index, name in enumerate(image.classes) if new_names[name]]
        boxes = tuple(image.boxes[index] for index in kept_indices)
        classes = tuple(new_names[image.classes[index]] for index in kept_indices)
        renamed_images.append(replace(image, boxes=boxes, classes=classes))
    return renamed_images


def rename_dataset_classes(dataset: DataSet, class_mapping: Mapping[str, str]) -> DataSet:
    """Return `dataset` with its classes renamed, merged or dropped by `class_mapping`, the setting `classes`.

    The mapping is validated, and its effect is logged in the result's notes. No file is modified.
    """
    old_names = resolve_class_names(class_mapping, dataset.photos, "classes")
    duplicates = [name for name, count in Counter(old_names).items() if count > 1]
    if duplicates:
        raise UserError(f"classes names '{duplicates[0]}' twice, in two spellings. Keep one.")
    if MEAN_CLASS in map(normalize_class_name, class_mapping.values()):
        raise UserError(f"classes: a class cannot be named '{MEAN_CLASS}', which is reserved for the mean.")
    images = rename_image_classes(dataset.photos, class_mapping)
    if not list_class_names(images):
        raise UserError("classes drops every class, which leaves nothing to detect.")

    box_counts = Counter(name for image in dataset.photos for name in image.classes)
    sentences = []
    for old_name in old_names:
        new_name = map_class_name(old_name, class_mapping)
        outcome = f"read as {new_name}" if new_name else "dropped"
        sentences.append(f"By the setting classes, {old_name} ({box_counts[old_name]} boxes) is {outcome}.")
    notes = list(dataset.notes)
    if sentences:
        notes.append(" ".join(sentences))
    return replace(dataset, photos=images, notes=notes)

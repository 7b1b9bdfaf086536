"""Read YOLO: one text file per image, with boxes or polygons, and a list of class names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from weedrepro.dataset.image_io import Box
from weedrepro.dataset.readers.listing import (
    SPLIT_NAME_PATTERN,
    Annotation,
    Listing,
    compute_bounding_box,
    parse_number,
)
from weedrepro.utils.io import load_yaml

CLASS_LIST_FILE_NAMES = ("classes.txt", "labels.txt", "_darknet.labels")
SPLITS_BY_YAML_KEY = {"train": "train", "val": "validation", "test": "test"}
ROW_START_PATTERN = re.compile(r"\s*\d+\s+[\d.]")
FULL_ROW_PATTERN = re.compile(r"\s*\d+([ \t]+[01]?\.\d+){4}")


@dataclass(frozen=True)
class ClassList:
    """The class names by id, from a `data.yaml` or a plain list such as `classes.txt`."""

    names: dict[int, str]
    keypoint_value_count: int = 0  # how many values follow the box in each row of a pose data set


def read_yolo(listing: Listing) -> Iterator[Annotation]:
    """Yield an Annotation for each YOLO label file in `listing`."""
    text_files = listing.find_by_suffix(".txt")
    label_directories = {path.parent for path in text_files if listing.has_image(path.stem)}
    if not label_directories:
        return
    class_lists, splits = _read_class_lists(listing)
    class_list_by_directory: dict[Path, ClassList] = {}
    pose_votes: dict[Path, list[bool]] = defaultdict(list)
    for path in text_files:
        if path in class_lists:
            continue
        with listing.collect_errors(path):
            has_image = listing.has_image(path.stem)
            text = listing.read_bytes(path).decode("utf-8-sig", errors="strict" if has_image else "replace")
            row_pattern = ROW_START_PATTERN if path.parent in label_directories else FULL_ROW_PATTERN
            if not has_image and not row_pattern.match(text):
                continue  # a README, or a list of images
            image = listing.find_image(path)
            if path.parent not in class_list_by_directory:
                class_list = _select_class_list(listing, path.parent, class_lists, label_directories)
                class_list_by_directory[path.parent] = class_list
            boxes = []
            for line_number, row in enumerate(text.splitlines(), 1):
                if row.strip():
                    with listing.collect_errors(path, f"line {line_number}"):
                        boxes.append(_parse_row(row.split(), class_list_by_directory[path.parent], pose_votes[path]))
            yield Annotation(path, image, boxes, is_normalized=True, split=splits.get(image))
    _check_for_undeclared_keypoints(listing, pose_votes)


def _read_class_lists(listing: Listing) -> tuple[dict[Path, ClassList], dict[Path, str]]:
    """Return the class lists in `listing` by file, and the split of each image that those files assign to one."""
    class_lists = {}
    splits: dict[Path, str] = {}
    for path in listing.files:
        with listing.collect_errors(path):
            config = _read_config(listing, path)
            names = config.get("names")
            if not isinstance(names, list | dict):
                continue
            names_by_id = names if isinstance(names, dict) else dict(enumerate(names))
            if not all(isinstance(name, str) for name in names_by_id.values()):
                raise ValueError("an entry of `names` is a list, but a class name must be a string")
            keypoint_count, values_per_keypoint = map(int, config.get("kpt_shape") or (0, 0))
            names_by_id = {int(class_id): name for class_id, name in names_by_id.items()}
            class_lists[path] = ClassList(names_by_id, keypoint_count * values_per_keypoint)
            splits.update(_read_splits(listing, path, config))
    return class_lists, splits


def _read_config(listing: Listing, path: Path) -> dict:
    """Return the content of `path` in the form of a `data.yaml`, or {} if it is neither YAML nor a class list."""
    if path.suffix.lower() in (".yaml", ".yml"):
        document = listing.parse_file(path, load_yaml, b"names")
        return document if isinstance(document, dict) else {}
    if path.name.lower() in CLASS_LIST_FILE_NAMES or path.suffix.lower() == ".names":
        return {"names": listing.read_bytes(path).decode("utf-8-sig").strip().splitlines()}
    return {}


def _read_splits(listing: Listing, path: Path, config: dict) -> Iterator[tuple[Path, str]]:
    """Yield each image and its split, from the directories or image lists in `config`, the content of `path`."""
    for key, split in SPLITS_BY_YAML_KEY.items():
        entries = config.get(key) or []
        if isinstance(entries, str):
            entries = [entries]
        for entry in entries:
            target = path.parent.joinpath(*(part for part in PureWindowsPath(entry).parts if part != ".."))
            if target.suffix == ".txt" and target in listing.find_by_suffix(".txt"):
                for line in listing.read_bytes(target).decode("utf-8-sig").splitlines():
                    if listing.has_image(PureWindowsPath(line.strip()).stem):
                        yield listing.find_image(target, line.strip()), split
            else:
                yield from ((image, split) for image in listing.images if target in image.parents)


def _select_class_list(
    listing: Listing, directory: Path, class_lists: dict[Path, ClassList], label_directories: Collection[Path]
) -> ClassList:
    """Return the one of `class_lists` that is nearest to the labels in `directory`.

    A list in a subdirectory that contains any of `label_directories` belongs to those labels. It applies only to them
    and to their other splits.
    """

    def strip_split_names(path: Path) -> str:
        return SPLIT_NAME_PATTERN.sub("", listing.name(path).lower())

    def is_applicable(list_file: Path) -> bool:
        list_directory = list_file.parent
        has_labels = any(path.is_relative_to(list_directory) for path in label_directories)
        if list_directory == listing.root or not has_labels:
            return True
        return f"{strip_split_names(directory)}/".startswith(f"{strip_split_names(list_directory)}/")

    for ancestor in (directory, *directory.parents):
        candidates = [path for path in class_lists if path.parent == ancestor]
        if not candidates:
            candidates = [path for path in class_lists if path.is_relative_to(ancestor) and is_applicable(path)]
        if any(class_lists[path].names != class_lists[candidates[0]].names for path in candidates):
            file_names = " and ".join(map(listing.name, candidates[:3]))
            raise ValueError(f"{file_names} list different classes. Put the correct list in the labels' directory")
        if candidates:
            return max((class_lists[path] for path in candidates), key=lambda entry: entry.keypoint_value_count)
    raise ValueError(
        f"no file lists the class names. {listing.name(directory)}/ needs a classes.txt, or a data.yaml with "
        "`names`, in the order of the labels' class ids"
    )


def _parse_row(tokens: list[str], class_list: ClassList, pose_votes: list[bool]) -> tuple[str, Box]:
    """Return the class name and normalized box of the label row `tokens`.

    For a row that may be a polygon, also append to `pose_votes` whether it looks like a pose instead.
    """
    class_id, *values = map(parse_number, tokens)
    if len(values) > 5 and not class_list.keypoint_value_count:
        pose_votes.append(_is_pose_like(values))
    if class_id not in class_list.names:
        raise ValueError(f"class {class_id:g} is not among the {len(class_list.names)} listed names")
    if class_list.keypoint_value_count and len(values) != 4:
        expected_count = 4 + class_list.keypoint_value_count
        if len(values) != expected_count:
            raise ValueError(f"kpt_shape requires {expected_count} numbers, but found {len(values)}")
        values = values[:4]
    has_track_id = len(values) == 6 and tokens[-1].isdigit() and values[5] >= 1 >= max(values[:5])
    if len(values) < 4 or len(values) % 2 or has_track_id:
        raise ValueError(
            f"expected a class and 4 numbers, or a polygon, but found {len(values)} numbers. If the last are a "
            "confidence or a track id, delete them. If one is an angle, export the boxes as four corners"
        )
    if max(map(abs, values)) > 1.5:
        raise ValueError("the coordinates look like pixels. YOLO requires fractions of the image size, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return class_list.names[int(class_id)], compute_bounding_box(values)


def _is_pose_like(values: list[float]) -> bool:
    """Return whether `values` are more plausible as a box with keypoints inside it than as a polygon."""
    x, y, width, height, *keypoint_values = values

    def is_inside_box(point_x: float, point_y: float) -> bool:
        is_unlabeled = (point_x, point_y) == (0, 0)
        return is_unlabeled or (abs(point_x - x) <= 0.6 * width and abs(point_y - y) <= 0.6 * height)

    has_visibility_flags = len(keypoint_values) % 3 == 0 and set(keypoint_values[2::3]) <= {0, 1, 2}
    stride = 3 if has_visibility_flags else 2
    if not all(map(is_inside_box, keypoint_values[::stride], keypoint_values[1::stride])):
        return False
    # In a polygon, `width` and `height` are the second vertex, which lies near the others.
    return has_visibility_flags or not is_inside_box(width, height)


def _check_for_undeclared_keypoints(listing: Listing, pose_votes: dict[Path, list[bool]]) -> None:
    """Replace the errors of `listing` with a single one if most rows in `pose_votes` look like poses.

    A single polygon may look like a pose by chance, but the majority of a data set's polygons do not.
    """
    votes = [vote for file_votes in pose_votes.values() for vote in file_votes]
    if sum(votes) > len(votes) / 2:
        example = next(path for path, file_votes in pose_votes.items() if any(file_votes))
        listing.errors[:] = [
            f"{listing.name(example)}: the rows look like boxes with keypoints, not polygons. "
            "Add the data.yaml that specifies their `kpt_shape`"
        ]

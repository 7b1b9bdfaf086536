"""What all readers share: the index of a directory's files, the type that they yield, and error collection."""

import glob
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import ParseError

from PIL.Image import DecompressionBombError
from yaml import YAMLError

from weedrepro.dataset.image_io import Box

MAX_LABEL_FILE_BYTES = 10**9
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}
UNSUPPORTED_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".gif", ".dng", ".cr2", ".nef")
LABEL_DIRECTORY_NAMES = {"labels", "annotations"}
SPLIT_NAME_PATTERN = re.compile(r"(?<![a-z])(train|val|test)(?:id|idation|ing)?(?![a-z])")
MASK_DIRECTORY_PATTERN = re.compile(r"segmentation(class|object).*|(.*[-_ ])?masks?", re.IGNORECASE)
UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio prepends this to an uploaded file's name
FORMAT_ERRORS = (ParseError, YAMLError, DecompressionBombError)
READING_ERRORS = (ValueError, TypeError, AttributeError, LookupError, OSError, RecursionError, *FORMAT_ERRORS)


@dataclass(frozen=True)
class Annotation:
    """The labels of one image, as its label file states them, before any validation."""

    source: Path  # the label file
    image: Path
    boxes: list[tuple[str, Box]]  # each with its class name
    size_wh: tuple[float, float] = (0, 0)  # the image size that the boxes refer to; 0 if the file does not state it
    is_normalized: bool = False  # whether the coordinates are fractions of the image size, rather than pixels
    split: str | None = None  # if the labels specify one


def _normalize_name(name: str) -> str:
    """Return a comparison key for the file name `name`: macOS decomposes accents, and Windows ignores case."""
    return unicodedata.normalize("NFC", name).casefold()


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of leading items that are equal in `first` and `second`."""
    for index, (first_item, second_item) in enumerate(zip(first, second, strict=False)):
        if first_item != second_item:
            return index
    return min(len(first), len(second))


def _find_split_name(directory_names: Sequence[str]) -> str | None:
    """Return the last of "train", "val" and "test" that occurs in `directory_names`, or None."""
    matches = SPLIT_NAME_PATTERN.findall("/".join(directory_names))
    return matches[-1] if matches else None


class Listing:
    """An index of the files under the directory `root`, which matches label files to images.

    Attributes:
        files: Every file, sorted, except hidden files and macOS metadata.
        images: The image files, except segmentation masks.
        errors: The messages that `collect_errors` has recorded.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.errors: list[str] = []
        # Unlike Path.rglob, glob.glob follows symbolic links to directories and skips hidden files.
        names = glob.glob("**", root_dir=root, recursive=True)  # noqa: PTH207
        self.files = sorted(root / name for name in names if "__MACOSX" not in name and (root / name).is_file())
        self.images = [path for path in self.find_by_suffix(*IMAGE_SUFFIXES) if not self._is_mask(path)]
        self._images_by_stem = defaultdict(list)
        for image in self.images:
            self._images_by_stem[_normalize_name(image.stem)].append(image)
        directory_names = {name for image in self.images for name in self._list_parent_names(image)}
        self._image_directory_names = directory_names - LABEL_DIRECTORY_NAMES

    def name(self, path: Path) -> str:
        """Return `path` relative to the root, with forward slashes."""
        return path.relative_to(self.root).as_posix()

    def find_by_suffix(self, *suffixes: str) -> list[Path]:
        """Return the files whose lowercase suffix is one of `suffixes`."""
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def has_image(self, stem: str) -> bool:
        """Return whether any image has the file stem `stem`."""
        return bool(self._find_images_by_stem(stem))

    def read_bytes(self, path: Path) -> bytes:
        """Return the content of the label file `path`. Raise ValueError if it exceeds MAX_LABEL_FILE_BYTES."""
        if path.stat().st_size > MAX_LABEL_FILE_BYTES:
            raise ValueError(f"the file is larger than {MAX_LABEL_FILE_BYTES / 1e9:g} GB. Export it in several parts")
        return path.read_bytes()

    def parse_file(self, path: Path, parse: Callable[[bytes], Any], *signatures: bytes) -> Any:
        """Return `parse` of the content of `path`, or None if parsing fails and the file seems unrelated to labels.

        The error is re-raised if the file has the stem of an image, or contains one of `signatures`.
        """
        content = self.read_bytes(path)
        try:
            return parse(content)
        except READING_ERRORS:
            ascii_content = content.replace(b"\0", b"")  # so that a signature matches in UTF-16 too
            if self.has_image(path.stem) or any(signature in ascii_content for signature in signatures):
                raise
            return None

    def find_image(self, label_file: Path, stored_path: str | None = None) -> Path:
        """Return the image that has the stem of `stored_path`, or of `label_file` if `stored_path` is None.

        Among several, choose the one whose path matches best. Raise ValueError if there is none, or a tie.
        """
        expected_path = PureWindowsPath(stored_path or self.name(label_file))  # splits at both kinds of slash
        expected_directories = tuple(map(_normalize_name, expected_path.parent.parts))

        def score_match(image: Path) -> tuple[int, ...]:
            """Return the criteria by which `image` matches, in order of priority. Higher is better."""
            has_same_name = _normalize_name(image.name) == _normalize_name(expected_path.name)
            common_prefix_length = _count_common_prefix(image.parent.parts, label_file.parent.parts)
            image_directories = tuple(map(_normalize_name, image.parent.parts))
            common_suffix_length = _count_common_prefix(image_directories[::-1], expected_directories[::-1])
            # The end of a stem can name a directory: instances_val2017.json belongs to val2017/.
            label_parts = {*label_file.parent.parts, label_file.stem.rpartition("_")[2]}
            common_part_count = len(set(image.parent.parts) & label_parts)
            has_same_depth = len(image.parts) == len(label_file.parts)
            return has_same_name, common_prefix_length, common_suffix_length, common_part_count, has_same_depth

        # An absolute path comes from another computer, so only its last directory is informative.
        informative_directories = expected_directories[-1:] if expected_path.anchor else expected_directories
        candidates = [
            image
            for image in self._find_images_by_stem(expected_path.stem)
            if not self._is_in_other_subset(image, informative_directories)
        ]
        if not candidates:
            raise ValueError(self._describe_missing_image(expected_path.stem, expected_directories))
        candidates.sort(key=score_match, reverse=True)
        if len(candidates) > 1 and score_match(candidates[0]) == score_match(candidates[1]):
            first, second = map(self.name, candidates[:2])
            raise ValueError(f"the labels match both {first} and {second}. Rename one image and its labels")
        return candidates[0]

    def find_sidecar_image(self, label_file: Path, stored_path: str | None) -> Path:
        """Return the image of `label_file`, which holds the labels of a single image.

        The stem of `label_file` takes precedence over `stored_path`, which is stale once the files are renamed.
        """
        if not self.has_image(label_file.stem):
            return self.find_image(label_file, stored_path)
        # The stored suffix distinguishes the image from a mask or a preview with the same stem.
        suffix = PureWindowsPath(stored_path or "").suffix
        return self.find_image(label_file, self.name(label_file.with_suffix(suffix)) if suffix else None)

    @contextmanager
    def collect_errors(self, path: Path, position: str = "") -> Iterator[None]:
        """Suppress a reading error in the block and append it to `errors`, so that all are reported together.

        The message starts with `path` and the `position` in that file, such as "line 3".
        """
        location = f"{self.name(path)}, {position}" if position else self.name(path)
        try:
            yield
        except KeyError as error:
            self.errors.append(f"{location}: {error} is missing")
        except UnicodeDecodeError:
            self.errors.append(f"{location}: the file is not UTF-8 text. Save it again as UTF-8")
        except RecursionError:
            self.errors.append(f"{location}: the file is nested too deeply to be a label file")
        except READING_ERRORS as error:
            hint = ". Save it again as UTF-8" if "encoding" in str(error) else ""
            self.errors.append(f"{location}: {error}{hint}")

    def _list_parent_names(self, path: Path) -> list[str]:
        """Return the normalized names of the directories between the root and `path`."""
        return [_normalize_name(part) for part in path.parts[len(self.root.parts) : -1]]

    def _is_mask(self, path: Path) -> bool:
        """Return whether `path` is in a directory of segmentation masks. A JPEG never counts as a mask."""
        if path.suffix.lower() in (".jpg", ".jpeg"):
            return False
        return any(map(MASK_DIRECTORY_PATTERN.fullmatch, self._list_parent_names(path)))

    def _find_images_by_stem(self, stem: str) -> list[Path]:
        """Return the images with the stem `stem`, or else with `stem` URL-decoded and without an upload prefix."""
        if images := self._images_by_stem.get(_normalize_name(stem)):
            return images
        original_stem = UPLOAD_PREFIX_PATTERN.sub("", unquote(stem))
        return self._images_by_stem.get(_normalize_name(original_stem), [])

    def _is_in_other_subset(self, image: Path, expected_directories: Sequence[str]) -> bool:
        """Return whether `image` is in the directory of another field or split than `expected_directories` specify."""
        actual_directories = self._list_parent_names(image)
        if (set(expected_directories) - set(actual_directories)) & self._image_directory_names:
            return True
        actual_split = _find_split_name(actual_directories)
        expected_split = _find_split_name(expected_directories)
        return bool(actual_split and expected_split) and actual_split != expected_split

    def _describe_missing_image(self, stem: str, expected_directories: Sequence[str]) -> str:
        """Return the error message for labels whose image, `stem` in `expected_directories`, was not found."""
        for path in self.find_by_suffix(*UNSUPPORTED_IMAGE_SUFFIXES):
            if _normalize_name(path.stem) == _normalize_name(stem):
                return f"the image {self.name(path)} has an unsupported format. Save a copy as JPEG in its directory"
        location = f" in {'/'.join(expected_directories)}/" if self.has_image(stem) else ""
        return f"there is no image named {stem}{location}. Add the image, or remove its labels"


def parse_number(value: object) -> float:
    """Return `value` as a float. Raise ValueError unless it is a finite number."""
    with suppress(ValueError):
        number = float(str(value))
        if math.isfinite(number):
            return number
    hint = ". Use a point as the decimal separator" if "," in str(value) else ""
    raise ValueError(f"{value!r} is not a number{hint}")


def compute_bounding_box(coordinates: list[float]) -> Box:
    """Return the bounding box of the points in `coordinates`, which are flattened as x, y, x, y, ..."""
    xs = coordinates[::2]
    ys = coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def rotate_box(box: Box, degrees: float) -> Box:
    """Rotate `box` by `degrees` about its center, and return the axis-aligned bounding box of the result."""
    if not degrees:
        return box
    x0, y0, x1, y1 = box
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    half_width = (cos * (x1 - x0) + sin * (y1 - y0)) / 2
    half_height = (sin * (x1 - x0) + cos * (y1 - y0)) / 2
    center_x = (x0 + x1) / 2
    center_y = (y0 + y1) / 2
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height

"""Decode, cache, crop, resize, hash and save images."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from cachetools import LRUCache, cached
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from weedrepro.errors import UserError
from weedrepro.utils.io import compute_sha256
from weedrepro.utils.progress import track_progress

Box = tuple[float, float, float, float]  # x0, y0, x1, y1 in pixels, from the top left corner

IMAGE_CACHE_BYTES = 2**27
AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)  # values of the EXIF orientation tag
WHITE_LEVELS = (1.0, 255, 1023, 4095, 16383, 65535)  # floats, then 8, 10, 12, 14 and 16 bits
MAX_BORDER_RANGE = 6  # of 255, along a uniform row or column; JPEG artifacts are about this large
HASHES_PER_IMAGE = 8  # one per flip and rotation

_read_logs: list[set[str]] = []  # one per active `record_image_reads` block


class UnreadableImageError(UserError):
    """An image file cannot be decoded. The two arguments are its path and the cause."""

    def __str__(self) -> str:
        path, cause = self.args
        return f"Cannot read the image {path}: {cause}. Replace it, or remove it and its labels."


@dataclass(frozen=True)
class ImageFile:
    """An image file, identified by the digest of its content, so that moving it invalidates no stored result."""

    digest: str
    path: Path = field(compare=False)

    @classmethod
    def from_path(cls, path: Path) -> "ImageFile":
        """Hash the file at `path`, and return its ImageFile."""
        return cls(compute_sha256(path)[:20], path)

    def read(self) -> np.ndarray:
        """Decode the file to an RGB array."""
        _log_read(self)
        with Image.open(self.path) as image:
            return np.array(image.convert("RGB"))


@dataclass(frozen=True)
class Overlay:
    """A square patch that is pasted onto an image. An augmented image is stored as its source image plus overlays."""

    file: ImageFile
    corner_xy: tuple[int, int]  # top left


@contextmanager
def record_image_reads() -> Iterator[set[str]]:
    """Yield a set that collects the digest of every ImageFile that is read inside the block."""
    _read_logs.append(set())
    try:
        yield _read_logs[-1]
    finally:
        _read_logs.pop()


def _log_read(file: ImageFile) -> None:
    for digests in _read_logs:
        digests.add(file.digest)


@cached(LRUCache(IMAGE_CACHE_BYTES, getsizeof=lambda image: image.nbytes))
def _compose_image(file: ImageFile, overlays: tuple[Overlay, ...]) -> np.ndarray:
    """Decode `file`, and paste `overlays` onto it in order."""
    image = file.read()
    for overlay in overlays:
        x, y = overlay.corner_xy
        patch = overlay.file.read()
        image[y : y + patch.shape[0], x : x + patch.shape[1]] = patch
    return image


def read_cached_image(file: ImageFile, overlays: tuple[Overlay, ...] = ()) -> np.ndarray:
    """Return the RGB array of `file` with `overlays` applied. The array belongs to the cache: do not modify it."""
    _log_read(file)  # a cache hit counts as a read too
    return _compose_image(file, overlays)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` with Pillow. Raise UnreadableImageError for a decoding error, also for one inside the block."""
    try:
        # Given a path instead of a file, Pillow memory-maps an uncompressed TIFF and then transposes it incorrectly.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    # Once Ultralytics is imported, Pillow raises ImportError for a file that it cannot identify.
    except (OSError, ValueError, SyntaxError, ImportError, Image.DecompressionBombError) as error:
        cause = "it is not an image file" if isinstance(error, UnidentifiedImageError | ImportError) else str(error)
        raise UnreadableImageError(path, cause) from error


def get_transposed_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and height of `image` after EXIF transposition."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    # Pillow transposes a TIFF itself, and already reports its transposed size.
    if orientation in AXIS_SWAPPING_ORIENTATIONS and image.format != "TIFF":
        return image.height, image.width
    return image.size


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the EXIF-transposed width and height of the image at `path`, without loading its pixels."""
    with _open_image(path) as image:
        return get_transposed_size(image)


def _compute_downscaled_size(size_wh: tuple[int, int], long_side_px: int) -> tuple[int, int]:
    """Return `size_wh` scaled so that its long side is at most `long_side_px`."""
    scale_factor = min(1, long_side_px / max(size_wh))
    return max(1, round(size_wh[0] * scale_factor)), max(1, round(size_wh[1] * scale_factor))


def _convert_to_8_bit(values: np.ndarray) -> Image.Image:
    """Scale `values` to 8 bits, taking as white the lowest of WHITE_LEVELS that covers them.

    The dtype does not give the range: cameras write 10, 12 or 14 bits into 16, or floats up to 1.
    """
    values = np.nan_to_num(values.astype(np.float32), posinf=0).clip(min=0)
    # The quantile ignores hot pixels, and the 5% tolerance allows for reflectance slightly above 1.
    brightest = np.quantile(values[::4, ::4], 0.999) / 1.05
    white_level = next((level for level in WHITE_LEVELS if brightest <= level), brightest)
    return Image.fromarray(np.rint(255 * (values / white_level).clip(max=1)).astype(np.uint8))


def load_image(path: Path, long_side_px: int, *, exact_size: bool = True) -> Image.Image:
    """Decode the image at `path` to 8-bit RGB, EXIF-transposed and downscaled to at most `long_side_px`.

    If `exact_size` is False, downscale by an integer factor, which is faster but leaves up to twice `long_side_px`.
    """
    with _open_image(path) as source:
        size_wh = _compute_downscaled_size(source.size, long_side_px)
        source.draft("RGB", size_wh)  # a JPEG decodes much faster at 1/2, 1/4 or 1/8 scale
        image = source
        if source.mode.startswith(("I", "F")):
            image = _convert_to_8_bit(np.asarray(ImageOps.exif_transpose(source)))
        elif source.format in ("TIFF", "PNG") and ";16" in str(getattr(source, "tile", "")):
            # Pillow keeps only one byte of each 16-bit color channel, so OpenCV decodes these.
            image_bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
            if image_bgr is not None:
                image = _convert_to_8_bit(image_bgr[..., ::-1])
        if image is not source:  # already transposed, so its axes may be swapped
            size_wh = _compute_downscaled_size(image.size, long_side_px)
        if image.mode != "RGB":
            image = image.convert("RGB")
        if exact_size:
            return ImageOps.exif_transpose(image.resize(size_wh, Image.Resampling.LANCZOS))
        return ImageOps.exif_transpose(image.reduce(max(1, max(image.size) // long_side_px)))


def save_jpeg(image: np.ndarray, path: Path) -> None:
    """Write `image` to `path` without metadata: exports copy these files, and must not leak camera or owner tags."""
    Image.fromarray(image).save(path, quality=95, subsampling=0)


def resize_image(image: np.ndarray, size_wh: tuple[int, int]) -> np.ndarray:
    """Return `image` resampled to `size_wh` with a Lanczos filter."""
    return np.array(Image.fromarray(image).resize(size_wh, Image.Resampling.LANCZOS))


def crop_center_square(image: np.ndarray, side_px: int) -> np.ndarray:
    """Return the largest centered square of `image`, resized to `side_px`."""
    height, width = image.shape[:2]
    short_side = min(height, width)
    left = (width - short_side) // 2
    top = (height - short_side) // 2
    return resize_image(image[top : top + short_side, left : left + short_side], (side_px, side_px))


def _reflect_indices(start: int, stop: int, length: int) -> np.ndarray:
    """Return the indices from `start` to `stop`, reflected at the ends of an axis of size `length`."""
    wrapped = np.arange(start, stop) % (2 * length)
    return np.minimum(wrapped, 2 * length - 1 - wrapped)


def crop_square_around(image: np.ndarray, box_xyxy: Box | np.ndarray, side_px: int, margin: float) -> np.ndarray:
    """Return the square of `image` that encloses `box_xyxy`, resized to `side_px` and reflect-padded at the borders.

    `margin` is added on each side, as a fraction of the box's long side.
    """
    x0, y0, x1, y1 = box_xyxy
    half_side = max(1, round(max(x1 - x0, y1 - y0) * (0.5 + margin)))
    center_x = round((x0 + x1) / 2)
    center_y = round((y0 + y1) / 2)
    rows = _reflect_indices(center_y - half_side, center_y + half_side, image.shape[0])
    columns = _reflect_indices(center_x - half_side, center_x + half_side, image.shape[1])
    return resize_image(image[np.ix_(rows, columns)], (side_px, side_px))


def _trim_borders(grayscale: Image.Image) -> Image.Image:
    """Return `grayscale` without uniform borders, such as letterbox bars, which would dominate a perceptual hash."""
    values = np.asarray(grayscale)
    rows = np.flatnonzero(np.ptp(values, axis=1) > MAX_BORDER_RANGE)
    columns = np.flatnonzero(np.ptp(values, axis=0) > MAX_BORDER_RANGE)
    # Horizontal bars add an edge to every column, and vertical bars to every row, so measure again inside them.
    if len(rows):
        columns = np.flatnonzero(np.ptp(values[rows[0] : rows[-1] + 1], axis=0) > MAX_BORDER_RANGE)
    if len(columns):
        rows = np.flatnonzero(np.ptp(values[:, columns[0] : columns[-1] + 1], axis=1) > MAX_BORDER_RANGE)
    if not (len(rows) and len(columns)):
        return grayscale
    return Image.fromarray(values[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])


def compute_perceptual_hashes(image: Image.Image) -> np.ndarray:
    """Return eight 64-bit pHashes: that of `image`, then those of its seven flips and rotations.

    One DCT serves all eight, because a flip only negates the odd frequencies.
    """
    from scipy.fft import dctn  # imported lazily: it is slow to import, and `predict` does not need it

    thumbnail = _trim_borders(image.convert("L")).resize((32, 32), Image.Resampling.LANCZOS)
    low_frequencies = dctn(np.array(thumbnail, float))[:8, :8].round(3)
    flip_signs = (-1.0) ** np.arange(8)
    variants = [
        coefficients * row_signs * column_signs
        for coefficients in (low_frequencies, low_frequencies.T)
        for row_signs in (1, flip_signs[:, None])
        for column_signs in (1, flip_signs)
    ]
    flattened = np.array(variants).reshape(HASHES_PER_IMAGE, 64)
    bits = flattened > np.median(flattened, axis=1, keepdims=True)
    return np.packbits(bits).view(">u8").astype(np.uint64)


def shrink_photos(output_directory: Path, *, files: list[ImageFile], long_side_px: int) -> None:
    """Job: write each of `files` as `<index>.jpg`, downscaled to `long_side_px`, and its pHashes to `hashes.npy`."""
    hashes = []
    for index, file in enumerate(track_progress(files)):
        image = load_image(file.path, long_side_px)
        save_jpeg(np.asarray(image), output_directory / f"{index}.jpg")
        hashes.append(compute_perceptual_hashes(image))
    np.save(output_directory / "hashes.npy", hashes)

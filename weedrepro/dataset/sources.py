"""The sources of data: zip, tar and 7z archives, and the public data sets with their published contents."""

import hashlib
import json
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import quote

from weedrepro.dataset.reading import map_class_name, normalize_class_name
from weedrepro.errors import UserError
from weedrepro.utils.download import DownloadError, download_file, get_base_url
from weedrepro.utils.io import compute_md5, compute_sha256, write_atomically
from weedrepro.utils.progress import set_progress_range, track_progress

ARCHIVE_SUFFIXES = (".zip", ".7z", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MAX_UNPACKED_BYTES = 500 * 10**9
# Archives are extracted into this subdirectory, because Label Studio exports a result.json, as the store does.
UNPACKED_SUBDIRECTORY = "files"

ZENODO_RECORD = 14861516  # the paper's data
ZENODO_MANIFEST = "fetched.json"
# Files that contain no images. Any other file must be an archive, or its images would be omitted unnoticed.
DOCUMENT_SUFFIXES = {
    "",
    ".txt",
    ".md",
    ".pdf",
    ".doc",
    ".docx",
    ".csv",
    ".xlsx",
    ".json",
    ".yaml",
    ".py",
    ".ipynb",
    ".md5",
}

GROWINGSOY_REPOSITORY = "raulsteinmetz/soy-segmentation-ds"
GROWINGSOY_COMMIT = "0047fc2258c1cff54fe2c4ed325b12c9681d25be"
# The SHA-256 of the images' SHA-256 digests, sorted and concatenated.
GROWINGSOY_SHA256 = "ad4202c6bae8d8e19307184cc5e5b2449613d4aeaf5f087c532d87d09bb25fe9"
GROWINGSOY_BYTES = 58_000_000
GROWINGSOY_LABEL_FILE = "_annotations.coco.json"
GROWINGSOY_SPLITS = ("train", "valid", "test")

PAPER_DATASET_NAME = "3seasonweeddet10"
PAPER_CLASS_NAMES = (
    *("Carpetweed", "Eclipta", "Goosegrass", "Lambsquarters", "MorningGlory"),
    *("PalmerAmaranth", "Purslane", "Ragweed", "SpottedSpurge", "Waterhemp"),
)
PUBLISHED_COUNT_TOLERANCE = 0.01  # relative; a few boxes in the paper's data have no area
AUTO_LEAVE_OUT = "auto"  # in the setting `leave_out`: the crop classes of the published data sets among the data


class PublishedDataset(NamedTuple):
    """The contents of a public data set, according to its publishers."""

    classes: tuple[str, ...]
    photos: int  # the number of images
    boxes: int  # the number of boxes
    crop_classes: tuple[str, ...] = ()

    def matches_counts(self, image_count: int, box_count: int) -> bool:
        """Return whether `image_count` and `box_count` are within PUBLISHED_COUNT_TOLERANCE of the published counts."""
        relative_error = max(abs(image_count / self.photos - 1), abs(box_count / self.boxes - 1))
        return relative_error <= PUBLISHED_COUNT_TOLERANCE


PUBLISHED_DATASETS = {
    PAPER_DATASET_NAME: PublishedDataset(PAPER_CLASS_NAMES, 8436, 27963),
    "growingsoy": PublishedDataset(("caruru_weed", "grassy_weed", "soy_plant"), 365, 5216, ("soy_plant",)),
}


def identify_published_dataset(class_names: Iterable[str]) -> str | None:
    """Return the name of the published data set that has exactly `class_names`, or None.

    This also identifies a user's copy of the data, whatever its directory is named.
    """
    class_keys = set(map(normalize_class_name, class_names))
    for name, published in PUBLISHED_DATASETS.items():
        if class_keys == set(map(normalize_class_name, published.classes)):
            return name
    return None


def describe_published_counts(name: str, image_count: int, box_count: int) -> str:
    """Return a sentence on whether `image_count` and `box_count` agree with those of the published data set `name`."""
    published = PUBLISHED_DATASETS[name]
    is_match = published.matches_counts(image_count, box_count)
    prefix = "These counts agree with" if is_match else "THESE COUNTS DIFFER from"
    return f"{prefix} those of {name}: {published.photos} images with {published.boxes} boxes."


def find_crop_classes(class_names: Iterable[str], renames: Mapping[str, str]) -> list[str]:
    """Return the crop classes of each published data set whose classes, after `renames`, are all in `class_names`.

    A crop class is omitted if `renames` merges it with a weed class, or if the data have no other class.
    """

    def compute_class_keys(published_names: Iterable[str]) -> set[str]:
        """Return the normalized `published_names` after `renames`, without the dropped classes."""
        return {normalize_class_name(map_class_name(name, renames)) for name in published_names} - {""}

    names_by_key = {normalize_class_name(name): name for name in class_names}
    crop_keys: set[str] = set()
    for published in PUBLISHED_DATASETS.values():
        class_keys = compute_class_keys(published.classes)
        if class_keys <= set(names_by_key):
            weed_keys = compute_class_keys(set(published.classes) - set(published.crop_classes))
            crop_keys |= class_keys - weed_keys
    if crop_keys == set(names_by_key):
        return []
    return [names_by_key[key] for key in sorted(crop_keys)]


def resolve_leave_out(
    leave_out: Iterable[str], class_names: Iterable[str], renames: Mapping[str, str] | None = None
) -> list[str]:
    """Return the setting `leave_out` with `auto` replaced by the crop classes among `class_names`.

    `renames` is the setting `classes`, which `class_names` already reflect. Other entries are returned unchanged.
    """
    crop_classes = find_crop_classes(class_names, renames or {})
    resolved = []
    for entry in leave_out:
        resolved += crop_classes if entry == AUTO_LEAVE_OUT else [entry]
    return list(dict.fromkeys(resolved))


def is_archive(path: Path) -> bool:
    """Return whether `path` is an existing file with one of ARCHIVE_SUFFIXES."""
    return path.is_file() and path.name.lower().endswith(ARCHIVE_SUFFIXES)


def _strip_archive_suffix(name: str) -> str:
    for suffix in ARCHIVE_SUFFIXES:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)]
    return name


def derive_source_names(sources: Sequence[str | Path]) -> list[str]:
    """Return a short name for each directory or archive in `sources`. If any two are equal, all are numbered."""
    names = [_strip_archive_suffix(Path(source).resolve().name) for source in sources]
    if len(set(names)) == len(names):
        return names
    return [f"{number}-{name}" for number, name in enumerate(names, 1)]


def unpack(output_directory: Path, *, archive: Path) -> None:
    """Job: extract `archive` into `output_directory`. `find_data_root` locates the extracted files."""
    _extract_archive(archive, output_directory / UNPACKED_SUBDIRECTORY)


def unpack_each(output_directory: Path, *, directory: Path, names: list[str]) -> None:
    """Job: extract the archives `names` in `directory`. Several get a subdirectory each, as file names may collide."""
    for name, short_name in zip(names, derive_source_names(names), strict=True):
        subdirectory = short_name if len(names) > 1 else ""
        _extract_archive(directory / name, output_directory / UNPACKED_SUBDIRECTORY / subdirectory)


def find_data_root(output_directory: Path) -> Path:
    """Return the root of the data that `unpack` or `unpack_each` wrote to `output_directory`.

    A single top-level directory in the archive is the root, so that images have the same names as without the archive.
    """
    unpacked_directory = output_directory / UNPACKED_SUBDIRECTORY
    entries = [path for path in unpacked_directory.glob("[!.]*") if path.name != "__MACOSX"]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else unpacked_directory


def unpack_if_archive(source: Path, temporary_directory: Path) -> Path:
    """Return `source` unless it is an archive. Otherwise create `temporary_directory`, and return the data in it."""
    if not is_archive(source):
        return source
    temporary_directory.mkdir()
    unpack(temporary_directory, archive=source)
    return find_data_root(temporary_directory)


def _extract_archive(archive: Path, destination: Path) -> None:
    """Extract `archive` into the new directory `destination`, never outside it. Raise a UserError if it is invalid."""
    import py7zr

    archive_errors = (
        zipfile.BadZipFile,
        tarfile.TarError,
        py7zr.exceptions.ArchiveError,
        py7zr.exceptions.PasswordRequired,
        zlib.error,
        lzma.LZMAError,
    )
    destination.mkdir(parents=True)
    try:
        if archive.suffix.lower() == ".zip":
            _extract_zip(archive, destination)
        elif archive.suffix.lower() == ".7z":
            with py7zr.SevenZipFile(archive) as seven_zip_file:
                _check_disk_space(sum(member.uncompressed for member in seven_zip_file.list()), destination)
                seven_zip_file.extractall(destination)
        else:
            _extract_tar(archive, destination)
    except (*archive_errors, ValueError, EOFError, RuntimeError) as error:
        raise UserError(f"Cannot unpack {archive}: {error}. Unpack it manually, and specify the directory.") from error


def _check_disk_space(required_bytes: int, destination: Path) -> None:
    """Raise ValueError if `required_bytes` exceeds the free space at `destination`, or MAX_UNPACKED_BYTES."""
    available_bytes = min(MAX_UNPACKED_BYTES, shutil.disk_usage(destination).free)
    if required_bytes > available_bytes:
        raise ValueError(
            f"it contains {required_bytes / 1e9:.1f} GB, but the free disk space and the size limit allow "
            f"{available_bytes / 1e9:.1f} GB"
        )


def _extract_zip(archive: Path, destination: Path) -> None:
    """Extract the zip file `archive` into `destination`, whichever platform encoded its member names."""
    try:
        # macOS writes UTF-8 names without setting the flag for them.
        zip_file = zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        # Windows and Python 3.14 write the format's default code page.
        zip_file = zipfile.ZipFile(archive)
    with zip_file:
        _check_disk_space(sum(member.file_size for member in zip_file.infolist()), destination)
        for member in zip_file.infolist():
            member.filename = member.filename.replace("\\", "/")  # PowerShell writes backslashes
            zip_file.extract(member, destination)


def _extract_tar(archive: Path, destination: Path) -> None:
    """Extract the tar file `archive` into `destination`. The `data` filter rejects special files and outside paths.

    A link becomes a copy of its target, because the store must also work where links cannot be created.
    """
    with tarfile.open(archive) as tar_file:
        members = [member for member in tar_file if not member.isdir()]
        links = [member for member in members if member.issym() or member.islnk()]
        files = [member for member in members if not (member.issym() or member.islnk())]
        _check_disk_space(sum(member.size for member in files), destination)
        tar_file.extractall(destination, files, filter="data")
        for link in links:
            _copy_link_target(tar_file, link, destination)


def _copy_link_target(tar_file: tarfile.TarFile, link: tarfile.TarInfo, destination: Path) -> None:
    """Write the content of the member of `tar_file` that `link` points to as a regular file in `destination`."""
    path = destination / tarfile.data_filter(link, str(destination)).name
    try:
        content = tar_file.extractfile(link)
    except KeyError:
        content = None
    if content is None:
        raise ValueError(f"{link.name!r} links to {link.linkname!r}, which is not a file in the archive")
    _check_disk_space(content.seek(0, os.SEEK_END), destination)
    content.seek(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with content, path.open("wb") as file:
        shutil.copyfileobj(content, file)


class Archive(NamedTuple):
    """A file of the Zenodo record."""

    name: str
    size: int  # in bytes
    md5: str
    url: str  # empty for an archive that the user downloaded manually


def list_zenodo_archives(download_directory: Path) -> list[Archive]:
    """Return the archives of the paper's data.

    They come from the manifest of an earlier download in `download_directory`, else from Zenodo's API. If the API is
    unreachable, they are the archives that the user has put in `download_directory`.
    """
    manifest = download_directory / ZENODO_MANIFEST
    if manifest.exists():
        return [Archive(*entry) for entry in json.loads(manifest.read_bytes())]
    try:
        return _request_zenodo_archives()
    except DownloadError as error:
        _validate_file_types(path.name.removesuffix(".part") for path in download_directory.glob("[!.]*"))
        local_paths = sorted(filter(is_archive, download_directory.glob("*")))
        if local_paths:
            return [Archive(path.name, path.stat().st_size, compute_md5(path), "") for path in local_paths]
        raise DownloadError(
            f"{str(error).splitlines()[0]}\nDownload every archive of {_get_record_url()} on another computer, "
            f"and put them in {download_directory}. Or specify an existing copy with --data."
        ) from error


def download_zenodo_archives(archives: list[Archive], download_directory: Path) -> None:
    """Download `archives` into `download_directory`, and write the manifest that later calls use instead of the API."""
    for archive in archives:
        download_file(archive.url, download_directory / archive.name, archive.size, archive.md5)
    # Manually downloaded archives get no manifest, because the user may still add more.
    if all(archive.url for archive in archives):
        with write_atomically(download_directory / ZENODO_MANIFEST) as file:
            file.write(json.dumps(archives).encode())


def _get_record_url() -> str:
    return f"{get_base_url('ZENODO')}/records/{ZENODO_RECORD}"


def _request_zenodo_archives() -> list[Archive]:
    """Return the archives that Zenodo's API lists for the record, sorted by name."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        url = f"{get_base_url('ZENODO')}/api/records/{ZENODO_RECORD}"
        response_body = download_file(url, Path(temporary_directory, "record")).read_bytes()
    try:
        files = [_parse_file_entry(entry) for entry in json.loads(response_body)["files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DownloadError(f"Zenodo's response is not a list of files ({error}).") from error
    _validate_file_types(file.name for file in files)
    archives = [file for file in files if file.name.lower().endswith(ARCHIVE_SUFFIXES)]
    if not archives:
        raise DownloadError(f"Zenodo record {ZENODO_RECORD} lists no zip, tar or 7z archive.")
    return sorted(archives)


def _parse_file_entry(entry: dict[str, Any]) -> Archive:
    """Parse `entry`, in either of the API's two schemas: `key`, `size` and `links`, or `filename` and `filesize`."""
    name = entry.get("key") or entry["filename"]
    size = entry.get("size") or entry.get("filesize") or 0
    url = entry["links"]["self"] if "key" in entry else f"{_get_record_url()}/files/{quote(name)}?download=1"
    return Archive(PureWindowsPath(name).name, int(size), entry["checksum"].removeprefix("md5:"), url)


def _validate_file_types(names: Iterable[str]) -> None:
    """Raise a UserError if any of the file `names` is neither a supported archive nor a document."""
    unsupported = [
        name
        for name in names
        if not name.lower().endswith(ARCHIVE_SUFFIXES) and Path(name).suffix.lower() not in DOCUMENT_SUFFIXES
    ]
    if unsupported:
        raise UserError(
            f"The paper's data include {', '.join(sorted(unsupported))}, which weedrepro cannot unpack. Download every "
            f"file of {_get_record_url()}, unpack them into one directory, and specify it with --data."
        )


def fetch_growingsoy(output_directory: Path, *, downloads: Path) -> None:
    """Job: write the GrowingSoy frames that contain a weed, and their COCO labels, to `output_directory`.

    The files come from a pinned commit, and are cached in the directory `downloads`.
    """
    split_count = len(GROWINGSOY_SPLITS)
    for index, split in enumerate(GROWINGSOY_SPLITS):
        label_path = _download_growingsoy_file(split, GROWINGSOY_LABEL_FILE, downloads)
        labels = _drop_images_without_weeds(json.loads(label_path.read_bytes()))
        split_directory = output_directory / split
        split_directory.mkdir()
        (split_directory / GROWINGSOY_LABEL_FILE).write_text(json.dumps(labels), encoding="utf-8")
        with set_progress_range(index / split_count, (index + 1) / split_count):
            for name in track_progress([PureWindowsPath(image["file_name"]).name for image in labels["images"]]):
                shutil.copyfile(_download_growingsoy_file(split, name, downloads), split_directory / name)
    digests = sorted(map(compute_sha256, output_directory.glob("*/*.jpg")))
    if hashlib.sha256("".join(digests).encode()).hexdigest() != GROWINGSOY_SHA256:
        raise DownloadError(f"The images in {downloads} have the wrong checksum. Delete that directory, and run again.")


def _download_growingsoy_file(split: str, name: str, download_directory: Path) -> Path:
    """Download the file `name` of `split` into `download_directory` unless it is there, and return its path."""
    url = f"{get_base_url('GITHUB_FILES')}/{GROWINGSOY_REPOSITORY}/{GROWINGSOY_COMMIT}/labeled/{split}/{quote(name)}"
    try:
        return download_file(url, download_directory / split / name)
    except DownloadError as error:
        tree_url = f"{get_base_url('GITHUB')}/{GROWINGSOY_REPOSITORY}/tree/{GROWINGSOY_COMMIT}"
        raise DownloadError(
            f"{str(error).splitlines()[0]}\nRun again to resume. Or copy the directories "
            f"{', '.join(GROWINGSOY_SPLITS)} from labeled/ of {tree_url} into {download_directory}"
        ) from error


def _drop_images_without_weeds(labels: dict[str, Any]) -> dict[str, Any]:
    """Return the COCO document `labels` with only the images that contain a weed, and all their annotations."""
    weed_ids = {category["id"] for category in labels["categories"] if category["name"].endswith("_weed")}
    image_ids = {entry["image_id"] for entry in labels["annotations"] if entry["category_id"] in weed_ids}
    images = [image for image in labels["images"] if image["id"] in image_ids]
    annotations = [entry for entry in labels["annotations"] if entry["image_id"] in image_ids]
    return labels | {"images": images, "annotations": annotations}

"""Download files over HTTP, with retries and checksums, and models from the Hugging Face Hub.

The HTTP clients are imported on first use, because commands that download nothing also import this module.
"""

import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from posixpath import commonpath
from typing import NamedTuple

from tqdm import tqdm

from weedrepro.errors import UserError
from weedrepro.utils.io import compute_md5

BASE_URLS = {
    "ZENODO": "https://zenodo.org",
    "GITHUB": "https://github.com",
    "GITHUB_FILES": "https://raw.githubusercontent.com",
}
# Zenodo has rejected the default User-Agent of requests.
HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"weedrepro/{version('weedrepro')}"}
CONNECT_TIMEOUT_SECONDS = 6
READ_TIMEOUT_SECONDS = 20
HUB_REQUEST_TIMEOUT_SECONDS = 10
BACKOFF_SECONDS = (1, 2, 4, 8, 16, 32, 60, 60)  # after each consecutive attempt that makes no progress
MAX_RETRY_AFTER_SECONDS = 600
RETRYABLE_STATUS_CODES = {408, 429, 500, 502, 503, 504}
MAX_CHECKSUM_ATTEMPTS = 2
CHUNK_BYTES = 2**16


class DownloadError(UserError):
    """A file or model could not be downloaded, or failed verification."""


def get_base_url(service: str) -> str:
    """Return the base URL of `service`, a key of `BASE_URLS`, or the mirror in `WEEDREPRO_<service>_URL`."""
    return os.environ.get(f"WEEDREPRO_{service}_URL", BASE_URLS[service]).rstrip("/")


def _get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if it does not exist."""
    return path.stat().st_size if path.exists() else 0


def _resume_download(url: str, partial_path: Path, progress_bar: tqdm) -> None:
    """Append the rest of `url` to `partial_path`. Start over if the server does not serve the requested range."""
    import requests

    offset = _get_file_size(partial_path)
    headers = HEADERS | ({"Range": f"bytes={offset}-"} if offset else {})
    timeout = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
    with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            # The partial file is either complete or too long, and the response does not say which.
            partial_path.unlink()
            return _resume_download(url, partial_path, progress_bar)
        response.raise_for_status()
        is_resumed = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
        progress_bar.update((offset if is_resumed else 0) - progress_bar.n)
        with partial_path.open("ab" if is_resumed else "wb") as file:
            for chunk in response.iter_content(CHUNK_BYTES):
                file.write(chunk)
                progress_bar.update(len(chunk))


def _download_with_retries(url: str, partial_path: Path, size: int, progress_bar: tqdm) -> None:
    """Download `url` until `partial_path` has `size` bytes, or until one response completes if `size` is 0.

    Transient errors are retried with backoff, which restarts whenever an attempt makes progress.
    """
    import requests

    failure_count = 0
    max_downloaded_size = _get_file_size(partial_path)
    is_first_attempt = True
    while not size or _get_file_size(partial_path) != size:
        retry_after = ""
        try:
            _resume_download(url, partial_path, progress_bar)
            if not size or _get_file_size(partial_path) >= size:
                return
            cause = "the connection closed early"
        except requests.HTTPError as error:
            cause = f"HTTP status {error.response.status_code}"
            if error.response.status_code not in RETRYABLE_STATUS_CODES:
                raise DownloadError(cause) from error
            retry_after = error.response.headers.get("Retry-After", "")
        except requests.RequestException as error:
            cause = type(error).__name__
            if is_first_attempt and _get_file_size(partial_path) == max_downloaded_size:
                raise DownloadError(cause) from error  # probably offline, so fail fast
        is_first_attempt = False

        if _get_file_size(partial_path) > max_downloaded_size:
            max_downloaded_size = _get_file_size(partial_path)
            failure_count = 0
        else:
            failure_count += 1
        if failure_count > len(BACKOFF_SECONDS):
            raise DownloadError(cause)
        if retry_after.isdigit():
            time.sleep(min(int(retry_after), MAX_RETRY_AFTER_SECONDS))
        else:
            time.sleep(BACKOFF_SECONDS[max(failure_count - 1, 0)])


def download_file(url: str, path: Path, size: int = 0, md5: str = "") -> Path:
    """Download `url` to `path`, unless it exists, and return `path`.

    `size` (in bytes) and `md5` are the expected values, if known. The data goes to a `.part` file, from which a later
    call resumes, and which is renamed to `path` only when it is complete and its checksum is verified.
    """
    if path.exists():
        if md5 and compute_md5(path) != md5:
            raise DownloadError(f"{path} is not the file at {url}: its checksum differs. Delete it, and run again.")
        return path

    partial_path = path.with_name(f"{path.name}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    missing_bytes = size - _get_file_size(partial_path) - shutil.disk_usage(path.parent).free
    if missing_bytes > 0:
        raise DownloadError(f"{path.name} needs {missing_bytes / 1e9:.1f} GB more than is free in {path.parent}.")

    remedy = f"Run again to resume, or download the file on another machine and save it as {path}"
    refresh_seconds = 1 if sys.stderr.isatty() else 30
    with tqdm(
        desc=path.name, total=size or None, delay=1, unit="B", unit_scale=True, mininterval=refresh_seconds
    ) as progress_bar:
        for _ in range(MAX_CHECKSUM_ATTEMPTS):
            try:
                _download_with_retries(url, partial_path, size, progress_bar)
            except (DownloadError, OSError) as error:
                raise DownloadError(f"Cannot download {url} ({error}).\n{remedy}") from error
            if not md5 or compute_md5(partial_path) == md5:
                return partial_path.replace(path)
            partial_path.unlink()
    raise DownloadError(f"{url} had the wrong checksum in {MAX_CHECKSUM_ATTEMPTS} downloads.\n{remedy}")


class ModelFiles(NamedTuple):
    """The files of a Hugging Face repository that make up a model."""

    required: Sequence[Sequence[str]]  # for each file, its alternative names in order of preference
    optional: Sequence[str] = ()

    def prepend_directory(self, directory: str) -> "ModelFiles":
        """Return the same files inside the repository's subdirectory `directory`."""

        def prefix_names(names: Sequence[str]) -> list[str]:
            return [str(PurePosixPath(directory, name)) for name in names]

        return ModelFiles([prefix_names(names) for names in self.required], prefix_names(self.optional))

    def select_names(self, available_names: Collection[str]) -> list[str]:
        """Return one of `available_names` for each file, so that weights are downloaded in only one format.

        Raise `FileNotFoundError` if no alternative of a required file is available.
        """
        selected_names = [name for name in self.optional if name in available_names]
        for alternatives in self.required:
            matches = [name for name in alternatives if name in available_names]
            if not matches:
                raise FileNotFoundError(f"the repository has no {' or '.join(alternatives)}")
            selected_names.append(matches[0])
        return selected_names


SINGLE_MODEL_FILES = ModelFiles(
    required=[["config.json"], ["model.safetensors", "pytorch_model.bin"]], optional=["preprocessor_config.json"]
)
OPEN_CLIP_MODEL_FILES = ModelFiles(
    required=[["open_clip_config.json"], ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"]]
)
DIFFUSERS_MODEL_FILES = ModelFiles(
    required=[
        ["model_index.json"],
        ["scheduler/scheduler_config.json"],
        ["text_encoder/config.json"],
        ["vae/config.json"],
        ["unet/config.json"],
        ["text_encoder/model.safetensors", "text_encoder/pytorch_model.bin"],
        ["vae/diffusion_pytorch_model.safetensors", "vae/diffusion_pytorch_model.bin"],
        ["unet/diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.bin"],
    ],
    optional=[
        "tokenizer/tokenizer_config.json",
        "tokenizer/special_tokens_map.json",
        "tokenizer/tokenizer.json",
        "tokenizer/vocab.json",
        "tokenizer/merges.txt",
    ],
)


def download_model(
    repository: str, files: ModelFiles, commit: str | None, announce_download: Callable[[str, int], None]
) -> Path:
    """Download `files` of `repository` at `commit` (default: the latest), and return their directory.

    The directory is in the Hugging Face cache, and is named after the commit. If it is already complete, no request
    is made. Otherwise `announce_download` is first called with the model's name and the download size in bytes.
    """
    with warnings.catch_warnings(action="ignore"):  # the import warns if a notebook has no progress bar widgets
        from huggingface_hub import model_info, snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        directory = Path(
            snapshot_download(repository, revision=commit, allow_patterns=list(files.optional), local_files_only=True)
        )
        cached_names = {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}
        files.select_names(cached_names)  # raises if a required file is not cached
    except FileNotFoundError:
        remote_files = model_info(repository, revision=commit, timeout=HUB_REQUEST_TIMEOUT_SECONDS).siblings or []
        names = files.select_names({file.rfilename for file in remote_files})
        with disable_progress_bars():
            planned_files = snapshot_download(repository, revision=commit, allow_patterns=names, dry_run=True)
        model_name = str(PurePosixPath(repository, commonpath(names)))
        announce_download(model_name, sum(file.file_size or 0 for file in planned_files))
        directory = Path(snapshot_download(repository, revision=commit, allow_patterns=names))
    return directory

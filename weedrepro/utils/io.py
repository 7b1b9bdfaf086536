"""Locate, read, write and hash files: package paths, atomic writes, CSV, YAML, weights and content digests.

pandas and torch are imported on first use, because commands that need neither also import this module.
"""

import csv
import hashlib
import json
import os
import pickle
import re
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, BinaryIO

import yaml

from weedrepro.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The notebooks and the paper's scores are inside the package in a wheel, and beside it in a checkout.
ROOT_DIRECTORY = PACKAGE_DIRECTORY if (PACKAGE_DIRECTORY / "notebooks").is_dir() else PACKAGE_DIRECTORY.parent
NOTEBOOKS_DIRECTORY = ROOT_DIRECTORY / "notebooks"
PUBLISHED_SCORES_PATH = ROOT_DIRECTORY / "data" / "published" / "scores.csv"

STRING_COLUMNS = ["photo", "group", "class", "site", "reference_photo", "arm", "baseline", "detected_as", "folder"]
# A spreadsheet evaluates a cell that starts with one of these characters, unless an apostrophe precedes it.
# The apostrophe itself is included so that the escaping is reversible.
FORMULA_PREFIX_PATTERN = r"[=+\-@\t\r']"

MAX_YAML_DEPTH = 50
MAX_YAML_VALUES = 100_000

ZIP_SIGNATURE = b"PK\x03\x04"
STATE_DICT_GLOBALS = (
    "collections.OrderedDict",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
)
TORCH_LOAD_ERRORS = (
    pickle.UnpicklingError,
    struct.error,
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    TypeError,
    LookupError,
)

MIN_CACHED_FILE_BYTES = 10**6
MIN_CACHED_FILE_AGE_SECONDS = 3  # file timestamps can be too coarse to show a second write within this time
_digest_cache: dict[str, list] = {}  # absolute path -> [size, mtime_ns, ctime_ns, inode, SHA-256]


def get_workspace_directory() -> Path:
    """Return the relative directory that contains `runs/` and `store/`.

    JupyterLab starts a kernel inside `notebooks/`, whereas the command runs in its parent.
    """
    return Path("..") if Path.cwd().name == "notebooks" else Path()


@contextmanager
def write_atomically(path: Path, *, temporary_path: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block succeeds, and is deleted if the block raises.

    The file is written at `temporary_path`. The default is a hidden sibling of `path` that is unique to this
    process. Parent directories are created.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = temporary_path or path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_in_strings(table: "pd.DataFrame", pattern: str, replacement: str) -> "pd.DataFrame":
    """Return a copy of `table` with the regular expression `pattern` replaced in every string column."""
    columns = table.select_dtypes(["object", "string"]).columns
    return table.assign(**{column: table[column].replace(pattern, replacement, regex=True) for column in columns})


def _escape_formula(cell: object) -> object:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would evaluate it."""
    if isinstance(cell, str) and re.match(FORMULA_PREFIX_PATTERN, cell):
        return f"'{cell}"
    return cell


def write_csv(table: "pd.DataFrame", path: Path) -> None:
    """Write `table` to `path` without its index, escaping strings that a spreadsheet would evaluate."""
    path.parent.mkdir(parents=True, exist_ok=True)
    escaped = _replace_in_strings(table, f"^({FORMULA_PREFIX_PATTERN})", r"'\1")
    escaped.to_csv(path, index=False, lineterminator="\n")


@contextmanager
def open_csv_writer(path: Path, header: Iterable[str]) -> Iterator[Callable[[Iterable[object]], None]]:
    """Write `header` to `path`, and yield a function that appends one row, escaped as in `write_csv`.

    Use it to stream a table that should not be held in memory.
    """
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")

        def write_row(row: Iterable[object]) -> None:
            writer.writerow(map(_escape_formula, row))

        write_row(header)
        yield write_row


def read_csv(path: Path, required_columns: tuple[str, ...] = ()) -> "pd.DataFrame":
    """Read the table that `write_csv` wrote to `path`. Raise `UserError` if it lacks any of `required_columns`.

    `STRING_COLUMNS` are not parsed, so a class named `NA` or `007` keeps its name.
    """
    import pandas as pd

    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(STRING_COLUMNS, str), keep_default_na=False, na_values=[""])
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    missing_columns = [column for column in required_columns if column not in table]
    if missing_columns:
        raise UserError(
            f"{path} lacks the columns {', '.join(missing_columns)}. It must be comma-separated, as a run writes it."
        )
    return _replace_in_strings(table, f"^'({FORMULA_PREFIX_PATTERN})", r"\1")


def concat_tables(tables: Mapping[Any, "pd.DataFrame"], *key_columns: str) -> "pd.DataFrame":
    """Concatenate the rows of `tables`, with their keys in leading columns named `key_columns`."""
    import pandas as pd

    return pd.concat(tables, names=key_columns).reset_index(list(key_columns)).reset_index(drop=True)


def _check_yaml_size(text: str | bytes) -> None:
    """Raise `yaml.YAMLError` if `text` exceeds `MAX_YAML_DEPTH`, or `MAX_YAML_VALUES` with its aliases expanded.

    The document is only parsed, not built: a few lines of aliases can expand to billions of values.
    """
    value_count = 0
    open_collections: list[tuple[str | None, int]] = []  # the anchor and the initial value count of each
    value_counts_by_anchor: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            value_counts_by_anchor[event.anchor] = MAX_YAML_VALUES  # an alias inside its own anchor is infinite
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, initial_count = open_collections.pop()
            value_counts_by_anchor[anchor] = value_count - initial_count
        value_count += value_counts_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_YAML_DEPTH or value_count > MAX_YAML_VALUES:
            raise yaml.YAMLError(
                f"it has over {MAX_YAML_DEPTH} levels, or {MAX_YAML_VALUES:,} values with its aliases expanded"
            )


def load_yaml(text: str | bytes) -> Any:
    """Parse the YAML document `text`, keeping every scalar as a string. Raise `yaml.YAMLError` if it is too large.

    YAML's implicit typing would turn `no` into False and `1.10` into 1.1.
    """
    _check_yaml_size(text)
    return yaml.load(text, yaml.BaseLoader)


class StateDictUnpickler(pickle.Unpickler):
    """An unpickler that resolves only `STATE_DICT_GLOBALS`. torch resolves its storage types before `find_class`."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in STATE_DICT_GLOBALS:
            raise pickle.UnpicklingError(f"Unsupported GLOBAL {module}.{name}")
        return super().find_class(module, name)


def _load_legacy_state_dict(file: BinaryIO) -> Any:
    """Load the state dict in `file`, which has the format from before PyTorch 1.6, with `StateDictUnpickler`.

    Published weights use that format, and `weights_only=True` rejects every file in it.
    """
    import torch

    pickle_module = SimpleNamespace(
        __name__=__name__,
        Unpickler=StateDictUnpickler,
        load=lambda stream, **arguments: StateDictUnpickler(stream, **arguments).load(),
    )
    return torch.load(file, map_location="cpu", pickle_module=pickle_module, weights_only=False)


def load_weights_only(path: Path) -> Any:
    """Load the PyTorch checkpoint at `path` without running code from it.

    Raise `UserError` if it is unreadable, or holds anything but tensors, plain data and torch's safe globals.
    """
    import torch

    try:
        with path.open("rb") as file:
            is_zip = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True) if is_zip else _load_legacy_state_dict(file)
    except TORCH_LOAD_ERRORS as error:
        # Both unpicklers name the GLOBAL opcode when they reject a function or a class.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} was not loaded: it holds Python objects other than weights, and unpickling them could run "
                "code. Use a file that holds weights only."
            ) from error
        raise UserError(f"{path} is damaged, or is not a PyTorch checkpoint. Copy or download it again.") from error


def compute_md5(path: Path) -> str:
    """Return the hexadecimal MD5 checksum of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`, cached for a large file until it is modified."""
    stat = path.stat()
    cache_key = str(path.absolute())
    signature = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
    cache_entry = _digest_cache.get(cache_key, [])
    if cache_entry[:-1] == signature:
        return cache_entry[-1]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    age_seconds = time.time() - max(stat.st_mtime, stat.st_ctime)
    if stat.st_size >= MIN_CACHED_FILE_BYTES and age_seconds > MIN_CACHED_FILE_AGE_SECONDS:
        _digest_cache[cache_key] = [*signature, digest]
    return digest


@contextmanager
def persist_digest_cache(path: Path, *, writable: bool) -> Iterator[None]:
    """Load the cache of `compute_sha256` from the JSON file `path`, and save it after the block if `writable`."""
    stored_cache = {}
    with suppress(OSError, ValueError):
        stored_cache = json.loads(path.read_bytes())
    _digest_cache.update(stored_cache | _digest_cache)
    yield
    if writable and _digest_cache != stored_cache:
        with write_atomically(path) as file:
            file.write(json.dumps(_digest_cache).encode())

"""The implementations of the subcommands, and the output directory that `export` and `predict` write to."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weedrepro.errors import UserError

SYSTEM_FILE_NAMES = {"lost+found", ".DS_Store"}  # a directory that contains only these counts as empty


def _check_directory_empty(directory: Path, ignored_names: set[str], content_name: str) -> None:
    """Raise `UserError` if `directory` is a file, or has an entry that is not in `ignored_names`."""
    if not directory.exists():
        return
    if directory.is_file() or any(path.name not in ignored_names for path in directory.iterdir()):
        raise UserError(f"{directory} is not empty. Choose a new or empty directory for the {content_name}.")


@contextmanager
def stage_output_directory(output_directory: Path, content_name: str) -> Iterator[Path]:
    """Yield a staging directory whose entries move into the empty `output_directory` if the block succeeds.

    The staging directory is inside `output_directory`, which may be a mount point. Its name,
    `unfinished-<content_name>`, identifies what a killed process leaves behind.
    """
    staging_directory = output_directory / f"unfinished-{content_name}"
    _check_directory_empty(output_directory, {*SYSTEM_FILE_NAMES, staging_directory.name}, content_name)
    shutil.rmtree(staging_directory, ignore_errors=True)
    try:
        staging_directory.mkdir(parents=True)
        yield staging_directory
        for path in staging_directory.iterdir():
            path.rename(output_directory / path.name)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise UserError(
            f"The disk of {output_directory} is full, so nothing was written. Free space, or choose another directory."
        ) from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)

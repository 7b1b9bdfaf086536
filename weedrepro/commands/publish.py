"""`weedrepro publish`: copy a finished run's outputs into the checkout, so that they can be read without running."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import nbformat

from weedrepro.errors import UserError
from weedrepro.stages import STAGES
from weedrepro.stages.results import Results
from weedrepro.workflow.notebooks import clean_notebook
from weedrepro.workflow.record import read_record, write_record

# The figures that show no image of the data set.
SCORE_CHART_STEMS = ("gains", "fig07_*", "site_sizes", "label_sources", "gain_steps", "when_it_pays", "fidelity")
# The directories of a path that is absolute or starts with `..`, also as the value in `name=value`.
DIRECTORY_PREFIX_PATTERN = re.compile(r"(?:^|(?<==))(?:[A-Za-z]:|\.\.)?[/\\].*[/\\]")


def strip_directories(value: Any) -> Any:
    """Return the JSON `value` with each path reduced to its last component, because a path can contain a user name."""
    if isinstance(value, dict):
        return {key: strip_directories(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strip_directories(item) for item in value]
    return DIRECTORY_PREFIX_PATTERN.sub("", value) if isinstance(value, str) else value


def _read_executed_notebooks(run_directory: Path, checkout_directory: Path) -> dict[Path, nbformat.NotebookNode]:
    """Return the executed notebooks of `run_directory`, by the paths that they replace in `checkout_directory`.

    Raise `UserError` if the checkout's notebook has different cells.
    """
    notebooks = {}
    for executed_path in run_directory.glob("notebooks/*.ipynb"):
        checkout_path = checkout_directory / "notebooks" / executed_path.name
        executed = clean_notebook(nbformat.read(executed_path, as_version=4))
        current = nbformat.read(checkout_path, as_version=4)
        if [cell.source for cell in current.cells] != [cell.source for cell in executed.cells]:
            raise UserError(
                f"{checkout_path.name} differs from the one that this run executed, and would be lost. Run it first."
            )
        notebooks[checkout_path] = executed
    return notebooks


def _replace_published_files(directory: Path, source_paths: Iterable[Path]) -> None:
    """Delete the figures and the stages' tables in `directory`, and copy `source_paths` into it."""
    directory.mkdir(parents=True, exist_ok=True)
    table_patterns = [pattern for stage in STAGES.values() for pattern in stage.files]
    for pattern in ["*.png", *table_patterns]:
        for outdated_path in directory.glob(pattern):
            outdated_path.unlink()
    for source_path in source_paths:
        shutil.copyfile(source_path, directory / source_path.name)


def publish_run(run_directory: Path, checkout_directory: Path, name: str | None = None) -> None:
    """Copy the outputs of `run_directory` into `checkout_directory`, under `name` (default: the data set's).

    For real data, only tables and score charts are copied, because the images may not be redistributable.
    """
    settings = Results.of(run_directory).settings
    if not (checkout_directory / "run_all.py").exists():
        raise UserError(f"{checkout_directory} is not a weedrepro checkout. Run this in the directory of run_all.py.")
    if not (run_directory / "report.html").exists():
        raise UserError(f"The run in {run_directory} has not finished: it has no report.html.")
    is_simulated = settings.data == ("simulated",)
    subdirectory_name = Path(name or settings.data_name).name
    notebooks = _read_executed_notebooks(run_directory, checkout_directory) if is_simulated else {}

    figure_stems = ("*",) if is_simulated else SCORE_CHART_STEMS
    figure_paths = [path for stem in figure_stems for path in run_directory.glob(f"figures/{stem}.png")]
    _replace_published_files(checkout_directory / "figures" / subdirectory_name, figure_paths)
    tables_directory = checkout_directory / "data" / "results" / subdirectory_name
    _replace_published_files(tables_directory, list(run_directory.glob("*.csv")))
    write_record(tables_directory, strip_directories(read_record(run_directory)))
    for path, notebook in notebooks.items():
        nbformat.write(notebook, path)

"""`weedrepro run`: check the machine and the models, execute the notebooks in order, and write the report."""

import json
import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from weedrepro.commands.preflight import count_workers, is_up_to_date, run_rehearsal
from weedrepro.errors import UserError
from weedrepro.settings import load_settings
from weedrepro.stages import STAGES
from weedrepro.stages.models import fetch_models
from weedrepro.stages.report import write_report
from weedrepro.stages.results import Results
from weedrepro.stages.run import resolve_run
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import NOTEBOOKS_DIRECTORY, PACKAGE_DIRECTORY, PUBLISHED_SCORES_PATH, compute_sha256
from weedrepro.workflow.cleanup import LEASE_VARIABLE
from weedrepro.workflow.fingerprint import compute_fingerprint
from weedrepro.workflow.notebooks import NOTEBOOK_STATE_VARIABLE, NotebookError, execute_notebook
from weedrepro.workflow.record import lock_run_directory, read_record, versions, write_record
from weedrepro.workflow.variants import NotebookState, Request, list_changed_settings

FINISHED_STAMP_NAME = ".finished"  # contains the state hash of a finished run
NOTEBOOK_PATTERN = "[0-9][0-9]_*.ipynb"


def add_arms(request: Request, arms: str) -> Request:
    """Return `request` with the comma-separated `arms`, and the arms that its run directory has already."""
    overrides = [*request.overrides, f"arms={arms}"]
    run = resolve_run(replace(request, overrides=overrides), keep_arms=True)
    arm_names = list(load_settings(request.profile, request.data, overrides).arms)
    recorded_settings = read_record(run.folder).get("settings")
    if recorded_settings and not list_changed_settings(run.settings.model_dump(mode="json"), recorded_settings):
        arm_names = [*recorded_settings["arms"], *arm_names]
    table_arms = [arm for arm in run.settings.table if arm in arm_names]
    ordered_arms = dict.fromkeys([*table_arms, *arm_names])
    return replace(request, overrides=[*request.overrides, f"arms={','.join(ordered_arms)}"])


def _select_notebooks(run: Run, edited_directory: Path | None, last_number: int | None) -> list[Path]:
    """Return the notebooks that `run` needs, up to `last_number`. A copy in `edited_directory` takes precedence."""
    paths_by_name = {path.name: path for path in NOTEBOOKS_DIRECTORY.glob(NOTEBOOK_PATTERN)}
    if edited_directory:
        edited_paths = {path.name: path for path in edited_directory.glob(NOTEBOOK_PATTERN)}
        if not edited_paths:
            raise UserError(
                f"{edited_directory} contains no notebook named like 04_insertion.ipynb. "
                "Create copies with `weedrepro init`."
            )
        paths_by_name |= edited_paths
    skipped_stems = {stage.notebook for name, stage in STAGES.items() if name not in run.needed_stages}
    return [
        path
        for name, path in sorted(paths_by_name.items())
        if (last_number is None or int(name[:2]) <= last_number) and path.stem not in skipped_stems
    ]


def _list_package_sources() -> list[Path]:
    """Return the package's modules, and every file of `report/`, whose Jinja templates may have any suffix."""
    report_paths = [
        path
        for path in (PACKAGE_DIRECTORY / "report").rglob("[!.]*")
        if path.is_file() and path.parent.name != "__pycache__"
    ]
    return sorted({*PACKAGE_DIRECTORY.rglob("*.py"), *report_paths})


def _compute_state_hash(run: Run, notebooks: list[Path]) -> str:
    """Return a hash of all inputs of `notebooks` other than the jobs, and of all files in the directory of `run`."""
    output_paths = sorted(path for path in run.folder.rglob("[!.]*") if path.is_file())
    paths = [*notebooks, PUBLISHED_SCORES_PATH, *_list_package_sources(), *output_paths]
    if parent_name := run.read_record()["parent"]:
        paths.append(run.folder.with_name(parent_name) / "scores.csv")
    digests = [compute_sha256(path) for path in paths if path.exists()]
    output_names = [path.relative_to(run.folder).as_posix() for path in output_paths]
    return compute_fingerprint([digests, output_names, versions(), json.dumps(run.settings.model_dump())])


def _is_finished(run: Run, notebooks: list[Path]) -> bool:
    """Return whether `run` finished, and executing `notebooks` again would change nothing."""
    stamp_path = run.folder / FINISHED_STAMP_NAME
    if not stamp_path.exists():
        return False
    return stamp_path.read_text(encoding="utf-8") == _compute_state_hash(run, notebooks) and is_up_to_date(run)


def _can_write_report(run: Run, notebooks: list[Path]) -> bool:
    """Return whether `notebooks` include the statistics stage, and `run` has its results."""
    return run.has_stage("statistics") and any(notebook.stem == STAGES["statistics"].notebook for notebook in notebooks)


def _shorten_path(path: Path) -> Path:
    """Return `path` relative to the working directory, if it is inside it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _format_elapsed_time(start_time: float) -> str:
    """Return the minutes since `start_time`, a value of `time.monotonic`."""
    return f"{(time.monotonic() - start_time) / 60:.1f} min"


def _execute_notebook(notebook: Path, request: Request, staging_directory: Path, start_time: float) -> None:
    """Execute `notebook` with `request` as its parameters, and write the executed copy to `staging_directory`."""
    print(f"\n== {notebook.stem} ({_format_elapsed_time(start_time)} in)", flush=True)
    parameters = asdict(request)
    del parameters["steps"]
    execute_notebook(notebook, staging_directory / notebook.name, parameters)


def _save_executed_notebooks(run: Run, notebooks: list[Path], staging_directory: Path) -> None:
    """Copy the executed copies of `notebooks` from `staging_directory` into the directory of `run`."""
    run.create_run_directory()
    (run.folder / "notebooks").mkdir(exist_ok=True)
    for notebook in notebooks:
        if (staging_directory / notebook.name).exists():
            shutil.copyfile(staging_directory / notebook.name, run.folder / "notebooks" / notebook.name)


def _execute_notebooks(
    run: Run, request: Request, notebooks: list[Path], staging_directory: Path, allow_rehearsal: bool
) -> Run:
    """Execute `notebooks` for `request`, write the report, and return the run that the last notebook used.

    A notebook that replaces a step switches from `run` to a variant. The executed copies therefore stay in
    `staging_directory` until their run directory is known.
    """
    notebook_state = NotebookState(staging_directory / "trail.json", "99")  # as seen from after the last notebook
    os.environ |= {NOTEBOOK_STATE_VARIABLE: str(notebook_state.path), LEASE_VARIABLE: run.lease.id}
    start_time = time.monotonic()
    executed: list[Path] = []
    outdated: list[Path] = []  # executed before a switch, so their text and figures name the previous run
    with ExitStack() as locks:
        locks.enter_context(lock_run_directory(run.folder))
        run.journal_jobs()
        run.create_run_directory()
        write_record(run.folder, read_record(run.folder))
        try:
            for notebook in notebooks:
                previous_run = run
                try:
                    _execute_notebook(notebook, request, staging_directory, start_time)
                finally:
                    run = replace(resolve_run(notebook_state.inherit_changes(request)), lease=previous_run.lease)
                    if run.folder != previous_run.folder:
                        locks.enter_context(lock_run_directory(run.folder))
                    if run.folder != previous_run.folder or run.steps != previous_run.steps:
                        outdated += executed
                        executed = []
                    executed.append(notebook)
                if allow_rehearsal and run.settings.rehearse and notebook.stem == STAGES["dataset"].notebook:
                    print("\n== Rehearsal", flush=True)
                    print(run_rehearsal(run), flush=True)
            for notebook in outdated:
                executed.append(notebook)
                _execute_notebook(notebook, Request(out=str(run.folder)), staging_directory, start_time)
        except NotebookError as error:
            copy_path = _shorten_path(run.folder / "notebooks" / executed[-1].name)
            error.add_note(f"Its executed copy is {copy_path}. Finished jobs are kept.")
            raise
        finally:
            _save_executed_notebooks(run, executed, staging_directory)
        if _can_write_report(run, notebooks):
            write_report(Results.of(run.folder))
    return run


def run_notebooks(request: Request, edited_directory: Path | None, last_number: int | None) -> None:
    """Execute the notebooks for `request`, up to `last_number`, unless the run is finished and unchanged.

    A notebook in `edited_directory` replaces the bundled one of the same name.
    """
    run = resolve_run(request)
    start_time = time.monotonic()
    notebooks = _select_notebooks(run, edited_directory, last_number)
    run.lease_existing_results()
    if not edited_directory and _is_finished(run, notebooks):
        print(Results.of(run.folder).summary())
        print(f"\nNothing has changed: {_shorten_path(run.folder / 'report.html')}")
        return
    needs_models = last_number is None or last_number > 1
    if needs_models:
        count_workers(run.settings, 1)  # raises if torch cannot use this machine's GPU
        fetch_models(run)

    with tempfile.TemporaryDirectory() as directory_name:
        run = _execute_notebooks(run, request, notebooks, Path(directory_name), allow_rehearsal=needs_models)
    has_report = _can_write_report(run, notebooks)
    if has_report and not edited_directory and not run.steps:
        (run.folder / FINISHED_STAMP_NAME).write_text(_compute_state_hash(run, notebooks), encoding="utf-8")
    output_path = run.folder / "report.html" if has_report else run.folder
    print(f"\nDone in {_format_elapsed_time(start_time)}: {_shorten_path(output_path)}")

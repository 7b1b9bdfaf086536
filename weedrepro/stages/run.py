"""Open the run that a notebook, a script or the command requests."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from weedrepro.dataset.reading import normalize_class_name
from weedrepro.errors import UserError, suggest_closest_name
from weedrepro.settings import apply_overrides, load_settings, validate_settings
from weedrepro.stages import STAGES, resolve_function
from weedrepro.stages.arms import find_arm, locate_arm_builders
from weedrepro.stages.run_state import Run, RunHandle
from weedrepro.utils.io import get_workspace_directory, read_csv
from weedrepro.workflow.migrations import drop_unknown_arms
from weedrepro.workflow.record import RECORD_FILE_NAME, create_empty_record, read_record
from weedrepro.workflow.store import list_results
from weedrepro.workflow.variants import NotebookState, Request, is_occupied, list_changed_settings


def open_run(
    profile: str | None = None,
    data: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    store: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    at: str | None = None,
) -> RunHandle:
    """Open a run. In a notebook, the run also has the changes that were made in the earlier notebooks.

    Args:
        profile: The name of a built-in profile, or the path of a YAML file. The default depends on `data`.
        data: One or more data set names or paths. The default is the profile's.
        out: The run directory. The default is `runs/<profile>-<data>`, or that of a variant.
        store: The directory of the artifact store.
        overrides: Settings as `key=value` strings, in the syntax of `--set`.
        at: The stage of the calling notebook.
    """
    sources = [data] if isinstance(data, str | Path) else data or ()
    request = Request(
        profile=profile,
        data=[str(source) for source in sources] or None,
        out=str(out) if out else None,
        store=str(store) if store else None,
        overrides=[overrides] if isinstance(overrides, str) else list(overrides),
    )
    notebook = STAGES[at].notebook if at else "00"
    state = NotebookState.for_current_kernel(get_workspace_directory() / "runs", notebook)
    try:
        run = resolve_run(state.inherit_changes(request) if state else request)
        if at not in (None, "dataset"):  # that stage checks `crops` against the labels, which may have changed
            _validate_crops(run)
    except UserError as error:
        changed_notebooks = state.list_changed_notebooks() if state else []
        earlier_numbers = ", ".join(name[:2] for name in changed_notebooks if name < notebook)
        if earlier_numbers:
            raise UserError(f"{error}\nThis notebook also has the changes of notebook {earlier_numbers}.") from None
        raise
    handle = _attach_notebook_state(run, state, request) if state else RunHandle(run)
    handle.run.lease_existing_results()
    return handle


def resolve_run(request: Request, *, keep_arms: bool = False) -> Run:
    """Validate `request` and return its run. Nothing is written.

    A request with `out` but neither a profile nor data refers to the run in that directory. With `keep_arms`, an
    override of `arms` adds to the arms of an existing run, instead of selecting a smaller variant.
    """
    output_directory = Path(request.out).resolve() if request.out else None
    record = read_record(output_directory) if output_directory else create_empty_record()
    drop_unknown_arms(record, locate_arm_builders)
    store = request.store
    if output_directory and "settings" in record and not (request.profile or request.data):
        base_settings = validate_settings(record["settings"], f"the run {output_directory}")
        settings = apply_overrides(base_settings, request.overrides)
        recorded_changes = record["changes"]
        data_paths = [output_directory / path for path in record["data"]]
        store = store or str(output_directory / record.get("store", "store"))
    else:
        base_settings = load_settings(request.profile, request.data)
        settings = load_settings(request.profile, request.data, request.overrides)
        recorded_changes = []
        data_paths = [Path(name) for name in settings.data if name != "simulated" and Path(name).exists()]

    new_changes = list_changed_settings(settings.model_dump(mode="json"), base_settings.model_dump(mode="json"))
    overridden_keys = {override.partition("=")[0].strip() for override in request.overrides}
    if keep_arms:
        overridden_keys.discard("arms")
    base_directory = (get_workspace_directory() / "runs" / f"{settings.profile}-{settings.data_name}").resolve()
    run = Run(
        settings,
        output_directory or base_directory,
        Path(store or get_workspace_directory() / "store").resolve(),
        base_directory=None if output_directory else base_directory,
        changes=[*recorded_changes, *new_changes],
        steps=record["steps"] if output_directory else request.steps,
        overridden_keys=overridden_keys,
        data_paths=[path.resolve() for path in data_paths],
        locate_arms=locate_arm_builders,
    )
    run.check_output_path(run.folder, "--out")
    run.check_output_path(run.store, "--store")
    if output_directory and not (output_directory / RECORD_FILE_NAME).exists() and is_occupied(output_directory):
        raise UserError(f"{output_directory} is neither empty nor a run directory. Choose another --out.")
    _validate_names(run, record.get("settings", {}).get("keep", ()))
    return run.with_resolved_directory()


def run_all_stages(run: Run | RunHandle) -> None:
    """Run every stage that `run` needs, as the unedited notebooks do, but plot nothing."""
    handle = run if isinstance(run, RunHandle) else RunHandle(run)
    for stage in handle.run.needed_stages:
        resolve_function(STAGES[stage].call)(handle)


def _validate_names(run: Run, recorded_keep: Sequence[str]) -> None:
    """Raise `UserError` if `run` names an unknown arm or job. The jobs in `recorded_keep` are not checked again."""
    for arm in run.settings.arms:
        find_arm(arm)
    for name in run.settings.keep:
        if name not in recorded_keep and not list_results(run.store, name):
            stored_jobs = sorted({result.name.rpartition("-")[0] for result in list_results(run.store)})
            suggestion = suggest_closest_name(name, stored_jobs)
            raise UserError(f"keep: the store has no result of a job '{name}'. {suggestion}")


def _validate_crops(run: Run) -> None:
    """Raise `UserError` if `crops` names a class that `run` has not recorded.

    This setting creates no variant, so a later stage would save it unchecked.
    """
    path = run.numbers / "classes.csv"
    if not (run.settings.crops and run.has_stage("dataset") and path.exists()):
        return
    class_names = list(read_csv(path, ("class",))["class"].unique())
    for name in run.settings.crops:
        if normalize_class_name(name) not in map(normalize_class_name, class_names):
            raise UserError(f"crops: the data have no class '{name}'. {suggest_closest_name(name, class_names)}")


def _attach_notebook_state(run: Run, state: NotebookState, request: Request) -> RunHandle:
    """Save the validated `request` to `state`. Return a handle of `run`, or of its variant with this notebook's steps.

    A step that this notebook replaced stays so until its stage is called with another function or with the default.
    """
    saved_steps = state.get_steps()
    # This notebook need not call another notebook's stage again, so a step of such a stage could never be undone.
    kept_steps = {key: step for key, step in saved_steps.items() if STAGES[step["stage"]].notebook == state.notebook}
    request = replace(request, steps=kept_steps)
    if kept_steps:
        variant = resolve_run(state.inherit_changes(request))
        # A variant with other arms or replications would pass them on to the original when its step is undone.
        if variant.settings == run.settings:
            run = variant
    state.save_request(request)
    handle = RunHandle(run, state)
    print(handle.describe_run())
    for key, step in saved_steps.items():
        if run.base_directory and run.steps.get(key) != step:
            consequence = "Later notebooks still use it." if key in kept_steps else "Later notebooks no longer use it."
            print(f"Your function {step['name']} applies here once its cell is run again. {consequence}")
    return handle

"""The `weedrepro` command. Each subcommand imports its dependencies when it is called, so that --help is instant."""

import errno
import io
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from weedrepro.errors import UserError, check_outside_data

MAX_LISTED_ERRORS = 8

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

RunArgument = Annotated[Path, Argument(metavar="RUN", help="A run directory.")]
StoreOption = Annotated[
    Path | None, Option("--store", metavar="DIR", help="The cache of job results, shared by runs.  [default: store]")
]
OverridesOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. Repeatable.")
]


@app.command("run")
def run_pipeline(
    profile: Annotated[str | None, Option(metavar="NAME|FILE.yaml", help="demo, cpu, gpu or paper.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="NAME|DIR|ARCHIVE", help="The data set. Repeat it to merge several.")
    ] = None,
    output_directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Replace the run in this directory.  [default: one in runs/]")
    ] = None,
    overrides: OverridesOption = None,
    arms: Annotated[
        str | None, Option(metavar="A,B", help="Train these arms, and keep those that the run has already.")
    ] = None,
    replications: Annotated[
        int | None, Option(metavar="N", help="The number of replications. A higher one extends an existing run.")
    ] = None,
    store: StoreOption = None,
    notebook_directory: Annotated[
        Path | None, Option("--notebooks", metavar="DIR", help="Execute the edited notebooks in this directory.")
    ] = None,
    last_notebook: Annotated[int | None, Option("--to", metavar="NN", help="Stop after this notebook.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print what would run, why, and the resources that it needs.")
    ] = False,
) -> None:
    """Execute the notebooks in order, and write the report."""
    from weedrepro.commands.preflight import describe_requirements, describe_work
    from weedrepro.commands.run import add_arms, run_notebooks
    from weedrepro.settings import select_default_profile
    from weedrepro.stages.run import resolve_run
    from weedrepro.workflow.notebooks import NotebookError
    from weedrepro.workflow.variants import Request

    assignments = list(overrides or [])
    if replications is not None:
        assignments.append(f"replications={replications}")
    request = Request(
        profile or select_default_profile(data),
        data,
        str(output_directory) if output_directory else None,
        str(store) if store else None,
        assignments,
    )
    if arms is not None:
        request = add_arms(request, arms)
    if dry_run:
        run = resolve_run(request)
        print(*describe_work(run), "", *describe_requirements(run), sep="\n")
        return
    try:
        run_notebooks(request, notebook_directory, last_notebook)
    except KeyboardInterrupt:
        print("\nStopped. Finished jobs are kept: run the same command to resume.", file=sys.stderr, flush=True)
        os._exit(130)  # the kernel and its workers exit with this process
    except NotebookError as error:
        print(error, *error.__notes__, sep="\n", file=sys.stderr)
        raise typer.Exit(2 if error.is_user_error else 1) from None


@app.command("check")
def check_labels(
    sources: Annotated[list[Path], Argument(metavar="DATA...", help="Directories or archives of labeled images.")],
    boxes_path: Annotated[
        Path | None, Option("--boxes", metavar="FILE.csv", help="Write every box as it was parsed.")
    ] = None,
    report_path: Annotated[
        Path | None, Option("--report", metavar="FILE.html", help="Write a report of the labels and likely errors.")
    ] = None,
    issues_path: Annotated[
        Path | None, Option("--suspects", metavar="FILE.csv", help="Write every box, ranked by label error score.")
    ] = None,
    profile: Annotated[str, Option(metavar="NAME|FILE.yaml", help="Supplies the class and group settings.")] = "cpu",
    overrides: OverridesOption = None,
) -> None:
    """Audit labeled data sets. The exit status is 0 if they can be read, and 2 if not."""
    from weedrepro.commands.check import check_data
    from weedrepro.settings import load_settings

    check_data(sources, load_settings(profile, overrides=overrides or []), boxes_path, report_path, issues_path)


@app.command("export")
def write_export(
    run_directory: RunArgument,
    output_directory: Annotated[Path, Argument(metavar="OUT", help="A new or empty directory.")],
    label_format: Annotated[Literal["yolo", "coco"], Option("--format", help="The label format.")] = "yolo",
    arm: Annotated[
        str | None, Option(metavar="NAME", help="Export this arm's detector.  [default: the recommended arm]")
    ] = None,
    is_final: Annotated[bool, Option("--final", help="Retrain the detector on all images.")] = False,
    copies: Annotated[
        int | None,
        Option(
            min=0, max=100, metavar="N", help="Augmented copies of each training image.  [default: the arm's images]"
        ),
    ] = None,
    long_side_px: Annotated[
        int | None,
        Option(
            "--long-side", min=64, metavar="PX", help="Downscale larger images to this.  [default: the source size]"
        ),
    ] = None,
    store: StoreOption = None,
) -> None:
    """Write a run's augmented data set, its detector, and a model card."""
    from weedrepro.commands.export import export_run
    from weedrepro.stages.results import Results
    from weedrepro.stages.run import open_run

    Results.of(run_directory)  # raises if the directory contains no run
    run = open_run(out=run_directory, store=store).run
    export_run(run, output_directory, label_format, arm, is_final, copies, long_side_px)
    print(output_directory / "README.md")


@app.command("predict")
def count_plants(
    export_directory: Annotated[Path, Argument(metavar="EXPORT", help="A directory that `export` wrote.")],
    source: Annotated[Path, Argument(metavar="IMAGES", help="A directory, an archive or one image.")],
    output_directory: Annotated[Path, Option("--out", metavar="DIR", help="A new or empty directory for the results.")],
    confidence: Annotated[
        float | None, Option(min=0, max=1, help="The confidence threshold.  [default: the export's]")
    ] = None,
    pictures: Annotated[bool, Option(help="Write each image with its boxes.")] = True,
    labels: Annotated[bool, Option("--labels", help="Write the boxes as YOLO labels, for manual correction.")] = False,
) -> None:
    """Count each species in new images. Unreadable images are skipped, and make the exit status 2."""
    from weedrepro.commands.predict import predict_photos
    from weedrepro.dataset.reading import join_truncated

    summary = predict_photos(
        export_directory, source, output_directory, confidence=confidence, pictures=pictures, labels=labels
    )
    print(f"{sum(summary.totals.values())} plants in {summary.image_count} images:")
    for class_name, count in summary.totals.items():
        print(f"  {class_name}: {count}")
    print(output_directory / "counts.csv")
    if summary.unread:
        error_lines = join_truncated(summary.unread, MAX_LISTED_ERRORS, "\n  ")
        raise UserError(f"Not counted, and listed in {output_directory / 'unread.csv'}:\n  {error_lines}")


@app.command("store")
def manage_store(
    store: Annotated[Path, Argument(metavar="[STORE]", help="The store's directory.")] = Path("store"),
    kept_runs: Annotated[
        list[Path] | None,
        Option("--keep-only", metavar="RUN", help="Delete the results that these runs do not use. Repeatable."),
    ] = None,
) -> None:
    """Show the store's disk usage, or free space in it."""
    from weedrepro.workflow.cleanup import collect_garbage, format_store_usage

    if not (store / "drafts").is_dir():
        raise UserError(f"{store} is not a store: it has no drafts directory.")
    if kept_runs:
        for line in collect_garbage(store, kept_runs):
            print(line)
    print(format_store_usage(store))


@app.command("report")
def rebuild_report(
    run_directory: RunArgument,
    output_directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="The output directory.  [default: RUN]")
    ] = None,
) -> None:
    """Rebuild the figures, tables and report from a run's CSV files."""
    from weedrepro.stages.report import rebuild_report
    from weedrepro.stages.results import Results
    from weedrepro.workflow.record import RECORD_FILE_NAME, lock_run_directory

    results = Results.of(run_directory, output_directory)
    check_outside_data(results.out, [run_directory / path for path in results.record["data"]], "--out")
    if (results.out / RECORD_FILE_NAME).exists() and not results.out.samefile(run_directory):
        raise UserError(
            f"{output_directory} holds another run, whose figures would be mixed with these. Choose another --out."
        )
    with lock_run_directory(results.out):
        rebuild_report(results)
    print(results.summary())
    print(results.out / "report.html")


def _describe_run(run_directory: Path) -> Iterator[str]:
    """Yield the lines that give the changes and the mean scores of the run in `run_directory`."""
    from weedrepro.analysis.comparisons import METRICS, totals
    from weedrepro.stages.results import Results

    results = Results.of(run_directory)
    parent_name = results.record["parent"]
    yield f"{results.origin}; a variant of {parent_name}" if parent_name else results.origin
    if not results.has("scores"):
        yield "no scores yet"
        return
    scores_by_arm = totals(results.scores, METRICS[0])
    means = ", ".join(f"{results.labels[str(arm)]} {mean:.1f}" for arm, mean in scores_by_arm.mean().items())
    yield f"mAP@50:95 over {len(scores_by_arm)} replication(s): {means}"
    mismatch = results.parent_data_mismatch
    if mismatch and mismatch.is_confirmed:
        yield f"not comparable with {parent_name}: {mismatch.detail}"


def describe_runs(parent_directory: Path) -> Iterator[str]:
    """Yield a paragraph for each run in `parent_directory`: its description, or the error that loading it raises."""
    from weedrepro.workflow.record import RECORD_FILE_NAME

    run_directories = sorted(path.parent for path in parent_directory.glob(f"*/{RECORD_FILE_NAME}"))
    if not run_directories:
        raise UserError(f"{parent_directory} contains no run. Pass the parent directory of the run directories.")
    for run_directory in run_directories:
        try:
            lines = list(_describe_run(run_directory))
        except UserError as error:
            lines = [str(error)]
        yield "\n  ".join([run_directory.name, *lines])


@app.command("runs")
def print_runs(
    parent_directory: Annotated[
        Path | None, Argument(metavar="[DIR]", help="The directory that contains the runs.  [default: runs]")
    ] = None,
) -> None:
    """List the runs, with their changes and scores."""
    from weedrepro.utils.io import get_workspace_directory

    print(*describe_runs(parent_directory or get_workspace_directory() / "runs"), sep="\n")


@app.command("compare")
def compare_runs(run_a: Path, run_b: Path) -> None:
    """Print each arm's mAP@50:95 in RUN_B minus that in RUN_A, paired by split, with its confidence interval."""
    from weedrepro.stages.results import Results

    differences = Results.of(run_b).against(Results.of(run_a))
    table = differences.rename(columns={"n": "replications", "ci_low": "low", "ci_high": "high"})
    print(table.round(3).to_string(index=False, na_rep="-"))


@app.command("init")
def copy_notebooks(output_directory: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Copy the notebooks into DIR, for editing."""
    from weedrepro.utils.io import NOTEBOOKS_DIRECTORY

    notebooks = sorted(NOTEBOOKS_DIRECTORY.glob("*.ipynb"))
    for notebook in notebooks:
        if (output_directory / notebook.name).exists():
            raise UserError(
                f"{output_directory} already contains {notebook.name}, which would be overwritten. "
                "Choose another directory."
            )
    output_directory.mkdir(parents=True, exist_ok=True)
    for notebook in notebooks:
        shutil.copyfile(notebook, output_directory / notebook.name)
    print(f"Edit them, then: weedrepro run --notebooks {output_directory}")


@app.command("publish")
def publish_results(
    run_directory: RunArgument,
    name: Annotated[str | None, Option(help="The subdirectory's name.  [default: the data set's]")] = None,
) -> None:
    """Update this checkout's notebooks/, figures/ and data/results/ from a finished run."""
    from weedrepro.commands.publish import publish_run

    publish_run(run_directory, Path.cwd(), name)


@app.command("starter")
def train_starter_weights(
    output_directory: Annotated[Path, Argument(metavar="OUT")], store: StoreOption = None
) -> None:
    """Retrain the bundled starter weights, into the directory OUT."""
    from weedrepro.settings import load_settings
    from weedrepro.starter.recipe import build_starter_weights

    encoder_options = {name: encoder.options for name, encoder in load_settings().encoders.items()}
    build_starter_weights(output_directory, (store or Path("store")).resolve(), encoder_options)


def main() -> None:
    """Run the command in `sys.argv`. Print a user error or an OS error without a traceback, and exit with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console's encoding may lack a class name's characters
    try:
        app()
    except (UserError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            message = f"The disk is full ({error}). Free some space and run again: finished jobs are kept."
        print(message, file=sys.stderr)
        sys.exit(2)

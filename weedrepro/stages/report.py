"""Assemble a run's report: the abstract, the results in detail, and then each notebook."""

from weedrepro.analysis.comparisons import METRICS
from weedrepro.report import FIGURE_CAPTIONS, TABLE_CAPTIONS
from weedrepro.report.html import Captioned, Section, render_notebook, render_paragraph, render_values, write_page
from weedrepro.report.text import compose_abstract, describe_methods, list_score_notes
from weedrepro.stages import STAGES, resolve_function
from weedrepro.stages.advice import how_to_decide
from weedrepro.stages.failures import Failures
from weedrepro.stages.findings import against_parent, beside_parent, label_error, recommendation
from weedrepro.stages.results import Results
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import write_csv

TITLE = "Do generated weeds improve a weed detector?"
OPENING_FIGURES = ("before_after", "beside_parent", "gains")  # shown at the top, so not repeated in a saved section


def _find_saved_figure(results: Results, name: str) -> Captioned | None:
    """Return the PNG file of the figure `name` from the output or run directory of `results`, if there is one."""
    for directory in (results.out, results.folder):
        path = directory / "figures" / f"{name}.png"
        if path.exists():
            return Captioned(path, FIGURE_CAPTIONS[name])
    return None


def _build_notebook_tables(results: Results, notebook: str) -> list[object]:
    """Return the tables of `results` that `notebook` displays."""
    if notebook == STAGES["failures"].notebook and results.has("confusion"):
        return [
            Captioned(results.weed_means(), TABLE_CAPTIONS["weed_means"]),
            Captioned(Failures(results).by_class(), TABLE_CAPTIONS["precision_recall"]),
            Captioned(Failures(results).by_folder(), TABLE_CAPTIONS["directory_scores"]),
        ]
    if notebook == STAGES["statistics"].notebook:
        return [
            results.table(METRICS[1]),
            Captioned(results.near_duplicates(), TABLE_CAPTIONS["near_duplicates"]),
            Captioned(results.beside_published(), TABLE_CAPTIONS["beside_published"]),
            Captioned(results.claims(), TABLE_CAPTIONS["claims"]),
        ]
    if notebook == STAGES["beyond"].notebook:
        return [Captioned(label_error(results), TABLE_CAPTIONS["label_error"])]
    return []


def _render_saved_outputs(results: Results, notebook: str) -> Section | None:
    """Render the figures and tables of `notebook` from `results`, or return None if there are none.

    This replaces the executed notebook where the run directory lacks it, as after a run in JupyterLab.
    """
    stages = [stage for stage in STAGES.values() if stage.notebook == notebook]
    names = [name for stage in stages for name in (*stage.pictures, *stage.charts)]
    figures = [_find_saved_figure(results, name) for name in names if name not in OPENING_FIGURES]
    body = render_values([*figures, *_build_notebook_tables(results, notebook)])
    number, _, topic = notebook.partition("_")
    return Section(f"{number} {topic.replace('_', ' ').capitalize()}", body) if body else None


def _render_notebooks(results: Results) -> list[Section]:
    """Render a section for each notebook that has an executed copy or saved outputs in `results`."""
    executed_paths = {path.stem: path for path in results.folder.glob("notebooks/[0-9]*.ipynb")}
    notebooks = sorted({*executed_paths, *(stage.notebook for stage in STAGES.values())})
    sections = [
        render_notebook(executed_paths[name]) if name in executed_paths else _render_saved_outputs(results, name)
        for name in notebooks
    ]
    return [section for section in sections if section]


def _render_details(results: Results) -> Section:
    """Render the arms, scores, advice and methods of `results`."""
    arms = [results.describe_arm(arm) for arm in results.scores.arm.unique()]
    verdicts = results.verdicts()
    verdict_table = Captioned(verdicts, TABLE_CAPTIONS["verdicts"]) if len(verdicts) else None
    parts = [
        "<h3>The arms</h3>",
        *(render_paragraph(f"Trains on {arm.training_data}.", f"{arm.label}.") for arm in arms if arm.training_data),
        "<h3>The scores</h3>",
        render_values([results.table(METRICS[0]), verdict_table]),
        *map(render_paragraph, list_score_notes(results)),
        "<h3>What to do next</h3>",
        render_paragraph(recommendation(results)),
        *map(render_paragraph, how_to_decide(results).splitlines()),
        "<h3>Methods, to paste into a paper</h3>",
        render_paragraph(describe_methods(results)),
    ]
    return Section("The results in detail", "\n".join(parts))


def _render_parent_comparison(results: Results) -> Section | None:
    """Render the comparison of `results` with its parent, or return None if it is not a variant."""
    description = against_parent(results)
    if not description:
        return None
    body = "".join(map(render_paragraph, description.splitlines())) + render_values([beside_parent(results)])
    title = "Comparison with the parent run" if results.parent_data_mismatch else "The effect of your change"
    return Section(title, body)


def write_report(results: Results) -> None:
    """Write `report.html` to the output directory of `results`."""
    abstract = "".join(render_paragraph(body, headline) for headline, body in compose_abstract(results))
    figures = render_values([_find_saved_figure(results, "before_after"), results.gains()])
    sections = [_render_details(results), *_render_notebooks(results)]
    if parent_comparison := _render_parent_comparison(results):
        sections.insert(0, parent_comparison)
    subtitle = f"A run of weedrepro: {results.origin}"
    write_page(results.out / "report.html", TITLE, subtitle, sections, (abstract, figures))


def rebuild_report(results: Results) -> None:
    """Save every figure and table of `results` that needs no store, and then write the report."""
    write_csv(results.comparisons, results.out / "comparisons.csv")
    for stage in STAGES.values():
        for function_name in stage.charts.values():
            resolve_function(function_name)(results)
    results.table(METRICS[1])
    results.beside_published()
    results.claims()
    write_report(results)


def _save_missing_figures(run: Run, results: Results) -> None:
    """Save each figure of the finished stages of `run` that its directory lacks.

    A variant lacks the figures of the notebooks before its change. It cannot copy them, because each names its run.
    """
    finished_stages = [stage for name, stage in STAGES.items() if run.has_stage(name)]
    figure_directory = run.folder / "figures"
    for stage in finished_stages:
        for name, function_name in stage.charts.items():
            if not (figure_directory / f"{name}.png").exists():
                resolve_function(function_name)(results)
        for name, function_name in stage.pictures.items():
            if not (figure_directory / f"{name}.png").exists():
                results.save(name, resolve_function(f"galleries:{function_name}")(run))


def finish_report(run: Run) -> str:
    """Save the missing figures of `run`, write its report, and return a sentence that says where the report is."""
    results = Results.of(run.folder)
    _save_missing_figures(run, results)
    write_report(results)
    return f"The full report is report.html, in the directory of the run {run.folder.name}."

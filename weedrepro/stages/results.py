"""`Results`: the notebooks' access to a run's figures, tables and text. It needs no store, images or torch.

`report.run_data.RunData` reads the run directory. The methods here delegate to `report` and `plots`.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import pandas as pd

from weedrepro.analysis.comparisons import BASELINE, METRICS, totals
from weedrepro.detector.options import Hyperparameters
from weedrepro.errors import UserError
from weedrepro.plots import charts, diagrams
from weedrepro.plots.charts import plot_site_sizes
from weedrepro.plots.style import DPI, ArmLabels, Plot, apply_font_fallback
from weedrepro.report import FIGURE_CAPTIONS, run_data, tables, text
from weedrepro.report.run_data import ArmDescription, DataMismatch, RunData
from weedrepro.report.tables import ScoreTable
from weedrepro.settings import load_settings, validate_settings
from weedrepro.stages.arms import get_arm_label, resolve_arms
from weedrepro.stages.scale import hyperparameters, photo_px
from weedrepro.stages.staleness import find_data_mismatch, open_stored_run
from weedrepro.utils.io import write_csv
from weedrepro.workflow.migrations import drop_unknown_arms
from weedrepro.workflow.record import RECORD_FILE_NAME, read_record


class Results(RunData):
    """The results of one run. Open it with `Results.of`.

    A method that returns a figure also saves it, and returns None if the run lacks the data for it.
    """

    @classmethod
    def of(cls, folder: Path, out: Path | None = None) -> "Results":
        """Open the run in the directory `folder`. Figures and tables are saved in `out` (default: `folder`)."""
        record = read_record(folder)
        if "settings" not in record:
            raise UserError(f"{folder} holds no run: a run directory has a {RECORD_FILE_NAME} with the run's settings.")
        drop_unknown_arms(record, resolve_arms)
        return cls(folder, validate_settings(record["settings"], str(folder / RECORD_FILE_NAME)), out or folder, record)

    # What `RunData` needs from the stages

    @cached_property
    def labels(self) -> ArmLabels:
        return _assign_arm_labels(self)

    @property
    def detector_hyperparameters(self) -> Hyperparameters:
        return hyperparameters(self.settings, self.folder)

    @property
    def max_image_px(self) -> int:
        return photo_px(self.settings, self.folder)

    def describe_arm(self, arm: str) -> ArmDescription:
        label = get_arm_label(arm, self.settings)
        definitions = resolve_arms([arm])
        if arm not in definitions:  # defined in a notebook cell
            return ArmDescription(label)
        definition, _ = definitions[arm]
        return ArmDescription(label, definition.trains_on, definition.inserts, "generation" in definition.needs)

    # Statistics

    @property
    def comparisons(self) -> pd.DataFrame:
        """Every paired comparison of the arms, as in `comparisons.csv`."""
        return run_data.compute_comparisons(self)

    @property
    def ranked_means(self) -> pd.Series:
        """Each arm's mean mAP@50:95 in descending order, without rare classes unless all are rare."""
        return run_data.rank_arms_by_score(self)

    @property
    def recommended(self) -> str:
        """The arm to use on this data set."""
        return run_data.recommend_arm(self)

    @property
    def is_papers_experiment(self) -> bool:
        """Whether the run has the paper's data set and method."""
        return run_data.matches_paper_experiment(self)

    # Comparisons with another run

    @cached_property
    def parent(self) -> "Results | None":
        """The run that this one is a variant of, if it still exists and has scores."""
        parent_name = self.record["parent"]
        parent_directory = self.folder.resolve().parent / parent_name
        return Results.of(parent_directory) if parent_name and (parent_directory / "scores.csv").exists() else None

    @cached_property
    def parent_data_mismatch(self) -> DataMismatch | None:
        """How this run's labels or images differ from its parent's."""
        return self.find_data_mismatch(self.parent) if self.parent else None

    def find_data_mismatch(self, first: "Results") -> DataMismatch | None:
        """Return how this run's labels or images differ from those of `first`, or None if they are the same."""
        return find_data_mismatch(open_stored_run(first), open_stored_run(self))

    def against(self, first: "Results") -> pd.DataFrame:
        """Return each arm's score minus its score in `first`. If the data differ, each is `not comparable`."""
        return run_data.compare_paired_runs(first, self, self.find_data_mismatch(first))

    # Figures

    def save(self, name: str, plot: Plot | None) -> Plot | None:
        """Save `plot` as `figures/<name>.png`, `.pdf` and `.csv`, and return it with its caption. None is skipped."""
        return _save_figure(self, name, plot) if plot else None

    def _save_chart(self, name: str, plot_tables: Callable[..., Plot], *table_names: str) -> Plot | None:
        """Call `plot_tables` with the tables `table_names`, if the run has them all, and save the result as `name`."""
        return self.save(name, plot_tables(*map(self.read, table_names)) if all(map(self.has, table_names)) else None)

    def experiment(self) -> Plot | None:
        """Plot the design of the experiment (Figure 4)."""
        return self._save_chart(
            "fig04_experiment", partial(diagrams.plot_experiment, arms=self.settings.arms), "splits"
        )

    def class_counts(self) -> Plot | None:
        """Plot the real and generated training instances per class (Figure 5)."""
        return self._save_chart("fig05_class_counts", charts.plot_class_counts, "classes", "sites")

    def site_sizes(self) -> Plot | None:
        """Plot the sizes of the first replication's planned sites and real weeds."""
        return self._save_chart(
            "site_sizes", lambda sizes: plot_site_sizes(sizes[sizes.replication == 1]), "site_sizes"
        )

    def embedding(self) -> Plot | None:
        """Plot the t-SNE of each image encoder's embeddings (Figure 6)."""
        labels = {arm: self.settings.encoders[name].label for arm, name in self.settings.synthetic_arms.items()}
        return self._save_chart("fig06_tsne", partial(charts.plot_embedding, labels=labels), "embedding")

    def fid_against_is(self) -> Plot | None:
        """Plot each class's FID against its Inception Score (Figure 7)."""
        return self._save_chart("fig07_fid_is", partial(charts.plot_image_quality, labels=self.labels), "quality")

    def label_sources(self) -> Plot | None:
        """Plot the sources of the generated weeds' labels."""
        return self._save_chart("label_sources", partial(charts.plot_label_sources, labels=self.labels), "instances")

    def gains(self) -> Plot | None:
        """Plot each arm's gain over real images only, with its confidence interval."""
        return self.save("gains", _plot_planned_gains(self))

    # Tables

    def table(self, metric: str) -> ScoreTable:
        """Return the score table of `metric` (`ap50_95` or `ap50`), and save it as CSV, Markdown and LaTeX."""
        return tables.save_score_table(self, metric)

    def verdicts(self) -> pd.DataFrame:
        """Return each arm's gain over real images only, with its interval, p-value and verdict."""
        return tables.build_verdict_table(self)

    def weed_means(self) -> pd.DataFrame:
        """Return each arm's mAP@50:95 over all classes and, if there is a crop, over the weeds alone."""
        return tables.build_weed_mean_table(self)

    def near_duplicates(self) -> pd.DataFrame | None:
        """Return the scores with and without leaked test images, or None if the split keeps groups together."""
        return tables.build_near_duplicate_table(self)

    def beside_published(self) -> pd.DataFrame | None:
        """Save and return this run's scores and the paper's, or None unless this is the paper's experiment."""
        return tables.save_published_comparison(self, _load_paper_labels())

    def claims(self) -> pd.DataFrame:
        """Save and return the paper's claims, each with what this run shows."""
        return tables.save_claim_table(self)

    # Text

    def summary(self) -> str:
        """Return each arm's mean score and verdict, followed by any caveats."""
        return text.summarize_scores(self)

    def site_warnings(self) -> list[str]:
        """Return a warning for each class whose planned sites differ in size from its real instances."""
        return text.list_site_warnings(self)

    def probe_doubts(self) -> list[str]:
        """Return the reasons, if any, to distrust the species probe."""
        return text.list_quality_warnings(self)

    def failed_detectors(self, arms: Collection[str] | None = None) -> list[str]:
        """Return a warning for each of `arms` (default: all) with a detector that failed to converge."""
        return text.describe_failed_detectors(self, arms)

    @property
    def earlier_recipe(self) -> str:
        """A sentence if Fresh paste was trained with settings that no longer exist, else an empty string."""
        return text.describe_retired_settings(self)


def published_table(metric: str) -> ScoreTable:
    """Return the paper's own table of `metric`, which is `ap50_95` or `ap50`."""
    return tables.build_published_table(metric, _load_paper_labels())


def _load_paper_labels() -> dict[str, str]:
    """Return the display name of each arm of the `paper` profile."""
    settings = load_settings("paper")
    return {arm: get_arm_label(arm, settings) for arm in settings.arms}


def _assign_arm_labels(data: RunData) -> ArmLabels:
    """Return the display name and color of each arm in `data`. Arms of one kind take its colors in turn."""
    scored_arms = data.scores.arm if data.has("scores") else []
    arms = dict.fromkeys([BASELINE, *data.settings.table, *data.settings.arms, *scored_arms])
    definitions = {arm: definition for arm, (definition, _) in resolve_arms(arms).items()}
    palettes = {definition.name: iter(definition.colours) for definition in definitions.values()}
    colors = {arm: next(palettes[definition.name], "") for arm, definition in definitions.items()}
    return ArmLabels({arm: get_arm_label(arm, data.settings) for arm in arms}, colors)


def _plot_planned_gains(data: RunData) -> Plot | None:
    comparisons = run_data.select_planned_comparisons(data)
    if comparisons.empty:
        return None
    return charts.plot_gains(totals(data.scores, METRICS[0]), comparisons, data.labels, data.settings.gain_that_matters)


def _save_figure(data: RunData, name: str, plot: Plot) -> Plot:
    """Print the origin of the run `data` on `plot`, save it under `name`, and return it with its caption.

    If `plot.run_directory` is another run's, the plot is saved there, with that run's origin.
    """
    if plot.run_directory and plot.run_directory.resolve() != data.folder.resolve():
        data = Results.of(plot.run_directory)
    plot.figure.supxlabel(f"weedrepro: {data.origin}", x=0.99, ha="right", fontsize=7.5, color="#666666", wrap=True)
    apply_font_fallback(plot.figure)
    path = data.out / "figures" / name
    write_csv(plot.table, path.with_suffix(".csv"))
    plot.figure.savefig(path.with_suffix(".png"), dpi=DPI)
    plot.figure.set_layout_engine("none")  # reuse the PNG's layout, which is most of the cost of saving
    plot.figure.savefig(path.with_suffix(".pdf"), dpi=150, metadata={"CreationDate": None})
    return replace(plot, caption=FIGURE_CAPTIONS.get(name, ""))

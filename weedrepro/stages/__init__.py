"""The table of stages, which the run record, the dry run, the smoke test, the time estimate and the report read."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from weedrepro.workflow.record import StageOutputs

# Files that show scores, and so become stale with any stage.
SCORE_FILE_PATTERNS = ("report.html", "tables/table[12]_*", "tables/claims.*", "tables/beside_published.csv")


class Stage(NamedTuple):
    """One step of the pipeline.

    Functions are named by `module:name` strings relative to this package, because their modules import this one.
    """

    notebook: str
    call: str  # the function that runs the whole stage, as the unedited notebook does
    after: str | None = None  # the stage that it directly depends on
    settings: tuple[str, ...] = ()  # the settings that it reads, in addition to those of its upstream stages
    files: tuple[str, ...] = ()  # the tables that `call` writes into the run directory
    charts: Mapping[str, str] = {}  # by figure name, the functions that plot those tables
    pictures: Mapping[str, str] = {}  # by figure name, the functions in `galleries`, which read the store
    long_jobs: Mapping[str, str] = {}  # by `Key.kind`, the labels of the jobs that dominate the run time
    needs_generator: bool = True

    @property
    def entry_point(self) -> tuple[str, str]:
        """The absolute module name and the function name of `call`."""
        module, _, name = self.call.partition(":")
        return f"{__package__}.{module}", name

    @property
    def outputs(self) -> StageOutputs:
        """The glob patterns of the files that become stale with this stage."""
        figures = [f"figures/{name}.*" for name in (*self.charts, *self.pictures)]
        return StageOutputs(f"notebooks/{self.notebook}.ipynb", figures, [*self.files, *SCORE_FILE_PATTERNS])


STAGES = {
    "dataset": Stage(
        "01_dataset",
        "dataset:read_and_prepare",
        settings=("seed", "replications", "classes", "photos", "split"),
        files=("splits.csv", "classes.csv", "plant_sizes.csv"),
        charts={"fig04_experiment": "results:Results.experiment"},
        needs_generator=False,
    ),
    "adapters": Stage(
        "02_adapter_training",
        "adapters:train_adapters",
        "dataset",
        ("synthetic_arms", "leave_out", "base", "encoders", "adapter"),
        pictures={
            "fig01_architecture": "architecture",
            "adapter_loss": "adapter_loss",
            "adapter_samples": "adapter_samples",
        },
        long_jobs={"base": "tuning the base", "adapter": "adapters"},
    ),
    "embedding": Stage(
        "02_adapter_training",
        "embedding:embed_all",
        "adapters",
        ("quality",),
        ("embedding.csv",),
        {"fig06_tsne": "results:Results.embedding"},
    ),
    "generation": Stage(
        "03_generation",
        "generation:generate_all",
        "adapters",
        ("sites", "sampler", "fast"),
        ("sites.csv", "site_sizes.csv", "sampler_trial.csv"),
        {"fig05_class_counts": "results:Results.class_counts", "site_sizes": "results:Results.site_sizes"},
        {"sampler_trial": "sampler_trial", "fig08_samples": "samples_per_encoder", "seeds": "seeds"},
        {"patches": "painting"},
    ),
    "quality": Stage(
        "03_generation",
        "quality:measure_all",
        "generation",
        ("quality",),
        ("quality.csv",),
        {"fig07_fid_is": "results:Results.fid_against_is"},
    ),
    "insertion": Stage(
        "04_insertion",
        "insertion:insert_all",
        "generation",
        ("blend_over",),
        pictures={
            "fig02_pipeline": "pipeline",
            "fig03_strategies": "strategies",
            "inserted": "inserted",
            "before_after": "before_after",
        },
    ),
    "autolabel": Stage(
        "05_autolabel",
        "autolabel:label_all",
        "insertion",
        ("labels", "detector"),
        ("instances.csv",),
        {"label_sources": "results:Results.label_sources"},
        {"label_examples": "label_examples"},
    ),
    "detection": Stage(
        "06_detection",
        "detection:train_all",
        "autolabel",
        ("arms", "fresh_paste"),
        ("scores.csv", "validation_scores.csv", "costs.csv", "near_duplicates.csv"),
        pictures={
            "fig09_pasted_generated": "pasted_and_generated",
            "detector_loss": "detector_loss",
            "fig10_detections": "detections",
        },
        long_jobs={"detector": "detectors"},
        needs_generator=False,
    ),
    "failures": Stage(
        "06_detection",
        "failures:examine_all",
        "detection",
        files=("confusion.csv", "folder_scores.csv"),
        charts={"confusion": "failures:confusion_figure"},
        needs_generator=False,
    ),
    "statistics": Stage(
        "07_statistics",
        "statistics:compare_all",
        "detection",
        files=("comparisons.csv", "bootstrap.csv", "as_published.csv"),
        charts={"gains": "results:Results.gains"},
        needs_generator=False,
    ),
    "beyond": Stage(
        "08_beyond_the_paper",
        "beyond:study_all",
        "statistics",
        ("data_shares",),
        ("label_error.csv", "data_shares.csv"),
        {
            "gain_steps": "findings:gain_steps",
            "when_it_pays": "findings:when_it_pays",
            "beside_parent": "findings:beside_parent",
        },
        {"composed": "composed"},
        needs_generator=False,
    ),
}


def resolve_function(name: str) -> Callable[..., Any]:
    """Import and return the function `name`, a `module:name` string relative to this package."""
    return resolve_name(f"{__package__}.{name}")


def get_stage_lineage(stage: str) -> list[str]:
    """Return the stages upstream of `stage`, earliest first, followed by `stage` itself."""
    previous_stage = STAGES[stage].after
    return [*get_stage_lineage(previous_stage), stage] if previous_stage else [stage]

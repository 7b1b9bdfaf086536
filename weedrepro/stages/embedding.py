"""Notebook 02, second half: show how well each image encoder separates the species (paper §3.2)."""

import pandas as pd

from weedrepro.analysis.image_quality import embed_plants
from weedrepro.dataset.annotations import get_class_name, sample_by_class
from weedrepro.stages.dataset import weeds_of
from weedrepro.stages.models import resolve_encoder_arguments
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import write_csv
from weedrepro.workflow.record import Key, concat_result_tables


def embed_all(run: Run) -> pd.DataFrame:
    """Return a t-SNE embedding of training crops of the first replication, for each synthetic arm's encoder."""
    settings = run.settings
    samples_by_class = sample_by_class(weeds_of(run, 1), get_class_name, settings.quality.per_class, settings.seed)
    instances = [instance for class_samples in samples_by_class.values() for instance in class_samples]
    jobs = {
        Key("embedding", 1, arm): run.create_job(
            embed_plants, instances=instances, **resolve_encoder_arguments(run, encoder_name)
        )
        for arm, encoder_name in settings.synthetic_arms.items()
    }
    run.compute(jobs.values(), "Computing t-SNE embeddings")
    run.record_stage("embedding", jobs)
    table = concat_result_tables(jobs, "embedding", "embedding.csv", "arm")
    write_csv(table, run.folder / "embedding.csv")
    return table

"""Score two experimental arms, `filtered` and `mixed`, next to the arms of a finished run.

python benchmarks/other_arms.py RUN [--folds 5]

Each detector's mAP@50:95 is written to `other_arms.csv` in RUN.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from weedrepro.analysis.probe import crop_like_sites, fit_probe, pool_image_embeds
from weedrepro.detector.options import TrainingSet
from weedrepro.generator.encoders import load_encoder
from weedrepro.stages.arms import build_training_set
from weedrepro.stages.dataset import groups_of, photos_of, weeds_of
from weedrepro.stages.detection import create_detector_job, create_scoring_jobs
from weedrepro.stages.generation import first_arm
from weedrepro.stages.insertion import add_inserted_weeds, create_overlay, load_blended_regions
from weedrepro.stages.models import resolve_encoder_arguments
from weedrepro.stages.results import Results
from weedrepro.stages.run import open_run
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import read_csv, write_csv


def build_filtered_training_set(run: Run, replication: int) -> TrainingSet:
    """Return the first synthetic arm's training set without the generated weeds that a probe misclassifies.

    The probe that classifies a weed is fitted on the real weeds outside the group of its reference.
    """
    arm = first_arm(run)
    labels = Results.of(run.folder).read("instances")
    labels = labels[(labels.replication == replication) & (labels.arm == arm) & (labels.label_source != "dropped")]
    labeled_site_names = set(labels.site)
    blended_sites = [
        (site, shard) for site, shard in load_blended_regions(run, replication, arm) if site.name in labeled_site_names
    ]

    probe_model = resolve_encoder_arguments(run, run.settings.quality.probe)
    image_encoder = load_encoder(probe_model["encoder"], probe_model["encoder_files"].location)
    real_weeds = weeds_of(run, replication)
    real_features = pool_image_embeds(image_encoder.encode(crop_like_sites(real_weeds)))
    generated_features = pool_image_embeds(
        image_encoder.encode([create_overlay(site, shard).file.read() for site, shard in blended_sites])
    )

    groups_by_image = groups_of(run)
    real_classes = np.array([weed.class_name for weed in real_weeds])
    real_groups = np.array([groups_by_image[weed.photo] for weed in real_weeds])
    probes_by_group = {}
    accepted_sites = []
    for (site, shard), features in zip(blended_sites, generated_features, strict=True):
        group = groups_by_image[site.reference.photo]
        if group not in probes_by_group:
            is_train = real_groups != group
            probes_by_group[group] = fit_probe(real_features[is_train], real_classes[is_train])
        if probes_by_group[group].predict([features])[0] == site.reference.class_name:
            accepted_sites.append((site, shard))

    accepted_labels = labels[labels.site.isin([site.name for site, _ in accepted_sites])]
    return TrainingSet(add_inserted_weeds(photos_of(run, replication, "train"), accepted_sites, accepted_labels))


def build_mixed_training_set(run: Run, replication: int) -> TrainingSet:
    """Return the first synthetic arm's images, combined with the online copy-paste of the `fresh_paste` arm."""
    synthetic_set = build_training_set(run, first_arm(run), replication)
    copy_paste_set = build_training_set(run, "fresh_paste", replication)
    return TrainingSet(synthetic_set.photos, copy_paste_set.each_step, copy_paste_set.last_steps)


TRAINING_SET_BUILDERS = {"filtered": build_filtered_training_set, "mixed": build_mixed_training_set}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run_directory", type=Path, metavar="RUN")
    parser.add_argument("--folds", type=int, default=5, help="number of replications to score")
    arguments = parser.parse_args()
    run = open_run(out=arguments.run_directory)

    score_jobs = {}
    for replication in range(1, arguments.folds + 1):
        for arm, builder in TRAINING_SET_BUILDERS.items():
            training_job = create_detector_job(run, replication, builder(run, replication))
            test_images = photos_of(run, replication, "test")
            _, score_jobs[replication, arm] = create_scoring_jobs(run, training_job, test_images)
    run.compute(score_jobs.values(), "Training")

    rows = [(*key, read_csv(job.location / "scores.csv").ap50_95.iloc[-1]) for key, job in score_jobs.items()]
    experimental_scores = pd.DataFrame(rows, columns=["replication", "arm", "ap50_95"])
    write_csv(experimental_scores, run.folder / "other_arms.csv")
    run_scores = Results.of(run.folder).scores
    run_scores = run_scores[(run_scores["class"] == "all") & (run_scores.replication <= arguments.folds)]
    all_scores = pd.concat([run_scores, experimental_scores])
    print(all_scores.pivot_table("ap50_95", "arm", "replication", margins=True).round(1))


if __name__ == "__main__":
    main()

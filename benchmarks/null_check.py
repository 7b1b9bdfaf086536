"""Count false verdicts by comparing the `real` arm with itself under different seeds, on the simulated data set.

python benchmarks/null_check.py DIRECTORY    about 20 minutes on 2 cores; it resumes from DIRECTORY

There is no true gain, so every verdict of better or worse is a false positive.
"""

import argparse
from collections import Counter
from itertools import combinations, pairwise
from pathlib import Path

import pandas as pd

from weedrepro.analysis.comparisons import build_design, compute_gains, estimate_gains, verdict
from weedrepro.stages.arms import build_training_set
from weedrepro.stages.dataset import photos_of, read_and_prepare
from weedrepro.stages.detection import create_detector_job, create_scoring_jobs
from weedrepro.stages.run import open_run
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import read_csv, write_csv
from weedrepro.utils.seeds import derive_seed

SEEDS = range(21)
OVERRIDES = ["arms=real", "split.folds=true", "split.test=0.2", "replications=5"]


def score_seeds(run: Run) -> pd.Series:
    """Train the `real` arm of `run` with each of `SEEDS`, and return the test mAP@50:95 by replication and seed."""
    score_jobs = {}
    for replication in run.replications:
        default_job = create_detector_job(run, replication, build_training_set(run, "real", replication))
        for seed in SEEDS:
            job_arguments = default_job.arguments | {"seed": derive_seed("null", seed, replication)}
            training_job = run.create_job(default_job.function, **job_arguments)
            score_jobs[replication, seed] = create_scoring_jobs(run, training_job, photos_of(run, replication, "test"))[
                1
            ]
    run.compute(score_jobs.values(), "Training")
    scores = {key: read_csv(job.location / "scores.csv").ap50_95.iloc[-1] for key, job in score_jobs.items()}
    return pd.Series(scores, name="ap50_95").rename_axis(["replication", "seed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    run = open_run("demo", None, directory / "run", directory / "store", OVERRIDES)
    design = build_design(read_and_prepare(run))
    scores = score_seeds(run)
    write_csv(scores.reset_index(), directory / "null_check.csv")

    def compare_seeds(baseline_seed: int, seed: int) -> str:
        """Return the verdict on `seed` against `baseline_seed`, tested as if they were a run's only two arms."""
        gains = compute_gains(scores.unstack(), baseline_seed)
        interval = estimate_gains(gains[[seed]], design).iloc[0]
        return verdict(interval.low, interval.high, run.settings.gain_that_matters)

    print("Consecutive seeds:", Counter(compare_seeds(*pair) for pair in pairwise(SEEDS)))
    print("All pairs of seeds:", Counter(compare_seeds(*pair) for pair in combinations(SEEDS, 2)))


if __name__ == "__main__":
    main()

"""What precedes a run: the dry run, the estimate of its resources, and the rehearsal (a smoke test on a subset)."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import ceil
from pathlib import Path
from statistics import mean
from textwrap import indent
from typing import NamedTuple, Self

from weedrepro.analysis.comparisons import BASELINE
from weedrepro.dataset.annotations import AnnotatedImage, list_class_names
from weedrepro.dataset.sources import PAPER_DATASET_NAME, PUBLISHED_DATASETS
from weedrepro.dataset.writing import write_dataset
from weedrepro.detector.options import MAX_IMAGE_SIZE_FACTOR
from weedrepro.errors import UserError
from weedrepro.settings import Settings, update_settings
from weedrepro.stages import STAGES, get_stage_lineage, resolve_function
from weedrepro.stages.adapters import select_training_crops
from weedrepro.stages.beyond import STUDIED_ARMS, get_data_fractions
from weedrepro.stages.dataset import (
    all_photos,
    get_published_name,
    photos_of,
    read_data,
    resolve_data_directory,
    resolve_excluded_classes,
    weeds_of,
)
from weedrepro.stages.generation import SITES_PER_JOB, count_sites
from weedrepro.stages.models import iterate_model_resolvers
from weedrepro.stages.run import run_all_stages
from weedrepro.stages.run_state import Run
from weedrepro.stages.scale import hyperparameters, photo_px
from weedrepro.stages.staleness import find_data_changes
from weedrepro.utils.download import DownloadError
from weedrepro.utils.seeds import derive_rng
from weedrepro.workflow.machine import build_worker_environments, get_gpu_memory_gb, get_gpu_names, get_memory_gb
from weedrepro.workflow.record import Record, get_result_names, read_record, write_record
from weedrepro.workflow.store import Job, StoredResult, find_missing_jobs
from weedrepro.workflow.variants import list_changed_settings

SITES_PER_IMAGE = 1.9  # the mean in the paper
# File sizes, as multiples of the square of an image's long side:
JPEG_BYTES_PER_PIXEL = 0.7
SITE_BYTES_PER_PIXEL = 0.35  # a site has two PNG files
LATENT_KB_PER_CROP = 66  # for Stable Diffusion 1.5
REHEARSAL_TRAIN_COUNT = 24  # timing a training loop takes several consecutive batches
REHEARSAL_HELD_OUT_COUNT = 2  # images in each of the validation and test splits


# The dry run


class DryRunInterrupt(BaseException):
    """Raised where a dry run would compute `jobs`, or download `download_name`.

    Like `KeyboardInterrupt`, it is not caught by `except Exception`.
    """

    def __init__(self, jobs: Iterable[Job] = (), download_name: str = "", download_bytes: int = 0) -> None:
        self.jobs = list(jobs)
        self.download_name = download_name
        self.download_bytes = download_bytes


class DryRun(Run):
    """A run that raises `DryRunInterrupt` instead of computing a job or downloading a file."""

    may_write = False

    def compute(self, jobs: Iterable[Job], title: str = "", *, light: bool = False) -> None:
        if pending_jobs := find_missing_jobs(jobs):
            raise DryRunInterrupt(pending_jobs.values())

    def announce_download(self, name: str, size_bytes: int) -> None:
        raise DryRunInterrupt(download_name=name, download_bytes=size_bytes)


@contextmanager
def open_dry_run(run: Run) -> Iterator[DryRun]:
    """Yield a `DryRun` with the settings and the store of `run`, and a copy of its record in a temporary directory."""
    record = run.read_record()
    absolute_data_paths = [str((run.folder / path).resolve()) for path in record.get("data", [])]
    with tempfile.TemporaryDirectory() as directory_name:
        write_record(Path(directory_name), record | {"data": absolute_data_paths})
        yield DryRun(run.settings, Path(directory_name), run.store, data_paths=run.data_paths)


def is_up_to_date(run: Run) -> bool:
    """Return whether the store has the result of every job of `run`, and its record lists exactly those results."""
    with open_dry_run(run) as dry_run:
        try:
            run_all_stages(dry_run)
        except DryRunInterrupt:
            return False
        return read_record(dry_run.folder)["stages"] == run.read_record()["stages"]


def _list_recorded_results(run: Run) -> list[StoredResult]:
    """Return the results in the record of `run`, and its parent's results for the stages that it lacks."""
    record = run.read_record()
    stage_entries = record["stages"]
    if record["parent"]:
        stage_entries = read_record(run.folder.with_name(record["parent"]))["stages"] | stage_entries
    return [
        StoredResult(name, run.store) for entry in stage_entries.values() for name in get_result_names(entry).values()
    ]


def _explain_pending_job(job: Job, recorded_results: list[StoredResult]) -> str:
    """Return why `job` must run, by comparing it with the most similar of `recorded_results`."""
    if job.location.exists():
        return "its stored result is corrupt"
    prefix = f"{job.function.__name__}-"
    candidates = [result for result in recorded_results if result.name.startswith(prefix) and result.read_manifest()]
    differences = min((job.list_changed_inputs(result) for result in candidates), key=len, default=[])
    return f"changed: {', '.join(differences)}" if differences else "not computed yet"


def _format_counts(descriptions: Iterable[str]) -> str:
    """Return the distinct `descriptions` with their counts, such as `2 x a, 1 x b`."""
    return ", ".join(f"{count} x {description}" for description, count in Counter(descriptions).items())


def _describe_pending_work(interrupt: DryRunInterrupt, recorded_results: list[StoredResult]) -> str:
    """Return the download or the jobs at which `interrupt` stopped a stage."""
    if interrupt.download_name:
        return f"would download {interrupt.download_name}"
    descriptions = [
        f"{job.function.__name__} ({_explain_pending_job(job, recorded_results)})" for job in interrupt.jobs
    ]
    return f"would run {_format_counts(descriptions)}"


def _describe_replaced_results(recorded_entry: Record, current_entry: Record, store: Path) -> str:
    """Return the results of a stage's `current_entry` that differ from `recorded_entry`, and the changed arguments."""
    recorded_names = get_result_names(recorded_entry)
    descriptions = []
    for key, current_name in get_result_names(current_entry).items():
        recorded_name = recorded_names.get(key, current_name)
        if recorded_name == current_name:
            continue
        old_inputs = StoredResult(recorded_name, store).read_manifest().get("made_from", {})
        new_inputs = StoredResult(current_name, store).read_manifest().get("made_from", {})
        changed_names = [name for name in new_inputs if old_inputs and old_inputs.get(name) != new_inputs[name]]
        function_name = current_name.rpartition("-")[0]
        descriptions.append(
            f"{function_name} (changed: {', '.join(changed_names)})" if changed_names else function_name
        )
    return _format_counts(descriptions)


def _describe_stages(run: Run, dry_run: DryRun) -> Iterator[str]:
    """Call each stage of `run` on `dry_run`, and yield one line with its status."""
    recorded_entries = run.read_record()["stages"]
    recorded_results = _list_recorded_results(run)
    pending_stages: list[str] = []
    for stage in run.needed_stages:
        label = f"{STAGES[stage].notebook[:2]} {stage}"
        if pending_upstream := [name for name in get_stage_lineage(stage) if name in pending_stages]:
            yield f"{label}: depends on {pending_upstream[0]}, and reruns wherever that changes its inputs"
            continue
        try:
            resolve_function(STAGES[stage].call)(dry_run)
        except DownloadError:
            pending_stages.append(stage)
            yield f"{label}: waits for a download"
        except DryRunInterrupt as interrupt:
            pending_stages.append(stage)
            yield f"{label}: {_describe_pending_work(interrupt, recorded_results)}"
        else:
            current_entry = dry_run.read_record()["stages"].get(stage, {})
            if replaced := _describe_replaced_results(recorded_entries.get(stage, {}), current_entry, run.store):
                yield f"{label}: would replace its recorded results from the store: {replaced}"
            else:
                yield f"{label}: up to date"


def describe_work(run: Run) -> Iterator[str]:
    """Yield the lines that say what the unedited notebooks would compute for `run`, and why.

    A stage's jobs are known only when its upstream stages are complete.
    """
    current_settings = run.settings.model_dump(mode="json")
    recorded_settings = run.read_record().get("settings", current_settings)
    if run.base_directory:
        yield run.describe_run()
    elif changes := list_changed_settings(current_settings, recorded_settings):
        yield f"This would replace the run in {run.folder.name}, with {', '.join(changes)}."
    with open_dry_run(run) as dry_run:
        with suppress(UserError, DryRunInterrupt):  # nothing is recorded yet, or the dataset stage reports it below
            if data_changes := find_data_changes(dry_run).describe():
                yield f"The results of {run.numbers.name} are stale. Since they were made, {data_changes}."
        yield from _describe_stages(run, dry_run)


# The resource estimate


class DatasetSize(NamedTuple):
    """The counts that determine a run's cost. All but `image_count` refer to one replication's training split."""

    image_count: int
    train_image_count: int
    instance_count: int  # of the classes that can be inserted
    crop_count: int  # the instances that an adapter trains on
    site_count: int
    samples_per_epoch: int  # the detector's: images or tiles

    @classmethod
    def from_split(cls, run: Run) -> Self:
        """Return the exact counts of the first replication of `run`."""
        site_count = count_sites(run)[0] if run.settings.synthetic_arms else 0
        train_image_count = len(photos_of(run, 1, "train"))
        detector = hyperparameters(run.settings, run.numbers)
        instances = weeds_of(run, 1)
        crops = select_training_crops(instances, run.settings.adapter, 0)  # their number does not depend on the seed
        return cls(
            image_count=len(all_photos(run)),
            train_image_count=train_image_count,
            instance_count=len(instances),
            crop_count=len(crops),
            site_count=site_count,
            samples_per_epoch=detector.tiles_per_epoch if detector.tile else train_image_count,
        )

    @classmethod
    def from_totals(cls, settings: Settings, image_count: int, box_count: int) -> Self:
        """Estimate the counts from a data set's `image_count` and `box_count`, ignoring `adapter.min_crop_px`."""
        train_fraction = 1 - settings.split.validation - settings.split.test
        train_image_count = round(train_fraction * image_count)
        instance_count = round(train_fraction * box_count)
        return cls(
            image_count=image_count,
            train_image_count=train_image_count,
            instance_count=instance_count,
            crop_count=min(instance_count, settings.adapter.most_crops or instance_count),
            site_count=round(train_image_count * SITES_PER_IMAGE),
            samples_per_epoch=settings.detector.tiles_per_epoch if settings.detector.tile else train_image_count,
        )


class Workload(NamedTuple):
    """All long jobs of one kind."""

    function_name: str
    job_count: int
    unit_count: int  # summed over the jobs: sites, or training samples times epochs


def estimate_workloads(settings: Settings, size: DatasetSize) -> dict[str, Workload]:
    """Return the long jobs of a run with `settings` on data of `size`, by the keys of `Stage.long_jobs`."""
    generator_count = settings.replications * len(settings.synthetic_arms)
    arms = {*settings.arms, BASELINE} if generator_count else settings.arms  # the baseline labels generated weeds
    detector_count = settings.replications * (len(arms) + len(STUDIED_ARMS) * len(get_data_fractions(settings)))
    tuning_epochs = max(settings.base.unet.epochs, settings.base.autoencoder.epochs)
    tuning_count = generator_count if tuning_epochs else 0
    shard_count = generator_count * ceil(size.site_count / SITES_PER_JOB)
    detector_sample_count = detector_count * size.samples_per_epoch * settings.detector.epochs
    workloads = {
        "base": Workload("tune_base", tuning_count, tuning_count * size.crop_count * tuning_epochs),
        "adapter": Workload(
            "fit_adapter", generator_count, generator_count * size.crop_count * settings.adapter.epochs
        ),
        "patches": Workload("paint_sites", shard_count, generator_count * size.site_count),
        "detector": Workload("fit_detector", detector_count, detector_sample_count),
    }
    return {kind: workload for kind, workload in workloads.items() if workload.job_count}


def count_workers(settings: Settings, job_count: int) -> int:
    """Return how many of `job_count` jobs run in parallel. On Slurm, assume that no job waits in the queue."""
    options = settings.compute
    if options.scheduler == "slurm":
        return min(job_count, options.workers or job_count)
    return min(job_count, len(build_worker_environments(options)))


def estimate_disk_bytes(settings: Settings, size: DatasetSize) -> Counter[str]:
    """Return the disk space of each kind of intermediate file, for a run with `settings` on data of `size`."""
    generator_count = settings.replications * len(settings.synthetic_arms)
    long_side_px = settings.photos.long_side_px
    max_pixel_count = (
        MAX_IMAGE_SIZE_FACTOR * settings.photos.plant_px if long_side_px == "auto" else long_side_px
    ) ** 2
    disk_bytes = Counter[str]()
    disk_bytes["downscaled images"] = round(size.image_count * max_pixel_count * JPEG_BYTES_PER_PIXEL)
    disk_bytes["patches"] = round(generator_count * size.site_count * max_pixel_count * SITE_BYTES_PER_PIXEL)
    if generator_count and settings.adapter.epochs:
        embedding_kb = max(settings.encoders[name].kb_per_crop for name in settings.synthetic_arms.values())
        cache_bytes = size.crop_count * (embedding_kb + LATENT_KB_PER_CROP) * 1000
        disk_bytes["caches, while adapters train"] = count_workers(settings, generator_count) * cache_bytes
    return disk_bytes


def _estimate_dataset_size(dry_run: DryRun) -> DatasetSize | None:
    """Return the size from the best available source: the split, the labels, or the published counts."""
    with suppress(UserError, DryRunInterrupt):
        return DatasetSize.from_split(dry_run)
    with suppress(UserError, DryRunInterrupt):
        images = read_data(dry_run).photos
        return DatasetSize.from_totals(dry_run.settings, len(images), sum(len(image.boxes) for image in images))
    published = PUBLISHED_DATASETS.get(get_published_name(dry_run.settings.data[0]) or "")
    return DatasetSize.from_totals(dry_run.settings, published.photos, published.boxes) if published else None


def _find_pending_downloads(dry_run: DryRun, problems: list[str]) -> dict[str, int]:
    """Return the bytes of each data set and model that must be downloaded. Append any error to `problems`."""
    download_bytes = {}
    fetchers: list[Callable[[], object]] = [
        partial(resolve_data_directory, dry_run, source) for source in dry_run.settings.data
    ]
    for fetch in [*fetchers, *iterate_model_resolvers(dry_run)]:
        try:
            fetch()
        except DryRunInterrupt as interrupt:
            if interrupt.download_name:
                download_bytes[interrupt.download_name] = interrupt.download_bytes
        except UserError as error:
            problems.append(str(error))
    return download_bytes


def _format_gigabytes(size_bytes: float) -> str:
    """Return `size_bytes` in GB. A size of 0 is unknown."""
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes else "size unknown"


def _describe_disk(run: Run, size: DatasetSize, download_bytes: dict[str, int], problems: list[str]) -> Iterator[str]:
    """Yield the disk space that `run` needs. Append to `problems` if the store's file system has less."""
    disk_bytes = estimate_disk_bytes(run.settings, size)
    disk_bytes["downloads"] = sum(download_bytes.values())
    disk_bytes["unpacked archives"] = download_bytes.get(PAPER_DATASET_NAME, 0)
    total_bytes = disk_bytes.total()
    existing_directory = next(path for path in (run.store, *run.store.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    usage = f"about {_format_gigabytes(total_bytes)}, of {_format_gigabytes(free_bytes)} free"
    yield f"Disk, without the trained models: {usage}"
    for name, size_bytes in disk_bytes.items():
        if size_bytes:
            yield f"  {name}: {_format_gigabytes(size_bytes)}"
    if total_bytes > free_bytes:
        shortfall = _format_gigabytes(total_bytes - free_bytes)
        problems.append(f"{shortfall} of disk space, if the store is empty. Choose another --store.")


def _describe_memory(settings: Settings, problems: list[str]) -> Iterator[str]:
    """Yield the RAM and GPU memory that `settings` need. Append to `problems` if this machine has less."""
    options = settings.compute
    worker_count = len(build_worker_environments(options))
    yield f"Memory: {options.memory_gb:g} GB for each of {worker_count} worker(s), of {get_memory_gb():.0f} GB here"
    if options.memory_gb > get_memory_gb():
        problems.append(f"{options.memory_gb - get_memory_gb():.0f} GB of memory.")
    if options.least_gpu_gb:
        yield f"GPU: {options.least_gpu_gb:g} GB; here: {', '.join(get_gpu_names().values()) or 'no CUDA GPU'}"
        if round(get_gpu_memory_gb()) < options.least_gpu_gb:
            problems.append(f"A CUDA GPU with {options.least_gpu_gb:g} GB. Without one, this profile is far slower.")


def describe_requirements(run: Run) -> Iterator[str]:
    """Yield the lines that list the downloads, jobs, disk space and memory of `run`, and what this machine lacks."""
    problems: list[str] = []
    with open_dry_run(run) as dry_run:
        download_bytes = _find_pending_downloads(dry_run, problems)
        size = _estimate_dataset_size(dry_run)
    yield "Downloads:" if download_bytes else "Downloads: none"
    for name, size_bytes in download_bytes.items():
        yield f"  {name} ({_format_gigabytes(size_bytes)})"
    if size:
        yield f"Long jobs, for about {size.train_image_count} training images with {size.instance_count} weeds:"
        for workload in estimate_workloads(run.settings, size).values():
            yield f"  {workload.job_count} x {workload.function_name}"
        yield from _describe_disk(run, size, download_bytes, problems)
    if run.settings.compute.scheduler == "local":
        try:
            yield from _describe_memory(run.settings, problems)
        except UserError as error:
            problems.append(str(error))
    yield "Missing:" if problems else "Missing: nothing"
    for problem in dict.fromkeys(problems):
        yield "  " + indent(problem, "    ").lstrip()


# The rehearsal


def write_handful(output_directory: Path, *, images: list[AnnotatedImage]) -> None:
    """Write `images` as a COCO data set with predefined splits. This job's name is part of its path in the store."""
    splits = {
        "valid": images[:REHEARSAL_HELD_OUT_COUNT],
        "test": images[REHEARSAL_HELD_OUT_COUNT : 2 * REHEARSAL_HELD_OUT_COUNT],
        "train": images[2 * REHEARSAL_HELD_OUT_COUNT :],
    }
    write_dataset(output_directory / "handful", splits, images, "coco")


def _build_rehearsal_settings(run: Run, data_directory: Path, excluded_classes: list[str]) -> Settings:
    """Return the settings of `run`, reduced to one replication of the shortest training, on `data_directory`."""
    settings = run.settings
    overrides = {
        "data": [str(data_directory)],
        "replications": 1,
        "leave_out": excluded_classes,
        "keep": [],
        "data_shares": [],
        "split": {"own": True, "keep_groups": False, "groups": "", "test_groups": [], "validation_groups": []},
        "base": {
            "autoencoder": {"epochs": min(settings.base.autoencoder.epochs, 1)},
            "unet": {"epochs": min(settings.base.unet.epochs, 1)},
        },
        "adapter": {"epochs": min(settings.adapter.epochs, 1)},
        "sites": {"most_per_photo": 1, "most_cover": 1},
        "fast": {"trial_sites": 2},
        "photos": {"long_side_px": photo_px(settings, run.numbers)},
        "detector": {
            "epochs": 2,
            "close_mosaic": 0,
            "imgsz": hyperparameters(settings, run.numbers).imgsz,
            "tiles_per_epoch": 4 * settings.detector.batch,
        },
        "quality": {"per_class": 4, "examples": 1},
    }
    without_renames = settings.model_copy(
        update={"classes": {}, "crops": ()}
    )  # the subset's classes are renamed already
    return update_settings(without_renames, overrides)


def _extrapolate_seconds(manifests: list[dict], rehearsed: Workload, full: Workload) -> float:
    """Return the total job time of `full`, given the `manifests` of the jobs in `rehearsed`.

    The set-up time of a job is constant, and the time of its loop is proportional to its unit count.
    """
    job_seconds = mean(manifest["seconds"] for manifest in manifests)
    loop_seconds = 0.0
    if full.unit_count:
        loop_seconds = mean(manifest["loop_seconds"] or manifest["seconds"] for manifest in manifests)
    setup_seconds = max(0, job_seconds - loop_seconds)
    seconds_per_unit = loop_seconds * rehearsed.job_count / max(rehearsed.unit_count, 1)
    return full.job_count * setup_seconds + full.unit_count * seconds_per_unit


def _estimate_wall_seconds(run: Run, rehearsal: Run) -> dict[str, float]:
    """Return the wall time of each kind of long job in `run`, by its label, from the timings of `rehearsal`."""
    rehearsed_workloads = estimate_workloads(rehearsal.settings, DatasetSize.from_split(rehearsal))
    full_workloads = estimate_workloads(run.settings, DatasetSize.from_split(run))
    seconds_by_label = {}
    for stage in run.needed_stages:
        for kind, label in STAGES[stage].long_jobs.items():
            if kind not in full_workloads:
                continue
            manifests = [
                result.read_manifest() for key, result in rehearsal.get_results(stage).items() if key.kind == kind
            ]
            total_seconds = _extrapolate_seconds(manifests, rehearsed_workloads[kind], full_workloads[kind])
            seconds_by_label[label] = total_seconds / count_workers(run.settings, full_workloads[kind].job_count)
    return seconds_by_label


def _format_duration(seconds: float) -> str:
    """Return `seconds` in minutes or, from 90 minutes up, in hours."""
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def run_rehearsal(run: Run) -> str:
    """Run every stage with the real models on a subset of the training images of `run`, so that errors occur early.

    Return a sentence with the estimated duration of the full run.
    """
    excluded_classes = set(resolve_excluded_classes(run, all_photos(run)))
    candidates = [image for image in photos_of(run, 1, "train") if set(image.classes) - excluded_classes]
    subset_size = REHEARSAL_TRAIN_COUNT + 2 * REHEARSAL_HELD_OUT_COUNT
    subset = [candidates[index] for index in derive_rng("rehearsal").permutation(len(candidates))[:subset_size]]
    if len(subset) < 4 * REHEARSAL_HELD_OUT_COUNT:
        return "There are too few images to need a rehearsal."
    subset_job = run.create_job(write_handful, images=subset)
    run.compute([subset_job])
    excluded_in_subset = sorted(excluded_classes.intersection(list_class_names(subset)))
    settings = _build_rehearsal_settings(run, subset_job.location / "handful", excluded_in_subset)
    with tempfile.TemporaryDirectory() as directory_name:
        rehearsal = Run(settings, Path(directory_name), run.store, owner=run)
        run_all_stages(rehearsal)
        seconds_by_label = _estimate_wall_seconds(run, rehearsal)
    total = _format_duration(sum(seconds_by_label.values()))
    breakdown = ", ".join(f"{label} {_format_duration(seconds)}" for label, seconds in seconds_by_label.items())
    return f"Every stage ran. From an empty store, expect roughly {total}: {breakdown}."

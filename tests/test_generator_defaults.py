"""The defaults that SD 1.5 needs, and the settings that cannot change a result."""

from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from diffusers import PNDMScheduler

from weedrepro.dataset.annotations import Instance
from weedrepro.dataset.image_io import ImageFile
from weedrepro.generator.sampler import create_scheduler, select_resolution
from weedrepro.settings import load_settings, validate_settings
from weedrepro.stages import adapters, quality
from weedrepro.stages.run_state import Run
from weedrepro.workflow.store import External
from weedrepro.workflow.variants import list_changed_settings

SD15_SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


@pytest.mark.parametrize("overrides", [[], ["fast.use=true"]])
def test_gpu_samples_at_512_px_down_to_a_sigma_near_zero(overrides):
    options = load_settings("gpu", overrides=overrides).planned_sampler
    scheduler = create_scheduler(PNDMScheduler(**SD15_SCHEDULE).config, options.solver, [0])
    scheduler.set_timesteps(options.steps)
    assert scheduler.sigmas[scheduler.sigmas > 0].min() < 0.05
    assert select_resolution(40, 512, options) == 512


def test_stored_fast_sampler_keeps_its_recorded_schedule_and_resolution():
    recorded_settings = load_settings("gpu").model_dump(mode="json")
    recorded_settings["fast"] |= {"use": True, "solver": "dpmpp_2m_sde", "smallest_canvas_px": 256}
    options = validate_settings(recorded_settings, "run.json").planned_sampler
    scheduler = create_scheduler(PNDMScheduler(**SD15_SCHEDULE).config, options.solver, [0])
    assert not scheduler.config.use_karras_sigmas
    assert select_resolution(40, 512, options) == 256


class JobRequested(Exception):  # noqa: N818
    """Ends a stage at its first job, and carries that job's arguments."""


@pytest.fixture
def get_training_arguments(tmp_path, monkeypatch):
    """A function from overrides to the arguments of the first adapter job, on instances of three classes."""
    widths_by_class = {"dock": range(20, 220, 2), "rye": range(10, 50), "vetch": [12]}
    image_file = ImageFile.from_path(Path(__file__))  # never decoded
    instances = [
        Instance("a", image_file, (0, 0, width, width / 2), class_name)
        for class_name, widths in widths_by_class.items()
        for width in widths
    ]

    def raise_job_requested(run, function, **arguments):
        raise JobRequested(arguments)

    monkeypatch.setattr(adapters, "weeds_of", lambda *_: instances)
    monkeypatch.setattr(adapters, "resolve_encoder_arguments", lambda *_: {})
    monkeypatch.setattr(Run, "create_job", raise_job_requested)

    def get_arguments(*overrides):
        settings = load_settings("gpu", overrides=["base.model=starter", "encoders.clip.adapter=new", *overrides])
        with pytest.raises(JobRequested) as raised:
            adapters.train_adapters(Run(settings, tmp_path, tmp_path))
        return raised.value.args[0]

    return get_arguments


def test_gpu_trains_on_whole_plants_above_a_minimum_size(get_training_arguments):
    arguments = get_training_arguments()
    instances = arguments["instances"]
    assert min(instance.box[2] for instance in instances if instance.class_name == "dock") == 108
    assert min(instance.box[2] for instance in instances if instance.class_name == "rye") == 34
    assert Counter(instance.class_name for instance in instances) == {"dock": 56, "rye": 16, "vetch": 1}
    assert arguments["options"].crop == "around"


def test_crop_limit_keeps_one_instance_of_every_class(get_training_arguments):
    instances = get_training_arguments("adapter.most_crops=2")["instances"]
    assert sorted(instance.class_name for instance in instances) == ["dock", "rye", "vetch"]


@pytest.mark.parametrize("override", ["encoders.clip.label=Other", "sampler.batch_size=1"])
def test_result_neutral_setting_creates_no_variant(override):
    original = load_settings("gpu").model_dump(mode="json")
    changed = load_settings("gpu", overrides=[override, "seed=1"]).model_dump(mode="json")
    assert list_changed_settings(changed, original) == ["seed=1"]


def test_quality_job_ignores_labels_and_the_table_shows_the_current_ones(toy, tmp_path, monkeypatch):
    job_names = []
    stored_table = pd.DataFrame({"metric": ["fid", "mmd", "probe_accuracy"], "features": ["network", "clip", "probe"]})
    monkeypatch.setattr(quality, "weeds_of", lambda *_: [])
    monkeypatch.setattr(quality, "load_generated_sites", lambda *_: [])
    monkeypatch.setattr(quality, "groups_of", lambda *_: {})
    monkeypatch.setattr(quality, "concat_result_tables", lambda *_: stored_table)
    monkeypatch.setattr(quality, "resolve_quality_clip", lambda run: External("same content", tmp_path))
    monkeypatch.setattr(Run, "compute", lambda run, jobs, title: job_names.append([job.name for job in jobs]))
    monkeypatch.setattr(Run, "record_stage", lambda *_: None)
    profile = str(toy / "toy.yaml")
    overrides = ["quality.examples=3", "encoders.vit.label=Other", "quality.clip=openai/clip-vit-large-patch14-336"]

    quality.measure_all(Run(load_settings(profile), tmp_path, tmp_path))
    table = quality.measure_all(Run(load_settings(profile, overrides=overrides), tmp_path, tmp_path))

    assert job_names[0] == job_names[1]
    assert list(table.metric) == ["fid", "cmmd", "probe_accuracy"]
    assert list(table.features) == ["cnn at 32 px", "clip-vit-large-patch14-336", "Other at 28 px"]

"""An adapter is paired with the base that it was trained on, whichever release stored it."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from weedrepro.dataset.annotations import Instance
from weedrepro.dataset.image_io import ImageFile
from weedrepro.errors import UserError
from weedrepro.generator.ip_adapter import attach_adapter, initialize_adapter_weights, load_adapter_weights
from weedrepro.generator.models import get_native_resolution, load_base
from weedrepro.generator.options import SamplerOptions
from weedrepro.generator.provenance import compute_base_digest
from weedrepro.generator.sampler import inpaint
from weedrepro.settings import load_settings
from weedrepro.stages import adapters, models
from weedrepro.stages.run_state import Run
from weedrepro.starter import RELEASED_BASE_DIGESTS, archive_released_base, list_starter_bases
from weedrepro.workflow.record import Key
from weedrepro.workflow.store import External, StoredResult

ARM = "synthetic_vit"
ADAPTER_FILE = "adapter.safetensors"
ADAPTER_KEY = Key("adapter", 1, ARM)
TOKEN_WIDTHS = {"0.3.0": 64, "0.4.0": 96}
UNET_FILE = "unet/diffusion_pytorch_model.safetensors"
UNET_DIGESTS = {"0.3.0": "89e1e6ca82a8c1a7", "0.4.0": "711b7169176e7415"}


def compute_unet_digest(base_directory):
    return hashlib.sha256((base_directory / UNET_FILE).read_bytes()).hexdigest()[:16]


def write_unrecorded_adapter(path, token_width, toy):
    """Write the header of an adapter of 0.4.0 or earlier, whose metadata name the encoder only."""
    save_file({"ip_adapter.1.to_k_ip.weight": torch.zeros(96, token_width)}, path, {"encoder": str(toy / "vit")})
    return path


def store_unrecorded_adapter(store, base_identity, token_width, toy):
    """Publish such an adapter in `store`, with a manifest that has the fingerprint of `base_identity`."""
    result = StoredResult(f"fit_adapter-{'a' * 16}", store)
    made_from = {"base": hashlib.sha256(json.dumps([base_identity]).encode()).hexdigest()[:16]}
    result.publish(lambda directory: write_unrecorded_adapter(directory / ADAPTER_FILE, token_width, toy), made_from)
    return result


def perturb_base(directory):
    """Change the UNet's weights and keep its shapes, as retraining does."""
    weights = {name: tensor + 0.01 for name, tensor in load_file(directory / UNET_FILE).items()}
    save_file(weights, directory / UNET_FILE)


@pytest.fixture
def create_run(toy, tmp_path):
    """A function from overrides to a toy run with the starter base and no training epochs."""

    def create_with_overrides(*overrides):
        defaults = ["replications=1", "base.unet.epochs=0", "adapter.epochs=0", "adapter.plain_ground=false"]
        defaults += ["sampler.keep_ground=false", "base.model=starter"]
        settings = load_settings(str(toy / "toy.yaml"), overrides=[*defaults, *overrides])
        return Run(settings, tmp_path / "run", tmp_path / "store")

    return create_with_overrides


@pytest.fixture
def plan_jobs(create_run, tmp_path, monkeypatch):
    """A function from overrides to the jobs that `train_adapters` requests for one crop. None is run."""
    Image.new("RGB", (32, 32), "green").save(tmp_path / "plant.png")
    instance = Instance("plant.png", ImageFile.from_path(tmp_path / "plant.png"), (4, 4, 28, 28), "dock")
    jobs = {}
    monkeypatch.setattr(adapters, "weeds_of", lambda *_: [instance])
    monkeypatch.setattr(adapters, "read_adapter_losses", lambda run: None)
    monkeypatch.setattr(Run, "compute", lambda *_, **__: None)
    monkeypatch.setattr(Run, "use_steps", lambda run, *_: run)
    monkeypatch.setattr(Run, "record_stage", lambda run, stage, results: jobs.update(results))

    def plan_with_overrides(*overrides):
        jobs.clear()
        adapters.train_adapters(create_run(*overrides))
        return dict(jobs)

    return plan_with_overrides


@pytest.fixture
def retrained_starter(tmp_path, monkeypatch):
    """The package's weights after the starter is retrained with the same widths."""
    weights_directory = shutil.copytree(models.STARTER_DIRECTORY, tmp_path / "weights")
    if not (weights_directory / "released" / "0.4.0").exists():
        shutil.copytree(weights_directory / "base", weights_directory / "released" / "0.4.0")
    perturb_base(weights_directory / "base")
    monkeypatch.setattr(models, "STARTER_DIRECTORY", weights_directory)
    return weights_directory


@pytest.mark.parametrize("version", TOKEN_WIDTHS)
def test_unrecorded_adapter_file_gets_its_released_base(version, plan_jobs, retrained_starter, toy, tmp_path):
    path = write_unrecorded_adapter(tmp_path / ADAPTER_FILE, TOKEN_WIDTHS[version], toy)
    jobs = plan_jobs(f"encoders.vit.adapter={path}")
    assert {compute_unet_digest(job.arguments["base"].location) for job in jobs.values()} == {UNET_DIGESTS[version]}


@pytest.mark.parametrize("version", TOKEN_WIDTHS)
def test_stored_adapter_gets_its_released_base(version, create_run, retrained_starter, toy):
    run = create_run()
    released_base = External.from_path(retrained_starter / "released" / version)
    adapter = store_unrecorded_adapter(run.store, released_base.identity, TOKEN_WIDTHS[version], toy)
    arguments = adapters.get_generator_arguments(run, 1, ARM, {ADAPTER_KEY: adapter})
    assert compute_unet_digest(arguments["base"].location) == UNET_DIGESTS[version]


def test_released_bases_are_shipped_and_generate():
    base_directories = list_starter_bases(models.STARTER_DIRECTORY)
    assert set(map(compute_base_digest, base_directories)) == set(RELEASED_BASE_DIGESTS.values())
    image_embeds = np.zeros((1, 4, 16), np.float32)
    options = SamplerOptions(solver="ddim", steps=1)
    for pipeline in map(load_base, base_directories):
        adapter = attach_adapter(pipeline.unet, initialize_adapter_weights(pipeline.unet, 16))
        resolution = get_native_resolution(pipeline)
        init_images = np.zeros((1, resolution, resolution, 3), np.uint8)
        masks = np.ones((1, resolution, resolution), np.float32)
        assert inpaint(pipeline, adapter, init_images, masks, image_embeds, image_embeds[0], [0], options).any()


def test_archive_released_base_copies_only_a_released_base(tmp_path):
    shutil.copytree(models.STARTER_DIRECTORY / "released" / "0.3.0", tmp_path / "base")
    archive_released_base(tmp_path)
    perturb_base(tmp_path / "base")
    archive_released_base(tmp_path)
    assert [compute_unet_digest(path) for path in tmp_path.glob("released/*")] == [UNET_DIGESTS["0.3.0"]]


def test_unrecorded_adapter_gets_the_tuned_base_in_its_store(plan_jobs, toy, tmp_path):
    tuned_base = StoredResult(f"tune_base-{'b' * 16}", tmp_path / "other_store")
    tuned_base.publish(lambda directory: shutil.copytree(toy / "base", directory, dirs_exist_ok=True), {})
    adapter = store_unrecorded_adapter(tuned_base.store, tuned_base.name, 96, toy)
    override = f"encoders.vit.adapter={adapter.location / ADAPTER_FILE}"
    assert plan_jobs(override)[ADAPTER_KEY].arguments["base"].location == tuned_base.location

    shutil.rmtree(tuned_base.location)
    with pytest.raises(UserError, match=r"not trained on a starter base.*base\.model=PATH"):
        plan_jobs(override)


def test_new_adapter_records_its_tuned_base(plan_jobs, toy, tmp_path):
    jobs = plan_jobs(f"base.model={toy / 'base'}", "base.unet.epochs=1")
    base_job = jobs[Key("base", 1, ARM)]
    adapter_job = jobs[ADAPTER_KEY]
    base_job.run()
    adapter_job.run()
    for job in (adapter_job, base_job):
        adapter_copy = shutil.copy(job.location / ADAPTER_FILE, tmp_path)
        override = f"encoders.vit.adapter={adapter_copy}"
        assert plan_jobs(override)[ADAPTER_KEY].arguments["base"].location == base_job.location
        plan_jobs(override, f"base.model={base_job.location}")
        with pytest.raises(UserError, match=r"trained on the base with digest \w+, but base\.model="):
            plan_jobs(override, f"base.model={toy / 'base'}")


@pytest.mark.parametrize("override", ["encoders.vit.label=Other", "sampler.batch_size=1", "adapter.most_crops=999"])
def test_result_neutral_setting_keeps_the_adapter_jobs(override, plan_jobs, toy):
    overrides = [f"base.model={toy / 'base'}", "base.unet.epochs=1"]
    assert plan_jobs(*overrides, override) == plan_jobs(*overrides)


@pytest.mark.parametrize(("setting", "model_name"), [("encoders.vit.model", "vit"), ("base.model", "base")])
def test_moved_model_keeps_the_adapter_jobs(setting, model_name, plan_jobs, toy, tmp_path):
    moved_directory = shutil.copytree(toy / model_name, tmp_path / "moved")
    overrides = [f"base.model={toy / 'base'}", "base.unet.epochs=1"]
    assert plan_jobs(*overrides, f"{setting}={moved_directory}") == plan_jobs(*overrides)


def test_stored_adapter_loads_after_its_encoder_is_moved(plan_jobs, toy, tmp_path):
    base_override = f"base.model={toy / 'base'}"
    plan_jobs(base_override)[ADAPTER_KEY].run()
    moved_directory = shutil.copytree(toy / "vit", tmp_path / "moved")

    jobs = plan_jobs(base_override, f"encoders.vit.model={moved_directory}")

    assert jobs[ADAPTER_KEY].is_intact()
    jobs[Key("samples", 1, ARM)].run()
    with pytest.raises(UserError, match="was trained with the encoder"):
        load_adapter_weights(jobs[ADAPTER_KEY].location / ADAPTER_FILE, "other", "0" * 16)

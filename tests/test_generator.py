"""Adapter training, inpainting and patch generation, with the toy base model."""

from functools import partial

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image

from weedrepro.dataset.annotations import Instance
from weedrepro.dataset.image_io import ImageFile
from weedrepro.errors import UserError
from weedrepro.generator import training
from weedrepro.generator.encoders import load_encoder
from weedrepro.generator.ip_adapter import (
    attach_adapter,
    initialize_adapter_weights,
    load_adapter_weights,
    save_adapter_weights,
)
from weedrepro.generator.models import load_base
from weedrepro.generator.options import PROMPT, DenoisingOptions, EncoderOptions, FastOptions, SamplerOptions
from weedrepro.generator.sampler import InpaintingTask, generate_patches, inpaint, select_resolution
from weedrepro.generator.training import train_adapter
from weedrepro.synthesis.sites import disc
from weedrepro.utils import device

EMBEDDING_WIDTH = 16
RNG = np.random.default_rng(0)
INIT_IMAGES = RNG.integers(0, 256, (3, 32, 32, 3), np.uint8)
IMAGE_EMBEDS = RNG.normal(size=(3, 5, EMBEDDING_WIDTH)).astype(np.float32)
UNCONDITIONAL_EMBEDS = np.zeros((5, EMBEDDING_WIDTH), np.float32)
LATENTS = RNG.normal(size=(3, 16, 8, 8)).astype(np.float32)
DISC_MASKS = np.array([np.pad(disc(diameter), (32 - diameter) // 2) for diameter in (28, 20, 24)], np.float32)
FULL_MASKS = np.ones((3, 32, 32), np.float32)


@pytest.fixture
def pipeline(toy, monkeypatch):
    """The toy base model in float32, in which results can be compared within a small tolerance."""
    monkeypatch.setattr(device, "has_native_bfloat16", lambda: False)
    torch.manual_seed(0)
    return load_base(toy / "base")


@pytest.fixture
def adapter(pipeline):
    """A trainable adapter with random weights, attached to `pipeline`."""
    return attach_adapter(pipeline.unet, initialize_adapter_weights(pipeline.unet, EMBEDDING_WIDTH), trainable=True)


@pytest.fixture
def inpaint_samples(pipeline, adapter):
    """A function that inpaints the samples at `indices` as one batch. Other keywords are `SamplerOptions`."""

    def inpaint_batch(
        indices, init_images=INIT_IMAGES, masks=DISC_MASKS, image_embeds=IMAGE_EMBEDS, seeds=(1, 2, 3), **overrides
    ):
        options = SamplerOptions(**({"solver": "ddpm", "steps": 4} | overrides))
        batch = (init_images[indices], masks[indices], image_embeds[indices])
        batch_seeds = [seeds[index] for index in indices]
        images = inpaint(pipeline, adapter, *batch, UNCONDITIONAL_EMBEDS, batch_seeds, options)
        return images.astype(int)  # differences of uint8 would wrap around

    return inpaint_batch


def train_on_samples(pipeline, adapter, options):
    """Train `adapter` on `LATENTS`, each conditioned on its row of `IMAGE_EMBEDS`, and return the losses."""
    reference_indices = [[0], [1], [2]]
    return train_adapter(
        pipeline, adapter, LATENTS, IMAGE_EMBEDS, UNCONDITIONAL_EMBEDS, reference_indices, options, seed=0
    )


def copy_base_weights(pipeline):
    """Return a copy of each tensor of `pipeline` that does not belong to the adapter, by name."""
    return {
        f"{component}.{name}": tensor.clone()
        for component in ("unet", "vae", "text_encoder")
        for name, tensor in getattr(pipeline, component).state_dict().items()
        if "_ip." not in name
    }


def test_train_adapter_updates_every_adapter_weight_and_no_base_weight(pipeline, adapter):
    adapter_before = adapter.export_weights()
    base_before = copy_base_weights(pipeline)

    # Weight decay would also change the weights that receive no gradient.
    train_on_samples(pipeline, adapter, DenoisingOptions(epochs=2, weight_decay=0))

    assert [name for name, tensor in adapter.export_weights().items() if tensor.equal(adapter_before[name])] == []
    assert [name for name, tensor in copy_base_weights(pipeline).items() if not tensor.equal(base_before[name])] == []


def test_inpaint_depends_on_reference_and_seed(inpaint_samples):
    baseline = inpaint_samples([0])
    assert np.array_equal(inpaint_samples([0]), baseline)
    assert np.abs(inpaint_samples([0], image_embeds=IMAGE_EMBEDS[::-1]) - baseline).max() > 10
    assert np.abs(inpaint_samples([0], seeds=[9]) - baseline).max() > 10


def test_inpaint_ignores_the_reference_at_zero_adapter_weight(inpaint_samples):
    baseline = inpaint_samples([0], adapter_weight=0)
    assert np.array_equal(inpaint_samples([0], image_embeds=IMAGE_EMBEDS[::-1], adapter_weight=0), baseline)


@pytest.mark.parametrize("solver", ["dpmpp_sde", "dpmpp_2m_sde", "ddim", "ddpm"])
@pytest.mark.parametrize("denoise", [1.0, 0.5])
def test_inpaint_is_independent_of_batching(inpaint_samples, solver, denoise):
    batched = inpaint_samples([0, 1, 2], solver=solver, denoise=denoise)
    unbatched = np.concatenate([inpaint_samples([index], solver=solver, denoise=denoise) for index in range(3)])
    assert np.abs(batched - unbatched).max() <= 1


@pytest.mark.parametrize("denoise", [1.0, 0.5])
def test_inpaint_ignores_masked_content_only_at_full_strength(inpaint_samples, denoise):
    first = inpaint_samples([0], masks=FULL_MASKS, denoise=denoise)
    second = inpaint_samples([0], init_images=INIT_IMAGES[1:], masks=FULL_MASKS, denoise=denoise)
    assert np.array_equal(first, second) == (denoise == 1.0)


def test_inpaint_matches_diffusers_pipeline(inpaint_samples, adapter, toy, tmp_path):
    save_adapter_weights(adapter.export_weights(), tmp_path / "adapter.safetensors", "vit")
    (actual,) = inpaint_samples([0], masks=FULL_MASKS, seeds=[5], solver="ddim", negative_prompt="blur")

    reference_pipeline = StableDiffusionPipeline.from_pretrained(toy / "base")
    reference_pipeline.load_ip_adapter(str(tmp_path), "", "adapter.safetensors", image_encoder_folder=None)
    reference_pipeline.set_ip_adapter_scale(0.8)
    (expected,) = reference_pipeline(
        PROMPT,
        negative_prompt="blur",
        ip_adapter_image_embeds=[torch.from_numpy(np.stack([UNCONDITIONAL_EMBEDS, IMAGE_EMBEDS[0]]))[:, None]],
        num_inference_steps=4,
        guidance_scale=2.0,
        generator=torch.Generator().manual_seed(5),
    ).images
    assert np.abs(actual - np.array(expected)).max() <= 1


def test_adapter_file_round_trips_and_rejects_another_encoder(pipeline, adapter, tmp_path):
    path = tmp_path / "adapter.safetensors"
    saved_weights = adapter.export_weights()
    save_adapter_weights(saved_weights, path, "facebook/dinov2-small")

    loaded_weights = attach_adapter(pipeline.unet, load_adapter_weights(path, "facebook/dinov2-small")).export_weights()

    assert all(loaded_weights[name].equal(tensor) for name, tensor in saved_weights.items())
    with pytest.raises(UserError, match="trained with the encoder facebook/dinov2-small, not timm/resnet18"):
        load_adapter_weights(path, "timm/resnet18")


@pytest.mark.parametrize(
    ("model_name", "library", "mean_rgb"), [("vit", "transformers", (123, 117, 104)), ("cnn", "timm", (128, 128, 128))]
)
def test_unconditional_embedding_matches_mean_color(toy, model_name, library, mean_rgb):
    encoder = load_encoder(EncoderOptions(label=model_name, library=library, model=str(toy / model_name), input_px=28))
    images = [np.full((40, 30, 3), color, np.uint8) for color in (mean_rgb, 0)]
    mean_color_embeds, black_embeds = encoder.encode(images).astype(float)
    unconditional_embeds = encoder.encode_unconditional()

    mean_color_distance = np.abs(mean_color_embeds - unconditional_embeds).mean()
    black_distance = np.abs(black_embeds - unconditional_embeds).mean()
    assert mean_color_distance < black_distance / 5


def inject_oom(module, max_batch_size):
    """Make `module` run out of memory on a batch that is larger than `max_batch_size`."""

    def raise_oom(_, arguments):
        if len(arguments[0]) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")

    module.register_forward_pre_hook(raise_oom)


@pytest.mark.parametrize("has_limited_memory", [False, True])
def test_micro_batches_after_oom_give_the_same_losses(pipeline, adapter, monkeypatch, has_limited_memory):
    initial_weights = adapter.export_weights()

    def train_from_initial_weights():
        new_adapter = attach_adapter(pipeline.unet, initial_weights, trainable=True)
        return train_on_samples(pipeline, new_adapter, DenoisingOptions(epochs=4))

    full_batch_losses = train_from_initial_weights()
    monkeypatch.setattr(training, "has_limited_memory", lambda _: has_limited_memory)
    inject_oom(pipeline.unet, max_batch_size=2)
    assert train_from_initial_weights() == pytest.approx(full_batch_losses, rel=1e-5)
    assert pipeline.unet.is_gradient_checkpointing == has_limited_memory

    inject_oom(pipeline.unet, max_batch_size=0)
    with pytest.raises(torch.OutOfMemoryError):
        train_from_initial_weights()


@pytest.fixture
def bfloat16_pipeline(toy):
    torch.manual_seed(0)
    return load_base(toy / "base").to(dtype=torch.bfloat16)


@pytest.fixture
def generate_three_patches(bfloat16_pipeline, toy, tmp_path):
    """A function without parameters that generates three patches with `bfloat16_pipeline`."""
    Image.fromarray(INIT_IMAGES[0]).save(tmp_path / "reference.png")
    reference = Instance("reference", ImageFile.from_path(tmp_path / "reference.png"), (0, 0, 20, 20), "dock")
    unet = bfloat16_pipeline.unet
    adapter = attach_adapter(unet, initialize_adapter_weights(unet, EMBEDDING_WIDTH))
    encoder = load_encoder(EncoderOptions(label="", library="transformers", model=str(toy / "vit"), input_px=28))
    tasks = [InpaintingTask(INIT_IMAGES[index], DISC_MASKS[index] > 0, reference, index) for index in range(3)]
    return partial(generate_patches, bfloat16_pipeline, adapter, encoder, tasks, SamplerOptions(solver="ddim", steps=2))


def test_generate_patches_halves_batch_after_oom(bfloat16_pipeline, generate_three_patches):
    inject_oom(bfloat16_pipeline.unet, max_batch_size=2)
    assert [patch.shape for patch in generate_three_patches()] == [(32, 32, 3)] * 3


@pytest.mark.parametrize("decoded_value", [np.nan, -5.0], ids=["nan", "black"])
@pytest.mark.parametrize("fails_in_float32", [False, True])
def test_failed_patch_is_retried_in_float32(bfloat16_pipeline, generate_three_patches, decoded_value, fails_in_float32):
    expected_patches = generate_three_patches()

    def corrupt_first_image(module, arguments, images):
        if images.dtype != torch.float32 or fails_in_float32:
            images[0] = decoded_value

    bfloat16_pipeline.vae.decoder.register_forward_hook(corrupt_first_image)
    first_patch, *other_patches = generate_three_patches()

    assert np.array_equal(other_patches, expected_patches[1:])
    assert bfloat16_pipeline.unet.dtype == torch.bfloat16
    if fails_in_float32:
        assert first_patch is None
    else:
        assert np.abs(first_patch.astype(int) - expected_patches[0]).mean() < 10


def test_select_resolution_follows_site_size():
    fast_options = FastOptions(smallest_canvas_px=256).apply_to_sampler(SamplerOptions())
    for site_size, expected_resolution in {20: 256, 256: 256, 276: 384, 404: 512, 532: 512}.items():
        assert select_resolution(site_size, 512, fast_options) == expected_resolution
    assert select_resolution(20, 64, fast_options) == 64
    assert select_resolution(84, 512, SamplerOptions()) == 512


def test_unguided_steps_use_half_the_batch(pipeline, inpaint_samples):
    batch_sizes = []
    pipeline.unet.register_forward_pre_hook(lambda _, arguments: batch_sizes.append(len(arguments[0])))
    partly_guided = inpaint_samples([0], guided_share=0.5)
    fully_guided = inpaint_samples([0])
    assert not np.array_equal(partly_guided, fully_guided)
    assert batch_sizes == [2, 2, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("denoise", [1.0, 0.7])
def test_karras_solver_handles_repeated_timesteps(inpaint_samples, denoise):
    """On the compact base's cosine schedule, several Karras sigmas map to one timestep."""
    assert inpaint_samples([0], solver="dpmpp_2m_sde_karras", steps=7, denoise=denoise).any()


def test_attach_rejects_an_adapter_of_another_token_width(pipeline):
    weights = initialize_adapter_weights(pipeline.unet, EMBEDDING_WIDTH)
    weights["ip_adapter.1.to_k_ip.weight"] = torch.zeros(16, 64)
    with pytest.raises(UserError, match=r"cross_attention_dim is 64.*base\.model"):
        attach_adapter(pipeline.unet, weights)

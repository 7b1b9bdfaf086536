"""The paper's models: their parameter counts at full size, and their behavior at toy size."""

import shutil

import architectures
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DPMSolverSDEScheduler, StableDiffusionInpaintPipeline
from PIL import Image
from safetensors.torch import load_file, save_file

from weedrepro.errors import UserError
from weedrepro.generator.encoders import load_encoder
from weedrepro.generator.ip_adapter import (
    attach_adapter,
    initialize_adapter_weights,
    load_adapter_weights,
    save_adapter_weights,
)
from weedrepro.generator.models import encode_images, load_base
from weedrepro.generator.options import PROMPT, EncoderOptions, SamplerOptions
from weedrepro.generator.sampler import inpaint
from weedrepro.settings import load_settings
from weedrepro.utils import device

RNG = np.random.default_rng(0)
CROPS = [RNG.integers(0, 256, (*size_hw, 3), np.uint8) for size_hw in ((50, 90), (70, 40))]
INIT_IMAGES = RNG.integers(0, 256, (1, 64, 64, 3), np.uint8)
IMAGE_ENCODER_PATH = "ip_adapter/models/image_encoder"
ADAPTER_PATH = "ip_adapter/models/ip-adapter-plus_sd15.safetensors"
SEED = 5


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    """A directory with the paper's models at toy size."""
    directory = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    unet = architectures.save_stable_diffusion(directory / "base", is_full_size=False)
    architectures.save_ip_adapter(directory / "ip_adapter", unet, is_full_size=False)
    architectures.save_bioclip(directory / "bioclip", is_full_size=False)
    architectures.save_cmmd_clip(directory / "cmmd clip", is_full_size=False)
    return directory


@pytest.fixture(autouse=True)
def float32_precision(monkeypatch):
    monkeypatch.setattr(device, "has_native_bfloat16", lambda: False)


def load_local_encoder(directory, library="transformers", **options):
    return load_encoder(EncoderOptions(label="", library=library, model=str(directory), **options))


def count_elements(tensors):
    return sum(tensor.numel() for tensor in tensors)


@pytest.mark.parametrize(
    ("build_model", "expected_count"),
    [
        (architectures.build_unet, 859_520_964),
        (architectures.build_vae, 83_653_863),
        (architectures.build_text_encoder, 123_060_480),
        (architectures.build_image_encoder, 632_076_800),
        (architectures.build_bioclip, 149_620_737),
    ],
)
def test_parameter_count_matches_published_model(build_model, expected_count):
    with torch.device("meta"):
        model = build_model(is_full_size=True)
    assert count_elements(model.parameters()) == expected_count


def list_published_adapter_keys():
    """Return the tensor names in ip-adapter-plus_sd15.safetensors."""
    modules_with_bias = ["proj_in", "proj_out", "norm_out"]
    modules_without_bias = []
    for index in range(4):
        modules_with_bias += [f"layers.{index}.{name}" for name in ("0.norm1", "0.norm2", "1.0")]
        modules_without_bias += [f"layers.{index}.{name}" for name in ("0.to_q", "0.to_kv", "0.to_out", "1.1", "1.3")]
    keys = ["image_proj.latents"]
    keys += [f"image_proj.{module}.weight" for module in modules_with_bias + modules_without_bias]
    keys += [f"image_proj.{module}.bias" for module in modules_with_bias]
    keys += [f"ip_adapter.{index}.{name}.weight" for index in range(1, 32, 2) for name in ("to_k_ip", "to_v_ip")]
    return keys


def test_adapter_layout_matches_published_adapter(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)  # a meta tensor has no data to copy
    with torch.device("meta"):
        unet = architectures.build_unet(is_full_size=True)
        clip_weights = initialize_adapter_weights(unet, 1280)
        bioclip_weights = initialize_adapter_weights(unet, 512)

    assert count_elements(clip_weights.values()) == 49_087_488
    assert count_elements(bioclip_weights.values()) == 48_497_664
    assert set(clip_weights) == set(list_published_adapter_keys())
    assert len(clip_weights) == 83
    width_multipliers = [len(clip_weights[f"ip_adapter.{index}.to_k_ip.weight"]) // 320 for index in range(1, 32, 2)]
    assert width_multipliers == [1, 1, 2, 2, 4, 4, 4, 4, 4, 2, 2, 2, 1, 1, 1, 4]  # down, up, then the middle block


@pytest.mark.parametrize(("encoder_name", "token_count", "width"), [("clip", 257, 1280), ("bioclip-patches", 197, 768)])
def test_kb_per_crop_matches_float16_embedding_size(encoder_name, token_count, width):
    assert load_settings("paper").encoders[encoder_name].kb_per_crop == round(token_count * width * 2 / 1000)


@pytest.mark.parametrize("model_path", [IMAGE_ENCODER_PATH, "cmmd clip"])
def test_clip_embeddings_match_transformers(models_directory, model_path):
    from transformers import CLIPImageProcessor, CLIPVisionModel

    processor = CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    model = CLIPVisionModel.from_pretrained(models_directory / model_path)
    expected = model(processor(CROPS, return_tensors="pt").pixel_values, output_hidden_states=True).hidden_states[-2]

    actual = load_local_encoder(models_directory / model_path).encode(CROPS)

    assert actual == pytest.approx(expected.detach().numpy(), abs=0.005)


def test_bioclip_returns_pooled_or_patch_tokens(models_directory):
    import open_clip

    model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{models_directory / 'bioclip'}")
    hidden_states = []
    penultimate_block = model.visual.transformer.resblocks[-2]
    penultimate_block.register_forward_hook(lambda module, arguments, output: hidden_states.append(output))
    pixel_values = torch.stack([preprocess(Image.fromarray(crop)) for crop in CROPS])
    pooled_embeds = model.eval().encode_image(pixel_values, normalize=False)

    for token_kind, expected in {"pooled": pooled_embeds[:, None], "patches": hidden_states[0]}.items():
        actual = load_local_encoder(models_directory / "bioclip", "open_clip", tokens=token_kind).encode(CROPS)
        assert actual == pytest.approx(expected.detach().numpy(), abs=0.005)


@pytest.mark.parametrize("corruption", ["missing file", "truncated file", "missing tensor"])
@pytest.mark.parametrize(("model_path", "library"), [("bioclip", "open_clip"), ("cmmd clip", "transformers")])
def test_load_encoder_rejects_corrupt_weights(models_directory, tmp_path, model_path, library, corruption):
    model_copy = shutil.copytree(models_directory / model_path, tmp_path / "model")
    (weights_path,) = model_copy.glob("*.bin")
    if corruption == "missing file":
        weights_path.unlink()
    elif corruption == "truncated file":
        weights_path.write_bytes(weights_path.read_bytes()[:5000])
    else:
        weights = torch.load(weights_path)
        torch.save({name: tensor for name, tensor in weights.items() if "class_embedding" not in name}, weights_path)
    with pytest.raises(UserError, match="Cannot load the encoder"):
        load_local_encoder(model_copy, library)


@pytest.mark.parametrize("component", ["unet", "vae", "text_encoder"])
def test_load_base_rejects_missing_tensor(models_directory, tmp_path, component):
    base_copy = shutil.copytree(models_directory / "base", tmp_path / "base")
    (weights_path,) = (base_copy / component).glob("*.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(weights_path).items()}
    del weights[next(iter(weights))]
    save_file(weights, weights_path, {"format": "pt"})
    with pytest.raises(UserError, match="Cannot load"):
        load_base(base_copy)


@pytest.fixture
def pipeline(models_directory):
    return load_base(models_directory / "base")


@pytest.fixture
def adapter(models_directory, pipeline):
    return attach_adapter(pipeline.unet, load_adapter_weights(models_directory / ADAPTER_PATH, ""))


@pytest.fixture
def encoder(models_directory):
    return load_local_encoder(models_directory / IMAGE_ENCODER_PATH)


def sample_initial_noise():
    """Return the noise from which `inpaint` starts with `SEED`."""
    return torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(SEED))


@pytest.mark.parametrize("solver", ["dpmpp_sde", "dpmpp_2m_sde", "ddim", "ddpm"])
@pytest.mark.parametrize("denoise", [1.0, 0.5])
def test_known_latents_match_timestep_noise_level(pipeline, adapter, encoder, solver, denoise):
    unet_inputs = []
    pipeline.unet.register_forward_pre_hook(lambda _, arguments: unet_inputs.append(arguments[:2]))
    empty_masks = np.zeros((1, 64, 64))
    image_embeds = encoder.encode(CROPS[:1])
    options = SamplerOptions(solver=solver, denoise=denoise)

    inpaint(pipeline, adapter, INIT_IMAGES, empty_masks, image_embeds, encoder.encode_unconditional(), [SEED], options)

    step_count = 20 * denoise
    assert len(unet_inputs) == (2 * step_count - 1 if solver == "dpmpp_sde" else step_count)
    # Each input is a linear combination of the clean latents and the initial noise. Least squares recovers the weights.
    clean_latents = encode_images(pipeline.vae, INIT_IMAGES)[0]
    basis = torch.stack([clean_latents.flatten(), sample_initial_noise().flatten()], dim=1)
    noise_levels = (1 - pipeline.scheduler.alphas_cumprod).sqrt()
    for latents, timestep in unet_inputs[1:]:
        noise_level = torch.linalg.lstsq(basis, latents[0].flatten()).solution[1].item()
        assert noise_level == pytest.approx(np.interp(float(timestep), range(1000), noise_levels), rel=0.01)


# With the authors' solver, diffusers adds too little noise to the known latents, so that case masks the whole image.
@pytest.mark.parametrize(("solver", "border_mask_value"), [("dpmpp_sde", 1), ("ddim", 0)])
def test_inpaint_matches_diffusers_inpainting_pipeline(
    models_directory, pipeline, adapter, encoder, tmp_path, solver, border_mask_value
):
    save_adapter_weights(adapter.export_weights(), tmp_path / "adapter.safetensors", "clip")
    mask = np.full((64, 64), border_mask_value, np.float32)
    mask[8:40, 16:56] = 1
    image_embeds = encoder.encode(CROPS[:1])
    unconditional_embeds = encoder.encode_unconditional()
    options = SamplerOptions(solver=solver, steps=4)

    (actual,) = inpaint(pipeline, adapter, INIT_IMAGES, mask[None], image_embeds, unconditional_embeds, [SEED], options)

    reference_pipeline = StableDiffusionInpaintPipeline.from_pretrained(
        models_directory / "base", safety_checker=None, feature_extractor=None
    )
    reference_pipeline.load_ip_adapter(str(tmp_path), "", "adapter.safetensors", image_encoder_folder=None)
    reference_pipeline.set_ip_adapter_scale(0.8)
    scheduler_config = reference_pipeline.scheduler.config
    if solver == "ddim":
        reference_pipeline.scheduler = DDIMScheduler.from_config(scheduler_config)
    else:
        reference_pipeline.scheduler = DPMSolverSDEScheduler.from_config(scheduler_config, noise_sampler_seed=SEED)
    (expected,) = reference_pipeline(
        PROMPT,
        Image.fromarray(INIT_IMAGES[0]),
        mask,
        negative_prompt=options.negative_prompt,
        ip_adapter_image_embeds=[torch.from_numpy(np.stack([unconditional_embeds, *image_embeds]))[:, None].float()],
        cross_attention_kwargs={"ip_adapter_masks": [torch.from_numpy(mask)[None, None]]},
        latents=sample_initial_noise(),
        num_inference_steps=4,
        guidance_scale=2.0,
    ).images
    assert actual.std() > 10
    assert np.abs(actual.astype(int) - np.array(expected)).max() <= 1

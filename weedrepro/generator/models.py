"""The base model: load a Stable Diffusion pipeline, create the compact one, and convert images and text to its inputs.

The compact base has Stable Diffusion's components and directory layout, with a few hundred times fewer parameters.
The rest of the package treats it exactly like SD 1.5.
"""

import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.utils.logging import disable_progress_bar
from safetensors import SafetensorError
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from weedrepro.errors import UserError
from weedrepro.utils.device import get_compute_dtype, get_device, get_inference_batch_size, map_batches

COMPONENT_CLASSES = {"unet": UNet2DConditionModel, "vae": AutoencoderKL, "text_encoder": CLIPTextModel}

COMPACT_LATENT_CHANNELS = 16  # Stable Diffusion's 4 cannot represent a real plant at so low a resolution
COMPACT_CROSS_ATTENTION_DIM = 96
COMPACT_MAX_PROMPT_LENGTH = 4


def load_pretrained_model(model_class: Any, directory: Path, dtype: torch.dtype) -> Any:
    """Load a `model_class` from `directory`. Raise `ValueError` for missing weights, where the libraries only warn."""
    model, loading_info = model_class.from_pretrained(directory, output_loading_info=True, dtype=dtype)
    if loading_info["missing_keys"]:
        raise ValueError(f"{directory} lacks weights, such as {min(loading_info['missing_keys'])}")
    return model


def load_base(directory: str | Path, *, trainable: bool = False) -> StableDiffusionPipeline:
    """Load the diffusers model in `directory` onto the device, with all weights frozen.

    The weights have the device's compute dtype, or float32 if they are to be `trainable`.
    """
    disable_progress_bar()
    device = get_device()
    dtype = torch.float32 if trainable else get_compute_dtype(device)
    try:
        components = {
            name: load_pretrained_model(model_class, Path(directory, name), dtype)
            for name, model_class in COMPONENT_CLASSES.items()
        }
        pipeline = StableDiffusionPipeline.from_pretrained(
            directory, **components, safety_checker=None, feature_extractor=None, requires_safety_checker=False
        ).to(device)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot load {directory} as a Stable Diffusion model: {error}") from error
    for component in components.values():
        component.requires_grad_(False)
    if device.type != "mps" and not trainable:
        pipeline.unet.to(memory_format=torch.channels_last)
        pipeline.vae.to(memory_format=torch.channels_last)
    return pipeline


@contextmanager
def upcast_to_float32(pipeline: StableDiffusionPipeline) -> Iterator[None]:
    """Convert `pipeline` to float32 inside the block, and restore its dtype afterwards."""
    original_dtype = pipeline.unet.dtype
    pipeline.to(dtype=torch.float32)
    try:
        yield
    finally:
        pipeline.to(dtype=original_dtype)


def get_native_resolution(pipeline: StableDiffusionPipeline) -> int:
    """Return the side in pixels of the square images that `pipeline` was trained on."""
    return pipeline.unet.config.sample_size * pipeline.vae_scale_factor


def _count_downsampling_blocks(vae: AutoencoderKL) -> int:
    """Return how many times `vae` halves the side of an image."""
    return len(vae.config.block_out_channels) - 1


@torch.no_grad()
def encode_prompt(pipeline: StableDiffusionPipeline, prompt: str) -> torch.Tensor:
    """Return the text encoder's hidden states for `prompt`, with shape (1, tokens, width)."""
    prompt_embeds, _ = pipeline.encode_prompt(prompt, pipeline.device, 1, do_classifier_free_guidance=False)
    return prompt_embeds


def preprocess_images(images: Sequence[np.ndarray] | np.ndarray, device: torch.device) -> torch.Tensor:
    """Convert uint8 RGB `images` to a channels-first tensor on `device`, with values in [-1, 1]."""
    return torch.from_numpy(np.array(images)).to(device).permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def encode_images(vae: AutoencoderKL, images: Any) -> torch.Tensor:
    """Return the scaled float32 latents of square uint8 `images`, using the mode of the posterior of `vae`."""

    def encode_batch(batch: Sequence[np.ndarray]) -> torch.Tensor:
        return vae.encode(preprocess_images(batch, vae.device).to(vae.dtype)).latent_dist.mode()

    batch_size = get_inference_batch_size(len(images[0]), vae.device)
    latents = torch.cat(list(map_batches(encode_batch, images, batch_size)))
    return latents.float().contiguous() * vae.config.scaling_factor


@torch.no_grad()
def decode_latents(vae: AutoencoderKL, latents: Any) -> np.ndarray:
    """Return the uint8 RGB images of scaled `latents`. An image with any non-finite value is returned black."""

    def decode_batch(batch: Sequence[torch.Tensor]) -> torch.Tensor:
        unscaled_latents = torch.stack(list(batch)) / vae.config.scaling_factor
        return vae.decode(unscaled_latents.to(vae.dtype)).sample.float()

    resolution = latents.shape[-1] * 2 ** _count_downsampling_blocks(vae)
    batch_size = get_inference_batch_size(resolution, vae.device)
    images = torch.cat(list(map_batches(decode_batch, latents, batch_size)))
    is_finite = images.isfinite().flatten(1).all(dim=1)
    images[~is_finite] = -1
    images = ((images + 1) * 127.5).round().clamp(0, 255).byte()
    return images.permute(0, 2, 3, 1).cpu().numpy()


def create_compact_autoencoder(block_out_channels: tuple[int, ...] = (16, 32, 64)) -> AutoencoderKL:
    """Return an untrained autoencoder for the compact base, with one block for each of `block_out_channels`."""
    return AutoencoderKL(
        latent_channels=COMPACT_LATENT_CHANNELS,
        block_out_channels=block_out_channels,
        down_block_types=("DownEncoderBlock2D",) * len(block_out_channels),
        up_block_types=("UpDecoderBlock2D",) * len(block_out_channels),
        norm_num_groups=2,
        mid_block_add_attention=False,
        scaling_factor=1.0,
    )


def save_compact_base(
    directory: Path, vae: AutoencoderKL, resolution: int, block_out_channels: tuple[int, int] = (48, 96)
) -> None:
    """Write a Stable Diffusion model to `directory`: `vae`, and an untrained UNet for images of `resolution`."""
    unet = UNet2DConditionModel(
        sample_size=resolution // 2 ** _count_downsampling_blocks(vae),
        block_out_channels=block_out_channels,
        in_channels=COMPACT_LATENT_CHANNELS,
        out_channels=COMPACT_LATENT_CHANNELS,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=COMPACT_CROSS_ATTENTION_DIM,
        attention_head_dim=2,
        norm_num_groups=8,
        use_linear_projection=True,
    )
    torch.nn.init.zeros_(unet.conv_out.weight)

    # There is only one prompt, so the text encoder only has to distinguish it from the empty prompt.
    tokens = ["<|startoftext|>", "<|endoftext|>", *string.ascii_lowercase]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = CLIPTokenizer(vocabulary, [], model_max_length=COMPACT_MAX_PROMPT_LENGTH)
    text_config = CLIPTextConfig(
        vocab_size=len(vocabulary),
        hidden_size=COMPACT_CROSS_ATTENTION_DIM,
        intermediate_size=COMPACT_CROSS_ATTENTION_DIM,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=COMPACT_MAX_PROMPT_LENGTH,
        bos_token_id=0,
        eos_token_id=1,
    )
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,
    )
    pipeline = StableDiffusionPipeline(
        vae=vae,
        text_encoder=CLIPTextModel(text_config),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained(directory)

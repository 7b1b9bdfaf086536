"""Inpainting with an image prompt (paper §2.2).

`inpaint` has the denoising loop, for a batch of images at one resolution. `generate_patches` prepares its inputs from
insertion sites of any size, and converts its outputs back to the size of each site.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    DPMSolverSDEScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)

from weedrepro.dataset.annotations import Instance
from weedrepro.dataset.image_io import resize_image
from weedrepro.generator.encoders import ImageEncoder
from weedrepro.generator.ip_adapter import IPAdapter
from weedrepro.generator.models import (
    decode_latents,
    encode_images,
    encode_prompt,
    get_native_resolution,
    upcast_to_float32,
)
from weedrepro.generator.options import PROMPT, SamplerOptions, SchedulerName
from weedrepro.generator.steps import Guidance, classifier_free_guidance, denoising_step, held_to_the_photo
from weedrepro.synthesis.matting import (
    alpha_composite,
    compute_background_color,
    compute_plant_matte,
    erase_plants,
    estimate_shadow,
    flatten_background,
)
from weedrepro.utils.device import map_batches
from weedrepro.utils.progress import report_progress, set_progress_range

PAPER_RESOLUTION = 512
RESOLUTION_STEP = 128  # few distinct resolutions, so that batches are full
MIN_REFERENCE_MARGIN = 0.08  # keeps the leaf tips of a pasted reference inside the mask
BLACK_THRESHOLD = 2  # an image with no value above this is a failed generation


class Conditioning(NamedTuple):
    """The UNet's conditioning inputs. With guidance, the unconditional rows precede the conditional rows."""

    text_embeds: torch.Tensor
    ip_tokens: torch.Tensor
    ip_adapter_masks: torch.Tensor


@torch.no_grad()
def inpaint(
    pipeline: StableDiffusionPipeline,
    adapter: IPAdapter,
    init_images: np.ndarray,
    masks: np.ndarray,
    image_embeds: np.ndarray,
    uncond_image_embeds: np.ndarray,
    seeds: Sequence[int],
    options: SamplerOptions,
    guidance: Guidance = classifier_free_guidance,
) -> np.ndarray:
    """Return the uint8 `init_images`, each with a plant like its `image_embeds` generated inside its mask.

    The soft `masks`, from 0 to 1, gate both the adapter's attention and the latents (differential diffusion). With
    `options.denoise=1` the masked region starts from pure noise; below 1 it starts from the initial image. Each image
    takes its noise from its own entry of `seeds`, so the result does not depend on the batch.
    """
    device = pipeline.device
    batch_size = len(init_images)

    # 1. Prepare the timesteps. A strength below 1 skips the noisiest ones.
    scheduler = create_scheduler(pipeline.scheduler.config, options.solver, seeds)
    scheduler.set_timesteps(options.steps, device=device)
    step_count = max(1, round(options.steps * options.denoise))
    begin_index = (options.steps - step_count) * scheduler.order
    timesteps = scheduler.timesteps[begin_index:]
    if options.solver == "dpmpp_2m_sde_karras":  # its timesteps can repeat, so their values do not identify a step
        scheduler.set_begin_index(begin_index)

    # 2. Prepare the latents and the mask.
    init_latents = encode_images(pipeline.vae, init_images)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.stack([torch.randn(init_latents.shape[1:], generator=generator) for generator in generators])
    noise = noise.to(device)
    if begin_index == 0:
        latents = noise * scheduler.init_noise_sigma
    else:
        latents = scheduler.add_noise(init_latents, noise, timesteps[:1])
    mask = torch.from_numpy(masks).float()[:, None].to(device)
    latent_mask = torch.nn.functional.interpolate(mask, init_latents.shape[2:], mode="area")

    # 3. Encode the text and image prompts. Guidance doubles the batch.
    prompt_embeds = encode_prompt(pipeline, PROMPT).expand(batch_size, -1, -1)
    negative_prompt_embeds = encode_prompt(pipeline, options.negative_prompt).expand(batch_size, -1, -1)
    all_image_embeds = torch.from_numpy(np.concatenate([uncond_image_embeds[None], image_embeds])).float().to(device)
    all_ip_tokens = adapter.image_proj_model(all_image_embeds)[:, None].to(pipeline.unet.dtype)
    negative_ip_tokens = all_ip_tokens[:1].expand(batch_size, -1, -1, -1)
    guided_conditioning = Conditioning(
        text_embeds=torch.cat([negative_prompt_embeds, prompt_embeds]),
        ip_tokens=torch.cat([negative_ip_tokens, all_ip_tokens[1:]]),
        ip_adapter_masks=torch.cat([mask, mask]),
    )
    unguided_conditioning = Conditioning(*(tensor[batch_size:] for tensor in guided_conditioning))
    for processor in adapter.attn_processors:
        processor.scale = [options.adapter_weight]

    # 4. Denoising loop.
    do_guidance = options.guidance != 1 or guidance is not classifier_free_guidance
    guided_step_count = round(len(timesteps) * options.guided_share) if do_guidance else 0
    extra_step_kwargs = {} if options.solver == "dpmpp_sde" else {"generator": generators}
    scheduler_step = partial(scheduler.step, **extra_step_kwargs)
    for step_index, timestep in enumerate(timesteps):
        if step_index > 0:
            noisy_init_latents = _add_noise_at_timestep(scheduler, init_latents, noise, timestep)
            timestep_fraction = timestep / scheduler.config.num_train_timesteps
            latents = held_to_the_photo(latents, noisy_init_latents, latent_mask, timestep_fraction)
        conditioning = guided_conditioning if step_index < guided_step_count else unguided_conditioning
        predict_noise = partial(_predict_noise, pipeline.unet, scheduler, conditioning)
        latents = denoising_step(latents, timestep, predict_noise, guidance, options.guidance, scheduler_step)

    # 5. Restore the unmasked region, and decode.
    return decode_latents(pipeline.vae, latents.where(latent_mask > 0, init_latents))


def _predict_noise(
    unet: UNet2DConditionModel,
    scheduler: Any,
    conditioning: Conditioning,
    latents: torch.Tensor,
    timestep: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `noise_pred_uncond` and `noise_pred_cond`. They are equal if `conditioning` has no unconditional rows."""
    batch_size = len(latents)
    latent_model_input = torch.cat([latents, latents])[-len(conditioning.text_embeds) :]
    latent_model_input = scheduler.scale_model_input(latent_model_input, timestep).to(unet.dtype)
    noise_pred = unet(
        latent_model_input,
        timestep,
        encoder_hidden_states=(conditioning.text_embeds, [conditioning.ip_tokens]),
        cross_attention_kwargs={"ip_adapter_masks": [conditioning.ip_adapter_masks]},
    ).sample.float()
    return noise_pred[:batch_size], noise_pred[-batch_size:]


def _add_noise_at_timestep(
    scheduler: Any, latents: torch.Tensor, noise: torch.Tensor, timestep: torch.Tensor
) -> torch.Tensor:
    """Return `latents` with `noise` added at the level that the UNet expects at `timestep`.

    At the midpoint of a DPM++ SDE step, diffusers' `add_noise` would use the lower level of the end of the step.
    """
    mid_point_sigma = getattr(scheduler, "mid_point_sigma", None)
    if mid_point_sigma is not None:
        return latents + noise * mid_point_sigma
    return scheduler.add_noise(latents, noise, timestep[None])


def create_scheduler(config: Any, name: SchedulerName, seeds: Sequence[int]) -> Any:
    """Return the diffusers scheduler `name` for the noise schedule in `config`. Only "dpmpp_sde" uses `seeds`."""
    if name == "dpmpp_sde":
        warnings.filterwarnings("ignore", "Should have t")  # torchsde warns of rounding at the ends of its interval
        return DPMSolverSDEScheduler.from_config(config, noise_sampler_seed=list(seeds))
    if name == "dpmpp_2m_sde":
        return DPMSolverMultistepScheduler.from_config(config, algorithm_type="sde-dpmsolver++")
    if name == "dpmpp_2m_sde_karras":
        return DPMSolverMultistepScheduler.from_config(config, algorithm_type="sde-dpmsolver++", use_karras_sigmas=True)
    return {"ddim": DDIMScheduler, "ddpm": DDPMScheduler}[name].from_config(config)


@dataclass(frozen=True)
class InpaintingTask:
    """A square `background` crop, in whose boolean `mask` a plant like `reference` is to be generated."""

    background: np.ndarray
    mask: np.ndarray
    reference: Instance
    seed: int
    repaints: bool = False  # `background` contains the reference itself, which the generated plant replaces


def select_resolution(site_px: int, native_resolution: int, options: SamplerOptions) -> int:
    """Return the resolution at which to inpaint a site of side `site_px`, at most `native_resolution`."""
    if not options.smallest_canvas_px:
        return native_resolution
    min_resolution = max(site_px, options.smallest_canvas_px)
    return min(native_resolution, math.ceil(min_resolution / RESOLUTION_STEP) * RESOLUTION_STEP)


def _create_soft_mask(task: InpaintingTask, resolution: int, blur_sigma: float) -> np.ndarray:
    """Return the mask of `task` at `resolution`, blurred by `blur_sigma`, which is in pixels at `PAPER_RESOLUTION`."""
    mask = cv2.resize(task.mask.astype(np.float32), (resolution, resolution), interpolation=cv2.INTER_AREA)
    if blur_sigma:
        mask = cv2.GaussianBlur(mask, (0, 0), blur_sigma * resolution / PAPER_RESOLUTION)
    return mask


def _apply_dihedral_transform(image: np.ndarray, seed: int) -> np.ndarray:
    """Return the one of the 8 rotations and flips of `image` that `seed` selects."""
    rotation_count, is_flipped = divmod(seed % 8, 2)
    rotated_image = np.rot90(image, rotation_count)
    return rotated_image[:, ::-1] if is_flipped else rotated_image


def _paste_reference(
    task: InpaintingTask, image: np.ndarray, soft_mask: np.ndarray, color_histogram: np.ndarray | None
) -> np.ndarray:
    """Return `image` with the reference of `task` pasted into `soft_mask`, rotated and flipped by the task's seed.

    The reference is scaled to fit the mask. With a `color_histogram`, only the plant inside its box is pasted.
    """
    resolution = len(image)
    mask_width = task.mask.any(axis=0).sum()
    margin = max(MIN_REFERENCE_MARGIN, (len(task.mask) / mask_width - 1) / 2)
    reference_image = _apply_dihedral_transform(task.reference.square(resolution, margin), task.seed)
    if color_histogram is None:
        return alpha_composite(image, reference_image, soft_mask)

    box_size_wh = np.subtract(task.reference.box[2:], task.reference.box[:2])
    half_width, half_height = box_size_wh / box_size_wh.max() / (1 + 2 * margin)
    center_distances = np.abs(np.linspace(-1, 1, resolution))
    is_in_box = (center_distances <= half_width) & (center_distances[:, None] <= half_height)
    is_in_box = _apply_dihedral_transform(is_in_box, task.seed)
    return alpha_composite(
        image, reference_image, soft_mask * is_in_box * compute_plant_matte(reference_image, color_histogram)
    )


def _create_init_image(
    task: InpaintingTask, soft_mask: np.ndarray, strength: float, color_histogram: np.ndarray | None
) -> np.ndarray:
    """Return the image that inpainting starts from, at the resolution of `soft_mask`.

    It contains the reference if `strength` is below 1. With a `color_histogram`, its background is uniform.
    """
    if task.repaints:
        image = task.background if color_histogram is None else flatten_background(task.background, color_histogram)
        return resize_image(image, soft_mask.shape)
    image = resize_image(task.background, soft_mask.shape)
    if color_histogram is not None:
        image = np.full_like(image, compute_background_color(image, compute_plant_matte(image, color_histogram)))
    if strength < 1:
        image = _paste_reference(task, image, soft_mask, color_histogram)
    return image


def _composite_onto_background(task: InpaintingTask, image: np.ndarray, color_histogram: np.ndarray) -> np.ndarray:
    """Return the background of `task` with only the plant and the shadow of the generated `image` composited onto it.

    If the task replaces a real plant, that plant is removed from the background first.
    """
    patch_size = task.mask.shape
    if len(image) < len(task.mask):  # upscaling before matting keeps the edges of the leaves sharp
        image = cv2.resize(image, patch_size, interpolation=cv2.INTER_CUBIC)
    matte = compute_plant_matte(image, color_histogram)
    shadow = cv2.resize(estimate_shadow(image, matte), patch_size, interpolation=cv2.INTER_AREA)
    matte = cv2.resize(matte, patch_size, interpolation=cv2.INTER_AREA)
    background = erase_plants(task.background, color_histogram) if task.repaints else task.background
    return alpha_composite(background * shadow[..., None], resize_image(image, patch_size), matte)


def _convert_to_patch(task: InpaintingTask, image: np.ndarray, color_histogram: np.ndarray | None) -> np.ndarray | None:
    """Return the generated `image` at the size of `task`, or None if it is black."""
    if image.max() <= BLACK_THRESHOLD:
        return None
    if color_histogram is None:
        return resize_image(image, task.mask.shape)
    return _composite_onto_background(task, image, color_histogram)


def generate_patches(
    pipeline: StableDiffusionPipeline,
    adapter: IPAdapter,
    image_encoder: ImageEncoder,
    tasks: Sequence[InpaintingTask],
    options: SamplerOptions,
    guidance: Guidance = classifier_free_guidance,
    color_histogram: np.ndarray | None = None,
) -> list[np.ndarray | None]:
    """Return an inpainted patch for each of `tasks`, of the size of its background.

    A patch that is black or contains NaN is generated again in float32, and is None if that also fails. With a
    `color_histogram` (see `synthesis.matting`), a patch keeps the original background around its plant.
    """
    references = list(dict.fromkeys(task.reference for task in tasks))
    with set_progress_range(0, 0):
        reference_embeds = image_encoder.encode([reference.crop() for reference in references])
    embeds_by_reference = dict(zip(references, reference_embeds, strict=True))
    uncond_image_embeds = image_encoder.encode_unconditional()
    native_resolution = get_native_resolution(pipeline)
    resolutions = [select_resolution(len(task.mask), native_resolution, options) for task in tasks]
    pixel_counts = np.square(resolutions)
    patches: dict[int, np.ndarray | None] = {}

    def generate_batch(indices: Sequence[int]) -> dict[int, np.ndarray | None]:
        """Return the patches of the tasks at `indices`, which all have the same resolution."""
        batch = [tasks[index] for index in indices]
        masks = np.array([_create_soft_mask(task, resolutions[indices[0]], options.mask_blur) for task in batch])
        init_images = np.array(
            [
                _create_init_image(task, mask, options.denoise, color_histogram)
                for task, mask in zip(batch, masks, strict=True)
            ]
        )
        image_embeds = np.array([embeds_by_reference[task.reference] for task in batch])
        seeds = [task.seed for task in batch]
        images = inpaint(
            pipeline, adapter, init_images, masks, image_embeds, uncond_image_embeds, seeds, options, guidance
        )
        return {
            index: _convert_to_patch(tasks[index], image, color_histogram)
            for index, image in zip(indices, images, strict=True)
        }

    def update_patches(indices: Sequence[int]) -> None:
        """Generate the patches of the tasks at `indices`, in batches of one resolution and a constant pixel count."""
        for resolution in sorted({resolutions[index] for index in indices}):
            batch_size = options.batch_size * native_resolution**2 // resolution**2
            group_indices = [index for index in indices if resolutions[index] == resolution]
            for batch_patches in map_batches(generate_batch, group_indices, batch_size):
                patches.update(batch_patches)
                report_progress(float(pixel_counts[list(patches)].sum() / pixel_counts.sum()))

    update_patches(range(len(tasks)))
    failed_indices = [index for index, patch in patches.items() if patch is None]
    if failed_indices and pipeline.unet.dtype != torch.float32:
        with upcast_to_float32(pipeline):
            update_patches(failed_indices)
    return [patches[index] for index in range(len(tasks))]

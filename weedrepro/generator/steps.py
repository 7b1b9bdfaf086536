"""The formulas of diffusion, which notebooks 02 and 03 display. Most accept NumPy arrays as well as tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

type Tensor = Any  # `torch.Tensor` would make the notebooks import torch
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
Guidance = Callable[[Tensor, Tensor, float], Tensor]


def add_noise(latents: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """Return the noisy latents of the forward process. `alpha_bar` is the fraction of variance from `latents`."""
    return alpha_bar**0.5 * latents + (1 - alpha_bar) ** 0.5 * noise


def training_target(latents: Tensor, noise: Tensor, alpha_bar: Tensor, prediction_type: str) -> Tensor:
    """Return what the UNet learns to predict: `noise` if `prediction_type` is "epsilon", otherwise the velocity."""
    if prediction_type == "epsilon":
        return noise
    return alpha_bar**0.5 * noise - (1 - alpha_bar) ** 0.5 * latents


def squared_error(noise_pred: Tensor, target: Tensor, alpha_bar: Tensor) -> Tensor:
    """Return the mean squared error of `noise_pred`. All noise levels have equal weight, so `alpha_bar` is unused."""
    return ((noise_pred - target) ** 2).mean()


def attention_weights(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return softmax(Q K^T / sqrt(d)): the weight of each of the `keys` for each of the `queries`."""
    logits = queries @ keys.swapaxes(-1, -2) / np.sqrt(keys.shape[-1])
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def decoupled_attention(queries: np.ndarray, text: tuple, image: tuple, adapter_weight: float) -> np.ndarray:
    """Return IP-Adapter's cross-attention output. `text` and `image` are each a pair of keys and values."""
    text_keys, text_values = text
    image_keys, image_values = image
    text_output = attention_weights(queries, text_keys) @ text_values
    image_output = attention_weights(queries, image_keys) @ image_values
    return text_output + adapter_weight * image_output


def classifier_free_guidance(noise_pred_uncond: Tensor, noise_pred_cond: Tensor, guidance_scale: float) -> Tensor:
    """Extrapolate from `noise_pred_uncond` through `noise_pred_cond`. A `guidance_scale` of 1 returns the latter."""
    return noise_pred_uncond + guidance_scale * (noise_pred_cond - noise_pred_uncond)


def denoising_step(
    latents: Tensor,
    timestep: Tensor,
    predict_noise: Callable,
    guidance: Guidance,
    guidance_scale: float,
    scheduler_step: Callable,
) -> Tensor:
    """Return `latents` advanced from `timestep` to the scheduler's next timestep, which has less noise."""
    noise_pred_uncond, noise_pred_cond = predict_noise(latents, timestep)  # two UNet passes in one batch
    noise_pred = guidance(noise_pred_uncond, noise_pred_cond, guidance_scale)
    return scheduler_step(noise_pred, timestep, latents).prev_sample


def held_to_the_photo(latents: Tensor, noisy_init_latents: Tensor, mask: Tensor, timestep_fraction: Tensor) -> Tensor:
    """Return `latents` with the known region reset to `noisy_init_latents`, which makes sampling inpaint.

    A position where the soft `mask` is 0.3 counts as known until `timestep_fraction` has fallen from 1 to 0.3.
    """
    is_generated = (mask > 0) & (mask >= timestep_fraction)
    return latents.where(is_generated, noisy_init_latents)

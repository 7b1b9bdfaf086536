"""The worked example of notebooks 02 and 03: one plant's intermediate values in training and sampling.

It uses the compact base in every profile, and affects no result. The job imports torch inside its functions.
"""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from weedrepro.generator.options import (
    EXAMPLE_GUIDANCE_SCALES,
    EXAMPLE_NOISE_SEEDS,
    EXAMPLE_TIMESTEPS,
    PROMPT,
    SamplerOptions,
)
from weedrepro.generator.steps import add_noise, classifier_free_guidance, training_target
from weedrepro.settings import load_settings
from weedrepro.stages.models import STARTER_DIRECTORY
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.sites import disc
from weedrepro.workflow.store import External, create_job

ENCODER_NAME = "dinov2"
SAMPLER_OPTIONS = SamplerOptions(solver="ddim", steps=12, negative_prompt="")
ATTENTION_TIMESTEP_INDEX = 2  # at this entry of `EXAMPLE_TIMESTEPS`, the plant is noisy but still recognizable
MASK_PADDING_PX = 3


def _get_alpha_bar(pipeline: Any, timesteps: Any) -> Any:
    """Return the cumulative product of alphas at `timesteps`, shaped to broadcast over latents."""
    return pipeline.scheduler.alphas_cumprod.to(pipeline.device)[timesteps].reshape(-1, 1, 1, 1)


def _trace_training(pipeline: Any, all_ip_tokens: Any, image: np.ndarray) -> dict[str, Any]:
    """Return `image` noised to each example timestep, and the UNet's predictions for each of `all_ip_tokens`."""
    import torch

    from weedrepro.generator.models import decode_latents, encode_images, encode_prompt

    latents = encode_images(pipeline.vae, [image])
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0)).to(pipeline.device)
    timesteps = torch.tensor(EXAMPLE_TIMESTEPS, device=pipeline.device)
    alpha_bar = _get_alpha_bar(pipeline, timesteps)
    noisy_latents = add_noise(latents, noise, alpha_bar)
    prompt_embeds = encode_prompt(pipeline, PROMPT).expand(len(timesteps), -1, -1)
    noise_preds = [
        pipeline.unet(noisy_latents, timesteps, (prompt_embeds, [ip_tokens.expand(len(timesteps), 1, -1, -1)])).sample
        for ip_tokens in all_ip_tokens
    ]
    return {
        "signal": alpha_bar,
        "noised": decode_latents(pipeline.vae, noisy_latents),
        "target": training_target(latents, noise, alpha_bar, pipeline.scheduler.config.prediction_type),
        "predicted": torch.stack(noise_preds),
    }


def _trace_attention(pipeline: Any, ip_tokens: Any, image: np.ndarray) -> dict[str, Any]:
    """Return the queries, keys, values and output of the last cross-attention layer, as (heads, tokens, width)."""
    layer = [module for name, module in pipeline.unet.named_modules() if name.endswith("attn2")][-1]
    projections = {
        "queries": layer.to_q,
        "text_keys": layer.to_k,
        "text_values": layer.to_v,
        "image_keys": layer.processor.to_k_ip[0],
        "image_values": layer.processor.to_v_ip[0],
    }
    activations = {}

    def split_heads(batch: Any) -> Any:
        hidden_states = batch[ATTENTION_TIMESTEP_INDEX]
        return hidden_states.reshape(-1, layer.heads, hidden_states.shape[-1] // layer.heads).transpose(0, 1)

    def record_projection(name: str, module: Any, inputs: Any, output: Any) -> None:
        activations[name] = split_heads(output)

    def record_attention_output(module: Any, inputs: Any) -> None:
        activations["attended"] = split_heads(inputs[0])

    hooks = [module.register_forward_hook(partial(record_projection, name)) for name, module in projections.items()]
    hooks.append(layer.to_out[0].register_forward_pre_hook(record_attention_output))
    _trace_training(pipeline, [ip_tokens], image)
    for hook in hooks:
        hook.remove()
    return activations


def _trace_sampling(
    pipeline: Any, adapter: Any, image_embeds: np.ndarray, uncond_image_embeds: np.ndarray, background: np.ndarray
) -> dict[str, Any]:
    """Inpaint `background` at each example guidance scale, and return the results with the steps of the first seed."""
    import torch

    from weedrepro.generator.models import decode_latents
    from weedrepro.generator.sampler import inpaint

    seed_count = len(EXAMPLE_NOISE_SEEDS)
    mask = np.pad(disc(len(background) - 2 * MASK_PADDING_PX), MASK_PADDING_PX).astype(np.float32)
    inpaint_example = partial(
        inpaint,
        pipeline,
        adapter,
        np.repeat(background[None], seed_count, axis=0),
        np.repeat(mask[None], seed_count, axis=0),
        np.repeat(image_embeds, seed_count, axis=0),
        uncond_image_embeds,
        EXAMPLE_NOISE_SEEDS,
    )
    images_by_scale = [
        inpaint_example(SAMPLER_OPTIONS.model_copy(update={"guidance": scale})) for scale in EXAMPLE_GUIDANCE_SCALES
    ]

    unet_calls = []

    def record_unet_call(module: Any, inputs: Any, output: Any) -> None:
        latent_model_input, timestep = inputs[:2]
        unet_calls.append((latent_model_input[0], timestep, output.sample))

    with pipeline.unet.register_forward_hook(record_unet_call):
        inpaint_example(SAMPLER_OPTIONS)
    latents, timesteps, predictions = (torch.stack(tensors) for tensors in zip(*unet_calls, strict=True))
    velocity = classifier_free_guidance(predictions[:, 0], predictions[:, seed_count], SAMPLER_OPTIONS.guidance)
    alpha_bar = _get_alpha_bar(pipeline, timesteps)
    pred_original_latents = alpha_bar**0.5 * latents - (1 - alpha_bar) ** 0.5 * velocity
    return {
        "by_scale": np.array(images_by_scale),
        "times": timesteps,
        "steps": decode_latents(pipeline.vae, latents),
        "guesses": decode_latents(pipeline.vae, pred_original_latents),
    }


def work_example(output_directory: Path, *, starter: Path, adapter_file: str, encoder: str) -> None:
    """Write the arrays of `worked_example` to `example.npz`, using the base and `adapter_file` in `starter`."""
    import torch
    from safetensors.numpy import load_file

    from weedrepro.dataset.simulated.field import render_example
    from weedrepro.generator.ip_adapter import attach_adapter, load_adapter_weights
    from weedrepro.generator.models import load_base
    from weedrepro.starter import EXAMPLE_FILE

    pipeline = load_base(starter / "base", trainable=True)  # for float32
    adapter = attach_adapter(pipeline.unet, load_adapter_weights(starter / adapter_file, encoder))
    embeddings = load_file(starter / EXAMPLE_FILE)
    image_embeds = embeddings["tokens"]
    uncond_image_embeds = embeddings["blank"]
    background, image, _ = render_example()

    with torch.no_grad():
        all_image_embeds = torch.from_numpy(np.concatenate([uncond_image_embeds[None], image_embeds]))
        uncond_ip_tokens, ip_tokens = adapter.image_proj_model(all_image_embeds.float().to(pipeline.device))
        values = _trace_training(pipeline, [uncond_ip_tokens, ip_tokens], image)
        values |= _trace_attention(pipeline, ip_tokens, image)
        values |= _trace_sampling(pipeline, adapter, image_embeds, uncond_image_embeds, background)
    values |= {"soil": background, "plant": image}
    arrays: dict[str, Any] = {name: torch.as_tensor(value).cpu().numpy() for name, value in values.items()}
    np.savez(output_directory / "example.npz", **arrays)


def worked_example(run: Run) -> SimpleNamespace:
    """Compute the example in the store of `run`, and return its arrays.

    Attributes of the result:
        soil, plant: The background image, and the same image with the plant.
        signal, noised, target: At each of `EXAMPLE_TIMESTEPS`, alpha_bar, the decoded noisy latents and the target.
        predicted: The UNet's predictions at those timesteps, without the reference and with it.
        queries, text_keys, text_values, image_keys, image_values: The inputs of the last cross-attention layer.
        attended: That layer's output before its output projection, as diffusers computes it.
        by_scale: The generated images, for each of `EXAMPLE_GUIDANCE_SCALES` and each of `EXAMPLE_NOISE_SEEDS`.
        times, steps, guesses: For each sampling step, the timestep, the decoded latents and the predicted result.
    """
    example_job = create_job(
        run.store,
        work_example,
        starter=External.from_path(STARTER_DIRECTORY),
        adapter_file=f"adapter_{ENCODER_NAME}.safetensors",
        encoder=load_settings("demo").encoders[ENCODER_NAME].name,
    )
    run.compute([example_job], "Computing the worked example")
    with np.load(example_job.location / "example.npz") as arrays:
        return SimpleNamespace(**arrays)

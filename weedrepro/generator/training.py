"""Train the generator (paper §2.2).

`train_adapter` has the training step, and follows IP-Adapter's tutorial_train_plus.py. Below it are the precomputation
of its inputs, the training of the autoencoder, and `Trainer`, which has the optimizer and the checkpoints.
"""

import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from diffusers import AutoencoderKL, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from torch.nn.attention import SDPBackend, sdpa_kernel

from weedrepro.dataset.annotations import Instance
from weedrepro.dataset.image_io import resize_image
from weedrepro.generator.encoders import ImageEncoder, PerceptualLoss
from weedrepro.generator.ip_adapter import IPAdapter
from weedrepro.generator.models import encode_images, encode_prompt, preprocess_images
from weedrepro.generator.options import PROMPT, DenoisingOptions, TrainingOptions
from weedrepro.generator.steps import Loss, add_noise, squared_error, training_target
from weedrepro.synthesis.matting import flatten_background
from weedrepro.utils.device import create_autocast, halve_batch_size_on_oom, has_limited_memory, needs_loss_scaling
from weedrepro.utils.optim import Checkpoint, Muon
from weedrepro.utils.progress import report_progress, set_progress_range

PRECOMPUTE_BATCH_SIZE = 64
MAX_MATH_ATTENTION_SAMPLE_SIZE = 32

LATENT_NOISE_STD = 0.15  # makes the decoder robust to the UNet's small errors
PERCEPTUAL_LOSS_WEIGHT = 0.2
QUARTER_CROP_PROBABILITY = 0.8

WARMUP_STEPS = 20
MAX_GRADIENT_NORM = 1.0
MAX_NON_FINITE_STEPS = 5


class EmbeddingTable(Protocol):
    """An array, or any other object that returns a new array of embeddings for a list of indices."""

    def __getitem__(self, indices: list[int], /) -> np.ndarray: ...


def train_adapter(
    pipeline: StableDiffusionPipeline,
    adapter: IPAdapter,
    all_latents: np.ndarray,
    all_image_embeds: EmbeddingTable,
    uncond_image_embeds: np.ndarray,
    reference_indices: Sequence[Sequence[int]],
    options: DenoisingOptions,
    seed: int,
    checkpoint_path: Path | None = None,
    loss_function: Loss = squared_error,
    *,
    parameters: Iterable[torch.nn.Parameter] | None = None,
) -> list[float]:
    """Train `adapter` to denoise each target crop given a reference image. Return the loss of every step.

    Args:
        pipeline: The base model, to whose UNet `adapter` is attached.
        all_latents: The latents of the target crops.
        all_image_embeds: The image encoder's embeddings of the reference crops.
        uncond_image_embeds: The embedding that replaces a dropped reference.
        reference_indices: For each target, the indices in `all_image_embeds` to sample its reference from.
        checkpoint_path: The file to save the training state to, and to resume from.
        parameters: The parameters to optimize. The default is the adapter's, which leaves the base frozen.
    """
    unet = pipeline.unet
    device = pipeline.device
    noise_scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    alphas_cumprod = noise_scheduler.alphas_cumprod.to(device)
    prompt_embeds = encode_prompt(pipeline, PROMPT)
    empty_prompt_embeds = encode_prompt(pipeline, "")
    if has_limited_memory(device):
        unet.enable_gradient_checkpointing()
    trainer = Trainer(parameters or adapter.parameters(), len(all_latents), options, seed, checkpoint_path)
    rng = trainer.rng

    for indices in trainer.iterate_batches():
        batch_size = len(indices)
        latents = torch.from_numpy(all_latents[indices]).to(device)

        # Sample the noise, and a random timestep for each image.
        noise = sample_noise(latents, options.tint_noise)
        timestep_fractions = rng.beta(options.noise_bias, 1, batch_size)
        timesteps = torch.from_numpy(timestep_fractions * noise_scheduler.config.num_train_timesteps).long().to(device)

        # Add noise to the latents according to the noise level at each timestep (the forward diffusion process).
        alpha_bar = alphas_cumprod[timesteps].reshape(-1, 1, 1, 1)
        noisy_latents = add_noise(latents, noise, alpha_bar)
        target = training_target(latents, noise, alpha_bar, noise_scheduler.config.prediction_type)

        # Conditioning dropout: image only, both, or text only, each with probability `options.dropout`.
        uniform_samples = rng.random(batch_size)
        drop_image_embed = uniform_samples < 2 * options.dropout
        drop_text = (options.dropout <= uniform_samples) & (uniform_samples < 3 * options.dropout)

        candidates = [reference_indices[index] for index in indices]
        references = [choices[int(rng.integers(len(choices)))] for choices in candidates]
        reference_embeds = all_image_embeds[references]
        reference_embeds[drop_image_embed] = uncond_image_embeds
        image_embeds = torch.from_numpy(reference_embeds).to(device).float()
        text_embeds = torch.cat([empty_prompt_embeds if drop else prompt_embeds for drop in drop_text])

        # Predict the noise and backpropagate the loss. `rows` is the whole batch unless that has run out of memory.
        for rows in trainer.iterate_micro_batches(batch_size):
            try:
                with create_autocast(device):
                    ip_tokens = adapter.image_proj_model(image_embeds[rows])[:, None].to(unet.dtype)
                    encoder_hidden_states = (text_embeds[rows], [ip_tokens])
                    with _select_unet_kernels(unet):
                        noise_pred = unet(noisy_latents[rows].to(unet.dtype), timesteps[rows], encoder_hidden_states)[0]
                    loss = loss_function(noise_pred.float(), target[rows], alpha_bar[rows])
                trainer.backward(loss)
            except RuntimeError as error:
                noise_pred = loss = None  # releases the activations of the failed pass
                trainer.halve_micro_batch_size(error)
        trainer.step()
    return trainer.losses


def sample_noise(latents: torch.Tensor, offset_std: float) -> torch.Tensor:
    """Return Gaussian noise like `latents`, plus offset noise of `offset_std` inside the inscribed circle.

    To remove the offset, the model must infer the soil's color from the corners. Inpainting needs that ability, and
    a small model does not learn it otherwise.
    """
    coordinates = torch.linspace(-1, 1, latents.shape[-1], device=latents.device)
    is_in_circle = coordinates**2 + coordinates[:, None] ** 2 < 1
    noise = torch.randn_like(latents)
    offsets = offset_std * torch.randn_like(latents[..., :1, :1])  # one per sample and channel
    return noise + offsets * is_in_circle


@contextmanager
def _select_unet_kernels(unet: UNet2DConditionModel) -> Iterator[None]:
    """Select the fastest precision and attention kernel for a training pass of `unet` inside the block."""
    is_small_on_cpu = unet.device.type == "cpu" and unet.config.sample_size <= MAX_MATH_ATTENTION_SAMPLE_SIZE
    with ExitStack() as stack:
        if unet.dtype != torch.float32:  # it is in half precision already, and autocast would upcast every norm
            stack.enter_context(torch.autocast(unet.device.type, enabled=False))
        if is_small_on_cpu and not has_limited_memory(unet.device):  # here, the fused backward pass is slower
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


# Precomputed inputs. The autoencoder and the image encoder are frozen, so each crop passes through them only once.


def _write_memmap(batches: Iterable[np.ndarray], directory: Path) -> np.ndarray:
    """Concatenate `batches` in a temporary file in `directory`, and return it as a read-only memory map.

    The file is deleted with the map, even if the process is killed. It is filled by ordinary writes, so that a full
    disk raises `OSError` and not a bus error.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        row_count = 0
        for batch in batches:
            file.write(batch.tobytes())
            row_count += len(batch)
        file.flush()
        return np.memmap(file, batch.dtype, mode="r", shape=(row_count, *batch.shape[1:]))


def _split_into_batches(images: np.ndarray) -> list[np.ndarray]:
    """Return consecutive views of `images`, of at most `PRECOMPUTE_BATCH_SIZE` images each."""
    return [images[start : start + PRECOMPUTE_BATCH_SIZE] for start in range(0, len(images), PRECOMPUTE_BATCH_SIZE)]


def _crop_target(
    instance: Instance, resolution: int, margin: float | None, color_histogram: np.ndarray | None
) -> np.ndarray:
    """Return the square crop of `instance` to train on. With a `color_histogram`, its background is made uniform."""
    if color_histogram is None:
        return instance.square(resolution, margin)
    # Matting at twice the resolution preserves thin leaves.
    crop = flatten_background(instance.square(2 * resolution, margin), color_histogram)
    return resize_image(crop, (resolution, resolution))


def iterate_target_batches(
    instances: Sequence[Instance], resolution: int, margin: float | None, color_histogram: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """Yield the target crops of `instances` at `resolution`, in batches. A `margin` of None crops inside the box."""
    for batch in batched(instances, PRECOMPUTE_BATCH_SIZE):  # noqa: B911
        yield np.array([_crop_target(instance, resolution, margin, color_histogram) for instance in batch])


def precompute_dihedral_images(image_batches: Iterable[np.ndarray], directory: Path) -> np.ndarray:
    """Return the images of `image_batches` in each of their 8 flips and rotations, memory-mapped in `directory`.

    With n images, row `k * n + i` is transform k of image i.
    """
    images = _write_memmap(image_batches, directory)
    transformed_batches = (
        np.rot90(batch[:, ::row_step], rotation_count, axes=(1, 2))
        for row_step in (1, -1)
        for rotation_count in range(4)
        for batch in _split_into_batches(images)
    )
    return _write_memmap(transformed_batches, directory)


def precompute_latents(
    vae: AutoencoderKL, image_batches: Iterable[np.ndarray] | np.ndarray, directory: Path
) -> np.ndarray:
    """Return the latents of `image_batches`, or of one array of images, memory-mapped in `directory`."""
    if isinstance(image_batches, np.ndarray):
        image_batches = _split_into_batches(image_batches)
    return _write_memmap((encode_images(vae, batch).cpu().numpy() for batch in image_batches), directory)


def precompute_image_embeds(image_encoder: ImageEncoder, instances: Sequence[Instance], directory: Path) -> np.ndarray:
    """Return the embeddings of the crops of `instances`, memory-mapped in `directory`."""
    batches = batched(instances, PRECOMPUTE_BATCH_SIZE)  # noqa: B911
    embedding_batches = (image_encoder.encode([instance.crop() for instance in batch]) for batch in batches)
    with set_progress_range(0, 0):
        return _write_memmap(embedding_batches, directory)


# The compact base's autoencoder. The paper does not train one.


def train_autoencoder(
    vae: AutoencoderKL,
    all_images: np.ndarray,
    options: TrainingOptions,
    seed: int,
    checkpoint_path: Path | None = None,
    perceptual_loss: PerceptualLoss | None = None,
) -> list[float]:
    """Train `vae` to reconstruct rotated crops of the square uint8 `all_images`. Return the loss of every step."""
    trainer = Trainer(vae.parameters(), len(all_images), options, seed, checkpoint_path)
    rng = trainer.rng
    for indices in trainer.iterate_batches():
        images = preprocess_images(all_images[indices], vae.device).rot90(int(rng.integers(4)), (2, 3))
        # Quarter crops are cheap. Occasional whole images keep the group norms calibrated for the full resolution.
        if rng.random() < QUARTER_CROP_PROBABILITY:
            crop_side = images.shape[-1] // 2
            x, y = rng.integers(crop_side + 1, size=2)
            images = images[..., y : y + crop_side, x : x + crop_side]
        else:
            images = images[: max(2, len(images) // 3)]
        trainer.train_on_batch(partial(_compute_autoencoder_loss, vae, perceptual_loss), images)
    return trainer.losses


def _compute_autoencoder_loss(
    vae: AutoencoderKL, perceptual_loss: PerceptualLoss | None, images: torch.Tensor
) -> torch.Tensor:
    """Return the reconstruction loss of `vae` on `images`, plus the penalties that regularize its latents."""
    posterior = vae.encode(images.contiguous()).latent_dist
    latents = posterior.mean.float()
    reconstructions = vae.decode(latents + LATENT_NOISE_STD * torch.randn_like(latents)).sample.float()
    error = reconstructions - images
    feature_loss = perceptual_loss(reconstructions, images) if perceptual_loss else 0
    edge_loss = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
    # Only the total variance of the channels is constrained. Fine detail gets little of it, and so is generated last.
    moment_penalty = latents.mean((0, 2, 3)).square().mean() + (latents.std() - 1).square()
    logvar_penalty = (posterior.logvar.float() - 2 * np.log(LATENT_NOISE_STD)).square().mean()
    pixel_loss = error.abs().mean() + 3 * error.square().mean()
    reconstruction_loss = pixel_loss + edge_loss / 2 + PERCEPTUAL_LOSS_WEIGHT * feature_loss
    return reconstruction_loss + 0.1 * moment_penalty + 0.002 * logvar_penalty


class Trainer:
    """Shuffling, optimization, gradient accumulation and checkpoints for a loop over `sample_count` samples.

    A loop that takes all its random numbers from `rng` and from torch's global generator resumes exactly from
    `checkpoint_path`. A batch that does not fit in memory is split into micro-batches, whose gradients add up to the
    same step.
    """

    def __init__(
        self,
        parameters: Iterable[torch.nn.Parameter],
        sample_count: int,
        options: TrainingOptions,
        seed: int,
        checkpoint_path: Path | None = None,
    ) -> None:
        self.parameters = torch.nn.ParameterList(parameter.requires_grad_() for parameter in dict.fromkeys(parameters))
        self.device = self.parameters[0].device
        self.options = options
        self.losses: list[float] = []
        self.micro_batch_size = sys.maxsize

        self.rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        self.torch_rng: Any = {"cuda": torch.cuda, "mps": torch.mps}.get(self.device.type, torch)
        steps_per_epoch = math.ceil(sample_count / options.batch_size)
        self.index_batches: list[np.ndarray] = []
        for _ in range(options.epochs):
            self.index_batches += np.array_split(self.rng.permutation(sample_count), steps_per_epoch)

        self.optimizer: torch.optim.Optimizer
        if options.optimiser == "muon":
            self.optimizer = Muon(self.parameters, options.learning_rate, options.weight_decay)
        else:
            self.optimizer = torch.optim.AdamW(
                self.parameters, options.learning_rate, weight_decay=options.weight_decay, fused=True
            )
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")  # the scaler may skip the first step
        get_lr_factor = partial(_compute_lr_factor, options.schedule, len(self.index_batches))
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, get_lr_factor)
        self.scaler = torch.amp.GradScaler(enabled=needs_loss_scaling(self.device))

        self.checkpoint = Checkpoint(checkpoint_path)
        if state := self.checkpoint.load():
            self.load_state_dict(state)

    def iterate_batches(self) -> Iterator[np.ndarray]:
        """Yield the sample indices of each remaining step. Raise `FloatingPointError` if a weight ends non-finite."""
        yield from self.index_batches[len(self.losses) :]
        if not all(parameter.isfinite().all() for parameter in self.parameters):
            raise FloatingPointError("The weights became NaN or infinite in the last steps.")

    def iterate_micro_batches(self, batch_size: int) -> Iterator[slice]:
        """Yield slices that cover a batch of `batch_size`. After `halve_micro_batch_size`, start again from row 0."""
        self._batch_size = batch_size
        self._restart_batch()
        while self._next_row < batch_size:
            start = self._next_row
            self._row_count = min(self.micro_batch_size, batch_size - start)
            self._next_row += self._row_count
            yield slice(start, self._next_row)

    def _restart_batch(self) -> None:
        """Discard the gradients and the loss that have been accumulated."""
        self.optimizer.zero_grad()
        self._batch_loss = torch.zeros((), device=self.device)
        self._next_row = 0

    def backward(self, loss: torch.Tensor) -> None:
        """Accumulate the gradients of the current micro-batch's mean `loss`, weighted by its fraction of the batch."""
        weighted_loss = loss * (self._row_count / self._batch_size)
        self.scaler.scale(weighted_loss).backward()
        self._batch_loss += weighted_loss.detach()

    def halve_micro_batch_size(self, error: RuntimeError) -> None:
        """Restart the batch with smaller micro-batches. Re-raise `error` if that cannot help."""
        self.micro_batch_size = halve_batch_size_on_oom(min(self.micro_batch_size, self._batch_size), error)
        self._restart_batch()

    def step(self) -> None:
        """Apply the accumulated gradients, record the loss, and save a checkpoint if one is due."""
        if self.options.clip_gradients:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.lr_scheduler.step()
        self.losses.append(self._batch_loss.item())
        recent_losses = self.losses[-MAX_NON_FINITE_STEPS:]
        if len(recent_losses) == MAX_NON_FINITE_STEPS and not np.isfinite(recent_losses).any():
            raise FloatingPointError(f"The loss has been NaN or infinite for {MAX_NON_FINITE_STEPS} steps.")
        self.checkpoint.save_if_due(self.state_dict)
        report_progress(len(self.losses) / len(self.index_batches))

    def train_on_batch(self, compute_loss: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> None:
        """Take one optimizer step on `compute_loss(*tensors)`, in mixed precision and in micro-batches if needed."""
        for rows in self.iterate_micro_batches(len(tensors[0])):
            try:
                with create_autocast(self.device):
                    loss: Any = compute_loss(*(tensor[rows] for tensor in tensors))
                self.backward(loss)
            except RuntimeError as error:
                loss = None  # releases the activations of the failed pass
                self.halve_micro_batch_size(error)
        self.step()

    def state_dict(self) -> dict[str, Any]:
        """Return everything that is needed to resume after the last step."""
        return {
            "parameters": self.parameters.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "lr_scheduler": self.lr_scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "numpy_rng": self.rng.bit_generator.state,
            "torch_rng": self.torch_rng.get_rng_state(),
            "losses": self.losses,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` that `state_dict` returned."""
        self.parameters.load_state_dict(state["parameters"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.lr_scheduler.load_state_dict(state["lr_scheduler"])
        self.scaler.load_state_dict(state["scaler"])
        self.rng.bit_generator.state = state["numpy_rng"]
        self.torch_rng.set_rng_state(state["torch_rng"])
        self.losses = state["losses"]


def _compute_lr_factor(schedule: str, step_count: int, step: int) -> float:
    """Return the learning rate's factor at `step` of `step_count`. A linear `schedule` warms up, holds and decays."""
    if schedule == "constant":
        return 1.0
    completed_fraction = step / max(step_count, 1)
    return min((step + 1) / WARMUP_STEPS, 1, 1.6 * (1 - completed_fraction))

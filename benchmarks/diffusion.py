"""Time inpainting and adapter training against stock diffusers, on SD 1.5 and ViT-H/14 with random weights."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, DPMSolverSDEScheduler, StableDiffusionInpaintPipeline
from PIL import Image
from timing import BenchmarkOptions, BenchmarkResult, measure_alternately, time_call
from torch.utils.flop_counter import FlopCounterMode
from transformers import CLIPImageProcessor, CLIPVisionModelWithProjection

from weedrepro.dataset.annotations import Instance, list_instances
from weedrepro.dataset.reading import read_dataset
from weedrepro.dataset.simulated.field import write_field
from weedrepro.generator.encoders import load_encoder
from weedrepro.generator.ip_adapter import attach_adapter, load_adapter_weights
from weedrepro.generator.models import get_native_resolution, load_base
from weedrepro.generator.options import PROMPT, DenoisingOptions, EncoderOptions, SamplerOptions
from weedrepro.generator.sampler import InpaintingTask, generate_patches
from weedrepro.generator.training import (
    iterate_target_batches,
    precompute_image_embeds,
    precompute_latents,
    train_adapter,
)
from weedrepro.settings import load_settings
from weedrepro.synthesis.sites import disc
from weedrepro.utils.device import create_autocast, get_compute_dtype, get_device
from weedrepro.utils.progress import time_loops

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from architectures import get_fastest_device, save_ip_adapter, save_stable_diffusion  # noqa: E402

os.environ.setdefault("WEEDREPRO_DEVICE", "auto")
logging.disable(logging.WARNING)  # the mock tokenizer has one token per character, so the prompt gets truncated

SITE_SIDES_PX = range(64, 513, 64)  # the paper gives their range but not their distribution, so it is uniform here
PAPER_CROP_COUNT = 21_000
PAPER_EPOCHS = 50
PAPER_SAMPLER_STEPS = 20
ADAPTER_FILE_NAME = "ip-adapter-plus_sd15.safetensors"


def measure_teraflops(function: Callable[[], torch.Tensor]) -> float:
    """Return the TFLOP/s of `function`, from the median time of three bursts of three calls."""

    def run_burst() -> None:
        for _ in range(3):
            output = function()
        output.sum().item()  # waits for the device

    with FlopCounterMode(display=False) as counter:
        function().sum().item()
    seconds_per_call = median(time_call(run_burst) for _ in range(3)) / 3
    return counter.get_total_flops() / seconds_per_call / 1e12


class DiffusionBenchmark:
    """The same random weights, loaded both into weedrepro's generator and into a stock diffusers pipeline."""

    def __init__(self, options: BenchmarkOptions) -> None:
        self.working_directory = options.working_directory
        self.repeat_count = options.repeat_count
        self.device = get_device()
        self.dtype = get_compute_dtype(self.device)
        self.uses_gpu = self.device.type == "cuda"

        base_directory = self.working_directory / "sd"
        self.adapter_directory = self.working_directory / "models"
        encoder_directory = self.adapter_directory / "image_encoder"
        torch.manual_seed(0)
        with get_fastest_device():
            unet = save_stable_diffusion(base_directory, options.is_full_size)
            save_ip_adapter(self.working_directory, unet, options.is_full_size)
        write_field(self.working_directory / "field", image_count=30, seed=0)
        self.instances = list_instances(read_dataset(self.working_directory / "field").photos)

        self.pipeline = load_base(base_directory)
        self.adapter_weights = load_adapter_weights(self.adapter_directory / ADAPTER_FILE_NAME, "")
        self.image_encoder = load_encoder(
            EncoderOptions(label="", library="transformers", model=str(encoder_directory))
        )
        self.side_px = get_native_resolution(self.pipeline)
        self.latent_side = self.side_px // 8

        stock_encoder = CLIPVisionModelWithProjection.from_pretrained(encoder_directory, dtype=self.dtype)
        encoder_side_px = stock_encoder.config.image_size
        self.stock_pipeline = StableDiffusionInpaintPipeline.from_pretrained(
            base_directory,
            image_encoder=stock_encoder,
            feature_extractor=CLIPImageProcessor(size=encoder_side_px, crop_size=encoder_side_px),
            safety_checker=None,
            dtype=self.dtype,
        ).to(self.device)
        self.load_stock_adapter()
        self.stock_pipeline.set_progress_bar_config(disable=True)
        self.scheduler_config = self.stock_pipeline.scheduler.config

    def load_stock_adapter(self) -> None:
        """Load the initial IP-Adapter weights into the stock pipeline."""
        self.stock_pipeline.load_ip_adapter(
            str(self.adapter_directory), "", ADAPTER_FILE_NAME, image_encoder_folder=None
        )

    def create_tasks(self, sides_px: list[int]) -> list[InpaintingTask]:
        """Return an inpainting task for each of `sides_px`, with a circular mask of that diameter."""
        return [
            InpaintingTask(instance.square(side_px + 20, 1.0), np.pad(disc(side_px), 10), instance, seed)
            for seed, (side_px, instance) in enumerate(zip(sides_px, self.instances, strict=False))
        ]

    def create_latent_aligned_tasks(self, task_count: int) -> list[InpaintingTask]:
        """Return `task_count` tasks whose mask consists of 8 x 8 blocks, so that any downsampling method agrees."""
        mask = np.pad(disc(self.latent_side - 2), 1).repeat(8, axis=0).repeat(8, axis=1)
        return [
            InpaintingTask(instance.square(self.side_px, 1.0), mask, instance, seed)
            for seed, instance in enumerate(self.instances[:task_count])
        ]

    def inpaint_with_stock(self, task: InpaintingTask, is_exact: bool) -> np.ndarray:
        """Inpaint one `task` with the stock pipeline. `is_exact` selects the paper's SDE scheduler and adapter mask."""
        pipeline = self.stock_pipeline
        size_wh = (self.side_px, self.side_px)
        mask = Image.fromarray(task.mask).resize(size_wh, Image.Resampling.NEAREST)
        adapter_mask = torch.from_numpy(np.array(mask, np.float32))[None, None].to(self.device)
        pipeline.set_ip_adapter_scale(0.8)
        if is_exact:
            pipeline.scheduler = DPMSolverSDEScheduler.from_config(self.scheduler_config, noise_sampler_seed=task.seed)
        else:
            pipeline.scheduler = DPMSolverMultistepScheduler.from_config(self.scheduler_config)
        generator = torch.Generator().manual_seed(task.seed)
        latents = torch.randn(1, 4, self.latent_side, self.latent_side, generator=generator)
        output = pipeline(
            PROMPT,
            Image.fromarray(task.background).resize(size_wh, Image.Resampling.LANCZOS),
            mask,
            ip_adapter_image=Image.fromarray(task.reference.crop()),
            negative_prompt=SamplerOptions().negative_prompt,
            num_inference_steps=PAPER_SAMPLER_STEPS,
            guidance_scale=2.0,
            latents=latents.to(self.device, self.dtype),
            cross_attention_kwargs={"ip_adapter_masks": [adapter_mask]} if is_exact else None,
        )
        return np.array(output.images[0].resize(task.mask.shape, Image.Resampling.LANCZOS))

    def measure_generation(self, name: str, tasks: list[InpaintingTask], options: SamplerOptions) -> BenchmarkResult:
        """Measure the seconds per generated weed on `tasks`, with weedrepro's sampler set to `options`."""
        adapter = attach_adapter(self.pipeline.unet, self.adapter_weights)
        is_exact = options.steps == PAPER_SAMPLER_STEPS
        stock_tasks = tasks[: 2 if self.uses_gpu else 1]  # the stock pipeline's time does not depend on the site

        def time_stock_generation() -> float:
            start_time = time.perf_counter()
            for task in stock_tasks:
                self.inpaint_with_stock(task, is_exact)
            return (time.perf_counter() - start_time) / len(stock_tasks)

        def time_weedrepro_generation() -> float:
            return time_call(
                lambda: generate_patches(self.pipeline, adapter, self.image_encoder, tasks, options)
            ) / len(tasks)

        if self.uses_gpu:  # warm up: CUDA kernels are selected and loaded on first use
            self.inpaint_with_stock(tasks[0], is_exact=False)
            generate_patches(self.pipeline, adapter, self.image_encoder, tasks, options.model_copy(update={"steps": 2}))
        result = measure_alternately(
            name,
            time_stock_generation,
            time_weedrepro_generation,
            self.repeat_count,
            uses_gpu=self.uses_gpu,
            in_subprocess=False,
        )
        if is_exact:
            result.comment = self.describe_unet_throughput(options.batch_size)
        return result

    @torch.no_grad()
    def describe_unet_throughput(self, batch_size: int) -> str:
        """Return a sentence that compares the UNet's TFLOP/s at `batch_size` with that of a large matrix product."""
        unet = self.pipeline.unet
        sample_normal = partial(torch.randn, device=self.device, dtype=self.dtype)
        row_count = 2 * batch_size if self.uses_gpu else 2  # classifier-free guidance doubles the batch
        latents = sample_normal(row_count, 4, self.latent_side, self.latent_side)
        prompt_embeds = sample_normal(row_count, 77, unet.config.cross_attention_dim)
        image_embeds = sample_normal(row_count, 1, 16, unet.config.cross_attention_dim)
        matrix_side = 8192 if self.uses_gpu else 2048
        matrix = sample_normal(matrix_side, matrix_side)

        unet_teraflops = measure_teraflops(lambda: unet(latents, 500, (prompt_embeds, [image_embeds])).sample)
        matmul_teraflops = measure_teraflops(lambda: torch.mm(matrix, matrix))
        return (
            f"the UNet runs at {unet_teraflops:.3g} TFLOP/s, {unet_teraflops / matmul_teraflops:.0%} "
            f"of the {matmul_teraflops:.3g} of a matrix product"
        )

    def train_with_stock(self, instances: list[Instance], options: DenoisingOptions) -> tuple[float, list[float]]:
        """Train the stock adapter for one epoch on `instances`. Return the median seconds per step, and the losses.

        It consumes the same random numbers as weedrepro's loop, so the losses are comparable. Image preprocessing is
        not timed, because a data loader would do it in the background.
        """
        pipeline = self.stock_pipeline
        self.load_stock_adapter()
        pipeline.unet.requires_grad_(False)
        adapter_parameters = [
            parameter
            for name, parameter in pipeline.unet.named_parameters()
            if "_ip." in name or "encoder_hid_proj" in name
        ]
        for parameter in adapter_parameters:
            parameter.requires_grad_(True)
            parameter.data = parameter.data.float()
        optimizer = torch.optim.AdamW(adapter_parameters, options.learning_rate, weight_decay=options.weight_decay)
        scaler = torch.amp.GradScaler(enabled=self.uses_gpu)
        noise_scheduler = DDPMScheduler.from_config(self.scheduler_config)

        target_crops = [Image.fromarray(instance.square(self.side_px, None)) for instance in instances]
        all_images = pipeline.image_processor.preprocess(target_crops)
        reference_crops = [instance.crop() for instance in instances]
        all_clip_images = pipeline.feature_extractor(reference_crops, return_tensors="pt").pixel_values

        rng = np.random.default_rng(0)
        torch.manual_seed(0)
        losses = []
        step_durations = []
        for indices in np.split(rng.permutation(len(instances)), len(instances) // options.batch_size):
            images = all_images[indices]
            clip_images = all_clip_images[indices]
            start_time = time.perf_counter()
            with torch.no_grad():
                latents = pipeline.vae.encode(images.to(self.device, self.dtype)).latent_dist.sample(torch.Generator())
                latents = latents.float().contiguous() * pipeline.vae.config.scaling_factor
                clip_output = pipeline.image_encoder(clip_images.to(self.device, self.dtype), output_hidden_states=True)
                image_embeds = clip_output.hidden_states[-2][:, None]
                prompt_embeds = pipeline.encode_prompt([PROMPT] * len(indices), self.device, 1, False)[0]

            noise = torch.randn_like(latents)
            torch.randn_like(latents[..., :1, :1])  # discarded: weedrepro samples offset noise here
            timesteps = torch.from_numpy(1000 * rng.beta(1, 1, len(indices))).long().to(self.device)
            rng.random(len(indices))  # discarded: weedrepro samples conditioning dropout here
            with create_autocast(self.device):
                noisy_latents = noise_scheduler.add_noise(latents, noise, timesteps)
                noise_pred = pipeline.unet(
                    noisy_latents, timesteps, prompt_embeds, added_cond_kwargs={"image_embeds": [image_embeds]}
                ).sample
            loss = torch.nn.functional.mse_loss(noise_pred.float(), noise)

            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.item())
            step_durations.append(time.perf_counter() - start_time)
        return median(step_durations[1:]), losses  # the first step includes warm-up

    def measure_adapter_training(self) -> BenchmarkResult:
        """Measure the training time, extrapolated from the median step to the paper's crops and epochs."""
        batch_size = 8 if self.uses_gpu else 1
        step_count = 8 if self.uses_gpu else 3
        options = DenoisingOptions(epochs=1, dropout=0, clip_gradients=False, batch_size=batch_size)
        instances = self.instances[: batch_size * step_count]
        paper_step_count = PAPER_CROP_COUNT * PAPER_EPOCHS / batch_size
        losses: dict[str, list[float]] = {}

        def time_stock_training() -> float:
            seconds_per_step, losses["stock"] = self.train_with_stock(instances, options)
            return seconds_per_step * paper_step_count

        def time_weedrepro_training() -> float:
            start_time = time.perf_counter()
            target_batches = iterate_target_batches(instances, self.side_px, margin=None)
            latents = precompute_latents(self.pipeline.vae, target_batches, self.working_directory)
            image_embeds = precompute_image_embeds(self.image_encoder, instances, self.working_directory)
            encoding_seconds_per_crop = (time.perf_counter() - start_time) / len(instances)
            adapter = attach_adapter(self.pipeline.unet, self.adapter_weights, trainable=True)
            reference_indices = [[index] for index in range(len(instances))]  # each crop is its own reference
            uncond_image_embeds = self.image_encoder.encode_unconditional()
            with time_loops() as timer:
                losses["weedrepro"] = train_adapter(
                    self.pipeline, adapter, latents, image_embeds, uncond_image_embeds, reference_indices, options, 0
                )
            seconds_per_step = timer.estimate_seconds() / len(losses["weedrepro"])
            return encoding_seconds_per_crop * PAPER_CROP_COUNT + seconds_per_step * paper_step_count

        result = measure_alternately(
            "adapter_training",
            time_stock_training,
            time_weedrepro_training,
            self.repeat_count,
            uses_gpu=self.uses_gpu,
            in_subprocess=False,
        )
        max_relative_error = np.abs(np.divide(losses["stock"], losses["weedrepro"]) - 1).max()
        result.comment = f"each step's loss is within {max_relative_error:.2%} of the baseline's"
        return result


def run_benchmarks(names: list[str], options: BenchmarkOptions) -> Iterator[BenchmarkResult]:
    """Build the models, and yield the results of the benchmarks in `names`."""
    benchmark = DiffusionBenchmark(options)
    fast_sampler = load_settings("gpu").planned_sampler
    exact_sampler = load_settings("paper").sampler.model_copy(update={"mask_blur": 0})
    task_multiplier = 8 if benchmark.uses_gpu else 1
    generation_cases = {
        "generation_fast": (benchmark.create_tasks([*SITE_SIDES_PX] * task_multiplier), fast_sampler),
        "generation_fast_512": (benchmark.create_tasks([512] * 2 * task_multiplier), fast_sampler),
        "generation_exact": (benchmark.create_latent_aligned_tasks(2 * task_multiplier), exact_sampler),
    }
    for name in names:
        if name in generation_cases:
            yield benchmark.measure_generation(name, *generation_cases[name])
        else:
            yield benchmark.measure_adapter_training()

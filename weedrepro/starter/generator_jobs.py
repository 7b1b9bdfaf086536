"""The jobs that pretrain the compact base and its adapters on procedurally generated plants."""

from pathlib import Path
from typing import Any

import numpy as np

from weedrepro.dataset.simulated.field import load_specimen_crops
from weedrepro.generator.options import DenoisingOptions, EncoderOptions, TrainingOptions

PRETRAINING_SEED = 0
TRAIT_NOISE_STD = 0.1  # an adapter will estimate the traits imperfectly


def pretrain_autoencoder(output_directory: Path, *, specimens: Path, classifier: str, options: TrainingOptions) -> None:
    """Train and save the compact autoencoder on `specimens`, with a perceptual loss from the timm `classifier`."""
    import torch

    from weedrepro.generator.encoders import PerceptualLoss
    from weedrepro.generator.models import create_compact_autoencoder
    from weedrepro.generator.training import train_autoencoder
    from weedrepro.utils.device import get_device

    torch.manual_seed(PRETRAINING_SEED)
    vae = create_compact_autoencoder().to(get_device())
    images = np.load(specimens / "images.npy")
    checkpoint_path = output_directory / "training.checkpoint"
    losses = train_autoencoder(vae, images, options, PRETRAINING_SEED, checkpoint_path, PerceptualLoss(classifier))
    np.save(output_directory / "losses.npy", losses)
    vae.save_pretrained(output_directory)


class NoisyTraitTable:
    """A tensor of `traits` that adds new Gaussian noise to the rows that are read from it."""

    def __init__(self, traits: Any) -> None:
        self.traits = traits

    def __getitem__(self, indices: list[int]) -> np.ndarray:
        import torch

        rows = self.traits[indices]
        return (rows + TRAIT_NOISE_STD * torch.randn_like(rows)).cpu().numpy()


def pretrain_base(output_directory: Path, *, specimens: Path, autoencoder: Path, options: DenoisingOptions) -> None:
    """Train the compact UNet on `specimens`, conditioned on each plant's true traits.

    A teacher network maps the traits to IP tokens. No image encoder is involved, so the base favors none of them.
    Besides the base, write the teacher's tokens and the attention projections, which `pretrain_adapter` uses.
    """
    import torch
    from diffusers import AutoencoderKL

    from weedrepro.generator.ip_adapter import (
        IP_TOKEN_COUNT,
        IPAdapter,
        attach_adapter,
        initialize_adapter_weights,
        save_adapter_weights,
    )
    from weedrepro.generator.models import COMPACT_CROSS_ATTENTION_DIM, encode_images, load_base, save_compact_base
    from weedrepro.generator.training import train_adapter

    torch.manual_seed(PRETRAINING_SEED)
    images = np.load(specimens / "images.npy")
    base_directory = output_directory / "base"
    save_compact_base(base_directory, AutoencoderKL.from_pretrained(autoencoder), resolution=images.shape[1])
    pipeline = load_base(base_directory, trainable=True)
    base_weight_names = list(pipeline.unet.state_dict())
    adapter = attach_adapter(pipeline.unet, initialize_adapter_weights(pipeline.unet, embedding_dim=1))

    traits = torch.from_numpy(np.load(specimens / "traits.npy")).to(pipeline.device)
    traits = torch.nn.functional.pad(traits, (0, 1), value=1.0)  # so that only the unconditional input is all zeros
    uncond_traits = torch.zeros_like(traits[:1])
    teacher = torch.nn.Sequential(
        torch.nn.Linear(traits.shape[1], 128),
        torch.nn.GELU(),
        torch.nn.Linear(128, IP_TOKEN_COUNT * COMPACT_CROSS_ATTENTION_DIM),
        torch.nn.Unflatten(1, (IP_TOKEN_COUNT, COMPACT_CROSS_ATTENTION_DIM)),
        torch.nn.LayerNorm(COMPACT_CROSS_ATTENTION_DIM, elementwise_affine=False),
    ).to(pipeline.device)

    losses = train_adapter(
        pipeline,
        IPAdapter(teacher, adapter.attn_processors),
        all_latents=encode_images(pipeline.vae, images).cpu().numpy(),
        all_image_embeds=NoisyTraitTable(traits),
        uncond_image_embeds=uncond_traits.cpu().numpy(),
        reference_indices=[[index] for index in range(len(images))],
        options=options,
        seed=PRETRAINING_SEED,
        checkpoint_path=output_directory / "training.checkpoint",
        parameters=[*pipeline.unet.parameters(), *teacher.parameters()],
    )
    np.save(output_directory / "losses.npy", losses)
    with torch.no_grad():
        np.save(output_directory / "tokens.npy", teacher(traits).half().cpu().numpy())
        np.save(output_directory / "blank.npy", teacher(uncond_traits)[0].cpu().numpy())
    save_adapter_weights(adapter.export_weights(), output_directory / "attention.safetensors", encoder_name="")

    # Save the UNet without the adapter's attention processors.
    trained_weights = pipeline.unet.state_dict()
    output_pipeline = load_base(base_directory, trainable=True)
    output_pipeline.unet.load_state_dict({name: trained_weights[name] for name in base_weight_names})
    output_pipeline.to("cpu", torch.float16).save_pretrained(base_directory)


def encode_specimens(output_directory: Path, *, specimens: Path, encoder: EncoderOptions, count: int) -> None:
    """Write the embeddings by `encoder` of the first `count` `specimens`, and its unconditional embedding."""
    from weedrepro.generator.encoders import load_encoder

    image_encoder = load_encoder(encoder)
    np.save(output_directory / "tokens.npy", image_encoder.encode(load_specimen_crops(specimens, count)))
    np.save(output_directory / "blank.npy", image_encoder.encode_unconditional())


def _load_embeddings(directory: Path) -> np.ndarray:
    """Return the unconditional embedding in `directory` as row 0, followed by the embeddings of the specimens."""
    return np.concatenate([np.load(directory / "blank.npy")[None], np.load(directory / "tokens.npy")])


def pretrain_adapter(
    output_directory: Path, *, pretrained: Path, encoded: Path, encoder: str, options: TrainingOptions
) -> None:
    """Train a resampler to map the image embeddings in `encoded` to the teacher's IP tokens in `pretrained`.

    The traits do not include the pose, so the adapter learns the species and leaves the pose to the seed.
    """
    import torch

    from weedrepro.generator.ip_adapter import (
        attach_adapter,
        initialize_adapter_weights,
        load_adapter_weights,
        save_adapter_weights,
    )
    from weedrepro.generator.models import load_base
    from weedrepro.generator.training import Trainer

    torch.manual_seed(PRETRAINING_SEED)
    pipeline = load_base(pretrained / "base")
    all_image_embeds = _load_embeddings(encoded)
    all_teacher_tokens = _load_embeddings(pretrained)
    pretrained_weights = load_adapter_weights(pretrained / "attention.safetensors", encoder_name="")
    weights = initialize_adapter_weights(pipeline.unet, all_image_embeds.shape[2])
    weights |= {name: tensor for name, tensor in pretrained_weights.items() if name.startswith("ip_adapter.")}
    adapter = attach_adapter(pipeline.unet, weights, trainable=True)
    resampler = adapter.image_proj_model

    def compute_loss(image_embeds: torch.Tensor, teacher_tokens: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(resampler(image_embeds).float(), teacher_tokens)

    checkpoint_path = output_directory / "training.checkpoint"
    trainer = Trainer(resampler.parameters(), len(all_image_embeds), options, PRETRAINING_SEED, checkpoint_path)
    for indices in trainer.iterate_batches():
        rows = np.append(indices, 0)  # every batch includes the unconditional embedding
        image_embeds = torch.from_numpy(all_image_embeds[rows]).float().to(pipeline.device)
        teacher_tokens = torch.from_numpy(all_teacher_tokens[rows]).float().to(pipeline.device)
        trainer.train_on_batch(compute_loss, image_embeds, teacher_tokens)
    np.save(output_directory / "losses.npy", trainer.losses)

    float16_weights = {name: tensor.half() for name, tensor in adapter.export_weights().items()}
    adapter_path = output_directory / "adapter.safetensors"
    save_adapter_weights(float16_weights, adapter_path, encoder, base_directory=pretrained / "base")

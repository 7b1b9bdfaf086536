"""Frozen image networks: the encoders that an adapter is conditioned on, and a classifier for a perceptual loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from weedrepro.dataset.image_io import crop_center_square
from weedrepro.errors import UserError
from weedrepro.generator.options import EncoderOptions
from weedrepro.utils.device import (
    get_compute_dtype,
    get_device,
    get_inference_batch_size,
    load_timm_model,
    map_batches,
    normalize_images,
)
from weedrepro.utils.progress import report_progress

PERCEPTUAL_STAGE_COUNT = 3


@dataclass(frozen=True)
class ImageEncoder:
    """A frozen network whose embeddings are the hidden states of its penultimate layer, one token per patch."""

    network: torch.nn.Module
    forward: Callable[[torch.Tensor], torch.Tensor]  # from a batch of pixel values to (batch, tokens, width)
    preprocess: Callable[[Image.Image], torch.Tensor]
    image_mean: Sequence[float]
    image_std: Sequence[float]

    @torch.no_grad()
    def _encode_pixel_values(self, pixel_values: torch.Tensor) -> np.ndarray:
        """Return the float16 embeddings of a batch of preprocessed `pixel_values`."""
        parameter = next(self.network.parameters())
        return self.forward(pixel_values.to(parameter.device, parameter.dtype)).half().cpu().numpy()

    def _encode_batch(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return the embeddings of `images`, computed in one forward pass."""
        return self._encode_pixel_values(torch.stack([self.preprocess(Image.fromarray(image)) for image in images]))

    def _get_input_shape(self) -> torch.Size:
        """Return the shape of a preprocessed image."""
        return self.preprocess(Image.new("RGB", (8, 8))).shape

    def encode_batches(self, images: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the embeddings of `images` in batches, and report progress."""
        batch_size = get_inference_batch_size(self._get_input_shape()[-1], get_device())
        encoded_count = 0
        for image_embeds in map_batches(self._encode_batch, images, batch_size):
            yield image_embeds
            encoded_count += len(image_embeds)
            report_progress(encoded_count / len(images))

    def encode(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return the embeddings of uint8 RGB `images` of any size, with shape (images, tokens, width)."""
        return np.concatenate(list(self.encode_batches(images)))

    def encode_unconditional(self) -> np.ndarray:
        """Return the embedding that stands for no image. Its input is zero after normalization, which is not black."""
        return self._encode_pixel_values(torch.zeros(1, *self._get_input_shape()))[0]


def _load_transformers_encoder(source: str) -> ImageEncoder:
    """Load the transformers model at `source`, or its vision tower if it has several."""
    from transformers import AutoConfig, AutoImageProcessor, AutoModel, CLIPImageProcessor

    config = AutoConfig.from_pretrained(source)
    is_clip = config.model_type in ("clip", "clip_vision_model")
    if is_clip and not Path(source, "preprocessor_config.json").exists():  # IP-Adapter's encoder has no such file
        side_px = getattr(config, "vision_config", config).image_size
        processor = CLIPImageProcessor(size={"shortest_edge": side_px}, crop_size=side_px)
    else:
        processor = AutoImageProcessor.from_pretrained(source)
    dtype = get_compute_dtype(get_device())
    model, loading_info = AutoModel.from_pretrained(source, output_loading_info=True, dtype=dtype)
    if loading_info["missing_keys"]:
        raise ValueError(f"it lacks weights, such as {min(loading_info['missing_keys'])}")
    model = getattr(model, "vision_model", model)

    def embed_patches(pixel_values: torch.Tensor) -> torch.Tensor:
        return model(pixel_values=pixel_values, output_hidden_states=True).hidden_states[-2]

    def preprocess_image(image: Image.Image) -> torch.Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    return ImageEncoder(model, embed_patches, preprocess_image, processor.image_mean, processor.image_std)


def _load_open_clip_encoder(source: str, is_pooled: bool) -> ImageEncoder:
    """Load the vision tower of the open_clip model at `source`. If `is_pooled`, its output is the only token."""
    import open_clip

    # open_clip's other constructors only warn of missing weights, and return a random model.
    clip_model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{source}")
    model = clip_model.visual

    def embed_patches(pixel_values: torch.Tensor) -> torch.Tensor:
        outputs = model.forward_intermediates(pixel_values, indices=[-2], output_fmt="NLC", output_extra_tokens=True)
        return torch.cat([outputs["image_intermediates_prefix"][0], outputs["image_intermediates"][0]], dim=1)

    def embed_pooled(pixel_values: torch.Tensor) -> torch.Tensor:
        return model(pixel_values)[:, None]

    forward = embed_pooled if is_pooled else embed_patches
    return ImageEncoder(model, forward, preprocess, model.preprocess_cfg["mean"], model.preprocess_cfg["std"])


def _load_timm_encoder(source: str) -> ImageEncoder:
    """Load the timm model at `source`. Each position of its penultimate feature map is a token."""
    from timm.data import create_transform, resolve_model_data_config

    model = load_timm_model(source)
    config = resolve_model_data_config(model)

    def embed_patches(pixel_values: torch.Tensor) -> torch.Tensor:
        feature_maps = model.forward_intermediates(pixel_values, indices=[-2], stop_early=True, intermediates_only=True)
        return feature_maps[0].flatten(2).transpose(1, 2)

    return ImageEncoder(model, embed_patches, create_transform(**config), config["mean"], config["std"])


def load_encoder(options: EncoderOptions, directory: Path | None = None) -> ImageEncoder:
    """Load the encoder that `options` describes onto the device, from `directory` if its files are already there."""
    source = str(directory or options.model)
    try:
        if options.library == "transformers":
            encoder = _load_transformers_encoder(source)
        elif options.library == "open_clip":
            encoder = _load_open_clip_encoder(source, is_pooled=options.tokens == "pooled")
        else:
            encoder = _load_timm_encoder(source)
    except Exception as error:  # the three libraries and two file formats have no exception class in common
        raise UserError(f"Cannot load the encoder {options.model} with {options.library}: {error}") from error
    encoder.network.eval().to(get_device(), get_compute_dtype(get_device()))

    def preprocess_at_input_size(image: Image.Image) -> torch.Tensor:
        crop = torch.from_numpy(crop_center_square(np.asarray(image), options.input_px))
        return normalize_images(crop.permute(2, 0, 1), encoder.image_mean, encoder.image_std)

    return replace(encoder, preprocess=preprocess_at_input_size) if options.input_px else encoder


class PerceptualLoss:
    """The L1 distance between two images' features in the early stages of the pretrained timm model at `source`."""

    def __init__(self, source: str) -> None:
        self.network = load_timm_model(source).requires_grad_(False)

    def _extract_features(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Return a feature map per stage for `images` with values in [-1, 1]."""
        config = self.network.pretrained_cfg
        pixel_values = normalize_images((images + 1) * 127.5, config["mean"], config["std"])
        stage_indices = list(range(PERCEPTUAL_STAGE_COUNT))
        return self.network.forward_intermediates(pixel_values, stage_indices, stop_early=True, intermediates_only=True)

    def __call__(self, reconstructions: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        """Return the mean over stages of the error of `reconstructions`, relative to the features of `images`."""
        feature_pairs = zip(self._extract_features(reconstructions), self._extract_features(images), strict=True)
        relative_errors = [
            (actual - expected).abs().float().mean() / expected.abs().float().mean()
            for actual, expected in feature_pairs
        ]
        return torch.stack(relative_errors).mean()

"""The real architectures at toy size, with random weights, and a profile that uses them.

torch is imported inside the functions, so that tests without a model do not pay for it.
"""

import json

import yaml

# The cheapest recipe in which a detector scores clearly above zero: 16 steps from the starter weights.
TOY_DETECTOR = {
    "start": "starter",
    "imgsz": 128,
    "tile": 64,
    "tiles_per_epoch": 64,
    "epochs": 1,
    "batch": 4,
    "nbs": 4,
    "warmup_epochs": 0,
}


def save_toy_models(output_directory):
    """Save a base model (`base`), two image encoders (`vit`, `cnn`) and an untrained detector in `output_directory`."""
    import torch

    from weedrepro.detector.model import create_compact_detector, save_detector

    torch.manual_seed(0)
    _save_base_model(output_directory / "base")
    _save_vit(output_directory / "vit")
    _save_cnn(output_directory / "cnn")
    detector = create_compact_detector(["plant"], scale=(0.25, 0.25, 512))
    save_detector(detector, output_directory / "detector.safetensors")


def _save_base_model(output_directory):
    from diffusers import UNet2DConditionModel

    from weedrepro.generator.models import create_compact_autoencoder, save_compact_base

    autoencoder = create_compact_autoencoder((4, 4, 8))
    save_compact_base(output_directory, autoencoder, resolution=32, block_out_channels=(16, 16))
    # A new UNet's output layer is zero, so its prediction would not depend on the prompt.
    unet = UNet2DConditionModel.from_pretrained(output_directory / "unet", low_cpu_mem_usage=False)
    unet.conv_out.reset_parameters()
    unet.save_pretrained(output_directory / "unet")


def _save_vit(output_directory):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=28, patch_size=14)
    Dinov2Model(config).save_pretrained(output_directory)
    BitImageProcessor().save_pretrained(output_directory)


def _save_cnn(output_directory):
    import timm
    from safetensors.torch import save_file

    model = timm.create_model("test_resnet", num_classes=12)
    output_directory.mkdir()
    save_file(model.state_dict(), output_directory / "model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 12, "pretrained_cfg": model.pretrained_cfg}
    (output_directory / "config.json").write_text(json.dumps(config), encoding="utf-8")


def _build_encoder_settings(model_directory, library):
    label = model_directory.name.upper()
    return {"label": label, "library": library, "model": str(model_directory), "input_px": 28, "adapter": "new"}


def write_toy_profile(models_directory):
    """Write `toy.yaml` into `models_directory`, which `save_toy_models` has filled, and return its path."""
    profile = {
        "extends": "demo",
        "replications": 2,
        "arms": ["real", "copy_paste_1.0", "synthetic_vit"],
        "data_shares": [],
        "photos": {"simulated": 24, "long_side_px": 128},
        "split": {"min_boxes": 1},
        "base": {"model": str(models_directory / "base"), "unet": {"epochs": 1, "batch_size": 128}},
        "encoders": {
            "vit": _build_encoder_settings(models_directory / "vit", "transformers"),
            "cnn": _build_encoder_settings(models_directory / "cnn", "timm"),
        },
        "adapter": {"epochs": 1},
        "sampler": {"steps": 2},
        # Accept every generated patch, so that it reaches the detector.
        "labels": {"hue": [0, 180], "least_saturation": 0, "replace_below": 0},
        "detector": TOY_DETECTOR,
        "quality": {"network": str(models_directory / "cnn"), "input_px": 32, "probe": "vit", "per_class": 3},
    }
    path = models_directory / "toy.yaml"
    path.write_text(yaml.safe_dump(profile), encoding="utf-8")
    return path

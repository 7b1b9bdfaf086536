"""The architectures of the paper's models with random weights, saved in the layout of their Hugging Face repositories.

`is_full_size` selects the published sizes instead of toy sizes.
"""

import json
import string
from unittest import mock

import torch
from safetensors.torch import save_file

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]


def _build_transformer_config(width, layer_count, head_count, **options):
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        **options,
    }


def build_unet(is_full_size):
    """Return the UNet of Stable Diffusion 1.5."""
    from diffusers import UNet2DConditionModel

    if is_full_size:
        return UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return UNet2DConditionModel(
        sample_size=8,
        cross_attention_dim=64,
        block_out_channels=(16, 16, 16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
    )


def build_vae(is_full_size):
    """Return the autoencoder of Stable Diffusion 1.5."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512) if is_full_size else (4, 4, 8, 8),
        layers_per_block=2 if is_full_size else 1,
        norm_num_groups=32 if is_full_size else 2,
        sample_size=512,
    )
    model.quant_conv.bias.data[4:] = -30  # the log variance; as in the trained model, a sample is nearly the mean
    return model


def build_text_encoder(is_full_size):
    """Return the CLIP text encoder of Stable Diffusion 1.5."""
    from transformers import CLIPTextConfig, CLIPTextModel

    if is_full_size:
        config = _build_transformer_config(768, 12, 12)
    else:
        config = _build_transformer_config(64, 1, 1, vocab_size=64)
    return CLIPTextModel(CLIPTextConfig(**config, bos_token_id=0, eos_token_id=2))


def build_image_encoder(is_full_size):
    """Return the CLIP ViT-H/14 image encoder of IP-Adapter."""
    from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

    if is_full_size:
        config = _build_transformer_config(1280, 32, 16, projection_dim=1024)
    else:
        config = _build_transformer_config(32, 2, 2, image_size=28)
    return CLIPVisionModelWithProjection(CLIPVisionConfig(**config, patch_size=14, hidden_act="gelu"))


def _build_bioclip_config(is_full_size):
    layer_count = 12 if is_full_size else 2
    return {
        "embed_dim": 512 if is_full_size else 24,
        "vision_cfg": {
            "image_size": 224 if is_full_size else 32,
            "layers": layer_count,
            "width": 768 if is_full_size else 64,
            "patch_size": 16,
        },
        "text_cfg": {
            "context_length": 77,
            "vocab_size": 49408,
            "width": 512 if is_full_size else 8,
            "heads": 8,
            "layers": layer_count,
        },
    }


def build_bioclip(is_full_size):
    """Return BioCLIP, with its image and text encoders."""
    from open_clip import CLIP

    return CLIP(**_build_bioclip_config(is_full_size))


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")


def _save_tokenizer(output_directory):
    """Save a CLIP tokenizer with one token per letter in `output_directory`."""
    word_endings = [f"{letter}</w>" for letter in string.ascii_lowercase]
    tokens = ["<|startoftext|>", "!", "<|endoftext|>", *string.ascii_lowercase, *word_endings]
    _write_json(output_directory / "vocab.json", {token: index for index, token in enumerate(tokens)})
    _write_json(output_directory / "tokenizer_config.json", {"model_max_length": 77})
    (output_directory / "merges.txt").write_text("#version: 0.2\n", encoding="utf-8")


def save_stable_diffusion(output_directory, is_full_size):
    """Save Stable Diffusion 1.5 in `output_directory`, and return its UNet.

    The model index names a safety checker and a feature extractor. They are not saved, as weedrepro must not need them.
    """
    model_index = {
        "_class_name": "StableDiffusionPipeline",
        "_diffusers_version": "0.6.0",
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderKL"],
        "scheduler": ["diffusers", "PNDMScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "feature_extractor": ["transformers", "CLIPImageProcessor"],
        "safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"],
    }
    scheduler_config = {
        "_class_name": "PNDMScheduler",
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "beta_schedule": "scaled_linear",
        "steps_offset": 1,
        "clip_sample": False,
        "skip_prk_steps": True,
        "set_alpha_to_one": False,
    }
    _write_json(output_directory / "model_index.json", model_index)
    _write_json(output_directory / "scheduler" / "scheduler_config.json", scheduler_config)
    _save_tokenizer(output_directory / "tokenizer")
    build_vae(is_full_size).save_pretrained(output_directory / "vae")
    build_text_encoder(is_full_size).save_pretrained(output_directory / "text_encoder")
    unet = build_unet(is_full_size)
    unet.save_pretrained(output_directory / "unet")
    return unet


def save_ip_adapter(output_directory, unet, is_full_size):
    """Save an IP-Adapter Plus for `unet`, and its image encoder, in `output_directory`.

    As in the published repository, the encoder has no preprocessor config and the adapter does not name its encoder.
    """
    from weedrepro.generator.ip_adapter import initialize_adapter_weights

    encoder = build_image_encoder(is_full_size)
    encoder.save_pretrained(output_directory / "models" / "image_encoder")
    weights = initialize_adapter_weights(unet, encoder.config.hidden_size)
    half_weights = {name: tensor.half() for name, tensor in weights.items()}
    save_file(half_weights, output_directory / "models" / "ip-adapter-plus_sd15.safetensors")


def save_bioclip(output_directory, is_full_size):
    """Save BioCLIP in `output_directory`, in the format of OpenCLIP."""
    config = {"model_cfg": _build_bioclip_config(is_full_size), "preprocess_cfg": {"mean": CLIP_MEAN, "std": CLIP_STD}}
    _write_json(output_directory / "open_clip_config.json", config)
    torch.save(build_bioclip(is_full_size).cpu().state_dict(), output_directory / "open_clip_pytorch_model.bin")


def save_cmmd_clip(output_directory, is_full_size):
    """Save the CLIP ViT-L/14 that CMMD uses, with its image and text encoders, in `output_directory`."""
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    image_size = 336 if is_full_size else 28
    vision_sizes = (1024, 24, 16) if is_full_size else (16, 2, 2)
    text_sizes = (768, 12, 12) if is_full_size else (16, 1, 2)
    config = CLIPConfig(
        text_config=_build_transformer_config(*text_sizes),
        vision_config=_build_transformer_config(*vision_sizes, image_size=image_size, patch_size=14),
        projection_dim=768 if is_full_size else 6,
    )
    model = CLIPModel(config)
    model.config.save_pretrained(output_directory)
    CLIPImageProcessor(size={"shortest_edge": image_size}, crop_size=image_size).save_pretrained(output_directory)
    torch.save(model.cpu().state_dict(), output_directory / "pytorch_model.bin")


def save_fid_network(path):
    """Save the weights of the Inception v3 that FID uses to `path`, and return the network."""
    from torch_fidelity import feature_extractor_inceptionv3 as inception

    with (
        mock.patch.object(inception, "load_state_dict_from_url"),
        mock.patch.object(inception.FeatureExtractorInceptionV3, "load_state_dict"),
    ):
        network = inception.FeatureExtractorInceptionV3("fid", ["2048"])
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.cpu().state_dict(), path)
    return network


def save_yolo(path, is_full_size):
    """Save an Ultralytics checkpoint to `path`: of the model that its stem names if `is_full_size`, else of YOLO11n."""
    import weedrepro.detector  # noqa: F401, I001 (sets Ultralytics offline, and so must be imported first)
    from ultralytics.nn.tasks import DetectionModel

    path.parent.mkdir(parents=True, exist_ok=True)
    config_name = f"{path.stem}.yaml" if is_full_size else "yolo11n.yaml"
    model = DetectionModel(config_name, nc=80, verbose=False)
    torch.save({"model": model.half()}, path)


def get_fastest_device():
    """Return the GPU if there is one. Initializing two billion random weights takes minutes on a CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")

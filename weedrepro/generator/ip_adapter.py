"""IP-Adapter Plus: a resampler, and a key and a value projection in each cross-attention layer of the UNet.

The modules are diffusers'. Weights and files are in the original IP-Adapter format, which `load_ip_adapter` reads.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from diffusers.models.embeddings import IPAdapterPlusImageProjection
from safetensors.torch import load_file, save_file

from weedrepro.errors import UserError
from weedrepro.generator.provenance import KEY_MATRIX, compute_base_digest, read_adapter_header

StateDict = dict[str, torch.Tensor]

IP_TOKEN_COUNT = 16
RESAMPLER_HEAD_DIM = 64  # diffusers' loader assumes this value
INPUT_PROJECTION_KEY = "image_proj.proj_in.weight"
# Regular expression substitutions from diffusers' names of the resampler's parameters to the original names.
RESAMPLER_KEY_SUBSTITUTIONS = {
    r"\.ln0\.": ".0.norm1.",
    r"\.ln1\.": ".0.norm2.",
    r"\.attn\.to_out\.0\.": ".0.to_out.",
    r"\.attn\.": ".0.",
    r"\.ff\.0\.": ".1.0.",
    r"\.ff\.1\.net\.0\.proj\.": ".1.1.",
    r"\.ff\.1\.net\.2\.": ".1.3.",
}


@dataclass(frozen=True)
class IPAdapter:
    """An adapter that is attached to a UNet. The `attn_processors` are submodules of that UNet."""

    image_proj_model: torch.nn.Module  # the resampler, which maps image embeddings to IP tokens
    attn_processors: list[IPAdapterAttnProcessor2_0]

    def parameters(self) -> list[torch.nn.Parameter]:
        """Return the parameters of the resampler and of the attention processors."""
        modules = [self.image_proj_model, *self.attn_processors]
        return [parameter for module in modules for parameter in module.parameters()]

    def export_weights(self) -> StateDict:
        """Return a copy of the weights on the CPU, in the original IP-Adapter format."""
        projections = [(processor.to_k_ip[0], processor.to_v_ip[0]) for processor in self.attn_processors]
        return _convert_to_original_format(self.image_proj_model, projections)


def _get_projection_key(layer_index: int, projection_name: str) -> str:
    """Return the key of a projection in the cross-attention layer `layer_index`. Even numbers are self-attention."""
    return f"ip_adapter.{2 * layer_index + 1}.{projection_name}.weight"


def _convert_to_original_format(
    resampler: torch.nn.Module, projections: list[tuple[torch.nn.Linear, torch.nn.Linear]]
) -> StateDict:
    """Return copies of the weights of `resampler` and of the (key, value) `projections`, under their original names."""
    weights = {}
    for name, tensor in resampler.state_dict().items():
        for pattern, replacement in RESAMPLER_KEY_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        weights[f"image_proj.{name}"] = tensor
    # The original resampler has a single fused projection for keys and values.
    for name in [name for name in weights if ".to_k." in name]:
        key_weight = weights.pop(name)
        value_weight = weights.pop(name.replace(".to_k.", ".to_v."))
        weights[name.replace(".to_k.", ".to_kv.")] = torch.cat([key_weight, value_weight])
    for layer_index, (to_k, to_v) in enumerate(projections):
        weights[_get_projection_key(layer_index, "to_k_ip")] = to_k.weight
        weights[_get_projection_key(layer_index, "to_v_ip")] = to_v.weight
    return {name: tensor.detach().cpu().clone().contiguous() for name, tensor in weights.items()}


def initialize_adapter_weights(unet: UNet2DConditionModel, embedding_dim: int) -> StateDict:
    """Return an untrained adapter for `unet` and image embeddings of `embedding_dim`.

    The resampler is random. The key and value projections are copies of those for the text.
    """
    cross_attention_dim = unet.config.cross_attention_dim
    hidden_dim = max(cross_attention_dim, RESAMPLER_HEAD_DIM)
    resampler = IPAdapterPlusImageProjection(
        embed_dims=embedding_dim,
        output_dims=cross_attention_dim,
        hidden_dims=hidden_dim,
        heads=hidden_dim // RESAMPLER_HEAD_DIM,
        num_queries=IP_TOKEN_COUNT,
    )
    cross_attention_layers = [
        unet.get_submodule(name.removesuffix(".processor"))
        for name in unet.attn_processors
        if name.endswith("attn2.processor")
    ]
    return _convert_to_original_format(resampler, [(layer.to_k, layer.to_v) for layer in cross_attention_layers])


def get_embedding_dim(weights: StateDict) -> int:
    """Return the dimension of the image embeddings that an adapter with `weights` takes."""
    return weights[INPUT_PROJECTION_KEY].shape[1]


def resize_input_projection(weights: StateDict, embedding_dim: int) -> StateDict:
    """Return `weights` for image embeddings of `embedding_dim`.

    If they have another input dimension, the input projection is initialized randomly, as in the authors' code.
    """
    if get_embedding_dim(weights) == embedding_dim:
        return weights
    projection = torch.nn.Linear(embedding_dim, len(weights[INPUT_PROJECTION_KEY]))
    return weights | {INPUT_PROJECTION_KEY: projection.weight.detach()}


def _set_float32_weight(projection: torch.nn.Linear, weight: torch.Tensor) -> None:
    """Make `projection` compute with the float32 `weight`, while its input and output keep the UNet's dtype.

    Autocast would do this too, but it also upcasts every normalization layer, which is slower.
    """
    unet_dtype = projection.weight.dtype
    projection.weight.data = weight.to(projection.weight.device)
    projection.register_forward_pre_hook(lambda module, inputs: inputs[0].float())
    projection.register_forward_hook(lambda module, inputs, output: output.to(unet_dtype))


def attach_adapter(unet: UNet2DConditionModel, weights: StateDict, *, trainable: bool = False) -> IPAdapter:
    """Load the adapter `weights` into `unet`, replacing any other adapter. A `trainable` one stays in float32.

    The resampler is kept outside the UNet, so that it runs once per reference and not once per step. The UNet then
    takes `encoder_hidden_states=(prompt_embeds, [ip_tokens[:, None]])`.
    """
    token_width = weights[KEY_MATRIX].shape[1]
    if token_width != unet.config.cross_attention_dim:
        raise UserError(
            f"The adapter does not match the base model: its cross_attention_dim is {token_width}, and the base's is "
            f"{unet.config.cross_attention_dim}. Set base.model to the model that it was trained on."
        )
    weights = {name: tensor.to(torch.float32, copy=True) for name, tensor in weights.items()}
    nested_weights: dict[str, StateDict] = {"image_proj": {}, "ip_adapter": {}}
    for name, tensor in weights.items():
        prefix, _, suffix = name.partition(".")
        nested_weights[prefix][suffix] = tensor
    try:
        unet._load_ip_adapter_weights([nested_weights])
    except (KeyError, ValueError, RuntimeError) as error:
        raise UserError(f"The adapter does not match the base model: {error}") from error

    # The loader rounds all weights to the UNet's dtype, so its resampler is replaced with one in float32.
    unet.encoder_hid_proj = None
    resampler = unet._convert_ip_adapter_image_proj_to_diffusers(nested_weights["image_proj"], low_cpu_mem_usage=False)
    processors = [
        processor for processor in unet.attn_processors.values() if isinstance(processor, IPAdapterAttnProcessor2_0)
    ]
    if trainable:
        for layer_index, processor in enumerate(processors):
            _set_float32_weight(processor.to_k_ip[0], weights[_get_projection_key(layer_index, "to_k_ip")])
            _set_float32_weight(processor.to_v_ip[0], weights[_get_projection_key(layer_index, "to_v_ip")])
    return IPAdapter(resampler.to(unet.device), processors)


def save_adapter_weights(
    weights: StateDict,
    path: Path,
    encoder_name: str,
    encoder_digest: str | None = None,
    *,
    base_directory: Path | None = None,
) -> None:
    """Write `weights` to `path`. The metadata identify the encoder, and the base model in `base_directory`."""
    metadata = {"encoder": encoder_name}
    if encoder_digest:
        metadata["encoder_digest"] = encoder_digest
    if base_directory:
        metadata["base_digest"] = compute_base_digest(base_directory)
    save_file(weights, path, metadata)


def load_adapter_weights(path: Path, encoder_name: str, encoder_digest: str | None = None) -> StateDict:
    """Return the adapter weights at `path`, whose metadata must match `encoder_name` or `encoder_digest`.

    The published IP-Adapter files record no encoder, and are accepted with any.
    """
    metadata = read_adapter_header(path).metadata
    recorded_name = metadata.get("encoder", encoder_name)
    has_same_digest = encoder_digest and metadata.get("encoder_digest") == encoder_digest
    if recorded_name != encoder_name and not has_same_digest:
        raise UserError(
            f"The adapter {path.name} was trained with the encoder {recorded_name}, not {encoder_name}. "
            "Set encoders.NAME.model to that encoder, or encoders.NAME.adapter to another adapter."
        )
    weights = load_file(path)
    if INPUT_PROJECTION_KEY not in weights:
        raise UserError(f"{path.name} is not an IP-Adapter Plus: it has no {INPUT_PROJECTION_KEY}.")
    return weights

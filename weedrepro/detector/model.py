"""Build, load and save YOLO11 detectors. The store holds them as safetensors, never as pickles."""

import copy
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from ultralytics.nn import modules
from ultralytics.nn.tasks import DetectionModel, _SafeLoad, yaml_model_load

from weedrepro.errors import UserError
from weedrepro.utils.device import create_autocast, get_device
from weedrepro.utils.io import load_weights_only

COMPACT_SCALE = (0.5, 0.25, 512)  # depth, width and maximum channels: YOLO11n, with its deepest stage half as wide


class Detector(DetectionModel):
    """A DetectionModel that trains in mixed precision on the CPU too. Ultralytics does so only on CUDA."""

    def predict(self, images: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run the forward pass on `images`. The outputs are float32, so that the loss is computed in float32."""
        if not (self.training and torch.is_grad_enabled() and images.is_cpu):
            return super().predict(images, *args, **kwargs)
        with create_autocast(images.device):
            outputs = super().predict(images, *args, **kwargs)
        return {**outputs, "boxes": outputs["boxes"].float(), "scores": outputs["scores"].float()}


def _validate_config(config: dict[str, Any]) -> None:
    """Raise UserError unless the model `config` names only an allowed activation and layer classes.

    A config can come from an untrusted file. Ultralytics calls `eval` on its activation, and calls any name as a layer.
    """
    try:
        activation = config.get("activation")
        if activation:
            _SafeLoad.activation(activation)
        for _, _, layer_name, _ in config["backbone"] + config["head"]:
            namespace = torch.nn if layer_name.startswith("nn.") else modules
            layer_class = getattr(namespace, layer_name.removeprefix("nn."), None)
            if not (isinstance(layer_class, type) and issubclass(layer_class, torch.nn.Module)):
                raise TypeError(f"{layer_name!r} is not a layer class")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The detector was not built: its config is invalid, or could run code ({error}).") from error


def _build_detector(config: dict[str, Any], class_names: Sequence[str]) -> Detector:
    """Return a randomly initialized detector with the architecture `config` and one output per `class_names`."""
    _validate_config(config)
    with torch.no_grad():
        model = Detector(config, nc=len(class_names), verbose=False)
    model.names = dict(enumerate(class_names))
    return model


def create_compact_detector(class_names: Sequence[str], scale: Sequence[float] = COMPACT_SCALE) -> Detector:
    """Return a randomly initialized YOLO11 for `class_names`. `scale` is its depth, width and maximum channels."""
    config = yaml_model_load("yolo11n.yaml") | {"scales": {"n": list(scale)}}
    return _build_detector(config, class_names)


def replace_class_head(pretrained: DetectionModel, class_names: Sequence[str]) -> Detector:
    """Return a new detector for `class_names`, with the weights of `pretrained` wherever their shapes match."""
    model = _build_detector(pretrained.yaml, class_names)
    model.load(pretrained, verbose=False)
    return model


def _load_ultralytics_checkpoint(path: Path) -> DetectionModel:
    """Load the .pt file `path`, unpickling only weights and Ultralytics' allow-listed layer classes.

    Ultralytics' `load_checkpoint` is unrestricted by default, and removes apostrophes from `path`.
    """
    with ExitStack() as stack:
        # Ultralytics would leave its classes registered for every later `torch.load` of this process.
        stack.callback(torch.serialization.add_safe_globals, torch.serialization.get_safe_globals())
        stack.callback(torch.serialization.clear_safe_globals)
        try:
            stack.enter_context(_SafeLoad.loading(path))
        except (OSError, EOFError, RuntimeError, ImportError, UnpicklingError) as error:
            raise UserError(f"{path} is damaged or unreadable. Copy it again, or export it again.") from error
        checkpoint = load_weights_only(path)
    model = (checkpoint.get("ema") or checkpoint.get("model")) if isinstance(checkpoint, dict) else checkpoint
    if not isinstance(model, DetectionModel):
        raise UserError(f"{path} is not an Ultralytics checkpoint: it has no DetectionModel under 'ema' or 'model'.")
    return model.float().eval()


def load_detector(path: Path) -> DetectionModel:
    """Load a detector in evaluation mode from `path`: an Ultralytics .pt file, or the output of `save_detector`."""
    if path.suffix == ".pt":
        return _load_ultralytics_checkpoint(path)
    with safe_open(path, "pt") as file:
        metadata = json.loads(file.metadata()["detector"])
        state_dict = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    model = _build_detector(metadata["config"], metadata["classes"])
    # The class branch's width grows with the class count of the first training, and fine-tuning keeps that width.
    class_branch_width = state_dict[f"model.{len(model.model) - 1}.cv3.0.2.weight"].shape[1]
    if class_branch_width != model.model[-1].cv3[0][-1].in_channels:
        placeholder_names = [str(index) for index in range(class_branch_width)]
        model = replace_class_head(_build_detector(metadata["config"], placeholder_names), metadata["classes"])
    model.load_state_dict(state_dict)
    return model.eval()


def prepare_for_inference(model: DetectionModel) -> DetectionModel:
    """Fuse the batch normalization of `model` in place, and return it in float32 on the compute device."""
    return model.float().fuse(verbose=False).eval().to(get_device())


def save_detector(model: DetectionModel, path: Path) -> None:
    """Write `model` with its config and class names to the safetensors file `path`, in float16 as Ultralytics does."""
    state_dict = {
        key: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for key, tensor in model.state_dict().items()
    }
    metadata = {"config": model.yaml, "classes": list(model.names.values())}
    save_file(state_dict, path, {"detector": json.dumps(metadata)})


def save_for_ultralytics(model: DetectionModel, path: Path, image_px: int) -> None:
    """Write `model` to the .pt file `path`, which the `yolo` command loads without weedrepro and runs at `image_px`."""
    exported_model = copy.deepcopy(model)
    exported_model.__class__ = DetectionModel
    torch.save({"model": exported_model.half().eval(), "train_args": {"task": "detect", "imgsz": image_px}}, path)

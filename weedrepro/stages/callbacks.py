"""Identify and validate the functions that a user passes to a stage in place of its default steps.

An invalid return value raises a `UserError` that states the expected one.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from weedrepro.errors import UserError
from weedrepro.generator.steps import Guidance, Loss
from weedrepro.synthesis.balance import ClassSampler
from weedrepro.synthesis.blending import BlendFunction
from weedrepro.synthesis.labelling import Label, LabelRule
from weedrepro.synthesis.sites import MaskShape
from weedrepro.workflow.fingerprint import compute_fingerprint

TEST_LATENT_SHAPE = (2, 4, 8, 8)  # of the batch that a loss or guidance function is tested on
MAX_REPR_LENGTH = 120


def _get_function_name(function: Any) -> str:
    """Return the name of a function, partial or callable object, reduced to characters that suit a directory name."""
    unwrapped = getattr(function, "func", function)
    name = getattr(unwrapped, "__name__", type(function).__name__)
    return re.sub(r"\W", "", name)


def identify_custom_steps(**steps: tuple[Callable[..., Any], Callable[..., Any]]) -> dict[str, tuple[str, str]]:
    """Return the name and fingerprint of each step that is not its default, in the format of `Run.use_steps`.

    Each value of `steps` is a pair: the function that was passed, and the default.
    """
    return {
        step_name: (_get_function_name(function), compute_fingerprint(function))
        for step_name, (function, default) in steps.items()
        if function is not default
    }


def raise_invalid_return(step: str, expected: str, returned: Any) -> NoReturn:
    """Raise a `UserError` that says that `step` must return `expected`, and describes the value `returned`."""
    if isinstance(returned, np.ndarray):
        actual = f"an array of {returned.dtype} with the shape {returned.shape}"
    else:
        actual = repr(returned)
    if len(actual) >= MAX_REPR_LENGTH:
        actual = actual[: MAX_REPR_LENGTH - 3] + "..."
    raise UserError(f"{step} must return {expected}, but returned {actual}.")


def _is_satisfied(condition: Callable[[], Any]) -> bool:
    """Return whether `condition()` is true. It counts as false if it raises because a value has the wrong type."""
    try:
        return bool(condition())
    except (TypeError, ValueError, AttributeError, IndexError):
        return False


def check_loss(loss: Loss) -> None:
    """Call `loss` on a small batch, and raise `UserError` unless it returns a finite, differentiable scalar."""
    import torch

    noise_pred = torch.linspace(-1, 1, torch.Size(TEST_LATENT_SHAPE).numel()).reshape(TEST_LATENT_SHAPE)
    alpha_bar = torch.tensor([0.2, 0.8]).reshape(-1, 1, 1, 1)
    value = loss(noise_pred.requires_grad_(), torch.ones(TEST_LATENT_SHAPE), alpha_bar)
    if not (isinstance(value, torch.Tensor) and value.ndim == 0 and value.requires_grad and value.isfinite()):
        expected = "a tensor of one finite number, computed from `predicted` with differentiable torch operations"
        raise_invalid_return("loss", expected, value)


def check_guidance(guidance: Guidance) -> None:
    """Call `guidance` on a small batch, and raise `UserError` unless it returns a tensor of the same shape."""
    import torch

    noise_pred_uncond = torch.linspace(-1, 1, torch.Size(TEST_LATENT_SHAPE).numel()).reshape(TEST_LATENT_SHAPE)
    noise_pred_cond = noise_pred_uncond.square()
    noise_pred = guidance(noise_pred_uncond, noise_pred_cond, 2.0)
    if not (isinstance(noise_pred, torch.Tensor) and noise_pred.shape == TEST_LATENT_SHAPE):
        raise_invalid_return("guidance", "a tensor with the shape of its first two arguments", noise_pred)


def call_mask_shape(mask_shape: MaskShape, side_px: int) -> np.ndarray:
    """Return `mask_shape(side_px)` as a boolean array. Raise `UserError` if it is empty or has another shape."""
    mask = mask_shape(side_px)
    if not _is_satisfied(lambda: np.shape(mask) == (side_px, side_px) and (np.asarray(mask) > 0).any()):
        expected = f"an array of booleans with the shape ({side_px}, {side_px}), not all false"
        raise_invalid_return("mask_shape", expected, mask)
    return np.asarray(mask) > 0


def call_class_sampler(
    sample_classes: ClassSampler, site_count: int, boxes_per_class: Mapping[str, int], rng: np.random.Generator
) -> list[str]:
    """Call `sample_classes`. Raise `UserError` unless it returns `site_count` keys of `boxes_per_class`."""
    class_names = sample_classes(site_count, boxes_per_class, rng)
    if not _is_satisfied(lambda: len(class_names) == site_count and set(class_names) <= set(boxes_per_class)):
        expected = f"a list of {site_count} class names, each a key of boxes_per_class"
        raise_invalid_return("draw_classes", expected, class_names)
    return list(class_names)


def call_blend(
    blend: BlendFunction, background: np.ndarray, patch: np.ndarray, mask: np.ndarray, padding_px: int
) -> np.ndarray:
    """Call `blend`. Raise `UserError` unless it returns a uint8 array with the shape of `background`."""
    blended = blend(background, patch, mask, padding_px)
    if not _is_satisfied(lambda: np.shape(blended) == background.shape and np.asarray(blended).dtype == np.uint8):
        expected = f"an array of uint8 with the shape of the background, {background.shape}"
        raise_invalid_return("blend", expected, blended)
    return np.asarray(blended)


def call_label_rule(rule: LabelRule, *arguments: Any) -> Label:
    """Return `rule(*arguments)`. Raise `UserError` unless it is a `Label` with a known source and a non-empty box."""
    label = rule(*arguments)

    def is_valid_label() -> bool:
        x0, y0, x1, y1 = map(float, label.box_xyxy)
        return label.source in ("detector", "colour", "replaced") and x0 < x1 and y0 < y1 and label.confidence >= 0

    if not _is_satisfied(is_valid_label):
        expected = 'Label(source, [x0, y0, x1, y1], confidence), whose source is "detector", "colour" or "replaced"'
        raise_invalid_return("rule", f"{expected} (from {Label.__module__})", label)
    return label


def check_sample(sample: Any, class_names: list[str]) -> None:
    """Raise `UserError` unless `sample`, the output of an arm's transform, is a valid `Sample` of `class_names`."""

    def is_valid_sample() -> bool:
        image, boxes_xyxy, classes = sample
        is_rgb = image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] == 3
        return is_rgb and boxes_xyxy.shape == (len(classes), 4) and set(classes) <= set(class_names)

    if not _is_satisfied(is_valid_sample):
        expected = "(RGB pixels as uint8, an array of boxes with the shape (n, 4), n of the data set's class names)"
        raise_invalid_return("each_step", expected, sample)

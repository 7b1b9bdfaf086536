"""Training utilities: the Muon optimizer and periodic checkpoints."""

import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from weedrepro.utils.device import get_compute_dtype
from weedrepro.utils.io import write_atomically

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
MOMENTUM = 0.9
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one learning rate serves both (Liu et al., 2025)
CHECKPOINT_INTERVAL_SECONDS = 180


def orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Return `matrices` (batch, rows, columns) with singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    dtype = get_compute_dtype(matrices.device) if matrices.is_cpu else torch.float32
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        # x <- a x + (b G + c G G) x, with the Gram matrix G = x x^T
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.float()


class Muon(torch.optim.AdamW):
    """The Muon optimizer (Jordan et al., 2024), which trains a small network in fewer steps than AdamW.

    Weight matrices and convolution filters get orthogonalized updates and `weight_decay`. Biases and normalization
    parameters get AdamW updates without decay. The implementations in timm and torch are slower on a CPU: they
    process one matrix at a time, and always iterate in bfloat16, even where it is emulated.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], learning_rate: float, weight_decay: float) -> None:
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        matrices = [parameter for parameter in trainable if parameter.ndim > 1]
        vectors = [parameter for parameter in trainable if parameter.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        super().__init__(groups, learning_rate, betas=(MOMENTUM, 0.99), fused=True)
        self._step_supports_amp_scaling = False  # so that GradScaler skips the whole step if a gradient overflows

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update the matrices with Muon, batched by shape, and then the other parameters with AdamW."""
        group = self.param_groups[0]
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)

        for weights in weights_by_shape.values():
            gradients = torch.stack([self._apply_momentum(weight).flatten(1) for weight in weights])
            updates = orthogonalize_matrices(gradients)
            step_size = group["lr"] * ADAMW_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=step_size)
                weight.grad = None  # so that AdamW skips this weight
        super().step()

    def _apply_momentum(self, weight: Any) -> torch.Tensor:
        """Update the momentum buffer of `weight`, and return its gradient with Nesterov momentum added in place."""
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros(())  # unused, but AdamW's load_state_dict requires it
            state["velocity"] = torch.zeros_like(weight)
        state["velocity"].lerp_(weight.grad, 1 - MOMENTUM)
        return weight.grad.lerp_(state["velocity"], MOMENTUM)


class Checkpoint:
    """Training state that is saved to `path` periodically, so that an interrupted job can resume.

    If `path` is None, nothing is saved or loaded.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.last_save_time = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, or None if the file is missing or corrupt."""
        if self.path is None:
            return None
        try:
            return torch.load(self.path, "cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError):
            return None

    def save_if_due(self, get_state: Callable[[], dict[str, Any]]) -> None:
        """Save the result of `get_state()` if `CHECKPOINT_INTERVAL_SECONDS` have passed since the last save."""
        if self.path is None or time.monotonic() - self.last_save_time < CHECKPOINT_INTERVAL_SECONDS:
            return
        # The temporary name is fixed, so a resumed job overwrites the large file that a killed one left behind.
        with write_atomically(self.path, temporary_path=self.path.with_suffix(".part")) as file:
            torch.save(get_state(), file)
        self.last_save_time = time.monotonic()

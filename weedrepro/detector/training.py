"""Train a detector with Ultralytics' loop, loss and augmentation. The result is the last epoch's EMA weights."""

import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel

from weedrepro.detector.dataset import ImageDataset, TileDataset
from weedrepro.detector.options import TILING_FIELDS, Hyperparameters, TrainingSet
from weedrepro.utils.device import get_device, needs_loss_scaling
from weedrepro.utils.optim import Checkpoint, Muon
from weedrepro.utils.progress import report_progress

MUON_WEIGHT_DECAY = 0.05
MAX_LOADER_WORKERS = 8


class TrainingResult(NamedTuple):
    """A trained detector, and a table of its losses with one row per epoch."""

    model: DetectionModel
    losses: pd.DataFrame


class Trainer(DetectionTrainer):
    """Ultralytics' trainer on a TrainingSet. It sees training images only: it neither validates nor selects an epoch.

    `overrides` are Ultralytics' arguments. Training resumes from `checkpoint` if that has been saved.
    """

    def __init__(
        self,
        training_set: TrainingSet,
        class_names: Sequence[str],
        hyperparameters: Hyperparameters,
        overrides: dict[str, Any],
        checkpoint: Checkpoint,
    ) -> None:
        self.training_set = training_set
        self.class_names = class_names
        self.hyperparameters = hyperparameters
        self.checkpoint = checkpoint
        self.finished_batch_count = 0  # in the current epoch
        thread_count = torch.get_num_threads()
        super().__init__(overrides=overrides)
        torch.set_num_threads(thread_count)  # on the CPU, Ultralytics sets it to all cores but one
        self.add_callback("on_train_epoch_start", Trainer._reset_batch_count)
        self.add_callback("on_train_batch_end", Trainer._report_batch)

    def get_dataset(self) -> dict[str, Any]:
        """Return what Ultralytics would read from a data.yaml. The paths are unused."""
        names = dict(enumerate(self.class_names))
        return {"train": "", "val": "", "names": names, "nc": len(names), "channels": 3}

    def build_dataset(self, img_path: str, mode: str = "train", batch: int | None = None) -> ImageDataset:
        """Return a dataset of tiles if `hyperparameters.tile` is set, and otherwise of whole images."""
        if self.hyperparameters.tile:
            return TileDataset(self.training_set, self.class_names, self.args, self.hyperparameters)
        return ImageDataset(self.training_set, self.class_names, self.args)

    def build_optimizer(self, model: DetectionModel, name: str, lr: float, **kwargs: Any) -> Any:
        """Return the optimizer `name`: Muon, or one of Ultralytics'."""
        if name == "Muon":
            return Muon(model.parameters(), lr, MUON_WEIGHT_DECAY)
        return super().build_optimizer(model, name, lr, **kwargs)

    def get_dataloader(self, dataset_path: str, batch_size: int = 16, rank: int = 0, mode: str = "train") -> Any:
        """Return the training loader, or for any other `mode` a placeholder without worker processes.

        The validator's loader is never read, but Ultralytics' version would start its workers.
        """
        if mode != "train":
            return torch.utils.data.DataLoader(self.train_loader.dataset)
        if self.args.workers:  # a forked worker inherits CUDA tensors, and aborts if it frees one
            multiprocessing.set_start_method("spawn", force=True)
        return super().get_dataloader(dataset_path, batch_size, rank, mode)

    def _setup_train(self) -> None:
        """Set up training, with mixed precision as `amp=True` does but without downloading a model to check it."""
        super()._setup_train()
        if needs_loss_scaling(self.device):
            self.amp = True
            self.scaler = torch.amp.GradScaler()

    def _handle_nan_recovery(self, epoch: int) -> bool:
        """Raise if a weight is non-finite after `epoch`, where Ultralytics would reload `last.pt`.

        On CUDA, the gradient scaler has already skipped any step with non-finite gradients.
        """
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise FloatingPointError(
                f"The detector's weights became NaN or infinite in epoch {epoch + 1}. "
                f"Lower detector.lr0={self.hyperparameters.lr0}."
            )
        return False

    def validate(self) -> tuple[dict[str, float], None]:
        """Skip validation: return no metrics and no fitness."""
        return {}, None

    def final_eval(self) -> None:
        """Skip the evaluation after training."""

    def save_model(self) -> bool:
        """Save `checkpoint` if it is due, instead of `last.pt`, which is not atomic and has only the EMA weights."""
        if self.epoch + 1 < self.epochs:
            self.checkpoint.save_if_due(self._collect_checkpoint_state)
        return False

    def resume_training(self, ckpt: object) -> None:
        """Restore the state from `checkpoint`, if there is one. Ultralytics' `ckpt` is ignored.

        The data order is not restored, so a resumed training differs slightly from an uninterrupted one.
        """
        state = self.checkpoint.load()
        if not state:
            return
        for component, state_dict in zip(self._list_stateful_components(), state["parts"], strict=True):
            component.load_state_dict(state_dict)
        self.start_epoch = state["epochs"]
        self.ema.updates = state["updates"]
        self.csv.write_text(state["losses"], encoding="utf-8")

    def _list_stateful_components(self) -> list[Any]:
        return [self.model, self.ema.ema, self.optimizer]

    def _collect_checkpoint_state(self) -> dict[str, Any]:
        """Return the state that `resume_training` restores."""
        return {
            "parts": [component.state_dict() for component in self._list_stateful_components()],
            "epochs": self.epoch + 1,
            "updates": self.ema.updates,
            "losses": self.csv.read_text(encoding="utf-8"),
        }

    def _reset_batch_count(self) -> None:
        self.finished_batch_count = 0

    def _report_batch(self) -> None:
        """Count a finished batch, and report the completed fraction of the training."""
        self.finished_batch_count += 1
        report_progress((self.epoch + self.finished_batch_count / len(self.train_loader)) / self.epochs)


def train_detector(
    build_model: Callable[[], DetectionModel],
    training_set: TrainingSet,
    class_names: Sequence[str],
    hyperparameters: Hyperparameters,
    seed: int,
    checkpoint_path: Path | None = None,
) -> TrainingResult:
    """Train a detector on `training_set`, and return its EMA weights and each epoch's losses.

    `build_model` is called after `seed` is set, so that new layers are initialized reproducibly. Training saves its
    state to `checkpoint_path` periodically, and resumes from it.
    """
    device = get_device()
    with tempfile.TemporaryDirectory() as temporary_directory:
        overrides = hyperparameters.model_dump(exclude=TILING_FIELDS) | {
            "imgsz": hyperparameters.tile or hyperparameters.imgsz,
            "model": "yolo11n.yaml",  # required, and replaced below
            "device": str(device),
            "seed": seed,
            "project": temporary_directory,
            "amp": False,  # see Trainer._setup_train and Detector.predict
            "deterministic": device.type == "cuda",  # the CPU is deterministic without it, and the flag costs time
            "workers": min(MAX_LOADER_WORKERS, torch.get_num_threads() - 1),
            "val": False,
            "plots": False,
        }
        trainer = Trainer(training_set, class_names, hyperparameters, overrides, Checkpoint(checkpoint_path))
        trainer.model = build_model()
        if device.type == "cpu":
            trainer.model.to(memory_format=torch.channels_last)
        trainer.train()
        trainer.train_loader.close()  # otherwise its workers outlive the job
        losses = pd.read_csv(trainer.csv).filter(regex="epoch|train/")
    return TrainingResult(trainer.ema.ema, losses.rename(columns=lambda column: column.removeprefix("train/")))

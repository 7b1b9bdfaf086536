"""Training resumes from a checkpoint, which these tests save at every opportunity."""

from functools import partial

import pytest
import torch

from weedrepro.dataset.reading import read_dataset
from weedrepro.dataset.simulated.field import FIELD_SPECIES, write_field
from weedrepro.detector.model import load_detector, replace_class_head
from weedrepro.detector.options import Hyperparameters, TrainingSet
from weedrepro.detector.training import train_detector
from weedrepro.generator.options import TrainingOptions
from weedrepro.generator.training import Trainer
from weedrepro.utils import optim, progress


@pytest.fixture
def resumed_fractions(monkeypatch):
    """The progress fractions that are reported after the first training has been interrupted halfway."""
    fractions = []

    def interrupt_halfway(fraction):
        if fraction >= 0.5:
            progress.listeners[progress.listeners.index(interrupt_halfway)] = fractions.append
            raise KeyboardInterrupt

    monkeypatch.setattr(optim, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "listeners", [interrupt_halfway])
    return fractions


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("is_corrupt", [False, True])
def test_resumed_trainer_matches_uninterrupted_training(tmp_path, resumed_fractions, optimizer, is_corrupt):
    options = TrainingOptions(epochs=4, batch_size=3, learning_rate=0.1, optimiser=optimizer, schedule="linear")

    def train_layer(checkpoint_path):
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 8)
        trainer = Trainer(layer.parameters(), 6, options, 0, checkpoint_path)
        for indices in trainer.iterate_batches():
            inputs = torch.randn(len(indices), 8) * trainer.rng.random()
            trainer.train_on_batch(lambda batch: layer(batch).square().mean(), inputs)
        return trainer.losses, layer.weight.tolist()

    path = tmp_path / "training.checkpoint"
    with pytest.raises(KeyboardInterrupt):
        train_layer(path)
    if is_corrupt:
        path.write_bytes(path.read_bytes()[:500])

    resumed_result = train_layer(path)

    assert resumed_fractions[0] == (1 / 8 if is_corrupt else 5 / 8)
    assert resumed_result == train_layer(None)


@pytest.fixture
def training_set(tmp_path):
    """Eight simulated images, which make two batches per epoch."""
    write_field(tmp_path / "data", image_count=8, seed=0)
    return TrainingSet(list(read_dataset(tmp_path / "data").photos))


def test_detector_resumes_from_last_epoch(toy, tmp_path, training_set, resumed_fractions):
    class_names = list(FIELD_SPECIES)
    build_model = partial(replace_class_head, load_detector(toy / "detector.safetensors"), class_names)
    hyperparameters = Hyperparameters(imgsz=64, epochs=4, batch=4, nbs=4, close_mosaic=1, scale=0)
    checkpoint_path = tmp_path / "training.checkpoint"

    with pytest.raises(KeyboardInterrupt):
        train_detector(build_model, training_set, class_names, hyperparameters, 0, checkpoint_path)
    model, losses = train_detector(build_model, training_set, class_names, hyperparameters, 0, checkpoint_path)

    assert resumed_fractions == [step / 8 for step in range(3, 9)]
    assert losses.epoch.tolist() == [1, 2, 3, 4]
    assert model.model[0].bn.running_var.ne(1).all()

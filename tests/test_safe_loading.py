"""Loading a shared weights file runs no code from it."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from weedrepro.analysis.image_quality import load_classifier
from weedrepro.commands.predict import ImagePredictor
from weedrepro.detector.model import create_compact_detector, load_detector, replace_class_head, save_for_ultralytics
from weedrepro.errors import UserError

LOADERS = {
    "start": load_detector,
    "predict": lambda path: ImagePredictor(path, 64, 0.25, None, None),
    "quality": lambda path: load_classifier(path, 299),
}


class DirectoryCreator:
    """Unpickling it creates the directory `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def model():
    return create_compact_detector(["dock"], scale=(0.25, 0.25, 512))


def assert_rejected(load, marker):
    """Assert that `load` raises UserError, and has not run the code that creates `marker`."""
    with pytest.raises(UserError, match="could run code"):
        load()
    assert not marker.exists()


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("loader", LOADERS)
def test_pickle_that_runs_code_is_rejected(loader, is_zip, tmp_path, monkeypatch):
    monkeypatch.setenv("WEEDREPRO_DEVICE", "cpu")
    path = tmp_path / "weights.pt"
    marker = tmp_path / "marker"
    torch.save({"model": DirectoryCreator(marker)}, path, _use_new_zipfile_serialization=is_zip)
    assert_rejected(lambda: LOADERS[loader](path), marker)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_config_that_runs_code_is_rejected(suffix, model, tmp_path):
    path = tmp_path / f"detector{suffix}"
    marker = tmp_path / "marker"
    model.yaml["activation"] = f"__import__('os').mkdir({str(marker)!r}) or nn.SiLU()"
    if suffix == ".pt":
        save_for_ultralytics(model, path, 64)
    else:
        save_file({}, path, {"detector": json.dumps({"config": model.yaml, "classes": ["dock"]})})
    assert_rejected(lambda: replace_class_head(load_detector(path), ["rye"]), marker)


def test_export_loads_from_a_path_with_an_apostrophe(model, tmp_path):
    directory = tmp_path / "o'brien"
    directory.mkdir()
    save_for_ultralytics(model, directory / "detector.pt", 64)
    safe_globals = set(torch.serialization.get_safe_globals())
    assert load_detector(directory / "detector.pt").names == {0: "dock"}
    assert set(torch.serialization.get_safe_globals()) == safe_globals


def test_checkpoint_of_ultralytics_trainer_loads(tmp_path):
    """Its model carries the training arguments and the loss, and `ema` takes precedence over `model`."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    ultralytics_model = DetectionModel("yolo11n.yaml", nc=80, verbose=False)
    ultralytics_model.args = get_cfg()
    ultralytics_model.criterion = ultralytics_model.init_criterion()
    torch.save(
        {"model": None, "ema": ultralytics_model.half(), "train_args": vars(ultralytics_model.args)},
        tmp_path / "yolo11n.pt",
    )
    loaded = replace_class_head(load_detector(tmp_path / "yolo11n.pt"), ["dock"])
    assert loaded.model[5].conv.weight.equal(ultralytics_model.model[5].conv.weight.float())


@pytest.mark.parametrize("byte_count", [0, 3, 9000])
def test_truncated_checkpoint_is_reported_as_damaged(byte_count, model, tmp_path, monkeypatch):
    monkeypatch.setenv("WEEDREPRO_DEVICE", "cpu")
    path = tmp_path / "detector.pt"
    save_for_ultralytics(model, path, 64)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UserError, match=r"detector\.pt is damaged"):
        LOADERS["predict"](path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_state_dict_loads_in_both_file_formats(is_zip, tmp_path):
    from weedrepro.utils.io import load_weights_only

    expected = torch.nn.BatchNorm2d(2).state_dict()
    torch.save(expected, tmp_path / "weights.pth", _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(load_weights_only(tmp_path / "weights.pth"), expected)

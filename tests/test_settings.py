"""Profiles, overrides, and the validation of settings and output directories."""

import pytest
from mock_server import serve_directory

from weedrepro.errors import UserError
from weedrepro.settings import load_settings
from weedrepro.stages import models
from weedrepro.stages.run import open_run


@pytest.mark.parametrize(
    ("profile", "arm_count", "replication_count"), [("paper", 5, 3), ("demo", 8, 4), ("cpu", 4, 5), ("gpu", 4, 5)]
)
def test_builtin_profile_defines_its_experiment(profile, arm_count, replication_count):
    settings = load_settings(profile)
    assert len(settings.arms) == arm_count
    assert settings.replications == replication_count
    assert settings.is_papers_method == (profile == "paper")
    assert settings.split.folds == (profile in ("cpu", "gpu"))


@pytest.mark.parametrize(("has_gpu", "expected_profile"), [(False, "cpu"), (True, "gpu")])
def test_default_profile_depends_on_data_and_gpu(monkeypatch, has_gpu, expected_profile):
    monkeypatch.setattr("weedrepro.settings.has_gpu", lambda: has_gpu)
    assert load_settings(data=None).profile == "demo"
    assert load_settings(data="simulated").profile == "demo"
    assert load_settings(data="my images").profile == expected_profile


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_custom_profile_is_merged_with_its_parent_and_overrides(tmp_path, encoding):
    path = tmp_path / "custom.yaml"
    path.write_bytes("extends: cpu\r\nleave_out: [no, 1.10]\r\nadapter:\r\n  learning_rate: 1e-3\r\n".encode(encoding))
    overrides = ["detector.epochs=7", "arms=real, copy_paste_0.5", "labels.hue=[20, 90]"]

    settings = load_settings(str(path), overrides=overrides)

    assert settings.profile == "custom"
    assert settings.leave_out == ("no", "1.10")
    assert settings.adapter.learning_rate == 0.001
    assert settings.detector.epochs == 7
    assert settings.detector.imgsz == "auto"
    assert settings.labels.hue == (20, 90)
    assert settings.arms == ("real", "copy_paste_0.5")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("detector.epoch=3", "Did you mean detector.epochs"),
        ("detector.epochs=many", "detector.epochs: .*integer"),
        ("detector.imgsz=100", "multiple of 32"),
        ("adapter.learning_rate=0,001", "adapter.learning_rate: "),
        ("arms=synthetic_dino", "Did you mean dinov2"),
        ("epochs", "key=value"),
        ("seed+=1", "only arms, crops, data_shares, leave_out can be added to"),
        ("best.most_plants=2", "There is no setting best"),
    ],
)
def test_invalid_override_is_named_in_the_error(override, message):
    with pytest.raises(UserError, match=message):
        load_settings(overrides=[override])


def test_open_run_rejects_output_inside_the_data_or_in_an_unrelated_directory(tmp_path):
    with pytest.raises(UserError, match="inside the data directory"):
        open_run(data=str(tmp_path), out=tmp_path / "run")
    (tmp_path / "scores.csv").touch()
    with pytest.raises(UserError, match="neither empty nor a run"):
        open_run(out=tmp_path)


def test_initial_detector_is_downloaded_or_the_error_suggests_the_starter(tmp_path, monkeypatch):
    with serve_directory(tmp_path) as server:
        monkeypatch.setenv("WEEDREPRO_GITHUB_URL", server.url)
        run = open_run("cpu", out=tmp_path / "run", store=tmp_path / "store", overrides=["detector.start=yolo11n.pt"])
        with pytest.raises(UserError, match="add: --set detector.start=starter"):
            models.fetch_models(run)
        (tmp_path / models.ULTRALYTICS_RELEASE).mkdir(parents=True)
        (tmp_path / models.ULTRALYTICS_RELEASE / "yolo11n.pt").write_bytes(b"weights")
        assert models.resolve_initial_detector(run).location.read_bytes() == b"weights"


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("arms=real", True),
        ("sampler.batch_size=1", True),
        ("base.model=models/stable-diffusion-v1-5", True),
        ("adapter.epochs=5", False),
        ("split.keep_groups=true", False),
        ("fast.use=true", False),
        ("encoders.bioclip.tokens=patches", False),
        ("detector.start=yolo11s.pt", False),
    ],
)
def test_is_papers_method_after_an_override(override, expected):
    assert load_settings("paper", overrides=[override]).is_papers_method == expected

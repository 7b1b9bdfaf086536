"""Model downloads with the real Hugging Face client, from a loopback mirror whose 404s carry no error code."""

import shutil

import pytest
from huggingface_hub import constants
from mock_server import serve_directory

from weedrepro.errors import UserError
from weedrepro.stages.models import resolve_quality_network
from weedrepro.stages.run import open_run


@pytest.fixture
def model_directory(tmp_path):
    """The served files of the repository `owner/model`."""
    directory = tmp_path / "site" / "owner" / "model"
    directory.mkdir(parents=True)
    for name in ("config.json", "model.safetensors", "pytorch_model.bin", "README.md"):
        (directory / name).write_text(name, encoding="utf-8")
    return directory


@pytest.fixture
def server(model_directory, tmp_path, monkeypatch):
    """A mirror that receives all requests of the Hugging Face client."""
    with serve_directory(tmp_path / "site") as server:
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


@pytest.fixture
def run(server, tmp_path):
    """A run whose `quality.network` is the model on the mirror."""
    return open_run("demo", None, tmp_path / "run", tmp_path / "store", ["quality.network=owner/model"])


def list_file_names(model):
    return sorted(path.name for path in model.location.iterdir())


def test_download_skips_missing_optional_file_and_second_weight_format(run):
    assert list_file_names(resolve_quality_network(run)) == ["config.json", "model.safetensors"]


def test_cached_model_makes_no_requests(run, server):
    resolve_quality_network(run)
    server.request_log.clear()
    assert resolve_quality_network(run).identity == f"owner/model@{'a' * 40}"
    assert server.request_log == []


def test_store_pins_commit_after_cache_is_deleted(run, server, tmp_path):
    first_model = resolve_quality_network(run)
    shutil.rmtree(tmp_path / "cache")
    server.commit = "b" * 40
    assert resolve_quality_network(run) == first_model


@pytest.mark.parametrize("missing_name", ["preprocessor_config.json", "model.safetensors"])
def test_incomplete_download_is_completed(run, model_directory, missing_name):
    (model_directory / "preprocessor_config.json").write_text("{}", encoding="utf-8")
    (resolve_quality_network(run).location / missing_name).unlink()
    assert list_file_names(resolve_quality_network(run)) == [
        "config.json",
        "model.safetensors",
        "preprocessor_config.json",
    ]


def test_model_without_weights_raises_before_any_download(run, server, model_directory):
    (model_directory / "model.safetensors").unlink()
    (model_directory / "pytorch_model.bin").unlink()
    with pytest.raises(UserError, match="(?s)no model.safetensors or pytorch_model.bin.*--set quality.network=PATH"):
        resolve_quality_network(run)
    assert all(request.path.startswith("api/") for request in server.request_log)

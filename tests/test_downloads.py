"""Downloading and unpacking data sets, against a mock server on the loopback interface."""

import errno
import hashlib
import io
import json
import shutil
import socket
import tarfile
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from command import run_command
from mock_server import get_mirror_environment, serve_directory
from mock_zenodo import publish_record
from PIL import Image

from weedrepro.dataset import sources
from weedrepro.dataset.annotations import list_class_names
from weedrepro.dataset.audit import describe
from weedrepro.dataset.sources import unpack_each
from weedrepro.errors import UserError
from weedrepro.stages.dataset import read_data
from weedrepro.stages.run import open_run
from weedrepro.utils import download
from weedrepro.utils.download import download_file
from weedrepro.utils.io import compute_sha256

CONTENT = np.random.default_rng(0).bytes(2**20)
CONTENT_MD5 = hashlib.md5(CONTENT).hexdigest()


def redirect_downloads(monkeypatch, url, cache_directory):
    for name, value in get_mirror_environment(url, cache_directory).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A mock server that serves `tmp_path`/site, with CONTENT as a.zip, and receives every download."""
    monkeypatch.setattr(download, "BACKOFF_SECONDS", (0, 0, 0))
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "a.zip").write_bytes(CONTENT)
    with serve_directory(tmp_path / "site") as server:
        redirect_downloads(monkeypatch, server.url, tmp_path / "cache")
        yield server


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Send every download to a loopback port that is bound but not listening, so connections are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        redirect_downloads(monkeypatch, f"http://127.0.0.1:{bound_socket.getsockname()[1]}", tmp_path / "cache")
        yield


def download_content(server, directory):
    """Download a.zip from `server` into `directory`, and return its bytes."""
    return download_file(f"{server.url}/a.zip", directory / "a.zip", len(CONTENT), CONTENT_MD5).read_bytes()


def open_temporary_run(profile, directory):
    return open_run(profile, out=directory / "run", store=directory / "store")


def copy_record_files(site_directory, run):
    """Copy the record in `site_directory` to where `run` expects manual downloads, and return that directory."""
    return shutil.copytree(next(site_directory.glob("records/*/files")), run.downloads / "3seasonweeddet10")


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("failures", [["cut"], ["cut", 503, "cut"], [429, 429, 500], ["garbled"], ["cut", "garbled"]])
def test_download_file_recovers_from_transient_failures(server, tmp_path, failures, supports_ranges):
    server.faults = list(failures)
    server.supports_ranges = supports_ranges
    assert download_content(server, tmp_path) == CONTENT
    assert not server.faults
    _, _, second_range_header = server.request_log[1]
    assert (second_range_header == f"bytes={len(CONTENT) // 2}-") == (failures[0] == "cut")


@pytest.mark.parametrize(
    ("failures", "message"), [(["garbled"] * 2, "wrong checksum"), (["cut", *[503] * 4], "503"), ([403], "403")]
)
def test_download_file_leaves_no_file_on_failure_and_succeeds_on_rerun(server, tmp_path, failures, message):
    server.faults = list(failures)
    with pytest.raises(UserError, match=f"(?s){message}.*save it as .*a.zip"):
        download_content(server, tmp_path)
    assert not (tmp_path / "a.zip").exists()
    assert download_content(server, tmp_path) == CONTENT


def test_download_file_backs_off_while_retries_make_no_progress(server, tmp_path, monkeypatch):
    delays = []
    monkeypatch.setattr(download, "BACKOFF_SECONDS", (1, 2, 4))
    monkeypatch.setattr(time, "sleep", delays.append)
    server.faults = ["cut"] * 4
    server.supports_ranges = False
    download_content(server, tmp_path)
    assert delays == [1, 1, 2, 4]


def test_download_file_checks_disk_space_before_the_first_request(server, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="more than is free"):
        download_content(server, tmp_path)
    assert server.request_log == []


def test_download_file_reports_a_full_disk_and_resumes_on_rerun(server, tmp_path, monkeypatch):
    partial_path = tmp_path / "a.zip.part"

    def simulate_full_disk(_progress_bar, _byte_count):
        if partial_path.exists() and partial_path.stat().st_size > len(CONTENT) // 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(download.tqdm, "update", simulate_full_disk)
        with pytest.raises(UserError, match="No space left"):
            download_content(server, tmp_path)
    assert not (tmp_path / "a.zip").exists()
    assert download_content(server, tmp_path) == CONTENT
    _, _, last_range_header = server.request_log[-1]
    assert last_range_header


def test_paper_data_are_transposed_and_downloaded_only_once(server, tmp_path, executed_jobs):
    ground_truth = publish_record(tmp_path / "site", server.url, 12, downscale_factor=8)
    run = open_temporary_run("paper", tmp_path)
    dataset = read_data(run)
    assert len(dataset.photos) == 12
    assert len(list_class_names(dataset.photos)) == 10
    for image in dataset.photos:
        assert image.boxes_xyxy == pytest.approx(ground_truth[Path(image.name).name], abs=0.01)
    assert "THESE COUNTS DIFFER from those of 3seasonweeddet10: 8436 " in describe(dataset)

    for archive in run.downloads.glob("*/data*"):
        archive.unlink()
    server.request_log.clear()
    assert read_data(run).photos == dataset.photos
    assert server.request_log == []
    assert executed_jobs == ["unpack_each"]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [((), "store/downloads/yolo11l.pt"), (("--set", "detector.start=starter"), "--set base.model=PATH")],
)
def test_run_fails_fast_offline_and_states_a_remedy(offline, tmp_path, options, remedy):
    start_time = time.monotonic()
    output = run_command(tmp_path, "run", "--profile", "paper", *options, exits=2)
    assert time.monotonic() - start_time < 30
    assert remedy in output.replace("\\", "/")


def test_read_data_accepts_manually_downloaded_archives_offline(offline, tmp_path, executed_jobs):
    run = open_temporary_run("paper", tmp_path)
    with pytest.raises(UserError, match="put them in .*3seasonweeddet10"):
        read_data(run)
    publish_record(tmp_path / "site", "", 6, downscale_factor=16)
    copy_record_files(tmp_path / "site", run)
    assert len(read_data(run).photos) == 6


@pytest.mark.parametrize("name", ["data2021.rar", "data2021.7z.001", "data2021.z01", "data2021.tar.zst"])
@pytest.mark.parametrize("is_listed", [True, False], ids=["listed by Zenodo", "downloaded manually"])
def test_read_data_rejects_an_unsupported_archive_before_downloading(server, tmp_path, name, is_listed):
    run = open_temporary_run("paper", tmp_path)
    file_names = ["data2022.zip", "README.txt", name]
    if is_listed:
        entries = [{"filename": file_name, "filesize": 1, "checksum": "0"} for file_name in file_names]
        record = tmp_path / "site" / "api" / "records" / str(sources.ZENODO_RECORD)
        record.parent.mkdir(parents=True)
        record.write_text(json.dumps({"files": entries}), encoding="utf-8")
    else:
        download_directory = run.downloads / "3seasonweeddet10"
        download_directory.mkdir(parents=True)
        for file_name in file_names:
            (download_directory / file_name).touch()
    with pytest.raises(UserError, match=f"include {name}, which .* with --data"):
        read_data(run)
    assert not any("/files/" in path for _, path, _ in server.request_log)


def test_unpack_each_keeps_zip_members_inside_the_destination(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file:
        zip_file.writestr("../../escaped.txt", "")
    unpack_each(tmp_path / "out", directory=tmp_path, names=["a.zip"])
    assert list(tmp_path.rglob("escaped.txt")) == [tmp_path / "out" / "files" / "escaped.txt"]


def unpack_tar_members(directory, *members):
    """Write a tar file into `directory` and unpack it. Each of `members` is a name, a type and a link target."""
    with tarfile.open(directory / "a.tar.gz", "w:gz") as tar_file:
        for name, member_type, link_target in members:
            member = tarfile.TarInfo(name)
            member.type = member_type
            member.linkname = link_target
            member.size = 4 if member_type == tarfile.REGTYPE else 0
            tar_file.addfile(member, io.BytesIO(b"dock"))
    unpack_each(directory / "out", directory=directory, names=["a.tar.gz"])
    return directory / "out" / "files"


def test_unpack_each_replaces_tar_links_with_copies(tmp_path):
    destination = unpack_tar_members(
        tmp_path,
        (".", tarfile.DIRTYPE, ""),
        ("a.txt", tarfile.REGTYPE, ""),
        ("./b/soft.txt", tarfile.SYMTYPE, "../a.txt"),
        ("hard.txt", tarfile.LNKTYPE, "a.txt"),
    )
    actual = {path.name: (path.read_bytes(), path.is_symlink()) for path in destination.rglob("*.txt")}
    assert actual == dict.fromkeys(["a.txt", "soft.txt", "hard.txt"], (b"dock", False))


@pytest.mark.parametrize(
    "member",
    [
        ("../../x", tarfile.REGTYPE, ""),
        ("x", tarfile.SYMTYPE, "../../a.tar.gz"),
        ("x", tarfile.SYMTYPE, "missing.txt"),
        ("x", tarfile.FIFOTYPE, ""),
    ],
)
def test_unpack_each_rejects_outside_paths_dangling_links_and_special_files(tmp_path, member):
    with pytest.raises(UserError, match="Cannot unpack .*a.tar.gz: .*x' "):
        unpack_tar_members(tmp_path, member)
    assert not list(tmp_path.rglob("x"))


def publish_growingsoy(site_directory):
    """Write a mock GrowingSoy into `site_directory`, with one soy and one weed frame per split. Return its root."""
    root = site_directory / sources.GROWINGSOY_REPOSITORY / sources.GROWINGSOY_COMMIT / "labeled"
    for split_index, split in enumerate(sources.GROWINGSOY_SPLITS):
        (root / split).mkdir(parents=True)
        file_names = [f"{split} soy.jpg", f"{split} weed.jpg"]
        for file_name in file_names:
            Image.new("RGB", (32, 32), (0, 60 * split_index, 0)).save(root / split / file_name)
        labels = {
            "categories": [{"id": 1, "name": "soy_plant"}, {"id": 2, "name": "grassy_weed"}],
            "images": [{"id": image_id, "file_name": file_name} for image_id, file_name in enumerate(file_names)],
            "annotations": [
                {"image_id": image_id, "category_id": category_id, "bbox": [1, 1, 9, 9]}
                for image_id, category_id in [(0, 1), (1, 1), (1, 2)]
            ],
        }
        (root / split / sources.GROWINGSOY_LABEL_FILE).write_text(json.dumps(labels), encoding="utf-8")
    return root


def test_fetch_growingsoy_verifies_the_checksum_and_keeps_only_frames_with_a_weed(
    server, tmp_path, monkeypatch, executed_jobs
):
    root = publish_growingsoy(tmp_path / "site")
    run = open_temporary_run("cpu", tmp_path)
    with pytest.raises(UserError, match="wrong checksum"):
        read_data(run)
    digests = "".join(sorted(map(compute_sha256, root.glob("*/*weed.jpg"))))
    monkeypatch.setattr(sources, "GROWINGSOY_SHA256", hashlib.sha256(digests.encode()).hexdigest())
    assert [image.classes for image in read_data(run).photos] == [("soy_plant", "grassy_weed")] * 3
    assert not any(path.endswith("soy.jpg") for _, path, _ in server.request_log)

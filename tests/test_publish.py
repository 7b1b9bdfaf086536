"""What `weedrepro publish` copies from a run on private data."""

import shutil

import pytest

from weedrepro.commands.publish import publish_run, strip_directories
from weedrepro.stages.results import Results
from weedrepro.utils.io import ROOT_DIRECTORY
from weedrepro.workflow.record import read_record, write_record


def test_publish_run_omits_images_and_directory_names_of_private_data(tmp_path):
    run_directory = shutil.copytree(ROOT_DIRECTORY / "data/results/simulated", tmp_path / "run")
    record = read_record(run_directory)
    record["settings"]["data"] = [str(tmp_path / "private/field")]
    write_record(run_directory, record | {"data": ["../private/field"], "data_name": "field"})
    for name in ("run/report.html", "run/figures/gains.png", "run/figures/inserted.png", "checkout/run_all.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    checkout_directory = tmp_path / "checkout"
    publish_run(run_directory, checkout_directory)
    published_directory = checkout_directory / "data/results/field"
    assert [path.name for path in checkout_directory.glob("figures/*/*")] == ["gains.png"]
    assert b"private" not in (published_directory / "run.json").read_bytes()
    published_results = Results.of(published_directory)
    assert published_results.settings.data_name == "field"
    assert published_results.scores.equals(Results.of(run_directory).scores)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (r"C:\Users\owner\field", "field"),
        ("base.model=/home/owner/base", "base.model=base"),
        ("facebook/dinov2-small", "facebook/dinov2-small"),
    ],
)
def test_strip_directories_shortens_paths_and_keeps_hub_names(value, expected):
    assert strip_directories({"settings": [value, 1]}) == {"settings": [expected, 1]}

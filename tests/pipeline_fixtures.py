"""Fixtures and helpers for the tests that run stages in the test process.

All runs use one store by default, and the directory `field_directory` has the same images as the simulated data set.
An adapter, a patch or a detector is therefore computed once per session, unless a test changes one of its inputs.
A test that asserts which jobs ran must make a change that no other test makes.
"""

import re
import shutil

import pytest
import yaml

from weedrepro.dataset.simulated.field import write_field
from weedrepro.stages.adapters import train_adapters
from weedrepro.stages.autolabel import label_all
from weedrepro.stages.dataset import read_and_prepare
from weedrepro.stages.generation import generate_all
from weedrepro.stages.insertion import insert_all
from weedrepro.stages.run import open_run

SYNTHETIC_ARM = "synthetic_vit"
FIELD_IMAGE_COUNT = 24
SHORT_TRAINING = "detector.tiles_per_epoch=16"  # for detectors that no other test reuses, and whose score is not used


def generate_and_label(run, **generation_steps):
    """Run the stages from `adapters` to `autolabel`, and return the table of inserted instances."""
    train_adapters(run)
    generate_all(run, **generation_steps)
    insert_all(run)
    return label_all(run)


def edit_annotations(directory, pattern, replacement, stem="*", count=0):
    """Apply `re.sub` to each Pascal VOC file in `directory` whose stem matches the glob pattern `stem`."""
    for path in directory.glob(f"*/{stem}.xml"):
        text = re.sub(pattern, replacement, path.read_text(encoding="utf-8"), count=count)
        path.write_text(text, encoding="utf-8")


def move_first_box(directory, stem):
    """Move the right edge of the first box of the image `stem` in `directory` to the image's border."""
    edit_annotations(directory, r"<xmax>\d+", "<xmax>255", stem, count=1)


@pytest.fixture(scope="session")
def pipeline_profile(toy, tmp_path_factory):
    """The path of the toy profile, reduced to one replication of two arms, with no tuning of the base model."""
    profile = yaml.safe_load((toy / "toy.yaml").read_bytes())
    profile["replications"] = 1
    profile["arms"] = ["real", SYNTHETIC_ARM]
    profile["photos"]["simulated"] = FIELD_IMAGE_COUNT
    profile["base"]["unet"]["epochs"] = 0
    path = tmp_path_factory.mktemp("profile") / "toy.yaml"
    path.write_text(yaml.safe_dump(profile), encoding="utf-8")
    return str(path)


@pytest.fixture(scope="session")
def session_store(tmp_path_factory):
    """The store that the runs share."""
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="session")
def field_template(tmp_path_factory):
    """The simulated data set, rendered once. Tests use the copy `field_directory`."""
    directory = tmp_path_factory.mktemp("template") / "field"
    write_field(directory, image_count=FIELD_IMAGE_COUNT, seed=0)
    return directory


@pytest.fixture
def field_directory(field_template, tmp_path):
    """A Pascal VOC data set of 256 px images, which the test may edit."""
    return shutil.copytree(field_template, tmp_path / "field")


@pytest.fixture
def prepare_toy_run(pipeline_profile, session_store, tmp_path, monkeypatch, executed_jobs):
    """A function that opens a run on the simulated data set, in the workspace `tmp_path`, and runs its first stage."""
    monkeypatch.chdir(tmp_path)

    def prepare_run(*overrides, store=session_store, out=None):
        run = open_run(pipeline_profile, out=out, store=store, overrides=overrides)
        read_and_prepare(run)
        return run

    return prepare_run


@pytest.fixture
def open_field_run(pipeline_profile, session_store, field_directory, tmp_path, executed_jobs):
    """A function that opens the run `tmp_path / "run"` on `field_directory`. It runs no stage."""

    def open_run_on_field(*overrides, store=session_store):
        return open_run(pipeline_profile, str(field_directory), tmp_path / "run", store, overrides)

    return open_run_on_field

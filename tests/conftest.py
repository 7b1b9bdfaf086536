"""Settings and fixtures that all tests share."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # the tests download nothing
os.environ["OMP_NUM_THREADS"] = "1"  # toy models gain nothing from more threads, and test files run in parallel

from pathlib import Path

import pytest
from hypothesis import settings
from mock_kernel import execute_notebook_in_process, save_placeholder_figure
from toy import save_toy_models, write_toy_profile

from weedrepro.stages.run_state import Run
from weedrepro.workflow.store import find_missing_jobs

pytest_plugins = ["pipeline_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SLOWEST_MODULES = ("test_end_to_end", "test_paper")


def pytest_collection_modifyitems(items):
    """Schedule `SLOWEST_MODULES` first. If one started last, the other xdist workers would idle until it finished."""
    items.sort(key=lambda item: item.path.stem not in SLOWEST_MODULES)


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A directory with the toy models and the profile `toy.yaml`. Tests share its subdirectory `store`."""
    directory = tmp_path_factory.mktemp("toy")
    save_toy_models(directory)
    write_toy_profile(directory)
    return directory


@pytest.fixture
def executed_jobs(monkeypatch):
    """The function name of each job that ran. Jobs run in the test process, which avoids a worker's imports."""
    function_names = []

    def compute_in_process(self, jobs, title="", light=False):
        for job in find_missing_jobs(jobs).values():
            function_names.append(job.function.__name__)
            job.run()

    monkeypatch.setattr(Run, "compute", compute_in_process)
    return function_names


@pytest.fixture
def rendered_figures(monkeypatch):
    """The names of the figures that are rendered to PNG. Any other is saved as a placeholder, which costs nothing."""
    from matplotlib.figure import Figure

    figure_names = set()
    render_figure = Figure.savefig

    def save_figure(figure, target, **options):
        if isinstance(target, Path) and target.suffix == ".png" and target.stem in figure_names:
            render_figure(figure, target, **options)
        else:
            save_placeholder_figure(figure, target)

    monkeypatch.setattr(Figure, "savefig", save_figure)
    return figure_names


@pytest.fixture
def mock_kernels(monkeypatch, executed_jobs, rendered_figures):
    """Make `weedrepro run` execute its notebooks and their jobs in the test process, with placeholder figures."""
    monkeypatch.setattr("weedrepro.commands.run.execute_notebook", execute_notebook_in_process)

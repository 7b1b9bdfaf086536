"""One run of the toy profile with the real command, kernels and workers, and what a user does with it afterwards.

The run is expensive, so every test that needs it is in this file. Tests that write get a copy of its workspace, and
execute commands, notebooks and jobs in the test process unless a subprocess is what they test.
"""

import errno
import importlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import psutil
import pytest
import yaml
from command import invoke_command, list_stored_results, read_files, read_result_names, run_command
from mock_kernel import execute_cell, execute_cells, execute_notebook_in_process, read_notebook, read_placeholder_footer
from PIL import Image

from weedrepro.dataset.simulated.field import write_field
from weedrepro.errors import UserError
from weedrepro.stages.run import open_run
from weedrepro.utils.io import NOTEBOOKS_DIRECTORY, PACKAGE_DIRECTORY, read_csv
from weedrepro.workflow.notebooks import execute_notebook
from weedrepro.workflow.record import Key, lock_run_directory, read_record

DATA_NAME = "my field"
RUN_NAME = f"toy-{DATA_NAME}"
RUN_PATH = Path("runs", RUN_NAME)
RUN_ARGUMENTS = ("run", "--profile", "toy.yaml", "--data", DATA_NAME)
NOTEBOOK_PARAMETERS = {"profile": "toy.yaml", "data": DATA_NAME}
MARKUP_CLASS_NAME = "=<script>$x_1$"  # a spreadsheet formula, an HTML tag and Matplotlib's math text
SYNTHETIC_DETECTOR = Key("detector", 1, "synthetic_vit")
BOX_COLUMNS = ["x0", "y0", "x1", "y1"]
MIN_LEARNED_AP50 = 25

DEFAULT_BLEND = "insert_all(run, blend=gaussian_blend)"
HARD_BLEND = """def hard_paste(background, patch, mask, padding_px):
    return patch


insert_all(run, blend=hard_paste)"""
RED_BLEND = """def red(background, patch, mask, padding_px):
    return np.where(mask[..., None], np.uint8([255, 0, 0]), background)


insert_all(run, blend=red)"""
DEFAULT_MASK = "sites = generate_all(run, draw_classes=favour_rare, mask_shape=disc, guidance=classifier_free_guidance)"
LEFT_HALF_MASK = """def left_half(side_px):
    return np.broadcast_to(np.arange(side_px) < side_px // 2, (side_px, side_px))


sites = generate_all(run, mask_shape=left_half)"""

# What the notebooks of version 0.4.0 import, by module. Users have copies of them.
RELEASED_IMPORTS = {
    "analysis.average_precision": "area_under_curve match precision_recall",
    "analysis.comparisons": "totals verdict",
    "analysis.inference": "floored_variances margins_and_p standard_errors",
    "dataset.audit": "box_table class_table describe describe_groups describe_rare",
    "generator.steps": "add_noise attention_weights classifier_free_guidance decoupled_attention denoising_step "
    "held_to_the_photo squared_error training_target",
    "plots.lessons": "attention_maps denoising_strip guidance_scales method_sketch noising precision_recall_curve",
    "plots.pictures": "NEW Panel marks pictures",
    "stages.adapters": "SITE_MARGIN examples train_adapters",
    "stages.advice": "how_to_decide question",
    "stages.autolabel": "label_all",
    "stages.beyond": "study_all",
    "stages.dataset": "all_photos groups_of photos_of prepare_all read_data weeds_of",
    "stages.detection": "tables_of train_all",
    "stages.embedding": "embed_all",
    "stages.failures": "examine_all",
    "stages.findings": "against_parent beside_parent gain_steps label_error recommendation when_it_pays",
    "stages.generation": "count_sites generate_all patch_folders",
    "stages.insertion": "blended_photos insert_all",
    "stages.painting": "read_patch",
    "stages.quality": "measure_all",
    "stages.report": "finish_report",
    "stages.results": "Results published_table",
    "stages.run": "open_run",
    "stages.scale": "describe_scale",
    "stages.statistics": "compare_all",
    "stages.worked_example": "worked_example",
    "synthesis.balance": "favour_rare",
    "synthesis.blending": "edge_weights gaussian_blend",
    "synthesis.labelling": "colour_box green_pixels label_site",
    "synthesis.options": "scale_of",
    "synthesis.pasting": "copy_paste",
    "synthesis.sites": "disc place_sites",
    "workflow.record": "hardware versions",
    "workflow.source": "show_source",
}
# Those notebooks open `results` once, so it predates a step that a later cell replaces.
RELEASED_FIRST_CELL = """import numpy as np

from weedrepro.stages import galleries
from weedrepro.stages.insertion import insert_all
from weedrepro.stages.results import Results
from weedrepro.stages.run import open_run

run = open_run(profile, data, None, None, [], at="insertion")
results = Results.of(run.folder)"""


@pytest.fixture(scope="module")
def finished_workspace(toy, tmp_path_factory):
    """A read-only workspace with one finished run, on a data directory that has `MARKUP_CLASS_NAME` as a class."""
    directory = tmp_path_factory.mktemp("finished")
    write_field(directory / DATA_NAME, image_count=24, seed=0)
    for path in (directory / DATA_NAME).glob("*/*.xml"):
        replace_text(path, "Paddlerose", MARKUP_CLASS_NAME.replace("<", "&lt;"))
    profile = yaml.safe_load((toy / "toy.yaml").read_bytes())
    profile |= {"replications": 1, "compute": {"device": "cpu", "workers": 1}}
    (directory / "toy.yaml").write_text(yaml.safe_dump(profile), encoding="utf-8")
    data_files = read_files(directory / DATA_NAME)
    run_command(directory, *RUN_ARGUMENTS)
    assert read_files(directory / DATA_NAME) == data_files
    return directory


@pytest.fixture
def workspace(finished_workspace, tmp_path, monkeypatch, mock_kernels):
    """A copy of `finished_workspace` that is the working directory. Notebooks and jobs run in the test process."""
    directory = shutil.copytree(finished_workspace, tmp_path / "workspace")
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def parent(workspace):
    """The directory of the finished run, which the test must leave byte for byte as it was."""
    files = read_files(workspace / RUN_PATH)
    yield workspace / RUN_PATH
    assert read_files(workspace / RUN_PATH) == files


def replace_text(path, old_text, new_text):
    path.write_text(path.read_text(encoding="utf-8").replace(old_text, new_text), encoding="utf-8")


def run_notebook(number, old_text=None, new_text=None):
    """Execute notebook `number` as in JupyterLab, with `old_text` replaced by `new_text`. Return what it printed."""
    return execute_cells(read_notebook(number, old_text, new_text), NOTEBOOK_PARAMETERS)


def get_variant_directory(parent, suffix):
    return parent.with_name(f"{parent.name}-{suffix}")


def read_losses(run_directory, key=SYNTHETIC_DETECTOR):
    """Return the bytes of losses.csv of the detector `key` of a run in the working directory's workspace."""
    return Path("store", read_result_names(run_directory, "detection")[key], "losses.csv").read_bytes()


def read_figure(run_directory, figure_name):
    return np.array(Image.open(run_directory / "figures" / f"{figure_name}.png").convert("RGB"), int)


def count_red_pixels(image_rgb):
    return ((image_rgb[..., 0] > 230) & (image_rgb[..., 1:].max(axis=2) < 30)).sum()


# The finished run


def test_run_writes_every_table_figure_and_notebook(finished_workspace):
    run_directory = finished_workspace / RUN_PATH
    expected_headers = {
        "splits": "replication,photo,group,split",
        "instances": "replication,arm,photo,class,reference_photo,label_source,confidence,x0,y0,x1,y1,seed",
        "scores": "replication,arm,class,ap50,ap50_95",
        "comparisons": "metric,arm,baseline,n,gain,ci_low,ci_high,p,p_holm,verdict",
        "confusion": "replication,arm,folder,class,detected_as,boxes,threshold",
        "folder_scores": "replication,arm,folder,class,ap50,ap50_95",
        "quality": "replication,arm,class,metric,value,n,features",
    }
    for name, header in expected_headers.items():
        assert (run_directory / f"{name}.csv").read_text(encoding="utf-8").startswith(header)
    record = json.loads((run_directory / "run.json").read_bytes())
    assert {"format", "settings", "versions", "hardware", "seconds"} <= record.keys()
    expected_counts = {
        "figures/fig*.png": 10,
        "figures/fig*.pdf": 10,
        "figures/fig*.csv": 10,
        "tables/table*": 6,
        "notebooks/*": 9,
    }
    assert {pattern: len(list(run_directory.glob(pattern))) for pattern in expected_counts} == expected_counts


def test_run_trains_a_detector_that_learns_in_every_arm(finished_workspace):
    mean_scores = pd.read_csv(finished_workspace / RUN_PATH / "scores.csv").query("`class` == 'all'")
    assert mean_scores.arm.tolist() == ["real", "copy_paste_1.0", "synthetic_vit"]
    assert mean_scores.ap50.min() > MIN_LEARNED_AP50
    assert mean_scores.ap50_95.is_unique


def test_class_name_is_escaped_in_html_and_csv(finished_workspace):
    report = (finished_workspace / RUN_PATH / "report.html").read_text(encoding="utf-8")
    assert "<script" not in report
    assert "=&lt;script&gt;$x_1$" in report
    assert f",'{MARKUP_CLASS_NAME}," in (finished_workspace / RUN_PATH / "scores.csv").read_text(encoding="utf-8")


def test_report_is_rebuilt_from_csv_files_without_torch(finished_workspace, tmp_path):
    run_directory = finished_workspace / RUN_PATH
    for path in [*run_directory.glob("*.csv"), run_directory / "run.json"]:
        shutil.copyfile(path, tmp_path / path.name)
    script = """import sys
from weedrepro.cli import app
app(["report", ".", "--out", "new"], standalone_mode=False)
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for name in ("comparisons.csv", "tables/table1_map50_95.tex", "figures/fig05_class_counts.csv"):
        assert (tmp_path / "new" / name).read_bytes() == (run_directory / name).read_bytes()


# Further commands


def test_second_run_executes_no_job_and_restores_a_deleted_figure(workspace, executed_jobs):
    result_names = list_stored_results(workspace)
    scores = (RUN_PATH / "scores.csv").read_bytes()
    assert "Nothing has changed" in invoke_command(workspace, *RUN_ARGUMENTS)

    figure_path = RUN_PATH / "figures" / "fig05_class_counts.png"
    figure_path.unlink()
    invoke_command(workspace, *RUN_ARGUMENTS)
    assert figure_path.exists()
    assert executed_jobs == []
    assert list_stored_results(workspace) == result_names
    assert (RUN_PATH / "scores.csv").read_bytes() == scores


def test_blend_in_an_edited_notebook_reaches_the_scores_of_a_variant(workspace, monkeypatch):
    """The walk-through of docs/changing.md. The edited notebook gets a real kernel, which pickles its function."""

    def execute_only_edited_notebook_in_kernel(input_path, output_path, parameters):
        execute = execute_notebook_in_process if input_path.parent == NOTEBOOKS_DIRECTORY else execute_notebook
        execute(input_path, output_path, parameters)

    monkeypatch.setattr("weedrepro.commands.run.execute_notebook", execute_only_edited_notebook_in_kernel)
    Path("edited").mkdir()
    nbformat.write(read_notebook(4, DEFAULT_BLEND, HARD_BLEND), "edited/04_insertion.ipynb")
    parent = workspace / RUN_PATH
    parent_files = read_files(parent)
    old_results = list_stored_results(workspace)
    assert "with hard_paste" in invoke_command(workspace, *RUN_ARGUMENTS, "--notebooks", "edited")

    # The notebooks before the edit save the parent's figures again, here as placeholders. Nothing else may change.
    assert read_files(parent).keys() == parent_files.keys()
    for path, content in parent_files.items():
        if path.read_bytes() != content:
            assert path.suffix in (".png", ".pdf"), path
            assert "hard_paste" not in read_placeholder_footer(path)

    variant = get_variant_directory(parent, "hard_paste")
    for stage in ("adapters", "generation"):
        assert read_result_names(variant, stage) == read_result_names(parent, stage)
    new_results = list_stored_results(workspace) - old_results
    new_keys = [key for key, name in read_result_names(variant, "detection").items() if name in new_results]
    assert [key for key in new_keys if key.kind == "detector"] == [SYNTHETIC_DETECTOR]
    new_jobs = {name.split("-")[0] for name in new_results} - {"count_plants", "judge_counts", "score_folders"}
    assert new_jobs == {
        "blend_sites",
        "detect",
        "label_sites",
        "fit_detector",
        "score_detections",
        "resample_test_groups",
    }
    assert read_losses(variant) != read_losses(parent)

    executed_copies = {path.stem: path.read_text(encoding="utf-8") for path in variant.glob("notebooks/*")}
    assert len(executed_copies) == 9
    assert all(f"This is the run {variant.name}" in text for text in executed_copies.values())
    assert "def hard_paste" in executed_copies["04_insertion"]

    baseline_row = invoke_command(workspace, "compare", parent, variant).splitlines()[1].split()
    assert (baseline_row[0], baseline_row[6]) == ("real", "identical")
    expected_entry = f"with hard_paste; a variant of {RUN_NAME}\n  mAP@50:95 over 1 replication(s): Real only "
    assert expected_entry in invoke_command(workspace, "runs")


def test_single_arm_needs_no_generator_and_a_later_run_adds_an_arm(workspace):
    arguments = [*RUN_ARGUMENTS, "--set", "base.model=nowhere", "--out", "small"]
    invoke_command(workspace, *arguments, "--arms", "real")
    assert pd.read_csv("small/scores.csv").equals(pd.read_csv(RUN_PATH / "scores.csv").query("arm == 'real'"))

    invoke_command(workspace, *arguments, "--arms", "fresh_paste", "--replications", 2, "--set", "data_shares=0.5")
    scores = pd.read_csv("small/scores.csv")
    assert scores.arm.unique().tolist() == ["real", "fresh_paste"]
    assert len(scores.query("`class` == 'all'")) == 2 * 2
    assert scores.query("arm == 'real' and replication == 1").equals(
        pd.read_csv(RUN_PATH / "scores.csv").query("arm == 'real'")
    )
    assert set(pd.read_csv("small/comparisons.csv").n) == {2}
    assert "Fresh paste" in Path("small/report.html").read_text(encoding="utf-8")
    invoke_command(workspace, "export", "small", "composed", "--arm", "fresh_paste")
    assert read_csv(workspace / "composed" / "boxes.csv").synthetic.sum() > 10


def test_unknown_class_in_leave_out_exits_with_2(workspace):
    output = invoke_command(workspace, *RUN_ARGUMENTS, "--set", "leave_out=soy", "--out", "invalid", exits=2)
    assert "no class 'soy'" in output


def test_output_inside_the_data_is_rejected_from_another_working_directory(workspace, tmp_path):
    data_directory = workspace / DATA_NAME
    data_files = read_files(data_directory)
    for arguments in (["export", workspace / RUN_PATH], ["report", workspace / RUN_PATH, "--out"]):
        assert "inside the data directory" in invoke_command(tmp_path, *arguments, data_directory / "new", exits=2)
    assert read_files(data_directory) == data_files


def test_output_directory_of_another_or_a_locked_run_is_rejected(workspace, tmp_path):
    other_run = shutil.copytree(RUN_PATH, tmp_path / "other")
    files = read_files(other_run)
    assert "holds another run" in invoke_command(workspace, "report", RUN_PATH, "--out", other_run, exits=2)
    with lock_run_directory(other_run):
        output = invoke_command(workspace, *RUN_ARGUMENTS, "--out", other_run, "--set", "seed=1", exits=2)
    assert "is in use by another command" in output
    assert files.items() <= read_files(other_run).items()


# Exports


def test_export_loads_in_supervision_and_pycocotools_with_the_same_boxes(workspace):
    from pycocotools.coco import COCO
    from supervision import DetectionDataset

    for label_format in ("yolo", "coco"):
        invoke_command(workspace, "export", RUN_PATH, label_format, "--format", label_format, "--arm", "synthetic_vit")
    assert "is not empty" in invoke_command(workspace, "export", RUN_PATH, "yolo", exits=2)
    boxes = read_csv(workspace / "yolo" / "boxes.csv").query("split == 'train'")
    inserted_xyxy = boxes[boxes.synthetic][BOX_COLUMNS].to_numpy() / 2  # the run downscaled from 256 to 128 px
    instances = read_csv(RUN_PATH / "instances.csv")
    assert sorted(inserted_xyxy.tolist()) == sorted(instances[BOX_COLUMNS].to_numpy().tolist())

    coco_path = "coco/train/_annotations.coco.json"
    yolo_dataset = DetectionDataset.from_yolo("yolo/train/images", "yolo/train/labels", "yolo/data.yaml")
    coco_dataset = DetectionDataset.from_coco("coco/train", coco_path)
    for dataset in (yolo_dataset, coco_dataset):
        labels_by_image = [dataset.annotations[path] for path in sorted(dataset.image_paths)]
        boxes_xyxy = np.concatenate([labels.xyxy for labels in labels_by_image])
        class_ids = np.concatenate([labels.class_id for labels in labels_by_image]).astype(int)
        assert boxes_xyxy == pytest.approx(boxes[BOX_COLUMNS].to_numpy(), abs=0.01)
        assert [dataset.classes[class_id] for class_id in class_ids] == boxes["class"].tolist()

    annotations = list(COCO(coco_path).anns.values())
    assert [annotation["synthetic"] for annotation in annotations] == boxes.synthetic.tolist()
    assert [annotation["bbox"][:2] for annotation in annotations] == boxes[["x0", "y0"]].to_numpy().tolist()
    assert MARKUP_CLASS_NAME in boxes["class"].tolist()
    model_card = Path("coco/README.md").read_text(encoding="utf-8")
    assert "<script" not in model_card.replace("\\<", "")


def test_export_to_a_mount_point_succeeds_and_leaves_nothing_if_it_is_full(workspace, tmp_path, monkeypatch):
    mount_point = tmp_path / "media" / "disk"
    (mount_point / "lost+found").mkdir(parents=True)
    (mount_point / "unfinished-export" / "train").mkdir(parents=True)  # as a killed export leaves it
    rename = os.rename

    def rename_within_file_system(source, target):
        if Path(source).is_relative_to(mount_point) != Path(target).is_relative_to(mount_point):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "rename", rename_within_file_system)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", raise_disk_full)
        output = invoke_command(workspace, "export", RUN_PATH, mount_point, exits=2)
    assert f"The disk of {mount_point} is full" in output
    assert [path.name for path in mount_point.iterdir()] == ["lost+found"]

    invoke_command(workspace, "export", RUN_PATH, mount_point)
    assert (mount_point / "detector.pt").exists()
    assert not (mount_point / "unfinished-export").exists()
    assert list(mount_point.parent.iterdir()) == [mount_point]


def test_final_export_works_with_the_stock_yolo_command(workspace, executed_jobs):
    invoke_command(workspace, "export", RUN_PATH, "final", "--final", "--arm", "synthetic_vit")
    assert executed_jobs.count("fit_detector") == 1
    assert b"weedrepro" not in Path("final/detector.pt").read_bytes()

    Path("Ultralytics").mkdir()
    for font_name in ("Arial.ttf", "Arial.Unicode.ttf"):  # Ultralytics downloads a font that is missing
        Path("Ultralytics", font_name).touch()
    model_card = Path("final/README.md").read_text(encoding="utf-8")
    predict_command = next(line for line in model_card.splitlines() if line.startswith("yolo "))
    commands = [
        predict_command.replace("IMAGES", "test/images") + " save=False",
        "yolo train model=detector.pt data=data.yaml epochs=1 imgsz=64 plots=False",
    ]
    # Both commands run in one process, which imports torch once. `entrypoint` reads this same `sys.argv` list.
    script = """import sys
from ultralytics.cfg import entrypoint
project, *commands = sys.argv[1:]
for command in commands:
    sys.argv[1:] = [*command.split()[1:], f"project={project}"]
    entrypoint()"""
    environment = os.environ | {"YOLO_CONFIG_DIR": str(workspace), "YOLO_OFFLINE": "true"}
    arguments = [sys.executable, "-c", script, workspace / "stock", *commands]
    subprocess.run(arguments, cwd="final", env=environment, check=True)
    assert Path("stock/train/weights/last.pt").exists()


# Notebooks that are edited and executed one by one, as in JupyterLab


def test_override_carries_to_later_notebooks_and_the_variant_gets_a_full_report(parent):
    variant = get_variant_directory(parent, "labels.replace_below=1")
    run_notebook(5, "overrides = []", 'overrides = ["labels.replace_below=1"]')
    output = run_notebook(6)
    assert output.startswith(
        f"This is the run {variant.name}, with labels.replace_below=1.\nIt is a variant of {RUN_NAME}"
    )
    assert "undo your change in notebook 05" in output
    run_notebook(7)
    output = run_notebook(8)
    assert f"This run is {RUN_NAME} with labels.replace_below=1. Paired" in output
    assert "100.0% now" in output

    assert set(pd.read_csv(variant / "instances.csv").label_source) == {"replaced"}
    assert read_losses(variant) != read_losses(parent)
    figure_paths = list(variant.glob("figures/*.png"))
    parent_figure_names = {path.name for path in parent.glob("figures/*.png")}
    assert {path.name for path in figure_paths} == {*parent_figure_names, "beside_parent.png"}
    assert all("labels.replace_below=1" in read_placeholder_footer(path) for path in figure_paths)
    report = (variant / "report.html").read_text(encoding="utf-8")
    assert report.count("<img") == len(figure_paths)
    assert "Table 2." in report
    assert not list(variant.glob("notebooks/*"))


def test_undoing_an_override_returns_later_notebooks_to_the_parent(workspace):
    scores = (RUN_PATH / "scores.csv").read_bytes()
    run_notebook(5, "overrides = []", 'overrides = ["labels.replace_below=1"]')
    assert run_notebook(5).startswith(f"This is the run {RUN_NAME}.\n")
    assert run_notebook(7).startswith(f"This is the run {RUN_NAME}.\n")
    assert (RUN_PATH / "scores.csv").read_bytes() == scores


def test_custom_blend_shows_in_the_variant_figures_and_a_rerun_keeps_its_scores(parent, rendered_figures):
    variant = get_variant_directory(parent, "red")
    rendered_figures |= {"fig02_pipeline", "fig03_strategies", "inserted", "fig09_pasted_generated"}
    run_notebook(4, DEFAULT_BLEND, RED_BLEND)
    run_notebook(5)
    run_notebook(6)
    for name in rendered_figures:
        assert count_red_pixels(read_figure(variant, name)) > 100 + count_red_pixels(read_figure(parent, name)), name
    strategies_rgb = read_figure(variant, "fig03_strategies")
    assert count_red_pixels(strategies_rgb[: len(strategies_rgb) // 2]) > 100
    assert read_losses(variant) != read_losses(parent)

    variant_files = read_files(variant)
    run_notebook(4, DEFAULT_BLEND, RED_BLEND)
    assert read_files(variant) == variant_files


def test_custom_mask_shows_in_the_variant_figures(parent, rendered_figures):
    variant = get_variant_directory(parent, "left_half")
    rendered_figures |= {"seeds", "fig03_strategies"}
    run_notebook(3, DEFAULT_MASK, LEFT_HALF_MASK)
    assert variant.name in run_notebook(4)
    for name in rendered_figures:
        is_changed = (read_figure(variant, name) != read_figure(parent, name)).any(axis=2)
        assert is_changed[: len(is_changed) // 2].sum() > 1000, name
    examples_name = read_result_names(variant, "generation")[Key("examples", 1, "synthetic_vit")]
    mask = np.array(Image.open(Path("store", examples_name, "0_0.png")))[..., 3]
    assert mask.any()
    assert not mask[:, len(mask) // 2 + 1 :].any()


def test_added_arm_extends_the_run(workspace):
    old_result_names = read_result_names(RUN_PATH, "detection")
    old_scores = pd.read_csv(RUN_PATH / "scores.csv")
    run_notebook(6, "overrides = []", 'overrides = ["arms+=copy_paste_0.25"]')

    assert list(Path("runs").glob("[!.]*")) == [RUN_PATH]
    assert old_result_names.items() < read_result_names(RUN_PATH, "detection").items()
    assert pd.read_csv(RUN_PATH / "scores.csv").query("arm != 'copy_paste_0.25'").equals(old_scores)
    assert (RUN_PATH / "report.html").exists()
    added_losses = read_losses(RUN_PATH, Key("detector", 1, "copy_paste_0.25"))
    assert added_losses != read_losses(RUN_PATH, Key("detector", 1, "real"))


def test_override_that_invalidates_an_earlier_stage_names_its_notebook(workspace):
    run = open_run(**NOTEBOOK_PARAMETERS, overrides=["detector.epochs=2"], at="detection")
    with pytest.raises(UserError, match="Run the notebooks from 05_autolabel on"):
        run.get_results("autolabel")


def test_code_copied_from_the_released_notebooks_still_works(parent):
    for module_name, names in RELEASED_IMPORTS.items():
        module = importlib.import_module(f"weedrepro.{module_name}")
        assert [name for name in names.split() if not hasattr(module, name)] == [], module_name

    namespace = dict(NOTEBOOK_PARAMETERS)
    execute_cell(RELEASED_FIRST_CELL, namespace)
    execute_cell(RED_BLEND, namespace)
    execute_cell('results.save("inserted", galleries.inserted(run))', namespace)
    assert "with red" in read_placeholder_footer(get_variant_directory(parent, "red") / "figures" / "inserted.png")


def test_edit_of_the_package_creates_a_variant_only_if_the_run_executes_it(workspace, parent):
    package_copy = shutil.copytree(PACKAGE_DIRECTORY, workspace / "weedrepro")

    def edit_package(relative_path, old_text, new_text):
        assert old_text in (package_copy / relative_path).read_text(encoding="utf-8")
        replace_text(package_copy / relative_path, old_text, new_text)

    def prepare_run_with_edited_package():
        """Run the first stage in a process that imports `package_copy`, and return the run's name."""
        script = f"""from weedrepro.stages.dataset import read_and_prepare
from weedrepro.stages.run import open_run
run = open_run(**{NOTEBOOK_PARAMETERS})
read_and_prepare(run)
print(run.folder.name)"""
        return subprocess.check_output([sys.executable, "-c", script], text=True).strip()

    edit_package("plots/charts.py", '"Instances"', '"Plants"')
    edit_package("stages/arms.py", "\nARMS = [", '\nARMS = [Arm("new", "New", build_real_set),')
    assert prepare_run_with_edited_package() == RUN_NAME

    edit_package("synthesis/blending.py", "0.11 *", "0.2 *")
    variant = get_variant_directory(parent, "edited_insertion")
    assert prepare_run_with_edited_package() == variant.name
    record = read_record(variant)
    assert list(record["stages"])[-1] == "quality"
    assert record["edited"] == ["insertion"]


# Interruption


def kill_run(arguments, result_count, rng):
    """Start the command, and stop it with SIGKILL or SIGINT soon after its store has `result_count` results."""
    process = subprocess.Popen([sys.executable, "-m", "weedrepro", *arguments])
    time.sleep(rng.uniform(2, 8))  # the store may have that many results already
    while len(list(Path().glob("killed store/*/result.json"))) < result_count and process.poll() is None:
        time.sleep(0.02)
    time.sleep(rng.random() / 2)
    assert process.poll() is None
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(rng.choice([signal.SIGKILL, signal.SIGINT]))
    assert process.wait(timeout=10) in (-signal.SIGKILL, 130)
    _, survivors = psutil.wait_procs(descendants, timeout=15)
    assert [survivor for survivor in survivors if survivor.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_run_that_is_killed_ten_times_ends_with_the_same_results(workspace):
    arguments = [*RUN_ARGUMENTS, "--store", "killed store", "--out", "killed"]
    rng = random.Random(0)
    last_kill_count = len(list_stored_results(workspace)) * 4 // 5
    for result_count in sorted(rng.sample(range(1, last_kill_count), 10)):
        kill_run(arguments, result_count, rng)
    run_command(workspace, *arguments)

    for file_name in ("scores.csv", "instances.csv", "quality.csv"):
        assert Path("killed", file_name).read_bytes() == (RUN_PATH / file_name).read_bytes()
    for key, name in read_result_names(workspace / "killed", "detection").items():
        if key.kind == "detector":
            assert name == read_result_names(RUN_PATH, "detection")[key]
            assert Path("killed store", name, "losses.csv").read_bytes() == read_losses(RUN_PATH, key)

"""The command's exit statuses and messages, in cases that need no finished run."""

import nbformat
from command import invoke_command, read_files, run_command
from mock_kernel import write_colab_ipython_config
from PIL import Image


def test_failing_notebook_exits_with_1_and_keeps_its_executed_copy(tmp_path, monkeypatch):
    """The kernel starts under Colab's IPython configuration, which it must ignore in order to reach the cell."""
    write_colab_ipython_config(tmp_path / "ipython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    cells = [nbformat.v4.new_code_cell(metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell("1 / 0")]
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})
    (tmp_path / "edited").mkdir()
    nbformat.write(notebook, tmp_path / "edited" / "00_overview.ipynb")

    output = run_command(tmp_path, "run", "--notebooks", "edited", "--out", "failed", "--to", 1, exits=1)
    assert "Notebook 00_overview stopped: ZeroDivisionError: division by zero" in output
    assert "ZeroDivisionError" in (tmp_path / "failed/notebooks/00_overview.ipynb").read_text(encoding="utf-8")


def test_user_error_in_a_kernel_exits_with_2(tmp_path, monkeypatch):
    """The error is a subclass of `UserError`, so the command cannot recognize it by its name."""
    monkeypatch.setattr("weedrepro.commands.run.NOTEBOOK_PATTERN", "01_*.ipynb")  # saves the kernel of notebook 00
    (tmp_path / "unlabeled").mkdir()
    output = invoke_command(tmp_path, "run", "--profile", "demo", "--data", "unlabeled", "--to", 1, exits=2)
    assert "Notebook 01_dataset stopped: Found no labeled images" in output


def test_unknown_arm_exits_with_2(tmp_path):
    assert "Did you mean real?" in invoke_command(tmp_path, "run", "--arms", "rael", exits=2)


def test_check_writes_the_parsed_boxes_outside_the_data_only(tmp_path):
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    Image.new("RGB", (200, 100)).save(data_directory / "a.jpg")
    assert "no labeled images" in invoke_command(data_directory, "check", ".", exits=2)

    (data_directory / "a.txt").write_text("0 0.2 0.25 0.2 0.3", encoding="utf-8")
    (data_directory / "classes.txt").write_text("dock", encoding="utf-8")
    data_files = read_files(data_directory)
    assert "inside the data directory" in invoke_command(data_directory, "check", ".", "--boxes", "a.txt", exits=2)
    assert read_files(data_directory) == data_files

    assert "labeled in YOLO" in invoke_command(data_directory, "check", ".", "--boxes", "../boxes.csv")
    expected_csv = "photo,class,x0,y0,x1,y1\na.jpg,dock,20.0,10.0,60.0,40.0\n"
    assert (tmp_path / "boxes.csv").read_text(encoding="utf-8") == expected_csv

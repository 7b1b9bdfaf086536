"""The artifact store, and the execution of jobs in local worker processes."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from one_node_slurm import is_process_running, wait_until

from weedrepro.errors import UserError
from weedrepro.workflow.cleanup import collect_garbage, format_store_usage
from weedrepro.workflow.executors import LocalExecutor, run_jobs
from weedrepro.workflow.machine import ComputeOptions
from weedrepro.workflow.record import write_record
from weedrepro.workflow.store import create_job, find_missing_jobs

ONE_WORKER = ComputeOptions(device="cpu", workers=1)
TWO_WORKERS = ComputeOptions(device="cpu", workers=2)
SLEEP_SECONDS = 120


def write_text(output_directory, *, text):
    (output_directory / "text").write_text(f"{text} {os.getpid()}", encoding="utf-8")


def convert_to_uppercase(output_directory, *, source):
    (output_directory / "text").write_text((source / "text").read_text(encoding="utf-8").upper(), encoding="utf-8")


def write_nothing(output_directory):
    pass


def raise_after_partial_write(output_directory):
    (output_directory / "partial").touch()
    raise UserError("no soil")


def exit_worker(output_directory):
    os._exit(9)


def sleep_in_worker(output_directory, *, source=None):
    write_text(output_directory, text="sleeping")
    time.sleep(SLEEP_SECONDS)


def start_child_process(output_directory):
    """Start a process with the default start method, as torch's data loaders do, and write its exit code."""
    child = multiprocessing.Process(target=os.getpid)
    child.start()
    child.join()
    write_text(output_directory, text=f"{multiprocessing.get_start_method()}:{child.exitcode}")


def read_text_and_pid(directory):
    """Return the text and the process ID that `write_text` wrote into `directory`."""
    text, pid = (directory / "text").read_text(encoding="utf-8").split()
    return text, int(pid)


def test_dependencies_run_first_in_a_worker_and_only_once(tmp_path):
    job = create_job(tmp_path, convert_to_uppercase, source=create_job(tmp_path, write_text, text="dock"))
    run_jobs([job], "test", TWO_WORKERS)
    text, worker_pid = read_text_and_pid(job.location)
    assert text == "DOCK"
    assert worker_pid != os.getpid()
    job.publish(lambda _: pytest.fail("the result was computed twice"), {})


def test_worker_is_reused_until_the_idle_timeout_and_can_start_processes(tmp_path, monkeypatch):
    first_job = create_job(tmp_path, write_text, text="dock")
    second_job = create_job(tmp_path, start_child_process)
    run_jobs([first_job], "test", ONE_WORKER)
    monkeypatch.setattr("weedrepro.workflow.executors.IDLE_TIMEOUT_SECONDS", 0.1)
    run_jobs([second_job], "test", ONE_WORKER)

    _, worker_pid = read_text_and_pid(first_job.location)
    assert read_text_and_pid(second_job.location) == ("spawn:0", worker_pid)
    wait_until(lambda: not is_process_running(worker_pid), timeout_seconds=10)


# NumPy's BLAS reads OMP_NUM_THREADS once at import, as torch does, and takes a fraction of the time to import.
THREAD_COUNT_SCRIPT = """
import os
from pathlib import Path
import numpy
import threadpoolctl
from weedrepro.workflow.executors import run_jobs
from weedrepro.workflow.machine import ComputeOptions
from weedrepro.workflow.store import create_job

def write_thread_count(output_directory):
    thread_count = max((pool["num_threads"] for pool in threadpoolctl.threadpool_info()), default=1)
    (output_directory / "threads").write_text(f"{thread_count} {os.environ['OMP_NUM_THREADS']}")

environment_before = dict(os.environ)
job = create_job(Path("store"), write_thread_count)
run_jobs([job], "", ComputeOptions(device="cpu", threads=1))
print((job.location / "threads").read_text(), os.environ == environment_before)
"""


def test_worker_thread_limit_precedes_imports_in_a_script_without_main_guard(tmp_path, monkeypatch):
    """Workers that each use every core are eight times slower."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    (tmp_path / "script.py").write_text(THREAD_COUNT_SCRIPT, encoding="utf-8")
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.split() == ["1", "1", "True"]


def test_job_name_depends_on_inputs_and_not_on_the_store():
    def get_job_name(store, text):
        source = create_job(Path(store), write_text, text=text)
        return create_job(Path(store), convert_to_uppercase, source=source).name

    assert get_job_name("first", "dock") == get_job_name("second", "dock")
    assert get_job_name("first", "dock") != get_job_name("first", "rye")


@pytest.mark.parametrize(
    ("function", "message"), [(raise_after_partial_write, "no soil"), (exit_worker, "worker was killed")]
)
def test_failure_publishes_nothing_and_stops_other_jobs(tmp_path, function, message):
    failing_job = create_job(tmp_path, function)
    start_time = time.monotonic()
    with pytest.raises(UserError, match=message):
        run_jobs([create_job(tmp_path, sleep_in_worker), failing_job], "test", TWO_WORKERS)
    assert time.monotonic() - start_time < SLEEP_SECONDS - 20
    assert not failing_job.location.exists()

    failing_job.publish(write_nothing, {})
    assert [path.name for path in failing_job.location.iterdir()] == ["result.json"]


def test_interrupt_message_says_that_finished_jobs_are_kept(tmp_path, monkeypatch):
    def raise_interrupt(executor):
        raise KeyboardInterrupt

    monkeypatch.setattr(LocalExecutor, "poll_progress", raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        run_jobs([create_job(tmp_path, sleep_in_worker)], "test", ONE_WORKER)
    assert raised.value._render_traceback_()[0].startswith("Stopped. Finished jobs are kept")


# Like a notebook kernel, this parent outlives an interrupt. It then runs another job, and waits for its input to close.
PARENT_SCRIPT = """
import signal, sys
from pathlib import Path
from test_jobs import ONE_WORKER, create_job, run_jobs, sleep_in_worker, write_text

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process inherits SIG_IGN
store = Path(sys.argv[1])
try:
    run_jobs([create_job(store, sleep_in_worker, source=create_job(store, write_text, text="dock"))], "", ONE_WORKER)
except KeyboardInterrupt as interrupt:
    run_jobs([create_job(store, write_text, text="rye")], "", ONE_WORKER)
    print(type(interrupt).__name__, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def parent_and_worker(tmp_path):
    """A process that runs `PARENT_SCRIPT` with the store `tmp_path`, and its worker, inside `sleep_in_worker`."""
    command = [sys.executable, "-c", PARENT_SCRIPT, str(tmp_path)]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    parent = subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True, encoding="utf-8", **streams)

    def find_pid_files():
        assert parent.poll() is None, parent.stderr.read()
        return [path for path in tmp_path.glob("drafts/sleep_in_worker-*/text") if path.stat().st_size]

    with parent:
        try:
            (pid_file,) = wait_until(find_pid_files)
            _, worker_pid = read_text_and_pid(pid_file.parent)
            worker = psutil.Process(worker_pid)
            yield parent, worker
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        finally:
            parent.kill()


@pytest.mark.skipif(os.name == "nt", reason="signals a process group")
def test_ctrl_c_kills_workers_keeps_finished_jobs_and_allows_a_new_batch(parent_and_worker, tmp_path):
    parent, worker = parent_and_worker
    start_time = time.monotonic()

    os.killpg(parent.pid, signal.SIGINT)  # a terminal sends Ctrl-C to the workers too

    assert parent.stdout.readline() == "JobInterrupt\n"
    assert time.monotonic() - start_time < SLEEP_SECONDS - 20
    assert not is_process_running(worker.pid)
    assert not list(tmp_path.glob("sleep_in_worker-*"))
    assert not find_missing_jobs(create_job(tmp_path, write_text, text=text) for text in ("dock", "rye"))
    _, error_output = parent.communicate(timeout=60)
    assert parent.returncode == 0
    assert "Traceback" not in error_output
    assert "leaked" not in error_output


def test_workers_exit_when_their_parent_is_killed(parent_and_worker):
    parent, worker = parent_and_worker
    parent.kill()
    parent.wait()
    wait_until(lambda: not is_process_running(worker.pid), timeout_seconds=10)


@pytest.mark.parametrize("corruption", ["modified file", "missing file", "missing manifest"])
def test_moved_result_is_reused_and_corrupt_result_is_recomputed(tmp_path, corruption):
    create_job(tmp_path / "old", write_text, text="dock").run()
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    job = create_job(tmp_path / "new", write_text, text="dock")
    assert not find_missing_jobs([job])

    path = job.location / "text"
    original_content = path.read_bytes()
    if corruption == "modified file":
        path.write_bytes(original_content[::-1])
    elif corruption == "missing file":
        path.unlink()
    else:
        (job.location / "result.json").unlink()
    assert find_missing_jobs([job])
    job.run()
    assert path.read_bytes() == original_content


def test_result_from_a_newer_release_is_rejected(tmp_path):
    job = create_job(tmp_path, write_text, text="dock")
    job.run()
    (job.location / "result.json").write_text('{"format": 2}', encoding="utf-8")
    with pytest.raises(UserError, match="newer weedrepro"):
        job.run()


def test_concurrent_publishers_compute_a_result_once(tmp_path):
    job = create_job(tmp_path, write_text, text="dock")
    calls = []

    def record_call(output_directory):
        calls.append(output_directory)
        time.sleep(0.3)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(job.publish, record_call, {}) for _ in range(2)]
    assert [future.exception() for future in futures] == [None, None]
    assert len(calls) == 1
    assert job.is_intact()


def test_only_checkpoints_are_kept_after_a_full_disk(tmp_path):
    job = create_job(tmp_path, write_text, text="dock")
    file_names_at_resume = []

    def raise_disk_full(output_directory):
        (output_directory / "partial").touch()
        (output_directory / "training.checkpoint").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    def record_file_names(output_directory):
        file_names_at_resume.extend(path.name for path in output_directory.iterdir())

    with pytest.raises(OSError, match="No space"):
        job.publish(raise_disk_full, {})
    job.publish(record_file_names, {})
    assert file_names_at_resume == ["training.checkpoint"]
    assert job.read_manifest()["resumed"] is True
    assert job.read_manifest()["files"] == {}


def test_scratch_directory_keeps_unfinished_files_out_of_the_store(tmp_path, monkeypatch):
    monkeypatch.setenv("WEEDREPRO_SCRATCH", str(tmp_path / "scratch"))
    job = create_job(tmp_path / "store", write_text, text="dock")

    def interrupt_after_checkpoint(output_directory):
        (output_directory / "training.checkpoint").write_text("partial", encoding="utf-8")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.publish(interrupt_after_checkpoint, {})
    assert not any(path.stat().st_size for path in job.store.rglob("*") if path.is_file())

    job.run()
    assert job.is_intact()
    assert job.read_manifest()["resumed"]
    assert list(job.read_manifest()["files"]) == ["text"]
    assert not list((tmp_path / "scratch").iterdir())


def test_reuse_ignores_a_code_change_but_not_an_input_change(tmp_path):
    original_job = create_job(tmp_path, write_text, text="dock")
    original_job.run()

    def write_text_edited(output_directory, *, text):
        raise NotImplementedError

    write_text_edited.__name__ = write_text.__name__
    same_input_job = create_job(tmp_path, write_text_edited, text="dock")
    other_input_job = create_job(tmp_path, write_text_edited, text="rye")
    assert same_input_job.name != original_job.name
    assert same_input_job.reuse_ignoring_code_hash().name == original_job.name
    assert other_input_job.reuse_ignoring_code_hash().name != original_job.name


def test_collect_garbage_keeps_referenced_results_and_unrelated_files(tmp_path):
    store = tmp_path / "store"
    referenced_job = create_job(store, write_text, text="dock")
    referenced_job.run()
    create_job(store, write_text, text="rye").run()
    (store / "notes").mkdir()
    write_record(tmp_path / "run", {"format": 1, "stages": {"dataset": {"results": {"index": referenced_job.name}}}})

    with pytest.raises(UserError, match="nothing was deleted"):
        collect_garbage(store, [tmp_path / "typo"])
    assert format_store_usage(store).splitlines()[1].split()[:2] == ["write_text", "2"]

    collect_garbage(store, [tmp_path / "run"])
    assert {path.name for path in store.iterdir()} == {referenced_job.name, "drafts", "notes"}

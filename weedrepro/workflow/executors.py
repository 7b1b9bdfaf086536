"""Run jobs in dependency order: in local worker processes through loky, or on Slurm through submitit."""

import gc
import getpass
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import cloudpickle
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor, process_executor
from joblib.externals.loky.backend import get_context
from tqdm import tqdm

from weedrepro.errors import JobInterrupt, UserError
from weedrepro.utils.progress import listeners
from weedrepro.workflow.fingerprint import check_code_unchanged
from weedrepro.workflow.machine import ComputeOptions, build_worker_environments
from weedrepro.workflow.notebooks import get_message_stream
from weedrepro.workflow.store import Job, find_missing_jobs

if TYPE_CHECKING:
    import submitit

CPU_OPTIONS = ComputeOptions(device="cpu")
PROGRESS_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar:24}| {n:.1f}/{total} jobs [{elapsed}<{remaining}]"
POLL_INTERVAL_SECONDS = 0.5
IDLE_TIMEOUT_SECONDS = 15  # importing torch takes longer than many jobs, so idle workers wait for the next batch

MAX_QUEUED_JOBS = 100
MAX_ATTEMPTS = 3
CORES_PER_GPU = 8  # for the detector's data loaders
RESULT_TIMEOUT_SECONDS = 30  # a shared file system can delay a finished job's files
# Variables that the user or the site sets to configure sbatch. They do not describe an allocation.
SBATCH_CONFIGURATION_PREFIXES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")

# Keep glibc from returning a network's activations to the system at every step. A worker reads these at startup.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**28))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))

_progress_queue: Any = None  # set in worker processes only
_idle_executors: dict[str, "LocalExecutor"] = {}


class Executor(Protocol):
    """What `run_jobs` needs of a backend."""

    def has_capacity(self) -> bool:
        """Return whether another job can be submitted now."""

    def submit_job(self, job: Job) -> None:
        """Start `job`, whose dependencies have finished."""

    def poll_progress(self) -> dict[str, float]:
        """Wait briefly, and return new completed fractions by job name. Only a finished job has the value 1."""

    def close(self, has_failed: bool) -> None:
        """Release the executor after a batch. `has_failed` is true if any job is unfinished."""


def run_jobs(jobs: Iterable[Job], title: str, options: ComputeOptions = CPU_OPTIONS) -> None:
    """Run those of `jobs` and of their dependencies that have no result, under a progress bar labeled `title`.

    The first failure is raised, and stops the other local jobs.
    """
    pending = find_missing_jobs(jobs)
    if not pending:
        return
    executor: Executor
    if options.scheduler == "local":
        executor = LocalExecutor.get_or_create(build_worker_environments(options))
    else:
        executor = SlurmExecutor(options, next(iter(pending.values())).store)
    fractions = dict.fromkeys(pending, 0.0)
    progress_bar = tqdm(
        desc=title,
        total=len(pending),
        bar_format=PROGRESS_BAR_FORMAT,
        smoothing=0,
        mininterval=float(os.environ.get("WEEDREPRO_PROGRESS_SECONDS", 1)),
        miniters=0,
        file=get_message_stream(),
    )

    def is_finished(job_name: str) -> bool:
        return fractions.get(job_name, 1) == 1

    try:
        while not all(map(is_finished, fractions)):
            for job in list(pending.values()):
                if executor.has_capacity() and all(
                    is_finished(dependency.name) for dependency in job.list_dependencies()
                ):
                    check_code_unchanged()
                    executor.submit_job(pending.pop(job.name))
            for job_name, fraction in executor.poll_progress().items():
                if not is_finished(job_name):
                    fractions[job_name] = fraction
            progress_bar.update(sum(fractions.values()) - progress_bar.n)
    except KeyboardInterrupt:
        raise JobInterrupt from None
    finally:
        progress_bar.close()
        executor.close(has_failed=not all(map(is_finished, fractions)))


def _initialize_worker(progress_queue: Any, parent_pipe: Any) -> None:
    """Set up a worker that reports to `progress_queue`, and exits when the parent's end of `parent_pipe` closes."""
    global _progress_queue
    _progress_queue = progress_queue
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and stops the workers
    tqdm.set_lock(threading.RLock())  # its default lock is a semaphore, which a killed worker would leak
    # loky makes itself the default start method, which torch's data loaders do not support.
    multiprocessing.set_start_method("spawn", force=True)
    # loky restarts a worker whose memory has grown by 300 MB since its first job, which importing torch can cause.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize

    def exit_with_parent() -> None:
        with suppress(OSError):  # Windows reports a closed pipe as an error
            parent_pipe.poll(None)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_pickled_job(pickled_job: bytes) -> None:
    """Run `pickled_job` in a worker, and send its progress to the parent.

    The job is unpickled here because loky would report an error in unpickling as a broken pool.
    """
    job = cloudpickle.loads(pickled_job)
    last_report_time = 0.0

    def send_progress(fraction: float) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time > POLL_INTERVAL_SECONDS:
            last_report_time = time.monotonic()
            _progress_queue.put((job.name, min(fraction, 0.99)))

    listeners[:] = [send_progress]
    job.run()
    if "torch" in sys.modules:  # the next job may need all of the GPU's memory
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()


class LocalExecutor:
    """Worker processes on this machine, which exit with their parent or `IDLE_TIMEOUT_SECONDS` after a batch.

    loky sets a worker's environment before its interpreter starts, and does not import the user's script again. Each
    worker has a separate pool because it has a separate environment. It starts with its first job.
    """

    def __init__(self, environments: list[dict[str, str]], cache_key: str) -> None:
        context = get_context("loky")
        self.cache_key = cache_key
        self.progress_queue = context.SimpleQueue()
        worker_pipe, self.parent_pipe = context.Pipe(duplex=False)
        self.pools = [
            ProcessPoolExecutor(
                max_workers=1,
                context=context,
                initializer=_initialize_worker,
                initargs=(self.progress_queue, worker_pipe),
                env=environment,
            )
            for environment in environments
        ]
        self.idle_pools = self.pools[::-1]  # a stack, so that a started worker is reused before another one starts
        self.running: dict[Future, tuple[str, ProcessPoolExecutor]] = {}  # the job name and pool of each future
        self.idle_timer: threading.Timer | None = None

    @classmethod
    def get_or_create(cls, environments: list[dict[str, str]]) -> "LocalExecutor":
        """Return an idle executor with the same `environments`, directory and inherited variables, or a new one."""
        cache_key = repr((environments, Path.cwd(), os.environ))
        return _idle_executors.pop(cache_key, None) or cls(environments, cache_key)

    def has_capacity(self) -> bool:
        return bool(self.idle_pools)

    def submit_job(self, job: Job) -> None:
        pool = self.idle_pools.pop()
        future = pool.submit(_run_pickled_job, cloudpickle.dumps(job))
        self.running[future] = (job.name, pool)

    def poll_progress(self) -> dict[str, float]:
        finished, _ = wait(self.running, timeout=POLL_INTERVAL_SECONDS, return_when=FIRST_COMPLETED)
        fractions = {}
        while not self.progress_queue.empty():
            job_name, fraction = self.progress_queue.get()
            fractions[job_name] = fraction
        for future in finished:
            job_name, pool = self.running.pop(future)
            try:
                future.result()
            except BrokenProcessPool as error:
                raise UserError(
                    f"A worker was killed during {job_name}, most likely because it ran out of memory. "
                    "Finished jobs are kept: run again, with --set compute.workers=1 if this recurs."
                ) from error
            fractions[job_name] = 1.0
            self.idle_pools.append(pool)
        return fractions

    def close(self, has_failed: bool) -> None:
        """Kill the workers if `has_failed`. Otherwise keep them for the next batch, until the idle timeout."""
        if has_failed:
            self._kill_workers()
            return
        self.idle_timer = threading.Timer(IDLE_TIMEOUT_SECONDS, self._kill_workers_if_idle)
        self.idle_timer.daemon = True
        _idle_executors[self.cache_key] = self
        self.idle_timer.start()

    def _kill_workers_if_idle(self) -> None:
        """Kill the workers unless a batch has used them since the calling timer started."""
        if threading.current_thread() is self.idle_timer and _idle_executors.pop(self.cache_key, None) is self:
            self._kill_workers()

    def _kill_workers(self) -> None:
        """Kill every worker and its child processes."""
        for pool in self.pools:
            pool.shutdown(kill_workers=True)
        self.parent_pipe.close()


@contextmanager
def hide_allocation_variables() -> Iterator[None]:
    """Remove the variables of the enclosing Slurm allocation, if any, from `os.environ` within the context.

    A submitted job would inherit them, and can fail with "CPU binding outside of job step allocation".
    """
    import submitit

    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    configuration = {
        name: value for name, value in os.environ.items() if name.startswith(SBATCH_CONFIGURATION_PREFIXES)
    }
    with submitit.helpers.clean_env():
        os.environ.update(configuration)  # `clean_env` removes these too
        yield


class SlurmTask:
    """The callable that submitit runs on a node. It sets `environment` and then runs `job`."""

    def __init__(self, job: Job, environment: dict[str, str]) -> None:
        # Unpickling may import torch, which must come after the thread count is set.
        self.pickled_job = cloudpickle.dumps(job)
        self.environment = environment

    def __call__(self) -> UserError | None:
        """Run the job. A `UserError` is returned, because submitit would reduce a raised one to a string."""
        os.environ.update(self.environment)
        try:
            cloudpickle.loads(self.pickled_job).run()
        except UserError as error:
            return error
        return None

    def checkpoint(self) -> "submitit.helpers.DelayedSubmission":
        """Have submitit requeue this task after a timeout or preemption. The job resumes from its checkpoint files."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


class Submission(NamedTuple):
    """A job, and submitit's handle of the Slurm job that runs it."""

    job: Job
    slurm_job: "submitit.Job"


class SlurmExecutor:
    """Submits each job to Slurm. Slurm jobs outlive this process, and a later command reattaches to them."""

    def __init__(self, options: ComputeOptions, store: Path) -> None:
        if not shutil.which("sbatch"):
            raise UserError("compute.scheduler is slurm, but sbatch is not on the PATH. Run this on a login node.")
        self.options = options
        self.log_directory = store / "slurm"
        self.gpu_count = 0 if options.device == "cpu" else options.gpus
        self.thread_count = max(options.threads, CORES_PER_GPU) if self.gpu_count else options.threads
        self.running: dict[str, Submission] = {}
        self.retry_counts: Counter[str] = Counter()
        self.exit_times: dict[str, float] = {}  # when each Slurm job id was first missing from the queue
        self.start_time = time.monotonic()
        self.queue = self._read_queue()

    def _read_queue(self) -> set[str] | None:
        """Return `"<id> <name>"` for each of the user's Slurm jobs, or None if the controller does not respond."""
        command = ["squeue", "-h", "-u", getpass.getuser(), "-o", "%A %j"]
        process = subprocess.run(command, capture_output=True, text=True)
        return None if process.returncode else set(process.stdout.splitlines())

    def has_capacity(self) -> bool:
        return len(self.running) < (self.options.workers or MAX_QUEUED_JOBS)

    def submit_job(self, job: Job) -> None:
        """Submit `job`, or reattach to it if an earlier command's submission is still in the queue."""
        import submitit

        id_path = self.log_directory / f"{job.name}.id"
        previous_id = id_path.read_text(encoding="utf-8") if id_path.exists() else ""
        if f"{previous_id} {job.name}" in (self.queue or ()):
            self.running[job.name] = Submission(job, submitit.SlurmJob(self.log_directory, previous_id))
            return

        options = self.options
        optional = {"partition": options.partition, "account": options.account, "gpus_per_node": self.gpu_count}
        executor = submitit.SlurmExecutor(self.log_directory, max_num_timeout=1000)
        executor.update_parameters(
            job_name=job.name,
            time=options.minutes,
            cpus_per_task=self.thread_count,
            srun_args=[f"--cpus-per-task={self.thread_count}"],  # since Slurm 22.05, srun does not inherit it
            mem=f"{round(options.memory_gb * 1024)}M",
            stderr_to_stdout=True,
            additional_parameters={"requeue": True},
            **{name: value for name, value in optional.items() if value},
        )
        environment = options.build_environment(self.thread_count)
        if self.gpu_count:  # a job that holds a GPU must use it or fail, whereas `auto` would fall back to the CPU
            environment["WEEDREPRO_DEVICE"] = "cuda"
        try:
            with hide_allocation_variables():
                slurm_job = executor.submit(SlurmTask(job, environment))
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"Slurm refused {job.name}: {error}\nCheck the settings under compute.") from error
        id_path.write_text(slurm_job.job_id, encoding="utf-8")
        self.running[job.name] = Submission(job, slurm_job)

    def poll_progress(self) -> dict[str, float]:
        """Sleep for 1 to 30 seconds, longer as the batch goes on, and return the value 1 for each finished job."""
        time.sleep(min(30, 1 + (time.monotonic() - self.start_time) / 60))
        self.queue = self._read_queue()
        fractions = {}
        for job, slurm_job in list(self.running.values()):
            if job.is_intact():
                fractions[job.name] = 1.0
                del self.running[job.name]
            elif self.queue is not None and f"{slurm_job.job_id} {job.name}" not in self.queue:
                self._handle_missing_result(job, slurm_job)
        return fractions

    def _handle_missing_result(self, job: Job, slurm_job: "submitit.Job") -> None:
        """Raise the error with which `slurm_job` left the queue, or else resubmit `job` after the result timeout.

        A job that left neither a result nor an error was canceled or lost its node.
        """
        log_hint = f"Its log is {slurm_job.paths.stdout}. Finished jobs are kept."
        if slurm_job.paths.result_pickle.exists():
            outcome, value = cloudpickle.loads(slurm_job.paths.result_pickle.read_bytes())
            if isinstance(value, UserError):
                raise value
            if outcome == "error":
                raise RuntimeError(f"{job.name} failed on Slurm: {value.strip().splitlines()[-1]}\n{log_hint}")
        exit_time = self.exit_times.setdefault(slurm_job.job_id, time.monotonic())
        if time.monotonic() - exit_time < RESULT_TIMEOUT_SECONDS:
            return
        self.retry_counts[job.name] += 1
        if self.retry_counts[job.name] >= MAX_ATTEMPTS:
            raise UserError(
                f"{job.name} was killed {MAX_ATTEMPTS} times. It may need more than "
                f"compute.memory_gb={self.options.memory_gb:g}. {log_hint}"
            )
        self.submit_job(job)

    def close(self, has_failed: bool) -> None:
        if has_failed and self.running:
            print(
                "The submitted Slurm jobs continue, and running again reattaches to them. "
                f"`scancel -u {getpass.getuser()}` cancels all of your jobs."
            )

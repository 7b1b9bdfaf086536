"""A real one-node Slurm cluster on the loopback interface, and helpers that wait for processes.

The cluster needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
"""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

CONFIGURATION_TEMPLATE = """ClusterName=toy
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=1
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=toy Nodes=localhost State=UP
"""


def run_slurm_command(*command):
    """Run `command` and return its standard output, whatever its exit code."""
    return subprocess.run(command, capture_output=True, text=True).stdout


def cancel_job(job_id):
    """Cancel the Slurm job `job_id` of this cluster, and kill its processes immediately.

    submitit ignores SIGTERM, and a toy job would finish before Slurm sent SIGKILL.
    """
    run_slurm_command("scancel", job_id)
    for process in psutil.process_iter(["environ"]):
        environment = process.info["environ"] or {}
        if environment.get("SLURM_CONF") == os.environ["SLURM_CONF"] and environment.get("SLURM_JOB_ID") == job_id:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def is_process_running(pid):
    """Return whether the process `pid` exists and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, timeout_seconds=240):
    """Call `condition` until its value is true, and return that value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout_seconds} seconds."
        time.sleep(0.1)
    return value


def _find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def start_slurm_cluster(monkeypatch):
    """Run the cluster's daemons within the context. `monkeypatch` points SLURM_CONF at their configuration."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        configuration = CONFIGURATION_TEMPLATE.format(
            directory=directory, controller_port=_find_free_port(), node_port=_find_free_port()
        )
        (directory / "slurm.conf").write_text(configuration, encoding="utf-8")
        (directory / "key").write_bytes(os.urandom(64))
        (directory / "key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))

        def start_daemon(*command):
            daemon = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        munge_files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        munge_flags = [f"--{flag}={directory / file_name}" for flag, file_name in munge_files.items()]
        start_daemon("munged", "--foreground", "--force", *munge_flags)
        wait_until((directory / "munge.socket").exists, timeout_seconds=10)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: run_slurm_command("sinfo", "-h", "-o", "%t").strip() == "idle", timeout_seconds=60)
        stack.callback(run_slurm_command, "scancel", "--partition=toy")
        yield

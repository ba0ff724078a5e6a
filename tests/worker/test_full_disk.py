"""A disk without room for tunequeue's own files holds a run, and costs it no trial."""

import contextlib
import subprocess
from pathlib import Path

import pytest
from gates import eventually
from lab import can, outcomes


@pytest.fixture
def small_disk(lab):
    disk = lab.new_folder("disk")
    can("mount", "-t", "tmpfs", "-o", "size=1m", "none", str(disk))
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_a_run_waits_for_room_in_a_workers_temporary_folder(lab, small_disk):
    lab.worker("--cpu-slots", 1, env={"TMPDIR": str(small_disk)})
    with contextlib.suppress(OSError):
        (small_disk / "ballast").write_bytes(bytes(2**20))
    study = lab.study()
    run = study.submit(lambda trial: 1, n_trials=2, gpus=0)

    eventually(lambda: "has a full disk" in run.status().reason, describe=run.status)
    (small_disk / "ballast").unlink()
    run.wait(60)
    assert outcomes(study) == ["complete", "complete"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_the_objectives_own_write_to_a_full_disk_is_its_error(pool):
    study = pool.study()
    study.optimize(lambda trial: trial.number or Path("/dev/full").write_text("a model"), n_trials=2, gpus=0)
    assert outcomes(study) == ["error", "complete"]

"""`scheduler: auto` in a sweep file."""

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
    import argparse, pathlib, time

    parser = argparse.ArgumentParser()
    for flag in ("--x", "--out", "--order", "--fold", "--diary"):
        parser.add_argument(flag)
    parser.add_argument("--resume", action="store_true")
    args = parser.parse_args()
    saved = pathlib.Path(args.out, "model")

    def save(epoch):
        with saved.open("w") as file:  # ended here, it would leave an empty file
            time.sleep(0.1)
            file.write(str(epoch + 1))

    for epoch in range(int(saved.read_text()) if args.resume else 0, 1 if args.fold else 6):
        time.sleep(0.6)
        with open(args.diary, "a") as diary:
            print(args.x, args.fold or epoch, file=diary)
        if args.order == "saves-first":
            save(epoch)
        print(f"epoch {epoch} loss {float(args.x) + 1 / (epoch + 1)}")
        if args.order == "prints-first":
            save(epoch)
"""


def run(pool, order, lines):
    pool.write("train.py", PROGRAM)
    diary = pool.board.folder / "diary"
    name = pool.project.parent.name
    command = f"command: python train.py --out={{trial_dir}} --order={order} --diary={diary} {{args}}"
    common = [f"name: {name}", command, "metric: loss", "parameters: {x: {low: 0.0, high: 1.0}}", "n_jobs: 3"]
    pool.write("sweep.yaml", "\n".join([*common, *lines]))
    pool.cli("run", "sweep.yaml")
    trials = pool.load(name).trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    return trials, diary.read_text().splitlines()


@pytest.mark.parametrize("order", ["saves-first", "prints-first"])
def test_a_program_is_paused_after_its_save_and_resumed(pool, order):
    trials, steps = run(pool, order, ["resume: [--resume]", "scheduler: {name: auto, max_steps: 6, total_steps: 30}"])
    assert 24 <= len(steps) == len(set(steps)) <= 32
    assert max(trial.user_attrs["tunequeue:attempts"] for trial in trials) > 1
    for trial in trials:
        curve = {epoch: trial.params["x"] + 1 / (epoch + 1) for epoch in range(trial.last_step + 1)}
        assert trial.intermediate_values == pytest.approx(curve) and (len(curve) == 6 or trial.state.name == "PRUNED")


def test_without_resume_a_program_is_stopped(pool):
    starts = "start: [{x: 0.1}, {x: 0.2}, {x: 0.3}, {x: 0.4}, {x: 0.5}]"
    trials, steps = run(pool, "never-saves", ["scheduler: auto", "trials: 5", starts])
    assert len(steps) == len(set(steps)) < 24 and {trial.user_attrs["tunequeue:attempts"] for trial in trials} == {1}


def test_a_trial_pauses_between_its_repeats(pool):
    # Each is worse than the last. With random values, every trial may lead in its turn, and none be given up.
    starts = f"start: {[{'x': tenths / 10} for tenths in range(10)]}"
    auto = "scheduler: {name: auto, max_steps: 3, total_steps: 24}"
    _, steps = run(pool, "never-saves", ["repeat: {fold: [a, b, c]}", auto, starts])
    assert 21 <= len(steps) == len(set(steps)) <= 24

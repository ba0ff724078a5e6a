"""A sweep's program. It saves into its trial's folder, and goes on from there when it is started again."""

import json
import os
import sys

import odd
from work import STEPS, Work, write

trial, attempt, folder, x = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], float(sys.argv[4])
work = Work(trial, attempt, position=trial, pid=os.getppid())  # faults name the process that has started us
work.read_data()
saves = [json.loads(name.removesuffix(".saved")) for name in os.listdir(folder) if name.endswith(".saved")]
done, saved_x = max(saves, default=(0, x))
work.note("started", params={"x": x}, step=done, saved_params={"x": saved_x})

for step in range(done, STEPS):
    if step:
        work.pass_gate()
    loss = work.train() * (-1 if x < 0.2 and step == 1 else 1)  # the pruner's threshold is 0
    work.write_files(folder)
    for name in work.take_odd_requests():
        os.write(1, odd.OUTPUT.get(name) or json.dumps({"step": 2**70, "other": odd.NAN, name: name}).encode() + b"\n")
    work.note("printing", step=step, loss=loss)
    print(json.dumps({"step": step, "loss": loss}), flush=True)
    if step + 1 < STEPS:
        write(os.path.join(folder, f"{[step + 1, x]}.saved"), "", "w")  # all in the name, so never half a save

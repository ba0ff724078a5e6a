"""Reads a nested choice in NNI's own shape, and reports dicts: descent in a narrow valley."""

import os

import nni

optimizer = nni.get_next_parameter()["optimizer"]
point, velocity, curve = [3.0, 1.0], [0.0, 0.0], []
for _ in range(6):
    for axis, steepness in enumerate([1, 8]):
        kept = optimizer["momentum"] if optimizer["_name"] == "heavy_ball" else 0
        velocity[axis] = kept * velocity[axis] - optimizer["lr"] * steepness * point[axis]
        point[axis] += velocity[axis]
    curve.append(-(point[0] ** 2) - 8 * point[1] ** 2)
    nni.report_intermediate_result({"default": curve[-1], "x": point[0]})
with open(os.path.join(os.environ["NNI_OUTPUT_DIR"], f"{nni.get_trial_id()}.txt"), "w") as file:
    file.write(str(point))
nni.report_final_result({"default": curve[-1], "x": point[0]})
print("curve", curve)

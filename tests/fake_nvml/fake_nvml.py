#!/usr/bin/env python3
"""GPUs for a machine that has none, as seen through the real `pynvml` binding.

    eval "$(tests/fake_nvml/fake_nvml.py /tmp/gpus 4)"    # four 24 GiB GPUs; needs a C compiler

Each GPU is a folder DIR/<index>/ of one-line files, read at every call, so they can change live:

    memory_mib, name, uuid   what they say
    utilization              percent
    compute/<pid>            MiB that a CUDA process holds; given back when the process ends
    graphics/<pid>           the same for a desktop process such as Xorg
    hide_processes = 1       the process list is empty, memory still counts (as in some containers)
    pid_offset = N           pids are reported shifted by N (the host's pids, seen from a container)
    no_memory_info = 1       memory queries answer "not supported" (unified-memory machines)
    compute_mode = 3         exclusive-process mode
    lost = 1                 the GPU has fallen off the bus
    hang = 1                 memory queries do not return while this is set
    mps/<pid>                like compute/, for a client of an MPS server
    mig = N                  the GPU is split into N MIG devices, which are the folders 100 * (index + 1) + 0..N-1

DIR/init_error holds the code that nvmlInit returns, such as 18 for a driver that does not match its library.

Only NVML is faked: CUDA stays unavailable. A function missing from nvml.c raises FunctionNotFound.
"""

import os
import shlex
import subprocess
import sys
import uuid
from pathlib import Path


def create(folder: Path, count: int, memory_mib: int = 24576) -> dict[str, str]:
    """Lay out `count` idle GPUs and return the environment under which pynvml finds them."""
    folder = folder.resolve()
    for index in range(count):
        gpu = folder / str(index)
        for kind in ("compute", "graphics"):
            (gpu / kind).mkdir(parents=True, exist_ok=True)
        (gpu / "memory_mib").write_text(str(memory_mib))
        (gpu / "name").write_text("Fake RTX")
        (gpu / "uuid").write_text(f"GPU-{uuid.uuid4()}")
    folder.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"FAKE_NVML_DIR": str(folder), "LD_LIBRARY_PATH": search_path}


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    for name, value in create(Path(sys.argv[1]), int(sys.argv[2])).items():
        print(f"export {name}={shlex.quote(value)}")

"""Kills, freezes and restarts every part of a pool during a search, then checks that no promise was broken."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a folder, this is not yet a package

from chaos import scenarios


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the faults and their order, but not the timing")
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--unfenced", action="store_true", help="run a copy of tunequeue with its fencing cut out")
    options = parser.parse_args()
    if options.trials < scenarios.FEWEST_TRIALS:
        parser.error(f"--trials must be at least {scenarios.FEWEST_TRIALS}")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what it has started is ended too
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Logs and the record are in {folder}, and stay if there is a violation.", file=sys.stderr)
    report = scenarios.random_faults(folder, options.seed, options.trials, options.faults, not options.unfenced)
    print(json.dumps(report.figures, indent=2))
    for violation in report.violations:
        print(f"{violation.rule}: {violation.detail}")
    if not report.violations:
        shutil.rmtree(folder)
    return 1 if report.violations else 0


sys.exit(main())

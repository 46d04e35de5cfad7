"""Run an sfodkit command, and report its wall time and peak memory: python benchmarks/measure.py adapt ..."""

import resource
import subprocess
import sys
import time


def get_peak_memory_gb(rusage_target: int = resource.RUSAGE_SELF) -> float:
    """Return the peak resident memory of `rusage_target`. `ru_maxrss` is in bytes on macOS, and in KiB elsewhere."""
    return resource.getrusage(rusage_target).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


if __name__ == "__main__":
    start_time = time.monotonic()
    subprocess.run([sys.executable, "-m", "sfodkit", *sys.argv[1:]], check=True)
    print(f"{time.monotonic() - start_time:.0f} s, {get_peak_memory_gb(resource.RUSAGE_CHILDREN):.2f} GB")

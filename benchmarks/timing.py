"""Timing, process isolation and table output for the benchmarks."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def in_fresh_process(function, *args, dtype, timeout=1800, python=sys.executable):
    """Call a function in a new interpreter, so that no cache or thread pool is shared.

    Raises:
        RuntimeError: The function raised or ran out of time. The cause goes to stderr.
    """
    os.environ["JAX_ENABLE_X64"] = str(dtype == "float64")
    with TemporaryDirectory() as directory:
        (path := Path(directory, "call")).write_bytes(pickle.dumps((function, args)))
        try:
            subprocess.run([python, __file__, path], check=True, timeout=timeout)
        except subprocess.SubprocessError as error:
            message = f"{function.__name__}{args}: {error!r}"
            print(message, file=sys.stderr)
            raise RuntimeError(message) from error
        return pickle.loads(path.read_bytes())


def best_time(function, *args, min_seconds=1.5):
    """The least time of a call, repeated at least twice and for `min_seconds` seconds."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < min_seconds and len(times) < 50):
        start = time.perf_counter()
        result = function(*args)
        times.append(time.perf_counter() - start)
    return min(times), result


def table(header, rows):
    """Print a Markdown table, each row as soon as it is measured."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


if __name__ == "__main__":
    call = Path(sys.argv[1])
    function, args = pickle.loads(call.read_bytes())
    call.write_bytes(pickle.dumps(function(*args)))

"""Run scripts, and the Python blocks of each page in order, each file in a process of its own."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def runs(path: str) -> bool:
    arguments = [path]
    if path.endswith(".md"):
        blocks = re.findall(r"^```python\n(.*?)^```", Path(path).read_text("utf-8"), re.M | re.S)
        arguments = ["-W", "error::UserWarning", "-c", "\n".join(blocks)]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    print(f"{path}: FAILED\n{done.stderr}" if done.returncode else f"{path}: ok", flush=True)
    return not done.returncode


if __name__ == "__main__":
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        sys.exit(not all(list(pool.map(runs, sys.argv[1:]))))

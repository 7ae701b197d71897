"""Building with g++, into a folder that outlives the run and that several processes can share."""

import hashlib
import os
import subprocess
import tempfile
import threading
from pathlib import Path

HERE = Path(__file__).parent
CACHE = (
    Path(tempfile.gettempdir()) / f"eigenfit-cuda-on-cpu-{os.getuid() if os.name == 'posix' else 0}"
)


def digest(*texts):
    return hashlib.sha256("\0".join(map(str, texts)).encode()).hexdigest()[:20]


def write(path, text):
    """All at once, since another process may be reading it."""
    if not path.exists():
        _draft(path).write_text(text, encoding="utf-8")
        _draft(path).replace(path)


def build(target, source, *options):
    if not target.exists():
        command = ["g++", "-std=c++17", "-O1", "-fPIC", *options, "-o", _draft(target)]
        done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(f"g++ refused this:\n{source}\n{done.stderr[:2000]}")
        _draft(target).replace(target)
    return target


def _draft(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f"draft-{os.getpid()}-{threading.get_ident()}-{path.name}")

"""PyTorch 2.11's Inductor cannot link where PyTorch's own path has a space, as a checkout's .venv may."""

import atexit
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path


def avoid_spaces():
    """Makes this process and its children import PyTorch through a link."""
    package = Path(importlib.util.find_spec("torch").origin).parent
    if " " not in str(package):
        return
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    Path(folder, "torch").symlink_to(package)
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))

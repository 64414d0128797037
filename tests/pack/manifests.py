"""What the installed packs hold."""

import functools
import json
from pathlib import Path

from sennit import pack


@functools.cache
def packed_kernels(target):
    """Each kernel's source and defines, from the first pack that has the target."""
    for found in pack.describe()["packs"]:
        for packed in json.loads((Path(found["path"]) / "manifest.json").read_text())["targets"]:
            if packed["target"] == target:
                objects = packed["objects"]
                return {name: (o["source"], tuple(o["defines"])) for o in objects for name in o["kernels"]}
    return {}

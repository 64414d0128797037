"""Prints the dense FP8 layers that the shipped rows are for, as `sennit tune --shapes` reads them."""

import csv
import sys
from typing import NamedTuple

RANKS = (1, 2, 4, 8)
TOKENS = (1, 4, 16, 17, 32, 33, 64, 65, 128, 129, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192)


class Model(NamedTuple):
    """Each layer is (N, K). A batch of weights counts as one of N times as many."""

    recipe: str
    whole: tuple[tuple[int, int], ...]
    split_by_n: tuple[tuple[int, int], ...]
    split_by_k: tuple[tuple[int, int], ...]


MODELS = {
    "DeepSeek-V4-Flash": Model(
        "block",
        whole=((1536, 4096), (8192, 1024)),
        split_by_n=((32768, 1024), (8192, 4096), (4096, 4096)),
        split_by_k=((4096, 8192), (4096, 2048)),
    ),
    "DeepSeek-V4-Pro": Model(
        "block",
        whole=((2048, 7168), (8192, 1536)),
        split_by_n=((65536, 1536), (16384, 4096), (6144, 7168)),
        split_by_k=((7168, 16384), (7168, 3072)),
    ),
    "DeepSeek-V4.1": Model(
        "32x32",
        whole=((1792, 5120),),
        split_by_n=((32768, 1280), (8192, 4096), (4608, 5120)),
        split_by_k=((5120, 8192), (5120, 2304)),
    ),
    "GLM-5": Model(
        "block",
        whole=((2624, 6144), (4096, 2048), (128, 6144)),
        split_by_n=((16384, 2048), (28672, 512), (4096, 6144), (24576, 6144)),
        split_by_k=((6144, 16384), (6144, 2048), (6144, 12288)),
    ),
}


def layers() -> list[tuple[str, int, int]]:
    """Each recipe, N and K once."""
    found = set()
    for model in MODELS.values():
        for ranks in RANKS:
            found |= {(model.recipe, n, k) for n, k in model.whole}
            found |= {(model.recipe, n // ranks, k) for n, k in model.split_by_n}
            found |= {(model.recipe, n, k // ranks) for n, k in model.split_by_k}
    return sorted(found)


if __name__ == "__main__":
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["target", "sm_count", "op", "recipe", "n", "k", "m"])
    writer.writerows(["sm_90a", 132, "fp8.scaled_mm", *layer, m] for layer in layers() for m in TOKENS)

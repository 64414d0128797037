"""The boundary as serving engines run it on Hopper: mix, a split-K TF32 projection, and the rest."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from sennit.bench.mhc.peers import triton_kernels
from sennit.bench.mhc.problem import GROUPS, MIXES, STREAMS, Inputs, Problem
from sennit.mhc import Boundary
from sennit.mhc import _ops as mhc_ops

_POST_BLOCK = 1024
_DEEP_GEMM_ROWS = 64

# The projection's settings for each number of rows in a tile.
_PROJECTIONS = {
    16: {"DEPTH": 128, "num_warps": 4, "num_stages": 4},
    64: {"DEPTH": 64, "num_warps": 4, "num_stages": 5},
    128: {"DEPTH": 64, "num_warps": 8, "num_stages": 4},
}

# The last kernel is compiled for two numbers of splits, so that tuning them compiles nothing.
_FEW_SPLITS = 16
_MOST_SPLITS = 128


@dataclass(frozen=True)
class ThreeLaunches:
    """One configuration. Call it to run it."""

    rows: int | None  # in a tile of the Triton projection; None for DeepGEMM's
    splits: int
    finish_warps: int

    def __call__(self, inputs: Inputs) -> Boundary:
        quant = mhc_ops.quant_code(inputs.quant, return_y=True)
        out = Boundary(
            *mhc_ops.POST_PRE.empty(mhc_ops.POST_PRE.results, residual=inputs.residual, quant=quant)
        )
        tokens, hidden = inputs.x.shape
        triton_kernels.post[(tokens * triton.cdiv(hidden, _POST_BLOCK),)](
            inputs.x, inputs.residual, inputs.post_mix, inputs.comb_mix, out.residual, hidden, _POST_BLOCK
        )
        self._finish(inputs, *self._project(out.residual.flatten(1), inputs.fn), out)
        return out

    def _project(self, rows: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
        tokens, width = rows.shape
        products = fn.new_empty(self.splits, tokens, MIXES)
        squares = fn.new_empty(self.splits, tokens)
        if self.rows is None:
            import deep_gemm

            deep_gemm.tf32_hc_prenorm_gemm(rows, fn, products, squares, self.splits)
        else:
            triton_kernels.project[(triton.cdiv(tokens, self.rows), self.splits)](
                rows, fn, products, squares, tokens, width, ROWS=self.rows, **_PROJECTIONS[self.rows]
            )
        return products, squares

    def _finish(self, inputs: Inputs, products: Tensor, squares: Tensor, out: Boundary) -> None:
        tokens, hidden = inputs.x.shape
        splits, tile = (_FEW_SPLITS, 8) if self.splits <= _FEW_SPLITS else (_MOST_SPLITS, 1)
        y_scale = out.y_scale
        if y_scale is not None and inputs.quant == "1x32":
            y_scale = y_scale.view(torch.uint8)
        triton_kernels.finish[(triton.cdiv(tokens, tile) + tokens,)](
            *(out.residual, products, squares, inputs.scale, inputs.base, inputs.norm_weight, inputs.pre_mix),
            *(out.pre_mix, out.post_mix, out.comb_mix, out.y, out.y_fp8, y_scale),
            *(tokens, self.splits, 0 if y_scale is None else y_scale.stride(1)),
            HIDDEN=hidden,
            BLOCK=triton.next_power_of_2(hidden),
            SPLITS=splits,
            TILE=tile,
            GROUP=GROUPS[inputs.quant],
            num_warps=self.finish_warps,
        )


def candidates(problem: Problem, sm_count: int, deep_gemm: bool) -> list[ThreeLaunches]:
    """Projections whose grids fill the GPU from half to four times over."""
    warps = min(16, max(1, triton.next_power_of_2(problem.hidden) // 1024))
    most = min(_MOST_SPLITS, max(1, STREAMS * problem.hidden // 128))

    def splits(rows: int, fill: float) -> int:
        return min(most, max(1, int(fill * sm_count) // int(triton.cdiv(problem.tokens, rows))))

    if deep_gemm:  # it holds one block an SM, and takes seconds to compile for each number of splits
        return [ThreeLaunches(None, splits(_DEEP_GEMM_ROWS, 1), warps)]
    tiles = (16, 64) if problem.tokens <= 256 else (64, 128)
    found = (ThreeLaunches(rows, splits(rows, fill), warps) for rows in tiles for fill in (0.5, 1, 2, 4))
    return list(dict.fromkeys(found))


def tune(
    problem: Problem, sm_count: int, time: Callable[[ThreeLaunches], float], deep_gemm: bool
) -> ThreeLaunches:
    """The fastest configuration, judged by the time of all three launches."""
    times = {config: time(config) for config in candidates(problem, sm_count, deep_gemm)}
    best = min(times, key=times.__getitem__)
    wider = dataclasses.replace(best, finish_warps=2 * best.finish_warps)
    return wider if time(wider) < times[best] else best

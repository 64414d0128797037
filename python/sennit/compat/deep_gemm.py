"""DeepGEMM's `mega_mhc`, on any device that Sennit serves."""

import torch
from torch import Tensor

from sennit._runtime import calls
from sennit.mhc import _ops as mhc_ops
from sennit.mhc._autograd import check_update

__all__ = ["mega_mhc"]

_NAMES = {
    "pre_mix": "shifted_prev_mix",
    "comb_mix": "comb_res_mix",
    "scale": "mix_scales",
    "base": "mix_bases",
    "rms_eps": "hc_norm_eps",
    "pre_eps": "hc_pre_eps",
    "post_scale": "hc_post_scale",
    "sinkhorn_iters": "num_sinkhorn_iters",
    "norm_weight": "rmsnorm_weight",
    "norm_eps": "rmsnorm_eps",
    "norm_scale": "rmsnorm_scale",
    "new_pre_mix": "new_prev_mix",
    "new_comb_mix": "new_comb_res_mix",
    "y": "y_bf16",
    "y_shared_scale": "y_shared_sf",
    "shared_block_m": "shared_sf_block_m",
}
_GEMM_NAMES = {**_NAMES, "y_scale": "y_gemm_sf"}
_ROUTED_NAMES = {**_NAMES, "y_scale": "y_routed_sf"}


def mega_mhc(
    x: Tensor,
    residual: Tensor,
    shifted_prev_mix: Tensor | None,
    post_mix: Tensor,
    comb_res_mix: Tensor,
    fn: Tensor,
    mix_scales: Tensor,
    mix_bases: Tensor,
    hc_mult: int,
    hc_norm_eps: float,
    hc_pre_eps: float,
    hc_post_scale: float,
    sinkhorn_eps: float,
    num_sinkhorn_iters: int,
    rmsnorm_weight: Tensor,
    rmsnorm_eps: float,
    rmsnorm_scale: float,
    new_residual: Tensor,
    new_prev_mix: Tensor | None,
    new_post_mix: Tensor,
    new_comb_res_mix: Tensor,
    y_bf16: Tensor | None = None,
    y_fp8: Tensor | None = None,
    y_gemm_sf: Tensor | None = None,
    y_routed_sf: Tensor | None = None,
    y_shared_sf: Tensor | None = None,
    shared_sf_block_m: int = 0,
) -> None:
    """`sennit.mhc.post_pre` with DeepGEMM's arguments. It fills the outputs that it is given.

    `hc_norm_eps` is Sennit's `rms_eps`, and `rmsnorm_eps` its `norm_eps`. `shifted_prev_mix` and
    `new_prev_mix` come together or not at all.

    `y_fp8` comes with `y_gemm_sf` alone, or with `y_routed_sf` and `y_shared_sf`. Each is [T, H/128]
    int32, holding UE8M0 scales for four groups of 32, the first in the low byte. `y_shared_sf` views a
    column-major buffer in which every `shared_sf_block_m` tokens have a multiple of 128 rows, so
    rows past the view's last are written too. Padding is left untouched. A compiler that copies
    its inputs, as the "aot_eager" back end does, loses those rows and gets an error: take the view
    inside the compiled function.
    """
    streams = mhc_ops.streams_of(residual)
    if hc_mult != streams:
        raise ValueError(f"hc_mult: expected {streams}, the streams of residual, got {hc_mult!r}")
    calls.expect_tensor("rmsnorm_weight", rmsnorm_weight)
    _expect_together("shifted_prev_mix", shifted_prev_mix, "new_prev_mix", new_prev_mix)
    _expect_together("y_routed_sf", y_routed_sf, "y_shared_sf", y_shared_sf)
    if y_gemm_sf is not None and y_routed_sf is not None:
        raise ValueError("y_gemm_sf: expected None, because y_routed_sf is given")
    if y_bf16 is None and y_fp8 is None:
        raise ValueError("y_bf16: expected a tensor, because there is no y_fp8")

    y_scale, names = (y_gemm_sf, _GEMM_NAMES) if y_routed_sf is None else (y_routed_sf, _ROUTED_NAMES)
    _expect_together("y_fp8", y_fp8, names["y_scale"], y_scale)
    shared: tuple[Tensor | None, int | None] = (None, None)
    if y_scale is not None:
        calls.expect_tensor(names["y_scale"], y_scale, torch.int32)
    if y_routed_sf is not None:
        shape = calls.expect_tensor("y_shared_sf", y_shared_sf, torch.int32).shape
        if shape != y_routed_sf.shape:
            raise ValueError(
                f"y_shared_sf: expected y_routed_sf's shape {list(y_routed_sf.shape)}, got {list(shape)}"
            )
        shared = (y_shared_sf, shared_sf_block_m)
    elif shared_sf_block_m != 0:
        raise ValueError(f"shared_sf_block_m: expected 0 without y_shared_sf, got {shared_sf_block_m!r}")

    tensors = (
        x,
        residual,
        post_mix,
        comb_res_mix,
        fn,
        mix_scales,
        mix_bases,
        rmsnorm_weight,
        shifted_prev_mix,
    )
    options = (hc_norm_eps, hc_pre_eps, hc_post_scale, sinkhorn_eps, num_sinkhorn_iters)
    outputs = (new_residual, new_prev_mix, new_post_mix, new_comb_res_mix, y_bf16, y_fp8, y_scale, *shared)
    check_update("new_residual", new_residual, tensors)
    mhc_ops.POST_PRE.out((*tensors, *outputs), (*options, rmsnorm_eps, rmsnorm_scale), names)


def _expect_together(first_name: str, first: object, second_name: str, second: object) -> None:
    if (first is None) != (second is None):
        missing, given = (first_name, second_name) if first is None else (second_name, first_name)
        raise ValueError(f"{missing}: expected a tensor, because {given} is given")

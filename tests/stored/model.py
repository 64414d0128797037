"""The model whose state dict and AOTInductor package each release leaves here."""

import torch

from sennit import fp8, mhc, nn

HIDDEN = 128


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.HyperConnection(HIDDEN, 2)
        self.second = nn.HyperConnection(
            HIDDEN, 2, norm=False, shifted=True, sinkhorn_iters=3, post_scale=1.5
        )
        self.head = nn.HyperHead(HIDDEN, 2, norm_eps=0.25)

    def forward(self, x):
        first = self.first(x)
        second = self.second(first.y, first)
        weights = (self.first.fn, self.first.scale, self.first.base)
        cast = mhc.pre(second.residual, *weights, quant="1x128", pre_eps=0.125)
        rows, row_scales = fp8.quantize(second.y, (1, 128))
        product = fp8.scaled_mm(
            cast.y_fp8, rows[:1].t(), cast.y_scale, row_scales[:1], out_dtype=torch.float32
        )
        return self.head(second.y, second), second.comb_mix, product

"""A package whose weights have e8m0 scales, held and used in each way that a model may."""

import pytest
import torch

from mhc.cases import UE8M0_1X128, Result, bits, make_case
from sennit import fp8

from .cases import FEATURES, HIDDEN, compile_package

pytestmark = pytest.mark.compile

E8M0 = torch.float8_e8m0fnu


def quantized(device, block=(128, 128)):
    magnitudes = torch.randint(-8, 8, (FEATURES // 128, 1, HIDDEN // 128, 1)).exp2()
    weight = (torch.randn(FEATURES // 128, 128, HIDDEN // 128, 128) * magnitudes).view(FEATURES, HIDDEN)
    return fp8.quantize(weight.to(device), block, scale_format="ue8m0")


class Scaled(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight, scales = quantized(device)
        self.buffer = torch.nn.Buffer(scales)
        self.parameter = torch.nn.Parameter(quantized(device)[1], requires_grad=False)
        self.constant = quantized(device)[1]
        self.as_bytes = torch.nn.Buffer(quantized(device)[1].view(torch.uint8))
        self.single = torch.nn.Buffer(quantized(device, None)[1])
        self.every_value = torch.nn.Buffer(torch.arange(256, dtype=torch.uint8, device=device).view(E8M0))
        self.case = make_case(device, 1, HIDDEN)

    def forward(self, x, given):
        a, scale_a = fp8.quantize(x, scale_format="ue8m0")
        b = self.weight.t()
        scales = {name: getattr(self, name) for name in ("buffer", "parameter", "constant", "single")}
        scales |= {"input": given, "bytes": self.as_bytes.view(E8M0), "widened": self.buffer.float()}
        scales["joined"] = torch.cat([self.buffer[:1], given[1:]])
        results = {name: fp8.scaled_mm(a, b, scale_a, scale.t()) for name, scale in scales.items()}
        results["q"], results["k"] = fp8.scaled_mm_list(a, [b, b], scale_a, [self.buffer.t(), given.t()])
        results["every value"] = self.every_value.float().nan_to_num(-1)
        case = self.case.but(residual=torch.stack([x.bfloat16()] * 4, 1))
        out = case.run("pre", quant="1x32").map(torch.empty_like)._replace(residual=None)
        results["out"] = case.run("pre", quant="1x32", out=out).y_scale
        wide = case.run("pre", **UE8M0_1X128)
        out = Result(y_scale=torch.empty_like(wide.y_scale))
        results["out, 1x128"] = case.run("pre", **UE8M0_1X128, out=out).y_scale
        results["layer"] = fp8.linear((wide.y_fp8, wide.y_scale), self.weight, self.buffer)
        return results


def test_each_way_to_hold_them_gives_eager_modes_bits(target, tmp_path, monkeypatch):
    def inputs(tokens):
        return torch.randn(tokens, HIDDEN, device=target), quantized(target)[1]

    torch.manual_seed(0)
    model, ran = Scaled(target), set()
    passes = {
        "post_grad_custom_pre_pass": lambda graph: ran.add("on the graph"),
        "_post_fusion_custom_pass": lambda nodes: ran.add("on the code") or nodes,
    }
    program = torch.export.export(model, inputs(8), dynamic_shapes=[{0: torch.export.Dim("tokens")}, None])
    path = compile_package(program, tmp_path / "e8m0.pt2", passes)
    assert ran == {"on the graph", "on the code"}

    monkeypatch.setenv("AOTI_RUNTIME_CHECK_INPUTS", "1")
    given = inputs(5)
    results, expected = torch._inductor.aoti_load_package(str(path))(*given), model(*given)
    assert [result.dtype for result in results.values()] == [result.dtype for result in expected.values()]
    assert [name for name in expected if not torch.equal(bits(results[name]), bits(expected[name]))] == []

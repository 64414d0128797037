// A catalog with one of each case that the pack layer tells apart, and no real kernel behind it.
#pragma once

#include "pack/catalog.h"

namespace sennit::pack::toy {

enum ToyOp : size_t { kGemm, kNorm, kHopperOnly };

inline Catalog make_catalog() {
  const auto even_m = [](const Shape& shape) { return shape[2] % 2 == 0; };
  const OpSpec gemm{
      .name = "toy.gemm",
      .dimensions = {{.name = "recipe", .labels = {"row", "block"}},
                     {.name = "n"},
                     {.name = "m", .batch = true}},
      .kernels = {{.name = "plain", .source = "gemm.cu", .suits = always, .rule = "any shape"},
                  {.name = "small", .source = "gemm.cu"},
                  {.name = "even", .source = "gemm.cu", .defines = {"EVEN"}, .accepts = even_m},
                  {.name = "fp4", .source = "fp4.cu", .features = {"wmma_fp4"}},
                  {.name = "wide", .source = "wide.cu", .features = {"wgmma"}, .shared_bytes = 200'000}},
      .probes = {{0, 1, 1}, {1, 128, 2}},
      .layout_headers = {"core/host_device.h"}};
  const OpSpec norm{.name = "toy.norm",
                    .dimensions = {{.name = "hidden", .most = 65536}},
                    .kernels = {{.name = "tree", .source = "norm.cu", .order = "tree", .suits = always},
                                {.name = "tree2", .source = "norm.cu", .order = "tree"},
                                {.name = "serial", .source = "norm.cu", .order = "serial"}},
                    .probes = {{64}},
                    .layout_headers = {}};
  const OpSpec hopper{
      .name = "toy.hopper",
      .dimensions = {{.name = "n"}},
      .kernels = {{.name = "hopper", .source = "hopper.cu", .targets = {"sm_90a"}, .suits = always}},
      .probes = {{1}},
      .layout_headers = {}};
  return {gemm, norm, hopper};
}

inline const Catalog& catalog() {
  static const Catalog ops = make_catalog();
  return ops;
}

}  // namespace sennit::pack::toy

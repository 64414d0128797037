#pragma once

#include "pack/catalog.h"

namespace sennit {

// Indices into catalog().
enum class Op : size_t {
  kMhcPostPre,
  kMhcPre,
  kMhcExpandPre,
  kMhcPost,
  kMhcHead,
  kFp8Quantize,
  kFp8ScaledMm,
  kMhcBackwardSums,
  kMhcBackwardFactors,
  kMhcBackwardRows,
  kMhcBackwardTotals,
  kCommAllReduce,
  kCommAllGather,
  kCommReduceScatter,
  kCommAgree,
  kCommSkip,
  kCommSpoil,
  kCommProbe,
  kCommPostPre
};

// The values of a `dtype` dimension, in the order of Type.
inline constexpr std::array kTypeLabels{"bf16", "fp16", "fp32"};

// Every op and kernel of the library.
const pack::Catalog& catalog();

}  // namespace sennit

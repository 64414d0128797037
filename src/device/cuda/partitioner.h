// Partitions of an NVIDIA GPU: green contexts.
#pragma once

#include "device/cuda/driver.h"
#include "device/partitioner.h"

#define SENNIT_GREEN_FUNCTIONS(X) \
  X(cuDeviceGetDevResource)       \
  X(cuDevSmResourceSplitByCount)  \
  X(cuDevResourceGenerateDesc)    \
  X(cuGreenCtxCreate)             \
  X(cuGreenCtxDestroy)            \
  X(cuGreenCtxStreamCreate)

namespace sennit::device::cuda {

// Apart from Driver, because the ops run on drivers that lack these.
struct GreenDriver {
#define SENNIT_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  SENNIT_GREEN_FUNCTIONS(SENNIT_DECLARE)
#undef SENNIT_DECLARE
};

// Throws SENNIT_UNSUPPORTED if the driver is too old.
GreenDriver find_green_driver(const Driver& driver);

std::unique_ptr<Partitioner> open_partitioner(const Driver& driver, const GreenDriver& green, int index);

}  // namespace sennit::device::cuda

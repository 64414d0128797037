// Partitions of an AMD GPU: streams with a mask of compute units.
#pragma once

#include "device/card.h"
#include "device/hip/driver.h"

namespace sennit::device::hip {

// A bit for each CU. HIP fills as many words as the card needs, whatever size it is told.
using CuMask = std::array<uint32_t, 64>;

// The CUs that work on a stream of the current device can use.
CuMask mask_of(const Driver& driver, void* stream);

std::unique_ptr<Partitioner> open_partitioner(const Driver& driver, Card& gpu, int chiplets);

}  // namespace sennit::device::hip

#pragma once

#include "device/card.h"
#include "device/cuda/driver.h"

namespace sennit::device::cuda {

std::unique_ptr<Card> open_device(const Driver& driver, int index);

}  // namespace sennit::device::cuda

#pragma once

#include "device/card.h"
#include "device/hip/driver.h"

namespace sennit::device::hip {

std::unique_ptr<Card> open_device(const Driver& driver, int index);

}  // namespace sennit::device::hip

// What the catalog and the launch need of every kernel that is built on product.cuh.
#pragma once

#include "device/device.h"
#include "ops/grouped/sm90/params.h"
#include "pack/catalog.h"

namespace sennit::grouped::sm90 {

// A shape starts with the groups, and ends with 1 unless all operands have narrow strides.
pack::KernelSpec product_kernel(const std::string& name, const char* source, int most_rows);
bool has_narrow_strides(const Operand& operand);

struct LayerShape {
  int groups;
  int n;
  int k;
};

// A tile's boxes are neighbours.
Layer plain_layer(device::Device& gpu, const Operand& rows, const Operand& weights, LayerShape shape);

// Its boxes lie at the same place in the weights' two halves.
Layer gated_layer(device::Device& gpu, const Operand& rows, const Operand& weights, LayerShape shape);

}  // namespace sennit::grouped::sm90

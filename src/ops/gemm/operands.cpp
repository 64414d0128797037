#include "ops/gemm/operands.h"

#include "core/status.h"
#include "ops/common/fp8.h"

namespace sennit::gemm {

int64_t stride_along(const Argument& tensor, int dimension) {
  const bool steps = dimension < std::ssize(tensor.shape()) && tensor.shape()[dimension] > 1;
  return steps && tensor.elements() > 0 ? tensor.stride(dimension) : 0;
}

const uint8_t* locate_operand(const Argument& operand, int line_dimension, int k_dimension,
                              Footprint& footprint, int64_t& stride) {
  const int64_t k = operand.shape()[k_dimension];
  const int64_t alignment =
      footprint.device().device_type != kDLCPU && k % fp8::kGpuAlignment == 0 ? fp8::kGpuAlignment : 1;
  const auto* data = static_cast<const uint8_t*>(footprint.strided(operand, alignment, false));
  stride = data != nullptr && operand.shape()[line_dimension] > 1 ? operand.stride(line_dimension) : k;
  if (data == nullptr) return nullptr;
  const int rank = static_cast<int>(operand.shape().size());
  const bool batches_aligned = rank == 2 || stride_along(operand, 0) % alignment == 0;
  if ((k == 1 || operand.stride(k_dimension) == 1) && stride >= k && stride % alignment == 0 &&
      batches_aligned) {
    return data;
  }
  const std::string aligned = fmt::format("a multiple of {}", alignment);
  const std::string line =
      alignment > 1 ? fmt::format("{} from {}", aligned, k) : fmt::format("at least {}", k);
  std::vector<std::string_view> expected(rank, alignment > 1 ? std::string_view(aligned) : "any");
  expected[k_dimension] = "1";
  expected[line_dimension] = line;
  std::vector<int64_t> given(rank);
  for (int d = 0; d < rank; ++d) given[d] = operand.stride(d);
  fail(SENNIT_INVALID_VALUE, "{}: expected strides [{}], got {}", operand.name(), fmt::join(expected, ", "),
       dims_text(given));
}

Strided<const float> locate_scale(const Argument& scale, int row_dimension, int column_dimension,
                                  Footprint& footprint, ScaleFormat& format) {
  format.type = scale.expect_type(kScaleTypes);
  return {.data = static_cast<const float*>(footprint.strided(scale, 1, false)),
          .row_stride = stride_along(scale, row_dimension),
          .column_stride = stride_along(scale, column_dimension)};
}

void set_blocks(ScaleBlocks blocks, ProductParams& p) {
  p.format_a.block = blocks.a;
  p.format_b.block = blocks.b;
  if (varies_along_k(blocks)) {
    p.recipe = p.k > 0 ? Recipe::kBlock : Recipe::kTensor;  // with no K there are no scales to read
  } else {
    // A lone row gets one recipe, and so one tuned row, however its scale came.
    p.recipe =
        (blocks.a == kPerTensor || p.m == 1) && blocks.b == kPerTensor ? Recipe::kTensor : Recipe::kRow;
  }
}

}  // namespace sennit::gemm

// The grouped FP8 product for Hopper.
#include "ops/grouped/ends.cuh"
#include "ops/grouped/sm90/arguments.h"
#include "ops/grouped/sm90/product.cuh"

namespace sennit::grouped::sm90 {

class GroupedKernel {
 public:
  SENNIT_DEVICE explicit GroupedKernel(const GroupedParams& p) : p_(p) {}

  SENNIT_DEVICE void count_rows(Shared&) {
    gpu::pdl_wait();
    is_sound_ = has_sound_ends(p_);
  }

  // Unsound ends leave all rows to the second layer.
  SENNIT_DEVICE int rows_of(const Shared&, int group) const {
    const auto end = [&](int of) { return of == p_.groups ? p_.m : of >= 0 && is_sound_ ? p_.ends[of] : 0; };
    return end(group) - end(group - 1);
  }

  SENNIT_DEVICE static int line_of(int row) { return row; }
  SENNIT_DEVICE static void copy_tags(const Tile&, int32_t*) {}

  SENNIT_DEVICE void write(const Tile& tile, const int32_t*, Epilogue& epilogue) const {
    const int first_row = tile.first_row;
    const int left = tile.across * 2 * kBox;
    if (p_.out_type == Type::kBFloat16 && p_.n % kRun == 0 && is_sound_) {
      return epilogue.store_bf16(static_cast<uint16_t*>(p_.out) + left, p_.n - left,
                                 [&](int row) { return int64_t{first_row + row} * p_.n; });
    }
    epilogue.for_each_run([&](int row, int weight, const Run& run) {
      store_sums(p_, first_row + row, left + weight, run, is_sound_);
    });
  }

  SENNIT_DEVICE static void before_tile(int) {}

 private:
  const GroupedParams& p_;
  bool is_sound_ = true;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) SENNIT_NAME(const __grid_constant__ Arguments a) {
  run_product(a.product, GroupedKernel(a.call));
}

}  // namespace sennit::grouped::sm90

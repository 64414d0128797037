#include "fp8_call.h"
#include "staging.h"

namespace sennit::binding::fp8 {
namespace {

constexpr int64_t kAll = -1;
constexpr int64_t kUe8m0 = 1;  // a bit of `flags`

// `block` is one that the C ABI has accepted for x.
Tensor allocate_scales(const DLTensor& x, const int64_t* block, DLDataType type) {
  if (block == nullptr || block[0] == kAll) return empty(x.device, type, {});
  const Dims leading = shape_of(x).first(x.ndim - 1);
  const int64_t columns = block[1] == kAll ? 1 : ceil_div(shape_of(x).back(), block[1]);
  if (block[0] > 1) return empty(x.device, type, {}, {ceil_div(leading[0], block[0]), columns});
  if (block[1] == kScaleBlock && type.code == kDLFloat) {
    return empty_column_major(x.device, type, leading, columns, kScalePadding);
  }
  return empty(x.device, type, leading, {columns});
}

}  // namespace

void run(Cast& cast) {
  if (cast.block && cast.block->size() != 2) {
    fail(SENNIT_INVALID_VALUE, "block: expected rows and columns, got [{}]", fmt::join(*cast.block, ", "));
  }
  if ((cast.flags & ~kUe8m0) != 0) fail(SENNIT_INVALID_VALUE, "flags: expected 0 or 1, got {}", cast.flags);
  const DLTensor x = required_view("x", cast.x);
  sennit::fp8::QuantizeArgs args;
  args.x = &x;
  args.block = cast.block ? cast.block->data() : nullptr;
  args.workspace_bytes = sennit::fp8::workspace_size(args);  // checks both, before anything is allocated

  DeviceScope scope(x.device);
  args.stream = scope.stream();
  cast.q = empty(x.device, cast.dtype ? dlpack_type("dtype", *cast.dtype) : sennit::fp8::e4m3_of(x.device),
                 shape_of(x));
  cast.scale = allocate_scales(x, args.block, cast.flags == kUe8m0 ? kE8m0 : kFloat32);
  const OptionalTensor workspace = attach_workspace(x.device, args.workspace_bytes, args);

  Staging staging;
  args.x = staging.input("x", cast.x);
  args.q = staging.output("q", cast.q);
  args.scale = staging.output("scale", cast.scale, Form::kMatrix);
  staging.run([&] { sennit::fp8::quantize(args); });
}

}  // namespace sennit::binding::fp8

#include "ops/comm/check.h"

#include "core/status.h"
#include "ops/comm/shape_code.h"
#include "ops/comm/shapes.h"

namespace sennit::comm {
namespace {

Type check_type(Collective collective, const Argument& x, DLDataType type) {
  if (collective != Collective::kAllGather) {
    return x.expect_type(kWideTypes);
  }
  if (type.lanes != 1 || type.bits == 0 || type.bits % 8 != 0) {
    fail(SENNIT_INVALID_TYPE, "x: expected a type of whole bytes, got {}", dlpack_type_name(type));
  }
  return {};
}

TensorShape output_shape(Collective collective, Sizes x, size_t dim, int world) {
  if (collective == Collective::kAllGather) return gathered_shape(x, dim, world);
  return collective == Collective::kReduceScatter ? scattered_shape(x, dim, world) : x;
}

Shards whole(const void* data, uint32_t bytes) {
  return {static_cast<uint8_t*>(const_cast<void*>(data)), bytes, bytes, 0, bytes};
}

Shards split(void* data, uint32_t shard_bytes, uint32_t rows, int world) {
  const uint32_t row_bytes = shard_bytes / rows;
  return {static_cast<uint8_t*>(data), shard_bytes, row_bytes, row_bytes, uint64_t{row_bytes} * world};
}

void check_device(const Argument& tensor, const sennit_comm_config& config) {
  if (bits_as<int64_t>(tensor.device()) == bits_as<int64_t>(config.device)) return;
  fail(SENNIT_INVALID_VALUE, "{}: expected it on {}, where the communicator is, got {}", tensor.name(),
       device_name(config.device), device_name(tensor.device()));
}

Call describe(Collective collective, const DLTensor* tensor, size_t dim, const sennit_comm_config& config) {
  const Argument x("x", tensor);
  check_device(x, config);
  Call call{};
  call.type = check_type(collective, x, tensor->dtype);
  call.signature.collective = collective;
  call.signature.shape = encode(x.shape());
  call.signature.dim = static_cast<uint8_t>(dim);
  call.signature.type_code = tensor->dtype.code;
  call.signature.type_bits = tensor->dtype.bits;
  call.bytes = x.elements() * x.element_bytes();
  return call;
}

uint32_t checked_bytes(const Call& call, const sennit_comm_config& config) {
  if (call.bytes <= config.max_bytes) return call.bytes;
  fail(SENNIT_UNSUPPORTED, "x: expected at most max_bytes = {} bytes, got {}", config.max_bytes, call.bytes);
}

}  // namespace

Call check_call(Collective collective, const sennit_comm_args& args, const sennit_comm_config& config,
                bool move_data) {
  const Argument x("x", args.x);
  const bool splits = collective == Collective::kAllGather || collective == Collective::kReduceScatter;
  if (!splits && args.dim != 0) fail(SENNIT_INVALID_VALUE, "dim: expected 0 for this op, got {}", args.dim);
  const size_t dim = splits ? split_dimension(x.sizes(), args.dim) : 0;
  Call call = describe(collective, args.x, dim, config);
  call.stream = args.stream;
  const TensorShape shape = output_shape(collective, x.sizes(), dim, config.world_size);
  if (!move_data) return call;

  const Argument out("out", args.out);
  if (bits_as<uint32_t>(args.out->dtype) != bits_as<uint32_t>(args.x->dtype)) {
    fail(SENNIT_INVALID_TYPE, "out: expected {}, got {}", dlpack_type_name(args.x->dtype),
         dlpack_type_name(args.out->dtype));
  }
  out.expect_shape(shape);
  const uint32_t bytes = checked_bytes(call, config);
  Footprint footprint(x, bytes == 0);
  void* written = footprint.write(out);
  if (bytes == 0) return call;
  const bool in_place = !splits && x.address() == out.address() && x.contiguous();
  void* read = in_place ? written : footprint.read(x);

  const auto rows = static_cast<uint32_t>(x.sizes().first(dim).product().value());
  const int world = config.world_size;
  const uint32_t shard = collective == Collective::kReduceScatter ? bytes / world : bytes;
  call.x = collective == Collective::kReduceScatter ? split(read, shard, rows, world) : whole(read, shard);
  call.out =
      collective == Collective::kAllGather ? split(written, shard, rows, world) : whole(written, shard);
  return call;
}

std::span<uint8_t> check_output(const sennit_comm_args& args, const sennit_comm_config& config) {
  const Argument out("out", args.out);
  check_device(out, config);
  Footprint footprint(out, out.elements() == 0);
  return {static_cast<uint8_t*>(footprint.write(out)),
          static_cast<size_t>(out.elements() * out.element_bytes())};
}

Call check_boundary_call(const sennit_mhc_args& args, const mhc::Params& boundary,
                         const sennit_comm_config& config) {
  if (args.x_shares != nullptr) {
    fail(SENNIT_INVALID_VALUE, "x_shares: expected none, because a collective takes no terms");
  }
  if (boundary.tokens > 0 && boundary.is_in_place()) {
    fail(SENNIT_INVALID_VALUE, "new_residual: overlaps residual; a collective does not update it in place");
  }
  Call call = describe(Collective::kPostPre, args.x, 0, config);
  call.stream = args.stream;
  call.x = whole(boundary.x, checked_bytes(call, config));
  return call;
}

}  // namespace sennit::comm

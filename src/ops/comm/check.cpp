#include "ops/comm/check.h"

#include <numeric>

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

void check_device(const Argument& tensor, const sennit_comm_config& config) {
  if (bits_as<int64_t>(tensor.device()) == bits_as<int64_t>(config.device)) return;
  fail(SENNIT_INVALID_VALUE, "{}: expected it on {}, where the communicator is, got {}", tensor.name(),
       device_name(config.device), device_name(tensor.device()));
}

// All that follows from the shapes: the call but for its tensors' addresses, and the shape of its output.
class Outline {
 public:
  Outline(Collective collective, const sennit_comm_args& args, const sennit_comm_config& config)
      : x_("x", args.x), world_(config.world_size), out_shape_(x_.sizes()) {
    check_device(x_, config);
    call_.stream = args.stream;
    call_.type = check_type(collective, x_, args.x->dtype);
    call_.bytes = x_.elements() * x_.element_bytes();
    call_.signature.collective = collective;
    call_.signature.shape = encode(x_.shape());
    call_.signature.type_code = args.x->dtype.code;
    call_.signature.type_bits = args.x->dtype.bits;
    const std::optional<Dims> sizes = read_sizes(args.sizes, args.size_count);
    const bool takes_dim = collective == Collective::kAllGather || collective == Collective::kReduceScatter;
    if (!takes_dim && args.dim != 0)
      fail(SENNIT_INVALID_VALUE, "dim: expected 0 for this op, got {}", args.dim);
    if (splits()) {
      split(split_dimension(x_.sizes(), args.dim), sizes, config.rank);
    } else if (sizes) {
      fail(SENNIT_INVALID_VALUE, "sizes: expected none, because this op does not split x");
    }
  }

  [[nodiscard]] const Argument& x() const { return x_; }
  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] const TensorShape& out_shape() const { return out_shape_; }
  [[nodiscard]] bool splits() const { return call_.gathers() || call_.scatters(); }

  // For a call that is not empty, and fits max_bytes.
  [[nodiscard]] Call on(const void* x, void* out, int rank) const {
    Call call = call_;
    call.x = {static_cast<const uint8_t*>(x), static_cast<size_t>(x_.elements() * x_.element_bytes())};
    void* whole = call.gathers() ? out : const_cast<void*>(x);
    Operands& operands = call.operands;
    if (splits()) {
      const uint64_t length = std::accumulate(lengths_.begin(), lengths_.end(), uint64_t{0});
      operands =
          cut_rows(whole, rows_, length * entry_bytes_, entry_bytes_, std::span(lengths_).first(world_));
    } else {
      operands = cut_rows(whole, 1, call.bytes, call.bytes, std::array{uint64_t{1}});
      std::fill_n(operands.cuts, world_, Operands::Cut(operands.cuts[0]));
    }
    operands.in_whole = operands.shard(rank);
    operands.own = Shard::dense(call.gathers() ? x : out, operands.cuts[rank].bytes);
    return call;
  }

 private:
  void split(size_t dim, std::optional<Dims> sizes, int rank) {
    const Division division(rank, world_, sizes);
    out_shape_ = call_.gathers() ? division.gathered(x_.sizes(), dim) : division.scattered(x_.sizes(), dim);
    call_.signature.dim = static_cast<uint8_t>(dim);
    std::fill_n(lengths_.begin(), world_, call_.gathers() ? x_.shape()[dim] : out_shape_[dim].value());
    if (sizes) std::ranges::copy(*sizes, lengths_.begin());
    const auto [least, most] = std::ranges::minmax(std::span(lengths_).first(world_));
    if (least != most) std::ranges::copy(lengths_, call_.signature.sizes);
    if (least != most && call_.gathers()) describe_whole(dim, most);
    if (call_.bytes == 0) return;
    rows_ = x_.sizes().first(dim).product().value();
    entry_bytes_ = x_.sizes().after(dim + 1).product().value() * x_.element_bytes();
  }

  // The ranks' x differ, so they go by the gathered shape and by the largest x.
  void describe_whole(size_t dim, uint64_t most) {
    std::array<int64_t, kMaxRank> sizes{};
    const std::span shape = std::span(sizes).first(x_.shape().size());
    std::ranges::copy(x_.shape(), shape.begin());
    shape[dim] = out_shape_[dim].value();
    call_.signature.shape = encode(shape);
    shape[dim] = static_cast<int64_t>(most);
    call_.bytes = x_.element_bytes();
    for (const int64_t size : shape) {
      if (__builtin_mul_overflow(call_.bytes, size, &call_.bytes))
        fail(SENNIT_INVALID_VALUE, "sizes: a rank's x of shape {} is too large", dims_text(shape));
    }
  }

  Argument x_;
  int world_;
  TensorShape out_shape_;
  Call call_{};
  Lengths lengths_{};
  uint64_t rows_ = 0;
  uint64_t entry_bytes_ = 0;
};

}  // namespace

std::optional<Dims> read_sizes(const int64_t* sizes, size_t count) {
  if (sizes == nullptr && count == 0) return std::nullopt;
  return Dims(&required(sizes, "sizes"), count);
}

Operands cut_rows(void* whole, uint64_t rows, uint64_t pitch, uint64_t entry_bytes,
                  std::span<const uint64_t> lengths) {
  Operands operands{.own = {},
                    .in_whole = {},
                    .whole = static_cast<uint8_t*>(whole),
                    .pitch = pitch,
                    .largest = 0,
                    .step = 0,
                    .cuts = {}};
  uint64_t offset = 0;
  for (size_t rank = 0; rank < lengths.size(); ++rank) {
    const auto row_bytes = static_cast<uint32_t>(lengths[rank] * entry_bytes);
    operands.cuts[rank] = {offset, static_cast<uint32_t>(rows * row_bytes), row_bytes};
    operands.largest = std::max(operands.largest, operands.cuts[rank].bytes);
    offset += row_bytes;
  }
  if (std::ranges::min(lengths) == std::ranges::max(lengths)) operands.step = operands.cuts[0].row_bytes;
  return operands;
}

void expect_room(const char* name, uint64_t bytes, const sennit_comm_config& config) {
  if (bytes <= config.max_bytes) return;
  fail(SENNIT_UNSUPPORTED, "{}: expected at most max_bytes = {} bytes, got {}", name, config.max_bytes,
       bytes);
}

Call describe_call(Collective collective, const sennit_comm_args& args, const sennit_comm_config& config) {
  return Outline(collective, args, config).call();
}

Call check_call(Collective collective, const sennit_comm_args& args, const sennit_comm_config& config) {
  const Outline outline(collective, args, config);
  const Argument& x = outline.x();
  const Argument out("out", args.out);
  if (bits_as<uint32_t>(args.out->dtype) != bits_as<uint32_t>(args.x->dtype)) {
    fail(SENNIT_INVALID_TYPE, "out: expected {}, got {}", dlpack_type_name(args.x->dtype),
         dlpack_type_name(args.out->dtype));
  }
  out.expect_shape(outline.out_shape());
  const uint64_t bytes = outline.call().bytes;
  expect_room("x", bytes, config);
  Footprint footprint(x, bytes == 0);
  void* written = footprint.write(out);
  if (bytes == 0) return outline.call();
  const bool in_place = !outline.splits() && x.address() == out.address() && x.contiguous();
  return outline.on(in_place ? written : footprint.read(x), written, config.rank);
}

std::span<uint8_t> check_output(const sennit_comm_args& args, const sennit_comm_config& config) {
  const Argument out("out", args.out);
  check_device(out, config);
  Footprint footprint(out, out.elements() == 0);
  return {static_cast<uint8_t*>(footprint.write(out)),
          static_cast<size_t>(out.elements() * out.element_bytes())};
}

Call check_boundary_call(Collective collective, const sennit_mhc_args& args, std::optional<Dims> sizes,
                         const mhc::Params& boundary, const sennit_comm_config& config) {
  refuse_terms(args);
  if (boundary.tokens > 0 && boundary.is_in_place()) {
    fail(SENNIT_INVALID_VALUE, "new_residual: overlaps residual; a collective does not update it in place");
  }
  Args reduction;
  reduction.stream = args.stream;
  reduction.x = args.x;
  reduction.sizes = sizes ? sizes->data() : nullptr;
  reduction.size_count = sizes ? sizes->size() : 0;
  const Outline outline(collective, reduction, config);
  expect_room("x", outline.call().bytes, config);
  return outline.call().bytes == 0 ? outline.call() : outline.on(boundary.x, nullptr, config.rank);
}

void refuse_terms(const sennit_mhc_args& args) {
  if (args.x_shares == nullptr) return;
  fail(SENNIT_INVALID_VALUE, "x_shares: expected none, because a collective takes no terms");
}

}  // namespace sennit::comm

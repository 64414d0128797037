// A complete, legal mHC call on the CPU. Each tensor is an allocation of its own, so ASan sees any overrun.
#pragma once

#include <sennit/sennit.hpp>

#include <array>
#include <cstring>
#include <map>
#include <random>

#include "core/formats.h"
#include "ops/mhc/op.h"

namespace sennit::mhc {

struct Buffer {
  static constexpr unsigned char kUnwritten = 0xFF;

  std::vector<unsigned char> bytes;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  DLTensor tensor{};
  bool is_output = false;

  // Changes the view, but not the memory.
  void reshape(std::vector<int64_t> new_shape, std::vector<int64_t> new_strides = {}) {
    shape = std::move(new_shape);
    strides = std::move(new_strides);
    tensor.ndim = static_cast<int32_t>(shape.size());
    tensor.shape = shape.data();
    tensor.strides = strides.empty() ? nullptr : strides.data();
  }

  // Calls visit with a value of the element's type.
  template <class Visit>
  auto with_type(Visit visit) const {
    if (tensor.dtype.code == kDLBfloat) return visit(BFloat16{});
    return tensor.dtype.bits == 16 ? visit(Float16{}) : visit(float{});
  }

  double operator[](int64_t i) const {
    return with_type([&](auto value) {
      std::memcpy(&value, &bytes.at(i * sizeof value), sizeof value);
      return static_cast<float>(value);
    });
  }

  void set(int64_t i, float number) {
    with_type([&](auto type) {
      const auto value = static_cast<decltype(type)>(number);
      std::memcpy(&bytes.at(i * sizeof value), &value, sizeof value);
    });
  }
};

struct Shape {
  int64_t tokens = 3;
  int64_t streams = 4;
  int64_t hidden = 128;
  DLDataType type = kBFloat16;
};

class Problem {
 public:
  Problem(Op chosen, Shape sizes) : op(chosen), shape(sizes) {
    const auto [tokens, n, hidden, type] = shape;
    if (op != Op::kExpandPre) args.residual = input("residual", type, {tokens, n, hidden});
    if (op != Op::kPre && op != Op::kHead) {
      args.x = input("x", type, {tokens, hidden});
      args.new_residual = output("new_residual", type, {tokens, n, hidden});
    }
    if (op == Op::kPostPre || op == Op::kPost) {
      args.post_mix = input("post_mix", kFloat32, {tokens, n}, 0.1F, 2);
      args.comb_mix = input("comb_mix", kFloat32, {tokens, n, n}, 0.1F, 0.5F);
    }
    if (op == Op::kPost) return;
    const bool head = op == Op::kHead;
    const int64_t outputs = head ? n : n * (n + 2);
    args.fn = input("fn", kFloat32, {outputs, n * hidden}, -0.09F, 0.09F);
    args.scale = input("scale", kFloat32, {head ? 1 : 3}, 0.1F, 0.3F);
    args.base = input("base", kFloat32, {outputs}, -3, 3);
    args.norm_weight = input("norm_weight", type, {hidden}, 0.8F, 1.2F);
    args.new_pre_mix = output("new_pre_mix", kFloat32, {tokens, n});
    args.y = output("y", type, {tokens, hidden});
    if (head) return;
    args.new_post_mix = output("new_post_mix", kFloat32, {tokens, n});
    args.new_comb_mix = output("new_comb_mix", kFloat32, {tokens, n, n});
  }

  Problem(const Problem&) = delete;
  Problem& operator=(const Problem&) = delete;

  void shift() { args.pre_mix = input("pre_mix", kFloat32, {shape.tokens, shape.streams}, 0.1F, 1); }

  // The type and shape of the scales select the cast.
  void quantize(DLDataType scales) { quantize(scales, scales.bits == 8 ? 32 : 128); }

  void quantize(DLDataType scales, int64_t columns) {
    args.y_fp8 = output("y_fp8", kE4m3, {shape.tokens, shape.hidden});
    args.y_scale = output("y_scale", scales, {shape.tokens, ceil_div(shape.hidden, columns)});
  }

  // The default range leans positive, so that a short row cannot cancel to nothing.
  const DLTensor* input(const char* name, DLDataType type, std::vector<int64_t> dims, float least = -0.5F,
                        float most = 2) {
    Buffer& buffer = allocate(name, type, std::move(dims));
    std::uniform_real_distribution<float> uniform(shape.hidden < 16 && least == -0.5F ? 0.5F : least, most);
    for (size_t i = 0; i < buffer.bytes.size() * 8 / type.bits; ++i)
      buffer.set(static_cast<int64_t>(i), uniform(random_));
    return &buffer.tensor;
  }

  const DLTensor* output(const char* name, DLDataType type, std::vector<int64_t> dims) {
    Buffer& buffer = allocate(name, type, std::move(dims));
    buffer.is_output = true;
    return &buffer.tensor;
  }

  Buffer& operator[](const std::string& name) { return buffers.at(name); }

  [[nodiscard]] sennit_status call() const {
    constexpr std::array kEntries{sennit_mhc_post_pre, sennit_mhc_pre, sennit_mhc_expand_pre, sennit_mhc_post,
                                  sennit_mhc_head};
    return kEntries.at(static_cast<size_t>(op))(&args);
  }

  [[nodiscard]] auto contents() const {
    std::map<std::string, std::vector<unsigned char>> all;
    for (const auto& [name, buffer] : buffers) all[name] = buffer.bytes;
    return all;
  }

  Op op;
  Shape shape;
  Args args;
  std::map<std::string, Buffer> buffers;

 private:
  Buffer& allocate(const char* name, DLDataType type, std::vector<int64_t> dims) {
    size_t bytes = type.bits / 8;
    for (const int64_t size : dims) bytes *= size;
    Buffer& buffer = buffers[name];
    buffer.bytes = std::vector<unsigned char>(bytes, Buffer::kUnwritten);
    buffer.tensor.data = buffer.bytes.data();
    buffer.tensor.device = kCpu;
    buffer.tensor.dtype = type;
    buffer.reshape(std::move(dims));
    return buffer;
  }

  std::mt19937 random_{1};  // NOLINT(cert-msc32-c, cert-msc51-cpp): tests must repeat
};

inline constexpr std::array kOps{Op::kPostPre, Op::kPre, Op::kExpandPre, Op::kPost, Op::kHead};

}  // namespace sennit::mhc

// Each refusal of the C ABI names its argument and writes nothing.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "mhc/problem.h"

namespace sennit::mhc {
namespace {

using Field = const DLTensor* sennit_mhc_args::*;

const std::map<std::string, Field>& tensor_fields() {
  using A = sennit_mhc_args;
  static const std::map<std::string, Field> fields{{"x", &A::x},
                                                   {"residual", &A::residual},
                                                   {"post_mix", &A::post_mix},
                                                   {"comb_mix", &A::comb_mix},
                                                   {"fn", &A::fn},
                                                   {"scale", &A::scale},
                                                   {"base", &A::base},
                                                   {"norm_weight", &A::norm_weight},
                                                   {"pre_mix", &A::pre_mix},
                                                   {"new_residual", &A::new_residual},
                                                   {"new_pre_mix", &A::new_pre_mix},
                                                   {"new_post_mix", &A::new_post_mix},
                                                   {"new_comb_mix", &A::new_comb_mix},
                                                   {"y", &A::y},
                                                   {"y_fp8", &A::y_fp8},
                                                   {"y_scale", &A::y_scale},
                                                   {"y_shared_scale", &A::y_shared_scale}};
  return fields;
}

// A call with every tensor that its op takes.
struct FullProblem : Problem {
  explicit FullProblem(Op chosen = Op::kPostPre, Shape sizes = {.hidden = 256}) : Problem(chosen, sizes) {
    if (op == Op::kPost) return;
    shift();
    quantize(kInt32);
    args.y_shared_scale = output("y_shared_scale", kInt32, {128, shape.hidden / 128});
    args.shared_block_m = &block_m;
  }

  int32_t block_m = 32;
};

// A mismatch between two tensors names both, so the name need not come first.
void expect_refused(const Problem& p, const std::string& name, sennit_status status = SENNIT_INVALID_VALUE) {
  const auto before = p.contents();
  ASSERT_EQ(p.call(), status) << name << " in op " << static_cast<int>(p.op);
  const std::string message = sennit_last_error();
  EXPECT_TRUE(message.starts_with(name + ": ") || message.find(" " + name + " ") != std::string::npos ||
              message.find(" " + name + ";") != std::string::npos)
      << name << " is not named in: " << message;
  EXPECT_TRUE(p.contents() == before) << message;
}

void expect_refused_in_every_tensor(const std::function<void(Buffer&)>& spoil,
                                    sennit_status status = SENNIT_INVALID_VALUE) {
  for (const Op op : kOps) {
    const FullProblem good(op);
    ASSERT_EQ(good.call(), SENNIT_OK) << sennit_last_error();
    for (const auto& [name, unused] : good.buffers) {
      FullProblem p(op);
      spoil(p[name]);
      expect_refused(p, name, status);
    }
  }
}

TEST(MhcCheck, WrongTypes) {
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.dtype = {kDLFloat, 64, 1}; }, SENNIT_INVALID_TYPE);
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.dtype.code = 200; }, SENNIT_INVALID_TYPE);
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.dtype.lanes = 2; }, SENNIT_INVALID_TYPE);
}

TEST(MhcCheck, WrongDevices) {
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.device = {kDLCUDA, 0}; });
}

TEST(MhcCheck, MalformedTensors) {
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.ndim = -1; });
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.ndim = 1000; });
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.ndim = 0; });
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.shape = nullptr; });
  expect_refused_in_every_tensor([](Buffer& b) { b.tensor.data = nullptr; });
  expect_refused_in_every_tensor([](Buffer& b) { b.shape[0] = -3; });
  expect_refused_in_every_tensor([](Buffer& b) { std::ranges::fill(b.shape, INT64_MAX); });
}

TEST(MhcCheck, WrongSizesInEveryDimension) {
  const FullProblem good;
  for (const auto& [name, buffer] : good.buffers) {
    for (size_t d = 0; d < buffer.shape.size(); ++d) {
      if ((name == "residual" && d == 1) || (name == "y_shared_scale" && d == 0)) continue;  // free to choose
      FullProblem p;
      --p[name].shape[d];
      expect_refused(p, name);
    }
  }
}

TEST(MhcCheck, StridesThatAreNotServed) {
  for (const int64_t stride : {int64_t{0}, int64_t{-1}, INT64_MAX, INT64_MIN}) {
    const FullProblem good;
    for (const auto& [name, buffer] : good.buffers) {
      FullProblem p;
      p[name].reshape(buffer.shape, std::vector(buffer.shape.size(), stride));
      expect_refused(p, name);
    }
  }
  FullProblem p;
  p["y_scale"].reshape({3, 2}, {1, 2});  // the last token's first word is the first token's second
  expect_refused(p, "y_scale");
}

TEST(MhcCheck, DataThatIsNotAlignedToItsType) {
  const FullProblem good;
  for (const auto& [name, buffer] : good.buffers) {
    if (buffer.tensor.dtype.bits == 8) continue;
    FullProblem p;
    p[name].tensor.byte_offset = 1;
    expect_refused(p, name);
  }
}

TEST(MhcCheck, MissingAndUnwantedTensors) {
  for (const Op op : kOps) {
    for (const auto& [name, field] : tensor_fields()) {
      FullProblem p(op);
      if (p.args.*field == nullptr) {
        p.args.*field = p.output("unwanted", kFloat32, {1});
        expect_refused(p, name);
        continue;
      }
      p.args.*field = nullptr;
      if (name == "norm_weight" || name == "pre_mix" || name == "new_pre_mix" || name == "y") {
        EXPECT_EQ(p.call(), SENNIT_OK) << sennit_last_error();
      } else {
        expect_refused(p, name == "y_fp8" ? "y_scale" : name == "y_shared_scale" ? "shared_block_m" : name);
      }
    }
  }
  Problem p(Op::kPostPre, {});
  p.args.y = nullptr;
  expect_refused(p, "y");
}

TEST(MhcCheck, AnOutputOnTopOfAnyOtherTensor) {
  const FullProblem good;
  for (const auto& [name, buffer] : good.buffers) {
    for (const auto& [other, unused] : good.buffers) {
      if (!buffer.is_output || name == other || (name == "new_residual" && other == "residual")) continue;
      FullProblem p;
      std::vector<unsigned char> shared(p["fn"].bytes.size());  // room for either, away from the rest
      p[name].tensor.data = p[other].tensor.data = shared.data();
      expect_refused(p, name);
      expect_refused(p, other);
    }
  }
}

TEST(MhcCheck, TheNewResidualMayLieExactlyOnTheOld) {
  for (const Op op : {Op::kPostPre, Op::kPost}) {
    FullProblem apart(op);
    ASSERT_EQ(apart.call(), SENNIT_OK) << sennit_last_error();
    FullProblem p(op);
    p["new_residual"].tensor.data = p["residual"].tensor.data;
    p["new_residual"].tensor.byte_offset = 16;
    expect_refused(p, "new_residual");
    p["new_residual"].tensor.byte_offset = 0;
    ASSERT_EQ(p.call(), SENNIT_OK) << sennit_last_error();
    EXPECT_TRUE(p["residual"].bytes == apart["new_residual"].bytes);
    p["x"].tensor.data = p["residual"].tensor.data;
    expect_refused(p, "x");
  }
}

TEST(MhcCheck, OutputsMayTouchButNotOverlap) {
  Problem p(Op::kPostPre, {});
  std::vector<float> both(2 * 3 * 4);
  p["new_pre_mix"].tensor.data = both.data();
  p["new_post_mix"].tensor.data = &both[11];
  expect_refused(p, "new_post_mix");
  p["new_post_mix"].tensor.data = &both[12];
  EXPECT_EQ(p.call(), SENNIT_OK);
}

TEST(MhcCheck, WrongNumbers) {
  using A = sennit_mhc_args;
  const std::map<std::string, const float* A::*> fields{
      {"rms_eps", &A::rms_eps},   {"pre_eps", &A::pre_eps},       {"sinkhorn_eps", &A::sinkhorn_eps},
      {"norm_eps", &A::norm_eps}, {"post_scale", &A::post_scale}, {"norm_scale", &A::norm_scale}};
  for (const auto& [name, field] : fields) {
    for (const float value : {NAN, INFINITY, name.ends_with("eps") ? -1e-30F : -INFINITY}) {
      FullProblem p;
      p.args.*field = &value;
      expect_refused(p, name);
    }
  }
  for (const int32_t value : {0, -1, SENNIT_MHC_MAX_SINKHORN_ITERS + 1}) {
    FullProblem p;
    p.args.sinkhorn_iters = &value;
    expect_refused(p, "sinkhorn_iters");
  }
  for (const int32_t value : {-1, 2}) {
    FullProblem p;
    p.args.eps_outside_sqrt = &value;
    expect_refused(p, "eps_outside_sqrt");
  }
}

TEST(MhcCheck, SizesPastTheLimits) {
  for (const std::vector<int64_t>& shape : std::vector<std::vector<int64_t>>{
           {3, 0, 8}, {3, 9, 8}, {3, 4, 0}, {3, 4, SENNIT_MHC_MAX_HIDDEN + 1}, {1 << 20, 1 << 12, 4, 8}}) {
    FullProblem p;
    p["residual"].reshape(shape);
    expect_refused(p, "residual");
  }
}

TEST(MhcCheck, SharedScalesNeedEveryRowThatIsWritten) {
  FullProblem p;
  p["y_shared_scale"].shape[0] = 8;  // the third token goes to row 8
  expect_refused(p, "y_shared_scale");
  p["y_shared_scale"].shape[0] = 9;
  for (const int32_t block_m : {3, 32, INT32_MAX}) {
    p.block_m = block_m;
    EXPECT_EQ(p.call(), SENNIT_OK) << sennit_last_error();
  }
  p.block_m = 0;
  expect_refused(p, "shared_block_m");
  p.args.shared_block_m = nullptr;
  expect_refused(p, "shared_block_m");
}

TEST(MhcCheck, PackedScalesNeedWholeWords) {
  Problem p(Op::kPre, {.hidden = 160});
  p.quantize(kInt32);
  expect_refused(p, "y_scale");
  FullProblem unpacked;
  unpacked.quantize(kE8m0);
  expect_refused(unpacked, "y_shared_scale");
}

TEST(MhcCheck, TheScalesMustBeAbleToHoldTheirFormat) {
  for (const DLDataType scales : {kFloat32, kE8m0, kInt32}) {
    Problem p(Op::kPre, {.hidden = 256});
    p.args.scale_format = &kE8m0;
    expect_refused(p, "scale_format");  // with no y_fp8
    p.quantize(scales);
    EXPECT_EQ(p.call(), SENNIT_OK) << sennit_last_error();
    p.args.scale_format = &kBFloat16;
    expect_refused(p, "scale_format", SENNIT_INVALID_TYPE);
    p.args.scale_format = &kFloat32;
    if (scales.code == kDLFloat) {
      EXPECT_EQ(p.call(), SENNIT_OK) << sennit_last_error();
    } else {
      expect_refused(p, "scale_format", SENNIT_INVALID_TYPE);
    }
  }
}

TEST(MhcCheck, ScalesForOtherGroups) {
  for (const auto& [scales, columns] : {std::pair{kE8m0, 64}, {kFloat32, 32}}) {
    Problem p(Op::kPre, {.hidden = 256});
    p.quantize(scales, columns);
    p.args.scale_format = &kE8m0;
    expect_refused(p, "y_scale");
  }
}

TEST(MhcCheck, AnOlderCallersStructHasNoScaleFormat) {
  Problem p(Op::kPre, {});
  p.args.scale_format = &kBFloat16;
  p.args.struct_size = offsetof(sennit_mhc_args, scale_format);
  EXPECT_EQ(p.call(), SENNIT_OK) << sennit_last_error();
}

TEST(MhcCheck, WrongStructs) {
  EXPECT_EQ(sennit_mhc_post_pre(nullptr), SENNIT_INVALID_VALUE);
  FullProblem p;
  sennit_cpu_stream stream{sizeof stream, 0, nullptr, nullptr};
  p.args.stream = &stream;
  expect_refused(p, "stream.threads");
  stream = {0, 1, nullptr, nullptr};
  expect_refused(p, "stream.struct_size");
  p.args.struct_size = offsetof(sennit_mhc_args, norm_scale);
  expect_refused(p, "args.struct_size");
}

TEST(MhcCheck, ANewerCallersStruct) {
  const FullProblem p;
  struct {
    sennit_mhc_args known;
    const void* unknown;
  } newer{p.args, nullptr};
  newer.known.struct_size = sizeof newer;
  EXPECT_EQ(sennit_mhc_post_pre(&newer.known), SENNIT_OK);
  newer.unknown = &p;
  EXPECT_EQ(sennit_mhc_post_pre(&newer.known), SENNIT_UNSUPPORTED);
}

void move_to(Problem& p, DLDevice device) {
  for (auto& [name, buffer] : p.buffers) buffer.tensor.device = device;
}

TEST(MhcCheck, AnEmptyBatchReadsNoPointerAndNeedsNoDevice) {
  for (const Op op : kOps) {
    for (const DLDevice device : {kCpu, DLDevice{kDLCUDA, 99}}) {
      FullProblem p(op, {.tokens = 0, .hidden = 1024});
      move_to(p, device);
      for (auto& [name, buffer] : p.buffers) buffer.tensor.data = nullptr;
      EXPECT_EQ(p.call(), SENNIT_OK) << sennit_last_error();
    }
  }
}

// These are refused before any GPU is opened, so host memory can stand in for the device's.
TEST(MhcCheck, AGpuCallsWorkspaceAndAlignment) {
  constexpr DLDevice kGpu{kDLCUDA, 0};
  Problem p(Op::kPostPre, {.hidden = 1024});
  move_to(p, kGpu);
  const size_t needed = workspace_size(kGpu, kBFloat16, 3, 4, 1024);
  p.output("workspace", kE4m3, {static_cast<int64_t>(needed) + 16});
  p.args.workspace = p["workspace"].bytes.data();
  p.args.workspace_bytes = needed - 1;
  expect_refused(p, "workspace_bytes");
  p.args.workspace_bytes = needed;
  for (unsigned char* start :
       {static_cast<unsigned char*>(nullptr), &p["workspace"].bytes[8], p["fn"].bytes.data()}) {
    p.args.workspace = start;
    expect_refused(p, "workspace");
  }
  p["x"].tensor.byte_offset = 8;
  expect_refused(p, "x");
}

TEST(MhcCheck, AGpuCallNeverFallsToTheCpu) {
  FullProblem p;
  move_to(p, {kDLVulkan, 0});
  expect_refused(p, "device", SENNIT_UNSUPPORTED);
  move_to(p, {kDLCUDA, 99});
  alignas(16) std::array<std::byte, 4096> workspace{};
  p.args.workspace = workspace.data();
  p.args.workspace_bytes = workspace.size();
  expect_refused(p, "device");
}

}  // namespace
}  // namespace sennit::mhc

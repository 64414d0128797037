// The C entry points: check, choose, launch.
#include <sennit/mhc.h>

#include "core/status.h"
#include "ops/mhc/catalog.h"
#include "ops/mhc/check.h"
#include "ops/mhc/cpu/run.h"
#include "ops/mhc/launch.h"

namespace sennit::mhc {
namespace {

void run(Op op, const sennit_mhc_args* given) {
  const sennit_mhc_args args = read_args(given);
  CheckedCall call(op, args);
  const Params& p = call.params();
  const DLDevice where = call.footprint().device();
  if (p.tokens == 0) return;
  if (where.device_type == kDLCPU) return run_on_cpu(p, device::CpuStream(args.stream), device::cpu_isa());

  const size_t needed = op == Op::kPost ? 0 : workspace_needed(where, p.type, p.tokens, p.streams, p.hidden);
  call.footprint().workspace(args.workspace, args.workspace_bytes, needed);
  device::Device& gpu = device::gpu(where);
  gpu.check();
  const int sm_count = gpu.sm_count(args.stream);
  const pack::Shape shape = shape_of(p.type, p.streams, p.hidden, p.tokens);
  catalog_op(op)
      .choose(shape, gpu, sm_count)
      .launch({gpu, p, {.stream = args.stream, .sm_count = sm_count, .workspace = args.workspace}});
}

sennit_status call(Op op, const sennit_mhc_args* args) {
  return guarded([=] { run(op, args); });
}

}  // namespace
}  // namespace sennit::mhc

using sennit::mhc::Op;

sennit_status sennit_mhc_post_pre(const sennit_mhc_args* args) {
  return sennit::mhc::call(Op::kPostPre, args);
}

sennit_status sennit_mhc_pre(const sennit_mhc_args* args) { return sennit::mhc::call(Op::kPre, args); }

sennit_status sennit_mhc_expand_pre(const sennit_mhc_args* args) {
  return sennit::mhc::call(Op::kExpandPre, args);
}

sennit_status sennit_mhc_post(const sennit_mhc_args* args) { return sennit::mhc::call(Op::kPost, args); }

sennit_status sennit_mhc_head(const sennit_mhc_args* args) { return sennit::mhc::call(Op::kHead, args); }

sennit_status sennit_mhc_workspace_size(DLDevice device, DLDataType type, int64_t tokens, int64_t streams,
                                        int64_t hidden, size_t* bytes) {
  using namespace sennit;
  return guarded([=] {
    const Type checked = expect_type("type", type, kWideTypes);
    mhc::check_limits("shape", tokens, streams, hidden);
    required(bytes, "bytes") = mhc::workspace_needed(device, checked, tokens, streams, hidden);
  });
}

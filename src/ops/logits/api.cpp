// The C entry point: check, choose, launch.
#include <sennit/moe.h>

#include "core/status.h"
#include "ops/logits/catalog.h"
#include "ops/logits/check.h"
#include "ops/logits/cpu/run.h"

namespace sennit::logits {
namespace {

void run(const sennit_moe_logits_args& args) {
  const auto [where, p] = check_logits(args);
  if (p.tokens == 0) return;
  if (where.device_type == kDLCPU) return run_on_cpu(p, device::CpuStream(args.stream));
  kOp.run({p.experts, p.hidden, p.tokens}, device::gpu(where), args.stream, p);
}

}  // namespace
}  // namespace sennit::logits

sennit_status sennit_moe_logits(const sennit_moe_logits_args* args) {
  using namespace sennit;
  constexpr size_t kFirstSize = offsetof(sennit_moe_logits_args, out) + sizeof(void*);
  return guarded([=] { logits::run(read_struct(args, "args", kFirstSize)); });
}

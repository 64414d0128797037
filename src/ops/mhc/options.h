// The mHC ops' options, in the order in which Python passes them. A new one goes last.
#pragma once

#include <sennit/mhc.h>

#include "core/option.h"
#include "ops/mhc/params.h"

namespace sennit::mhc {

// `head` computes the pre mix alone, so its torch op leaves out the options of the others.
enum class Scope : uint8_t { kEveryMix, kPostAndComb };

// Calls visit(option, its field in `args`, its member of Params, scope) for each.
template <class Args, class Visit>
void each_option(Args& args, const Visit& visit) {
#define SENNIT_OPTION(field, scope, ...) \
  visit(Option{.name = #field, __VA_ARGS__}, args.field, &Params::field, Scope::scope)
  SENNIT_OPTION(rms_eps, kEveryMix, .fallback = 1e-6, .least = 0);
  SENNIT_OPTION(pre_eps, kEveryMix, .fallback = 1e-6, .least = 0);
  SENNIT_OPTION(post_scale, kPostAndComb, .fallback = 2);
  SENNIT_OPTION(sinkhorn_eps, kPostAndComb, .fallback = 1e-6, .least = 0);
  SENNIT_OPTION(sinkhorn_iters, kPostAndComb, .fallback = 20, .least = 1,
                .most = SENNIT_MHC_MAX_SINKHORN_ITERS);
  SENNIT_OPTION(norm_eps, kEveryMix, .fallback = 1e-6, .least = 0);
  SENNIT_OPTION(norm_scale, kEveryMix, .fallback = 1);
  SENNIT_OPTION(eps_outside_sqrt, kEveryMix, .fallback = 0, .least = 0, .most = 1, .revision = 1);
#undef SENNIT_OPTION
}

}  // namespace sennit::mhc

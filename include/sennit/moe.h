/* A mixture of experts: routing, and the experts' layers.
 *
 * In every call all tensors lie on one device, and no output overlaps another tensor or the workspace.
 * A tensor is contiguous unless its field says otherwise. One with no elements may have NULL data.
 * T stands for any number of leading dimensions. Zero a struct, set struct_size, then set the rest.
 *
 * The host never reads a GPU's ids, so a graph that holds these calls serves any routing.
 */
#ifndef SENNIT_MOE_H_
#define SENNIT_MOE_H_

#include <sennit/base.h>

#define SENNIT_MOE_MAX_EXPERTS 1024
#define SENNIT_MOE_MAX_TOP_K 32
#define SENNIT_MOE_MAX_TOKENS 8388608

#define SENNIT_MOE_SQRT_SOFTPLUS 0
#define SENNIT_MOE_SIGMOID 1
#define SENNIT_MOE_SOFTMAX 2

#ifdef __cplusplus
extern "C" {
#endif

/* A router's product, for decoding: out = x . transpose(weight), summed in fp32 in an order that depends on
 * the sizes. On a GPU x and weight are aligned to 16 bytes. */
typedef struct sennit_moe_logits_args {
  size_t struct_size;
  void* stream; /* see sennit_cpu_stream */

  const DLTensor* x;      /* [T, H] bf16, with H a multiple of 8 */
  const DLTensor* weight; /* [E, H] bf16, with E at most 2048 */
  const DLTensor* out;    /* [T, E] fp32 */
} sennit_moe_logits_args;

SENNIT_API sennit_status sennit_moe_logits(const sennit_moe_logits_args* args);

/* For each token, in fp32:
 *
 *   ids    = the top_k experts by score + bias: the best first, and the lower id on a tie
 *   shares = score[ids] / (sum score[ids] + 1e-20) scaling
 *
 * A NaN counts as the best, so that it shows in the shares. */
typedef struct sennit_moe_route_args {
  size_t struct_size;
  void* stream; /* see sennit_cpu_stream */

  const DLTensor* logits; /* [T, E] bf16, fp16 or fp32 */
  const DLTensor* bias;   /* optional: [E] bf16, fp16 or fp32 */
  /* Optional: [T, top_k] int32 or int64. These become ids, and one that names no expert gets no share. */
  const DLTensor* given_ids;
  int64_t top_k;            /* from 1, and unless ids are given at most E */
  const int32_t* scoring;   /* default SENNIT_MOE_SQRT_SOFTPLUS */
  const int32_t* normalize; /* default 1. If 0, shares are not divided by their sum. */
  const float* scaling;     /* default 1 */

  const DLTensor* ids;    /* [T, top_k] int32 or int64, as given_ids is */
  const DLTensor* shares; /* [T, top_k] fp32 */

  /* Optional: [T] bool. Where it is set, a token's ids are -1 and its shares 0, whatever its logits hold. */
  const DLTensor* padding;
} sennit_moe_route_args;

SENNIT_API sennit_status sennit_moe_route(const sennit_moe_route_args* args);

/* For each token, over those of its ids that lie from first_expert to first_expert + E - 1, in their order:
 *
 *   gate, up = x . transpose(gate_up[id - first_expert])
 *   h        = silu(min(gate, swiglu_limit)) clamp(up, -swiglu_limit, swiglu_limit)
 *   out      = sum share bf16(h . transpose(down[id - first_expert]))
 *
 * A shared expert is added last, with a share of 1. A token that has no expert here gets zeros.
 *
 * h, and an x that is not FP8, are cast to the device's e4m3 as sennit_fp8_quantize would cast them. The
 * groups are of 32 where the routed weight that follows is e4m3 with a scale for each 32 of K, and else of
 * 128. By default the scales are powers of two if that weight's are e8m0.
 *
 * A weight [E, N, K] has strides [any, at least a row, 1], and its scales any that are not negative. It is:
 *
 *   e4m3    with K a multiple of 16, and scales as for sennit_fp8_linear. The blocks of gate_up are those of
 *           one matrix of 2 W rows, so one may span the gate's last rows and the first of up.
 *   MXFP4   [E, N, K / 2] in uint8, with two e2m1 values a byte and the first in the low half. Its scales are
 *           [E, N, K / 32] in e8m0. Hopper reads them fastest with strides [any, 1, N].
 *
 * On a GPU x, out, term_values, the weights and their strides are aligned to 16 bytes. */
typedef struct sennit_moe_experts_args {
  size_t struct_size;
  void* stream;    /* see sennit_cpu_stream */
  void* workspace; /* on the tensors' device, in any state, and this call's alone until it has run */
  size_t workspace_bytes;

  const DLTensor* x;       /* [T, H] bf16, fp16, fp32 or e4m3 */
  const DLTensor* x_scale; /* given exactly when x is e4m3, as for sennit_fp8_linear */
  const DLTensor* ids;     /* [T, k] int32 or int64 */
  const DLTensor* shares;  /* [T, k] fp32 */

  const DLTensor* gate_up; /* [E, 2 W, H], with the gate's rows first */
  const DLTensor* gate_up_scale;
  const DLTensor* down; /* [E, H, W] */
  const DLTensor* down_scale;

  /* Optional, all or none: the same of one expert, which has a width and formats of its own. */
  const DLTensor* shared_gate_up;
  const DLTensor* shared_gate_up_scale;
  const DLTensor* shared_down;
  const DLTensor* shared_down_scale;

  const int32_t* first_expert; /* default 0 */
  const float* swiglu_limit;   /* optional: above 0 */
  /* Default 0. If 1, a token's bits depend on no other token, nor on their number. */
  const int32_t* batch_invariant;

  const DLTensor* out; /* [T, H] bf16, fp16 or fp32 */

  /* Instead of out, both: the sum's terms, as mhc.h's x and x_shares. A token has a slot for each id and then
   * one for a shared expert. A slot whose id is not held has a share of 0, and its values are not written. */
  const DLTensor* term_values; /* [T, slots, H] bf16 */
  const DLTensor* term_shares; /* [T, slots] fp32 */

  /* Optional, for both casts: fp32, or e8m0 for scales that are powers of two. */
  const DLDataType* scale_format;
} sennit_moe_experts_args;

SENNIT_API sennit_status sennit_moe_experts(const sennit_moe_experts_args* args);

/* The workspace that the call needs, which grows with T k and not with E. It checks x, ids and the weights,
 * and looks at no other field but whether there are term_values, with which it is smaller. */
SENNIT_API sennit_status sennit_moe_experts_workspace_size(const sennit_moe_experts_args* args,
                                                           size_t* bytes);

#ifdef __cplusplus
}
#endif

#endif /* SENNIT_MOE_H_ */

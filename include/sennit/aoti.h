/* The C shims through which AOTInductor's generated code calls Sennit's torch ops. They are in
 * libsennit_torch.so, which needs libtorch and no part of Python.
 *
 * Each op has aoti_torch_cpu_OP and aoti_torch_cuda_OP, with the schema's arguments in order:
 *  - An optional value is a pointer, and NULL means absent, inside lists too.
 *  - A list is a pointer to its first element and a count. An optional list points to that pointer.
 *  - A type is the value of an aoti_torch_dtype_*() function, and a flag is 0 or 1.
 *  - Then comes one place for each tensor returned. The caller owns the handle written there, which is
 *    NULL for an absent tensor. A NULL place discards the tensor.
 *  - An op that returns nothing has one unused last argument.
 *
 * Arguments are borrowed. The tensors' device picks the back end, and a GPU op runs on PyTorch's
 * current stream. A shim returns 0 on success. On failure it writes no result, prints the reason to
 * stderr and returns 1. No exception leaves it.
 */
#ifndef SENNIT_AOTI_H_
#define SENNIT_AOTI_H_

#include <sennit/base.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As in PyTorch's own header, which C cannot include. */
typedef struct AtenTensorOpaque* AtenTensorHandle;

/* Why this thread's last failed shim failed, or "" if none has. Valid until its next failure. */
SENNIT_API const char* sennit_aoti_last_error(void);

#define SENNIT_AOTI_SHIM(op, ...)                      \
  SENNIT_API int32_t aoti_torch_cpu_##op(__VA_ARGS__); \
  SENNIT_API int32_t aoti_torch_cuda_##op(__VA_ARGS__)

/* Written by tools/write-shims from the ops' schemas. */

SENNIT_AOTI_SHIM(sennit_fp8_quantize, AtenTensorHandle x, const int64_t* const* block, int64_t block_count,
                 const int32_t* dtype, int64_t flags, AtenTensorHandle* result0, AtenTensorHandle* result1);

SENNIT_AOTI_SHIM(sennit_fp8_scaled_mm, AtenTensorHandle a, AtenTensorHandle b,
                 const AtenTensorHandle* scale_a, const AtenTensorHandle* scale_b,
                 const AtenTensorHandle* bias, const AtenTensorHandle* scale_result, const int32_t* out_dtype,
                 int64_t flags, AtenTensorHandle* result);

SENNIT_AOTI_SHIM(sennit_fp8_scaled_mm_list_out, AtenTensorHandle a, const AtenTensorHandle* b,
                 int64_t b_count, const AtenTensorHandle* scale_a, const AtenTensorHandle* const* scale_b,
                 int64_t scale_b_count, const AtenTensorHandle* const* bias, int64_t bias_count,
                 const AtenTensorHandle* const* scale_result, int64_t scale_result_count, int64_t flags,
                 const AtenTensorHandle* out, int64_t out_count, void* unused);

SENNIT_AOTI_SHIM(sennit_fp8_scaled_mm_out, AtenTensorHandle a, AtenTensorHandle b,
                 const AtenTensorHandle* scale_a, const AtenTensorHandle* scale_b,
                 const AtenTensorHandle* bias, const AtenTensorHandle* scale_result, int64_t flags,
                 AtenTensorHandle out, const AtenTensorHandle* amax_out, void* unused);

SENNIT_AOTI_SHIM(sennit_mhc_expand_pre, AtenTensorHandle x, AtenTensorHandle fn, AtenTensorHandle scale,
                 AtenTensorHandle base, const AtenTensorHandle* norm_weight, const AtenTensorHandle* pre_mix,
                 double rms_eps, double pre_eps, double post_scale, double sinkhorn_eps,
                 int64_t sinkhorn_iters, double norm_eps, double norm_scale, int64_t quant, int32_t return_y,
                 AtenTensorHandle* result0, AtenTensorHandle* result1, AtenTensorHandle* result2,
                 AtenTensorHandle* result3, AtenTensorHandle* result4, AtenTensorHandle* result5,
                 AtenTensorHandle* result6);

SENNIT_AOTI_SHIM(sennit_mhc_expand_pre_out, AtenTensorHandle x, AtenTensorHandle fn, AtenTensorHandle scale,
                 AtenTensorHandle base, const AtenTensorHandle* norm_weight, const AtenTensorHandle* pre_mix,
                 double rms_eps, double pre_eps, double post_scale, double sinkhorn_eps,
                 int64_t sinkhorn_iters, double norm_eps, double norm_scale, AtenTensorHandle new_residual,
                 const AtenTensorHandle* new_pre_mix, AtenTensorHandle new_post_mix,
                 AtenTensorHandle new_comb_mix, const AtenTensorHandle* y, const AtenTensorHandle* y_fp8,
                 const AtenTensorHandle* y_scale, void* unused);

SENNIT_AOTI_SHIM(sennit_mhc_head, AtenTensorHandle residual, AtenTensorHandle fn, AtenTensorHandle scale,
                 AtenTensorHandle base, const AtenTensorHandle* norm_weight, const AtenTensorHandle* pre_mix,
                 double rms_eps, double pre_eps, double norm_eps, double norm_scale,
                 AtenTensorHandle* result);

SENNIT_AOTI_SHIM(sennit_mhc_head_out, AtenTensorHandle residual, AtenTensorHandle fn, AtenTensorHandle scale,
                 AtenTensorHandle base, const AtenTensorHandle* norm_weight, const AtenTensorHandle* pre_mix,
                 double rms_eps, double pre_eps, double norm_eps, double norm_scale, AtenTensorHandle y,
                 void* unused);

SENNIT_AOTI_SHIM(sennit_mhc_post, AtenTensorHandle x, AtenTensorHandle residual, AtenTensorHandle post_mix,
                 AtenTensorHandle comb_mix, AtenTensorHandle* result);

SENNIT_AOTI_SHIM(sennit_mhc_post_out, AtenTensorHandle x, AtenTensorHandle residual,
                 AtenTensorHandle post_mix, AtenTensorHandle comb_mix, AtenTensorHandle new_residual,
                 void* unused);

SENNIT_AOTI_SHIM(sennit_mhc_post_pre, AtenTensorHandle x, AtenTensorHandle residual,
                 AtenTensorHandle post_mix, AtenTensorHandle comb_mix, AtenTensorHandle fn,
                 AtenTensorHandle scale, AtenTensorHandle base, const AtenTensorHandle* norm_weight,
                 const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps, double post_scale,
                 double sinkhorn_eps, int64_t sinkhorn_iters, double norm_eps, double norm_scale,
                 int64_t quant, int32_t return_y, AtenTensorHandle* result0, AtenTensorHandle* result1,
                 AtenTensorHandle* result2, AtenTensorHandle* result3, AtenTensorHandle* result4,
                 AtenTensorHandle* result5, AtenTensorHandle* result6);

SENNIT_AOTI_SHIM(sennit_mhc_post_pre_out, AtenTensorHandle x, AtenTensorHandle residual,
                 AtenTensorHandle post_mix, AtenTensorHandle comb_mix, AtenTensorHandle fn,
                 AtenTensorHandle scale, AtenTensorHandle base, const AtenTensorHandle* norm_weight,
                 const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps, double post_scale,
                 double sinkhorn_eps, int64_t sinkhorn_iters, double norm_eps, double norm_scale,
                 AtenTensorHandle new_residual, const AtenTensorHandle* new_pre_mix,
                 AtenTensorHandle new_post_mix, AtenTensorHandle new_comb_mix, const AtenTensorHandle* y,
                 const AtenTensorHandle* y_fp8, const AtenTensorHandle* y_scale,
                 const AtenTensorHandle* y_shared_scale, const int64_t* shared_block_m, void* unused);

SENNIT_AOTI_SHIM(sennit_mhc_pre, AtenTensorHandle residual, AtenTensorHandle fn, AtenTensorHandle scale,
                 AtenTensorHandle base, const AtenTensorHandle* norm_weight, const AtenTensorHandle* pre_mix,
                 double rms_eps, double pre_eps, double post_scale, double sinkhorn_eps,
                 int64_t sinkhorn_iters, double norm_eps, double norm_scale, int64_t quant, int32_t return_y,
                 AtenTensorHandle* result0, AtenTensorHandle* result1, AtenTensorHandle* result2,
                 AtenTensorHandle* result3, AtenTensorHandle* result4, AtenTensorHandle* result5);

SENNIT_AOTI_SHIM(sennit_mhc_pre_out, AtenTensorHandle residual, AtenTensorHandle fn, AtenTensorHandle scale,
                 AtenTensorHandle base, const AtenTensorHandle* norm_weight, const AtenTensorHandle* pre_mix,
                 double rms_eps, double pre_eps, double post_scale, double sinkhorn_eps,
                 int64_t sinkhorn_iters, double norm_eps, double norm_scale,
                 const AtenTensorHandle* new_pre_mix, AtenTensorHandle new_post_mix,
                 AtenTensorHandle new_comb_mix, const AtenTensorHandle* y, const AtenTensorHandle* y_fp8,
                 const AtenTensorHandle* y_scale, void* unused);

#undef SENNIT_AOTI_SHIM

#ifdef __cplusplus
}
#endif

#endif /* SENNIT_AOTI_H_ */

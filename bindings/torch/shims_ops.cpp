// Written by tools/write-shims from the ops' schemas.
#include "shims.h"

using namespace sennit::binding::shims;

int32_t aoti_torch_cpu_sennit_fp8_quantize(AtenTensorHandle x, const int64_t* const* block,
                                           int64_t block_count, const int32_t* dtype, int64_t flags,
                                           AtenTensorHandle* result0, AtenTensorHandle* result1) {
  static const Shim op("sennit_fp8_quantize");
  return op.call(std::tuple{Result{result0}, Result{result1}}, x, OptionalList{block, block_count}, dtype,
                 flags);
}
SENNIT_SHARE_WITH_CUDA(sennit_fp8_quantize);

int32_t aoti_torch_cpu_sennit_fp8_scaled_mm(AtenTensorHandle a, AtenTensorHandle b,
                                            const AtenTensorHandle* scale_a, const AtenTensorHandle* scale_b,
                                            const AtenTensorHandle* bias,
                                            const AtenTensorHandle* scale_result, const int32_t* out_dtype,
                                            int64_t flags, AtenTensorHandle* result) {
  static const Shim op("sennit_fp8_scaled_mm");
  return op.call(std::tuple{Result{result}}, a, b, scale_a, scale_b, bias, scale_result, out_dtype, flags);
}
SENNIT_SHARE_WITH_CUDA(sennit_fp8_scaled_mm);

int32_t aoti_torch_cpu_sennit_fp8_scaled_mm_list_out(
    AtenTensorHandle a, const AtenTensorHandle* b, int64_t b_count, const AtenTensorHandle* scale_a,
    const AtenTensorHandle* const* scale_b, int64_t scale_b_count, const AtenTensorHandle* const* bias,
    int64_t bias_count, const AtenTensorHandle* const* scale_result, int64_t scale_result_count,
    int64_t flags, const AtenTensorHandle* out, int64_t out_count, void* /*unused*/) {
  static const Shim op("sennit_fp8_scaled_mm_list_out");
  return op.call(std::tuple{}, a, List{b, b_count}, scale_a, List{scale_b, scale_b_count},
                 List{bias, bias_count}, List{scale_result, scale_result_count}, flags, List{out, out_count});
}
SENNIT_SHARE_WITH_CUDA(sennit_fp8_scaled_mm_list_out);

int32_t aoti_torch_cpu_sennit_fp8_scaled_mm_out(AtenTensorHandle a, AtenTensorHandle b,
                                                const AtenTensorHandle* scale_a,
                                                const AtenTensorHandle* scale_b, const AtenTensorHandle* bias,
                                                const AtenTensorHandle* scale_result, int64_t flags,
                                                AtenTensorHandle out, const AtenTensorHandle* amax_out,
                                                void* /*unused*/) {
  static const Shim op("sennit_fp8_scaled_mm_out");
  return op.call(std::tuple{}, a, b, scale_a, scale_b, bias, scale_result, flags, out, amax_out);
}
SENNIT_SHARE_WITH_CUDA(sennit_fp8_scaled_mm_out);

int32_t aoti_torch_cpu_sennit_mhc_expand_pre(AtenTensorHandle x, AtenTensorHandle fn, AtenTensorHandle scale,
                                             AtenTensorHandle base, const AtenTensorHandle* norm_weight,
                                             const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps,
                                             double post_scale, double sinkhorn_eps, int64_t sinkhorn_iters,
                                             double norm_eps, double norm_scale, int64_t quant,
                                             int32_t return_y, AtenTensorHandle* result0,
                                             AtenTensorHandle* result1, AtenTensorHandle* result2,
                                             AtenTensorHandle* result3, AtenTensorHandle* result4,
                                             AtenTensorHandle* result5, AtenTensorHandle* result6) {
  static const Shim op("sennit_mhc_expand_pre");
  return op.call(std::tuple{Result{result0}, Result{result1}, Result{result2}, Result{result3},
                            OptionalResult{result4}, OptionalResult{result5}, OptionalResult{result6}},
                 x, fn, scale, base, norm_weight, pre_mix, rms_eps, pre_eps, post_scale, sinkhorn_eps,
                 sinkhorn_iters, norm_eps, norm_scale, quant, return_y != 0);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_expand_pre);

int32_t aoti_torch_cpu_sennit_mhc_expand_pre_out(
    AtenTensorHandle x, AtenTensorHandle fn, AtenTensorHandle scale, AtenTensorHandle base,
    const AtenTensorHandle* norm_weight, const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps,
    double post_scale, double sinkhorn_eps, int64_t sinkhorn_iters, double norm_eps, double norm_scale,
    AtenTensorHandle new_residual, const AtenTensorHandle* new_pre_mix, AtenTensorHandle new_post_mix,
    AtenTensorHandle new_comb_mix, const AtenTensorHandle* y, const AtenTensorHandle* y_fp8,
    const AtenTensorHandle* y_scale, void* /*unused*/) {
  static const Shim op("sennit_mhc_expand_pre_out");
  return op.call(std::tuple{}, x, fn, scale, base, norm_weight, pre_mix, rms_eps, pre_eps, post_scale,
                 sinkhorn_eps, sinkhorn_iters, norm_eps, norm_scale, new_residual, new_pre_mix, new_post_mix,
                 new_comb_mix, y, y_fp8, y_scale);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_expand_pre_out);

int32_t aoti_torch_cpu_sennit_mhc_head(AtenTensorHandle residual, AtenTensorHandle fn, AtenTensorHandle scale,
                                       AtenTensorHandle base, const AtenTensorHandle* norm_weight,
                                       const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps,
                                       double norm_eps, double norm_scale, AtenTensorHandle* result) {
  static const Shim op("sennit_mhc_head");
  return op.call(std::tuple{Result{result}}, residual, fn, scale, base, norm_weight, pre_mix, rms_eps,
                 pre_eps, norm_eps, norm_scale);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_head);

int32_t aoti_torch_cpu_sennit_mhc_head_out(AtenTensorHandle residual, AtenTensorHandle fn,
                                           AtenTensorHandle scale, AtenTensorHandle base,
                                           const AtenTensorHandle* norm_weight,
                                           const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps,
                                           double norm_eps, double norm_scale, AtenTensorHandle y,
                                           void* /*unused*/) {
  static const Shim op("sennit_mhc_head_out");
  return op.call(std::tuple{}, residual, fn, scale, base, norm_weight, pre_mix, rms_eps, pre_eps, norm_eps,
                 norm_scale, y);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_head_out);

int32_t aoti_torch_cpu_sennit_mhc_post(AtenTensorHandle x, AtenTensorHandle residual,
                                       AtenTensorHandle post_mix, AtenTensorHandle comb_mix,
                                       AtenTensorHandle* result) {
  static const Shim op("sennit_mhc_post");
  return op.call(std::tuple{Result{result}}, x, residual, post_mix, comb_mix);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_post);

int32_t aoti_torch_cpu_sennit_mhc_post_out(AtenTensorHandle x, AtenTensorHandle residual,
                                           AtenTensorHandle post_mix, AtenTensorHandle comb_mix,
                                           AtenTensorHandle new_residual, void* /*unused*/) {
  static const Shim op("sennit_mhc_post_out");
  return op.call(std::tuple{}, x, residual, post_mix, comb_mix, new_residual);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_post_out);

int32_t aoti_torch_cpu_sennit_mhc_post_pre(
    AtenTensorHandle x, AtenTensorHandle residual, AtenTensorHandle post_mix, AtenTensorHandle comb_mix,
    AtenTensorHandle fn, AtenTensorHandle scale, AtenTensorHandle base, const AtenTensorHandle* norm_weight,
    const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps, double post_scale, double sinkhorn_eps,
    int64_t sinkhorn_iters, double norm_eps, double norm_scale, int64_t quant, int32_t return_y,
    AtenTensorHandle* result0, AtenTensorHandle* result1, AtenTensorHandle* result2,
    AtenTensorHandle* result3, AtenTensorHandle* result4, AtenTensorHandle* result5,
    AtenTensorHandle* result6) {
  static const Shim op("sennit_mhc_post_pre");
  return op.call(std::tuple{Result{result0}, Result{result1}, Result{result2}, Result{result3},
                            OptionalResult{result4}, OptionalResult{result5}, OptionalResult{result6}},
                 x, residual, post_mix, comb_mix, fn, scale, base, norm_weight, pre_mix, rms_eps, pre_eps,
                 post_scale, sinkhorn_eps, sinkhorn_iters, norm_eps, norm_scale, quant, return_y != 0);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_post_pre);

int32_t aoti_torch_cpu_sennit_mhc_post_pre_out(
    AtenTensorHandle x, AtenTensorHandle residual, AtenTensorHandle post_mix, AtenTensorHandle comb_mix,
    AtenTensorHandle fn, AtenTensorHandle scale, AtenTensorHandle base, const AtenTensorHandle* norm_weight,
    const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps, double post_scale, double sinkhorn_eps,
    int64_t sinkhorn_iters, double norm_eps, double norm_scale, AtenTensorHandle new_residual,
    const AtenTensorHandle* new_pre_mix, AtenTensorHandle new_post_mix, AtenTensorHandle new_comb_mix,
    const AtenTensorHandle* y, const AtenTensorHandle* y_fp8, const AtenTensorHandle* y_scale,
    const AtenTensorHandle* y_shared_scale, const int64_t* shared_block_m, void* /*unused*/) {
  static const Shim op("sennit_mhc_post_pre_out");
  return op.call(std::tuple{}, x, residual, post_mix, comb_mix, fn, scale, base, norm_weight, pre_mix,
                 rms_eps, pre_eps, post_scale, sinkhorn_eps, sinkhorn_iters, norm_eps, norm_scale,
                 new_residual, new_pre_mix, new_post_mix, new_comb_mix, y, y_fp8, y_scale, y_shared_scale,
                 shared_block_m);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_post_pre_out);

int32_t aoti_torch_cpu_sennit_mhc_pre(AtenTensorHandle residual, AtenTensorHandle fn, AtenTensorHandle scale,
                                      AtenTensorHandle base, const AtenTensorHandle* norm_weight,
                                      const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps,
                                      double post_scale, double sinkhorn_eps, int64_t sinkhorn_iters,
                                      double norm_eps, double norm_scale, int64_t quant, int32_t return_y,
                                      AtenTensorHandle* result0, AtenTensorHandle* result1,
                                      AtenTensorHandle* result2, AtenTensorHandle* result3,
                                      AtenTensorHandle* result4, AtenTensorHandle* result5) {
  static const Shim op("sennit_mhc_pre");
  return op.call(std::tuple{Result{result0}, Result{result1}, Result{result2}, OptionalResult{result3},
                            OptionalResult{result4}, OptionalResult{result5}},
                 residual, fn, scale, base, norm_weight, pre_mix, rms_eps, pre_eps, post_scale, sinkhorn_eps,
                 sinkhorn_iters, norm_eps, norm_scale, quant, return_y != 0);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_pre);

int32_t aoti_torch_cpu_sennit_mhc_pre_out(
    AtenTensorHandle residual, AtenTensorHandle fn, AtenTensorHandle scale, AtenTensorHandle base,
    const AtenTensorHandle* norm_weight, const AtenTensorHandle* pre_mix, double rms_eps, double pre_eps,
    double post_scale, double sinkhorn_eps, int64_t sinkhorn_iters, double norm_eps, double norm_scale,
    const AtenTensorHandle* new_pre_mix, AtenTensorHandle new_post_mix, AtenTensorHandle new_comb_mix,
    const AtenTensorHandle* y, const AtenTensorHandle* y_fp8, const AtenTensorHandle* y_scale,
    void* /*unused*/) {
  static const Shim op("sennit_mhc_pre_out");
  return op.call(std::tuple{}, residual, fn, scale, base, norm_weight, pre_mix, rms_eps, pre_eps, post_scale,
                 sinkhorn_eps, sinkhorn_iters, norm_eps, norm_scale, new_pre_mix, new_post_mix, new_comb_mix,
                 y, y_fp8, y_scale);
}
SENNIT_SHARE_WITH_CUDA(sennit_mhc_pre_out);

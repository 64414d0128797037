/* Gradients of the mHC ops, which mhc.h defines. Each `round` passes its gradient on unchanged, the
 * Sinkhorn iterations are differentiated as they were computed, and FP8 outputs carry no gradient.
 * The same arguments give the same bits. */
#ifndef SENNIT_MHC_BACKWARD_H_
#define SENNIT_MHC_BACKWARD_H_

#include <sennit/mhc.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The arguments of all five. Zero the struct, set struct_size and `forward`, then set the gradients
 * that you have and those that you want.
 *
 * A gradient has the shape and type of its tensor, and keeps mhc.h's rules for that tensor's layout.
 * It must be NULL if the op has no such tensor. With T = 0 a call succeeds and touches no data, so it
 * does not zero the weights' gradients. */
typedef struct sennit_mhc_backward_args {
  size_t struct_size;
  void* stream;    /* see sennit_cpu_stream */
  void* workspace; /* on the tensors' device, in any state, and this call's alone until it has run */
  size_t workspace_bytes;

  /* The forward call. Its inputs and numbers are read, and for post_pre and expand_pre the
   * new_residual that it wrote, which was not in place. Its stream, workspace and other outputs are not
   * used. */
  const sennit_mhc_args* forward;

  /* Read. NULL stands for zeros. */
  const DLTensor* grad_new_residual;
  const DLTensor* grad_new_pre_mix;
  const DLTensor* grad_new_post_mix;
  const DLTensor* grad_new_comb_mix;
  const DLTensor* grad_y;

  /* Overwritten. NULL skips one. */
  const DLTensor* grad_x;
  const DLTensor* grad_residual;
  const DLTensor* grad_post_mix;
  const DLTensor* grad_comb_mix;
  const DLTensor* grad_fn;
  const DLTensor* grad_scale;
  const DLTensor* grad_base;
  const DLTensor* grad_norm_weight;
  const DLTensor* grad_pre_mix;
} sennit_mhc_backward_args;

SENNIT_API sennit_status sennit_mhc_post_pre_backward(const sennit_mhc_backward_args* args);
SENNIT_API sennit_status sennit_mhc_pre_backward(const sennit_mhc_backward_args* args);
SENNIT_API sennit_status sennit_mhc_expand_pre_backward(const sennit_mhc_backward_args* args);
SENNIT_API sennit_status sennit_mhc_post_backward(const sennit_mhc_backward_args* args);
SENNIT_API sennit_status sennit_mhc_head_backward(const sennit_mhc_backward_args* args);

/* The workspace that any of them needs for this shape. It never shrinks as `tokens` grows. */
SENNIT_API sennit_status sennit_mhc_backward_workspace_size(DLDevice device, DLDataType type, int64_t tokens,
                                                            int64_t streams, int64_t hidden, size_t* bytes);

#ifdef __cplusplus
}
#endif

#endif /* SENNIT_MHC_BACKWARD_H_ */

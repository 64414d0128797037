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
 * An op that gains options keeps its shims, and gets more that end in _r1, _r2 and so on.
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

#include <sennit/aoti_shims.inc> /* the prototypes, which the build writes */

#ifdef __cplusplus
}
#endif

#endif /* SENNIT_AOTI_H_ */

/* Calls each shim of version 0.1 as a package compiled then would. It must run, unchanged, against
 * every later libsennit_torch.so. */
#include <sennit/aoti.h>
#include <string.h>

#include "expect.h"

#define last_error sennit_aoti_last_error

/* From libtorch's stable C interface, whose header is C++. */
int32_t aoti_torch_device_type_cpu(void);
int32_t aoti_torch_dtype_float32(void);
int32_t aoti_torch_dtype_float8_e4m3fn(void);
int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t type,
                                 int32_t device_type, int32_t device_index, AtenTensorHandle* tensor);
int32_t aoti_torch_get_data_ptr(AtenTensorHandle tensor, void** data);
int32_t aoti_torch_get_numel(AtenTensorHandle tensor, int64_t* count);
int32_t aoti_torch_get_dtype(AtenTensorHandle tensor, int32_t* type);
int32_t aoti_torch_delete_tensor_object(AtenTensorHandle tensor);

enum { T = 3, STREAMS = 4, H = 128, MIXES = STREAMS * (STREAMS + 2), N = 16 };

/* The tensors pick the back end, so each device's shim can be called here. */
static int cuda;
#define SHIM(op) (cuda ? aoti_torch_cuda_sennit_##op : aoti_torch_cpu_sennit_##op)

static void* data_of(AtenTensorHandle tensor) {
  void* data = NULL;
  EXPECT(aoti_torch_get_data_ptr(tensor, &data) == 0);
  return data;
}

static size_t count_of(AtenTensorHandle tensor) {
  int64_t count = 0;
  EXPECT(aoti_torch_get_numel(tensor, &count) == 0 && count > 0);
  return (size_t)count;
}

static AtenTensorHandle empty(int32_t type, int64_t rank, const int64_t* sizes) {
  int64_t strides[3];
  for (int64_t d = rank, stride = 1; d-- > 0; stride *= sizes[d]) strides[d] = stride;
  AtenTensorHandle tensor = NULL;
  EXPECT(aoti_torch_empty_strided(rank, sizes, strides, type, aoti_torch_device_type_cpu(), -1, &tensor) ==
         0);
  return tensor;
}

static AtenTensorHandle full(float value, int64_t rank, const int64_t* sizes) {
  AtenTensorHandle tensor = empty(aoti_torch_dtype_float32(), rank, sizes);
  fill(data_of(tensor), count_of(tensor), value);
  return tensor;
}

#define FULL(value, rank, ...) full(value, rank, (int64_t[]){__VA_ARGS__})

static AtenTensorHandle fp8_ones(int64_t rows, int64_t columns) {
  AtenTensorHandle tensor = empty(aoti_torch_dtype_float8_e4m3fn(), 2, (int64_t[]){rows, columns});
  memset(data_of(tensor), FP8_ONE, count_of(tensor));
  return tensor;
}

/* Whether each value is `expected`. It uses the handle up. */
static int holds(AtenTensorHandle tensor, float expected) {
  int32_t type = 0;
  EXPECT(aoti_torch_get_dtype(tensor, &type) == 0 && type == aoti_torch_dtype_float32());
  const int near = all_near(data_of(tensor), count_of(tensor), expected);
  return aoti_torch_delete_tensor_object(tensor) == 0 && near;
}

typedef struct {
  AtenTensorHandle residual, pre_mix, post_mix, comb_mix, y, y_fp8, y_scale;
} Boundary;

static Boundary blank_boundary(void) {
  return (Boundary){.residual = FULL(0, 3, T, STREAMS, H),
                    .pre_mix = FULL(0, 2, T, STREAMS),
                    .post_mix = FULL(0, 2, T, STREAMS),
                    .comb_mix = FULL(0, 3, T, STREAMS, STREAMS),
                    .y = FULL(0, 2, T, H)};
}

/* With fn and base zero, every result is known in closed form, and shows most of the numbers. */
#define NUMBERS 1e-6, 0.25, 3.0, 1e-6, 20, 7.0, 5.0
#define HEAD_NUMBERS 1e-6, 0.25, 7.0, 5.0

static float normalised(float u) { return u / sqrtf(u * u + 7) * 2 * 5; }

static int is_boundary(Boundary b, float y) {
  return holds(b.pre_mix, 0.75F) && holds(b.post_mix, 1.5F) && holds(b.comb_mix, 0.25F) && holds(b.y, y);
}

#define RESULTS(b) &(b).pre_mix, &(b).post_mix, &(b).comb_mix, &(b).y, &(b).y_fp8, &(b).y_scale
#define OUTPUTS(b) &(b).pre_mix, (b).post_mix, (b).comb_mix, &(b).y, NULL, NULL

static void mhc(void) {
  AtenTensorHandle x = FULL(1, 2, T, H), residual = FULL(2, 3, T, STREAMS, H);
  AtenTensorHandle post = FULL(0.5F, 2, T, STREAMS), comb = FULL(0.125F, 3, T, STREAMS, STREAMS);
  AtenTensorHandle fn = FULL(0, 2, MIXES, STREAMS * H), scale = FULL(1, 1, 3), base = FULL(0, 1, MIXES);
  AtenTensorHandle norm = FULL(2, 1, H), pre = FULL(1, 2, T, STREAMS);
  Boundary b = {0};

  EXPECT(!SHIM(mhc_post_pre)(x, residual, post, comb, fn, scale, base, &norm, NULL, NUMBERS, 1, 1,
                             &b.residual, RESULTS(b)));
  EXPECT(holds(b.residual, 1.5F) && is_boundary(b, normalised(4.5F)) &&
         holds(b.y_scale, normalised(4.5F) / 448));
  EXPECT(!SHIM(mhc_pre)(residual, fn, scale, base, NULL, &pre, NUMBERS, 0, 1, RESULTS(b)));
  EXPECT(is_boundary(b, 8) && b.y_fp8 == NULL && b.y_scale == NULL);
  EXPECT(!SHIM(mhc_expand_pre)(x, fn, scale, base, &norm, &pre, NUMBERS, 0, 1, NULL, RESULTS(b)));
  EXPECT(is_boundary(b, normalised(4)));
  EXPECT(!SHIM(mhc_post)(x, residual, post, comb, &b.residual) && holds(b.residual, 1.5F));

  b = blank_boundary();
  EXPECT(!SHIM(mhc_post_pre_out)(x, residual, post, comb, fn, scale, base, &norm, NULL, NUMBERS, b.residual,
                                 OUTPUTS(b), NULL, NULL, NULL));
  EXPECT(holds(b.residual, 1.5F) && is_boundary(b, normalised(4.5F)));
  b = blank_boundary();
  EXPECT(!SHIM(mhc_pre_out)(residual, fn, scale, base, NULL, NULL, NUMBERS, OUTPUTS(b), NULL) &&
         is_boundary(b, 6));
  b = blank_boundary();
  EXPECT(!SHIM(mhc_expand_pre_out)(x, fn, scale, base, NULL, &pre, NUMBERS, b.residual, OUTPUTS(b), NULL));
  EXPECT(holds(b.residual, 1) && is_boundary(b, 4));
  b = blank_boundary();
  EXPECT(!SHIM(mhc_post_out)(x, residual, post, comb, b.residual, NULL) && holds(b.residual, 1.5F));

  fn = FULL(0, 2, STREAMS, STREAMS * H), scale = FULL(1, 1, 1), base = FULL(0, 1, STREAMS);
  EXPECT(!SHIM(mhc_head_out)(residual, fn, scale, base, NULL, NULL, HEAD_NUMBERS, b.y, NULL) &&
         holds(b.y, 6));
  EXPECT(!SHIM(mhc_head)(residual, fn, scale, base, &norm, NULL, HEAD_NUMBERS, &b.y) &&
         holds(b.y, normalised(6)));

  /* A refusal is a status and a reason, and leaves the result's place alone. */
  b.residual = NULL;
  EXPECT(SHIM(mhc_post)(x, residual, comb, comb, &b.residual) == 1 &&
         strstr(last_error(), "post_mix: expected"));
  EXPECT(SHIM(mhc_post)(NULL, residual, post, comb, &b.residual) == 1 && strstr(last_error(), "x: expected"));
  EXPECT(b.residual == NULL);
  EXPECT(holds(x, 1) && holds(residual, 2)); /* they were only borrowed */
}

static void fp8(void) {
  const int32_t f32 = aoti_torch_dtype_float32(), e4m3 = aoti_torch_dtype_float8_e4m3fn();
  AtenTensorHandle x = FULL(896, 2, T, H), q = NULL, scale = NULL;
  const int64_t* block = (int64_t[]){1, 32};
  EXPECT(!SHIM(fp8_quantize)(x, NULL, 0, NULL, 0, &q, &scale) && count_of(scale) == 1 && holds(scale, 2));
  EXPECT(!SHIM(fp8_quantize)(x, &block, 2, &e4m3, 0, &q, &scale) && count_of(scale) == T * H / 32);
  EXPECT(holds(scale, 2) && *(uint8_t*)data_of(q) == FP8_LARGEST);

  AtenTensorHandle a = fp8_ones(T, H), b = fp8_ones(H, N), bias = FULL(10, 1, N);
  AtenTensorHandle two = FULL(2, 1, 1), three = FULL(3, 1, 1), half = FULL(0.5F, 1, 1);
  AtenTensorHandle out = NULL, amax = FULL(0, 1, 1);
  EXPECT(!SHIM(fp8_scaled_mm)(a, b, NULL, NULL, NULL, NULL, &f32, 0, &out) && holds(out, H));
  EXPECT(!SHIM(fp8_scaled_mm)(a, b, &two, &three, &bias, &half, &f32, 1, &out) && holds(out, 3 * H + 5));
  out = FULL(0, 2, T, N);
  EXPECT(!SHIM(fp8_scaled_mm_out)(a, b, &two, NULL, &bias, &half, 0, out, &amax, NULL));
  EXPECT(holds(out, H + 5) && holds(amax, 2 * H + 10));

  const AtenTensorHandle weights[] = {b, b}, outs[] = {FULL(0, 2, T, N), FULL(0, 2, T, N)};
  const AtenTensorHandle* scales[] = {&three, NULL};
  const AtenTensorHandle* biases[] = {NULL, &bias};
  const AtenTensorHandle* result_scales[] = {&half, NULL};
  EXPECT(!SHIM(fp8_scaled_mm_list_out)(a, weights, 2, &two, scales, 2, biases, 2, result_scales, 2, 0, outs,
                                       2, NULL));
  EXPECT(holds(outs[0], 3 * H) && holds(outs[1], 2 * H + 10));
}

int main(void) {
  for (cuda = 0; cuda < 2; ++cuda) {
    mhc();
    fp8();
  }
  return EXIT_SUCCESS;
}

/* A program written for version 0.1 and compiled with that version's headers. It must run, unchanged,
 * against every later libsennit.so. */
#define _DEFAULT_SOURCE
#include <sennit/sennit.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "expect.h"

#define last_error sennit_last_error

enum { T = 3, STREAMS = 4, H = 128, MIXES = STREAMS * (STREAMS + 2), N = 16 };

static const DLDevice cpu = {kDLCPU, 0};
static const DLDataType f32 = {kDLFloat, 32, 1};
static const DLDataType e4m3 = {kDLFloat8_e4m3fn, 8, 1};

#define TENSOR(values, type, rank, ...) \
  (&(DLTensor){                         \
      .data = (values), .device = cpu, .ndim = (rank), .dtype = (type), .shape = (int64_t[]){__VA_ARGS__}})

/* A zeroed struct that ends where readable memory ends. Once the library's own struct has grown, it
 * faults here unless it stops at struct_size. */
static void* new_struct(size_t size) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  return memcpy(pages + page - size, &size, sizeof size);
}

/* The struct as a far later caller would pass it, with its last field set or not. */
static const void* from_a_newer_caller(const void* ours, size_t last_field) {
  static size_t newer[256];
  memset(newer, 0, sizeof newer);
  memcpy(newer, ours, *(const size_t*)ours);
  newer[0] = sizeof newer;
  newer[COUNT(newer) - 1] = last_field;
  return newer;
}

/* A field that the library does not know is refused, with nothing written, unless it is zero. */
#define EXPECT_NEWER_CALLERS_JUDGED(op, args, output)               \
  do {                                                              \
    memset(output, 0, sizeof(output));                              \
    EXPECT(op(from_a_newer_caller(args, 1)) == SENNIT_UNSUPPORTED); \
    EXPECT((output)[0] == 0);                                       \
    EXPECT(op(from_a_newer_caller(args, 0)) == SENNIT_OK);          \
    EXPECT((output)[0] != 0);                                       \
  } while (0)

static void base(void) {
  int32_t count = 0;
  EXPECT(sennit_device_count(kDLCPU, &count) == SENNIT_OK && count == 1);
  sennit_device_info* info = new_struct(sizeof *info);
  EXPECT(sennit_device_describe(cpu, info) == SENNIT_OK && info->sm_count >= 1 && info->target[0] != 0);
  EXPECT(sennit_device_check(cpu) == SENNIT_OK);
  printf("Sennit %s on %s\n", sennit_version(), info->target);
}

static float x[T * H], residual[T * STREAMS * H], post_mix[T * STREAMS], comb_mix[T * STREAMS * STREAMS];
static float fn[MIXES * STREAMS * H], scale[3], mix_base[MIXES], norm_weight[H];
static struct {
  float residual[T * STREAMS * H], pre_mix[T * STREAMS], post_mix[T * STREAMS];
  float comb_mix[T * STREAMS * STREAMS], y[T * H];
} out, first_out;

static void run_in_turn(void* pool, int32_t count, void (*task)(void*, int32_t), void* closure) {
  (void)pool;
  for (int32_t i = 0; i < count; ++i) task(closure, i);
}

/* With fn and base zero, every mix is known in closed form. `row` is each value of the new residual. */
static void expect_boundary(float row) {
  const float u = STREAMS * 0.75F * row;
  EXPECT(all_near(out.pre_mix, COUNT(out.pre_mix), 0.75F));
  EXPECT(all_near(out.post_mix, COUNT(out.post_mix), 1.5F));
  EXPECT(all_near(out.comb_mix, COUNT(out.comb_mix), 0.25F));
  EXPECT(all_near(out.y, COUNT(out.y), u / sqrtf(u * u + 7) * 2 * 5));
  memset(&out, 0, sizeof out);
}

/* Values so small that each epsilon shows in the results. */
static void expect_absent_numbers_to_be_the_defaults(sennit_mhc_args* args) {
  for (size_t i = 0; i < COUNT(residual); ++i) residual[i] = 1e-3F * sinf((float)i);
  for (size_t i = 0; i < COUNT(fn); ++i) fn[i] = 0.2F * cosf((float)(i * i % 1009));
  fill(x, COUNT(x), 1e-4F);
  EXPECT(sennit_mhc_post_pre(args) == SENNIT_OK);
  first_out = out;
  sennit_mhc_args given = *args;
  given.rms_eps = given.pre_eps = given.sinkhorn_eps = given.norm_eps = &(float){1e-6F};
  given.post_scale = &(float){2};
  given.sinkhorn_iters = &(int32_t){20};
  given.norm_scale = &(float){1};
  memset(&out, 0, sizeof out);
  EXPECT(sennit_mhc_post_pre(&given) == SENNIT_OK && memcmp(&out, &first_out, sizeof out) == 0);
}

static void mhc(void) {
  sennit_cpu_stream* stream = new_struct(sizeof *stream);
  stream->threads = 2;
  stream->parallel_for = run_in_turn;

  sennit_mhc_args all = {.struct_size = sizeof all, .stream = stream};
  EXPECT(sennit_mhc_workspace_size(cpu, f32, T, STREAMS, H, &all.workspace_bytes) == SENNIT_OK);
  all.workspace = malloc(all.workspace_bytes);
  all.x = TENSOR(x, f32, 2, T, H);
  all.residual = TENSOR(residual, f32, 3, T, STREAMS, H);
  all.post_mix = TENSOR(post_mix, f32, 2, T, STREAMS);
  all.comb_mix = TENSOR(comb_mix, f32, 3, T, STREAMS, STREAMS);
  all.fn = TENSOR(fn, f32, 2, MIXES, STREAMS * H);
  all.scale = TENSOR(scale, f32, 1, 3);
  all.base = TENSOR(mix_base, f32, 1, MIXES);
  all.norm_weight = TENSOR(norm_weight, f32, 1, H);
  all.new_residual = TENSOR(out.residual, f32, 3, T, STREAMS, H);
  all.new_pre_mix = TENSOR(out.pre_mix, f32, 2, T, STREAMS);
  all.new_post_mix = TENSOR(out.post_mix, f32, 2, T, STREAMS);
  all.new_comb_mix = TENSOR(out.comb_mix, f32, 3, T, STREAMS, STREAMS);
  all.y = TENSOR(out.y, f32, 2, T, H);
  const sennit_mhc_args without_numbers = all;
  all.pre_eps = &(float){0.25F};
  all.post_scale = &(float){3};
  all.norm_eps = &(float){7};
  all.norm_scale = &(float){5};
  fill(x, COUNT(x), 1);
  fill(residual, COUNT(residual), 2);
  fill(post_mix, COUNT(post_mix), 0.5F);
  fill(comb_mix, COUNT(comb_mix), 0.125F);
  fill(scale, COUNT(scale), 1);
  fill(norm_weight, COUNT(norm_weight), 2);

  sennit_mhc_args* args = new_struct(sizeof *args);
  *args = all;
  EXPECT(sennit_mhc_post_pre(args) == SENNIT_OK && all_near(out.residual, COUNT(out.residual), 1.5F));
  expect_boundary(1.5F);

  args->residual = args->post_mix = args->comb_mix = NULL;
  EXPECT(sennit_mhc_expand_pre(args) == SENNIT_OK && all_near(out.residual, COUNT(out.residual), 1));
  expect_boundary(1);

  args->residual = all.residual;
  args->x = args->new_residual = NULL;
  EXPECT(sennit_mhc_pre(args) == SENNIT_OK);
  expect_boundary(2);

  args->new_post_mix = args->new_comb_mix = NULL;
  args->post_scale = NULL;
  args->fn = TENSOR(fn, f32, 2, STREAMS, STREAMS * H);
  args->scale = TENSOR(scale, f32, 1, 1);
  args->base = TENSOR(mix_base, f32, 1, STREAMS);
  EXPECT(sennit_mhc_head(args) == SENNIT_OK && all_near(out.y, COUNT(out.y), 6 / sqrtf(36 + 7) * 2 * 5));

  *args = (sennit_mhc_args){.struct_size = sizeof *args,
                            .x = all.x,
                            .residual = all.residual,
                            .post_mix = all.post_mix,
                            .comb_mix = all.comb_mix,
                            .new_residual = all.new_residual};
  EXPECT(sennit_mhc_post(args) == SENNIT_OK && all_near(out.residual, COUNT(out.residual), 1.5F));
  args->x = TENSOR(x, f32, 2, T, H - 1);
  EXPECT(sennit_mhc_post(args) == SENNIT_INVALID_VALUE && sennit_last_error()[0] != 0);

  *args = without_numbers;
  EXPECT_NEWER_CALLERS_JUDGED(sennit_mhc_post_pre, args, out.y);
  expect_absent_numbers_to_be_the_defaults(args);
  args->stream = (void*)from_a_newer_caller(stream, 1);
  EXPECT(sennit_mhc_post_pre(args) == SENNIT_UNSUPPORTED);
  free(all.workspace);
}

static void quantize(void) {
  static uint8_t q[T * H];
  float scales[T];
  fill(x, COUNT(x), 896);
  sennit_fp8_quantize_args* args = new_struct(sizeof *args);
  args->x = TENSOR(x, f32, 2, T, H);
  args->block = (int64_t[]){1, 128};
  args->q = TENSOR(q, e4m3, 2, T, H);
  args->scale = TENSOR(scales, f32, 2, T, 1);
  EXPECT(sennit_fp8_quantize_workspace_size(args, &args->workspace_bytes) == SENNIT_OK);
  args->workspace = malloc(args->workspace_bytes);
  EXPECT(sennit_fp8_quantize(args) == SENNIT_OK && q[T * H - 1] == FP8_LARGEST && all_near(scales, T, 2));
  EXPECT_NEWER_CALLERS_JUDGED(sennit_fp8_quantize, args, q);
  free(args->workspace);
}

static void products(void) {
  static uint8_t a[T * H], b[H * N];
  float first[T * N], second[T * N], bias[N], two = 2, three = 3, half = 0.5F, amax = 0;
  memset(a, FP8_ONE, sizeof a);
  memset(b, FP8_ONE, sizeof b);
  fill(bias, N, 10);
  DLTensor* column_major = TENSOR(b, e4m3, 2, H, N);
  column_major->strides = (int64_t[]){1, H};

  sennit_fp8_scaled_mm_args* one = new_struct(sizeof *one);
  one->a = TENSOR(a, e4m3, 2, T, H);
  one->b = column_major;
  one->out = TENSOR(first, f32, 2, T, N);
  EXPECT(sennit_fp8_scaled_mm(one) == SENNIT_OK && all_near(first, T * N, H));
  one->scale_a = TENSOR(&two, f32, 1, 1);
  one->scale_b = TENSOR(&three, f32, 1, 1);
  one->bias = TENSOR(bias, f32, 1, N);
  one->scale_result = TENSOR(&half, f32, 1, 1);
  one->use_fast_accum = &(int32_t){1};
  one->amax_out = TENSOR(&amax, f32, 1, 1);
  EXPECT(sennit_fp8_scaled_mm(one) == SENNIT_OK && all_near(first, T * N, 3 * H + 5) && amax == 6 * H + 10);
  EXPECT_NEWER_CALLERS_JUDGED(sennit_fp8_scaled_mm, one, first);

  sennit_fp8_scaled_mm_list_args* list = new_struct(sizeof *list);
  list->count = 2;
  list->a = one->a;
  list->b = (const DLTensor*[]){one->b, one->b};
  list->scale_a = one->scale_a;
  list->scale_b = (const DLTensor*[]){one->scale_b, NULL};
  list->bias = (const DLTensor*[]){NULL, one->bias};
  list->out = (const DLTensor*[]){one->out, TENSOR(second, f32, 2, T, N)};
  EXPECT(sennit_fp8_scaled_mm_list(list) == SENNIT_OK);
  EXPECT(all_near(first, T * N, 6 * H) && all_near(second, T * N, 2 * H + 10));
  EXPECT_NEWER_CALLERS_JUDGED(sennit_fp8_scaled_mm_list, list, first);
}

static void pack(void) {
  const char* report = NULL;
  EXPECT(sennit_pack_describe(&report) == SENNIT_OK && strstr(report, "mhc.post_pre") != NULL);

  sennit_pack_call* call = new_struct(sizeof *call);
  call->op = "mhc.post_pre";
  call->shape = "dtype=bf16 streams=4 hidden=7168 tokens=64";
  call->target = "sm_90";
  call->sm_count = &(int32_t){132};
  EXPECT(sennit_pack_explain(call, &report) == SENNIT_OK && strstr(report, "mhc.post_pre") != NULL);
  EXPECT(sennit_pack_explain(from_a_newer_caller(call, 1), &report) == SENNIT_UNSUPPORTED);

  sennit_pack_build_args* build = new_struct(sizeof *build);
  EXPECT(sennit_pack_build(build, &report) == SENNIT_INVALID_VALUE && strstr(last_error(), "NULL") != NULL);
  EXPECT(sennit_pack_build(from_a_newer_caller(build, 1), &report) == SENNIT_UNSUPPORTED);
}

int main(void) {
  base();
  mhc();
  quantize();
  products();
  pack();
  return EXIT_SUCCESS;
}

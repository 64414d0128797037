// The few loops in which the backward pass spends its time on the CPU, one table for each instruction set.
#pragma once

#include "ops/mhc/cpu/block.h"

namespace sennit::mhc::backward {

// sum[r][c] += sum over k of a[r][k] b[k][c], in an order that does not depend on r. Strides are in floats.
struct Product {
  float* sum;
  int64_t sum_stride;
  const float* a;
  int64_t a_stride;
  int64_t a_step;  // from one k to the next
  const float* b;
  int64_t b_stride;
  int rows;
  int depth;
  int columns;
};

struct Routines {
  // The forward pass's sums of step 2.
  void (*project)(const mhc::Params& p, int first, int count, cpu::Scratch& scratch);
  void (*widen)(Type type, const void* from, int64_t at, int count, float* to);
  void (*narrow)(Type type, const float* from, int count, void* to, int64_t at);
  void (*multiply)(const float* by, int count, float* values);
  float (*dot)(const float* a, const float* b, int count);
  void (*add_product)(const Product& product);
};

const Routines& plain_routines();
const Routines& avx2_routines();

}  // namespace sennit::mhc::backward

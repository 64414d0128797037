/* What the two clients of version 0.1 share. */
#ifndef EXPECT_H_
#define EXPECT_H_

#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* A client defines last_error(). */
#define EXPECT(condition)                                                                             \
  do {                                                                                                \
    if (condition) break;                                                                             \
    fprintf(stderr, "%s:%d: not %s\nlast error: %s\n", __FILE__, __LINE__, #condition, last_error()); \
    exit(EXIT_FAILURE);                                                                               \
  } while (0)

static inline void fill(float* values, size_t count, float value) {
  for (size_t i = 0; i < count; ++i) values[i] = value;
}

static inline int all_near(const float* values, size_t count, float expected) {
  for (size_t i = 0; i < count; ++i) {
    if (!(fabsf(values[i] - expected) <= 1e-4F * fabsf(expected))) return 0;
  }
  return 1;
}

/* In e4m3. */
enum { FP8_ONE = 0x38, FP8_LARGEST = 0x7e };

#endif /* EXPECT_H_ */

// Warpgroup-wide FP8 matrix instructions, for sm_90a.
#pragma once

#include "gpu/memory.cuh"

namespace sennit::gpu {

// An operand in shared memory: rows of 128 bytes of K, in TMA's 128-byte swizzle, aligned to 1024.
struct MatrixDescriptor {
  uint64_t bits;

  SENNIT_DEVICE static MatrixDescriptor of(const void* tile, uint32_t eight_rows_apart = 1024) {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62U;
    return {kSwizzle128 | uint64_t{eight_rows_apart >> 4U} << 32U | (shared_address(tile) & 0x3FFFFU) >> 4U};
  }

  // The sum never carries out of the address field, so a 32-bit add will do.
  [[nodiscard]] SENNIT_DEVICE MatrixDescriptor plus(uint32_t bytes) const {
    return {(bits & ~uint64_t{UINT32_MAX}) | (static_cast<uint32_t>(bits) + (bytes >> 4U))};
  }

  // The address of stage `index` of a ring that starts here.
  template <uint32_t kStageBytes>
  [[nodiscard]] SENNIT_DEVICE MatrixDescriptor in_stage(uint32_t index) const {
    return {(bits & ~uint64_t{UINT32_MAX}) | (static_cast<uint32_t>(bits) + index * (kStageBytes / 16))};
  }

  // What passes through an exchange stays in a register. The compiler would work it out again at each
  // step, between the last sum and the next wgmma, while the tensor cores wait.
  [[nodiscard]] SENNIT_DEVICE MatrixDescriptor kept() const {
    return {(bits & ~uint64_t{UINT32_MAX}) | uniform(static_cast<uint32_t>(bits))};
  }
};

SENNIT_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SENNIT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
SENNIT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across the instructions above.
template <int kCount>
SENNIT_DEVICE void pin(float (&d)[kCount]) {
  SENNIT_UNROLL
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

SENNIT_DEVICE void pin(Words& a) {
  SENNIT_UNROLL
  for (uint32_t& word : a.values) asm volatile("" : "+r"(word)::"memory");
}

// clang-format off
#define SENNIT_NAMES_8 "%3, %4, %5, %6, %7, %8, %9, %10"
#define SENNIT_NAMES_16 SENNIT_NAMES_8 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define SENNIT_NAMES_24 SENNIT_NAMES_16 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define SENNIT_NAMES_32 SENNIT_NAMES_24 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define SENNIT_NAMES_40 SENNIT_NAMES_32 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define SENNIT_NAMES_48 SENNIT_NAMES_40 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define SENNIT_NAMES_56 SENNIT_NAMES_48 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define SENNIT_NAMES_64 SENNIT_NAMES_56 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define SENNIT_NAMES_96 SENNIT_NAMES_64 ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
                                        ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define SENNIT_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                        "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SENNIT_VALUES_8 SENNIT_EIGHT(0)
#define SENNIT_VALUES_16 SENNIT_VALUES_8, SENNIT_EIGHT(8)
#define SENNIT_VALUES_24 SENNIT_VALUES_16, SENNIT_EIGHT(16)
#define SENNIT_VALUES_32 SENNIT_VALUES_24, SENNIT_EIGHT(24)
#define SENNIT_VALUES_40 SENNIT_VALUES_32, SENNIT_EIGHT(32)
#define SENNIT_VALUES_48 SENNIT_VALUES_40, SENNIT_EIGHT(40)
#define SENNIT_VALUES_56 SENNIT_VALUES_48, SENNIT_EIGHT(48)
#define SENNIT_VALUES_64 SENNIT_VALUES_56, SENNIT_EIGHT(56)
#define SENNIT_VALUES_96 SENNIT_VALUES_64, SENNIT_EIGHT(64), SENNIT_EIGHT(72), SENNIT_EIGHT(80), SENNIT_EIGHT(88)

#define SENNIT_WGMMA_OF(columns, count, types)                                                      \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;"                                              \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32." types                        \
               " {" SENNIT_NAMES_##count "}, %0, %1, p, 1, 1; }"                                    \
               : "+l"(a.bits), "+l"(b.bits), "+r"(accumulate), SENNIT_VALUES_##count)

#define SENNIT_WGMMA(columns, count)                                                                \
  template <Type kA, Type kB>                                                                       \
  SENNIT_DEVICE void wgmma(float (&d)[count], MatrixDescriptor a, MatrixDescriptor b, int accumulate) { \
    if constexpr (kA == Type::kE4m3 && kB == Type::kE4m3) SENNIT_WGMMA_OF(columns, count, "e4m3.e4m3"); \
    if constexpr (kA == Type::kE4m3 && kB == Type::kE5m2) SENNIT_WGMMA_OF(columns, count, "e4m3.e5m2"); \
    if constexpr (kA == Type::kE5m2 && kB == Type::kE4m3) SENNIT_WGMMA_OF(columns, count, "e5m2.e4m3"); \
    if constexpr (kA == Type::kE5m2 && kB == Type::kE5m2) SENNIT_WGMMA_OF(columns, count, "e5m2.e5m2"); \
  }

// The last three are the numbers of the operands that follow d.
#define SENNIT_WGMMA_FROM_REGISTERS(columns, count, a2, a3, accumulate_at)                          \
  SENNIT_DEVICE void wgmma(float (&d)[count], Words& a, MatrixDescriptor b, int accumulate) {       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #accumulate_at ", 0;"                           \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3.e4m3"                   \
                 " {" SENNIT_NAMES_##count "}, {%1, %2, %" #a2 ", %" #a3 "}, %0, p, 1, 1; }"        \
                 : "+l"(b.bits), "+r"(a[0]), "+r"(a[1]), SENNIT_VALUES_##count                      \
                 : "r"(a[2]), "r"(a[3]), "r"(accumulate));                                          \
  }
// clang-format on

// d[64, N] = a[64, 32] b[N, 32]^T, plus d if `accumulate`. Lane 4g + q of warp w holds, in d[4i + j],
// row 16w + g + 8 (j / 2) and column 8i + 2q + j % 2.
SENNIT_WGMMA(16, 8)
SENNIT_WGMMA(32, 16)
SENNIT_WGMMA(48, 24)
SENNIT_WGMMA(64, 32)
SENNIT_WGMMA(96, 48)
SENNIT_WGMMA(128, 64)
SENNIT_WGMMA(192, 96)

// The same in e4m3, where the lane holds in a[j] row 16w + g + 8 (j % 2), from column 16 (j / 2) + 4q on.
SENNIT_WGMMA_FROM_REGISTERS(16, 8, 11, 12, 13)
SENNIT_WGMMA_FROM_REGISTERS(32, 16, 19, 20, 21)
SENNIT_WGMMA_FROM_REGISTERS(48, 24, 27, 28, 29)
SENNIT_WGMMA_FROM_REGISTERS(64, 32, 35, 36, 37)

}  // namespace sennit::gpu

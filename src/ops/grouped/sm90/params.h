// The tile of the Hopper grouped product, and what its kernels are told. product.cuh explains the scheme.
#pragma once

#include "core/divisor.h"
#include "core/tensor_map.h"
#include "ops/grouped/params.h"

namespace sennit::grouped::sm90 {

inline constexpr int kDepth = kScaleBlock;  // of K in one step
inline constexpr int kBox = 128;            // weights that TMA brings at once. A tile has two boxes.
inline constexpr int kSharedBytes = 227 << 10;
inline constexpr int kMostGroups = 1024;  // of the first layer

// A kernel is built for one of these, as the most rows of a tile. A group's rows are dealt out in units.
inline constexpr int kUnit = 16;
inline constexpr int kNarrowRows = 64;
inline constexpr int kWideRows = 128;

// The last warpgroup has the producers.
SENNIT_INLINE constexpr int threads_for(int most_rows) { return most_rows == kWideRows ? 384 : 640; }

// A split tile's parts meet in a workspace.
inline constexpr int kMostParts = 132;  // of all tiles together
inline constexpr int kMostSplitRows = 32;

// How a step's scales reach the sums.
enum class Promotion : int32_t {
  kFolded,    // a box has one scale, which is multiplied into the rows' beforehand
  kByWeight,  // each weight has its own
  kByGroup,   // likewise, and they or the rows' change with each 32 of K
};

// An operand's scales. The strides are in bytes, and narrow enough for an address to take one instruction.
struct ScaleTable {
  const uint8_t* data;
  uint32_t line_stride;
  uint32_t depth_stride;
  uint32_t group_stride;
  gemm::ScaleFormat format;
};

// Which four of MXFP4's scales lie in an aligned word.
enum class CodeWords : int32_t { kNone, kOfGroups, kOfWeights };

// Groups whose weights have one shape and format.
struct Layer {
  TensorMap map;        // of the weights, if there are any
  const uint8_t* rows;  // for MXFP4 they are interleaved: see interleaved_word
  uint32_t row_stride;
  int32_t row_bytes;
  ScaleTable row_scales;
  ScaleTable weight_scales;
  Type weight_type;
  int32_t n;
  int32_t k;
  Divisor across;       // tiles
  int32_t pitch;        // in weights, from one tile's first box to the next one's
  int32_t second_box;   // and to its own second
  Promotion promotion;  // in MXFP4, the first that a step may take
  CodeWords code_words;
};

struct Product {
  Layer layers[2];
  int32_t groups;  // of the first layer. The second has one more, which may have no rows.
  Divisor blocks;
  uint32_t early_stages;    // whose weights are loaded before the wait for the last launch
  int32_t streams_weights;  // whether L2 may drop them first
  uint32_t waves_of_rest;   // for a block whose first tile is of the second layer
  int32_t split_rows;       // the most that a tile may have if it is split, as a multiple of 8
  float* partials;          // [kMostParts, split_rows, 2 kBox]
  uint32_t* tickets;        // [kMostParts], all zero
};

// A lane takes one whole group of an MXFP4 weight, where wgmma expects it to have every fourth word. So the
// rows are permuted alike, within steps that are filled up with zeros. This is where word `index` goes.
SENNIT_INLINE constexpr uint32_t interleaved_word(uint32_t index) {
  return index / 32 * 32 + index % 8 * 4 + index % 32 / 8;
}

}  // namespace sennit::grouped::sm90

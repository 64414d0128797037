// How a producer warp loads the scales of a tile's weights.
#pragma once

#include "ops/grouped/sm90/mxfp4.cuh"
#include "ops/grouped/sm90/schedule.cuh"

namespace sennit::grouped::sm90 {

// All lines' scales at one K. Those that may be read before the wait for the last launch pass L1 by.
template <bool kEarly>
class ScaleColumn {
 public:
  SENNIT_DEVICE ScaleColumn(const ScaleTable& table, uint32_t group, uint32_t k)
      : table_(table),
        first_(table.data + uint64_t{group} * table.group_stride +
               uint64_t{k >> table.format.block.depth_log2} * table.depth_stride) {
    asm volatile("" : "+l"(first_));  // so that it is worked out once
  }

  // Its bits, which nothing waits for before they are read.
  SENNIT_DEVICE uint32_t load(uint32_t line) const {
    return table_.format.type == Type::kE8m0 ? load_as<uint8_t>(line) : load_as<uint32_t>(line);
  }

  template <class T>
  SENNIT_DEVICE uint32_t load_as(uint32_t line) const {
    const uint8_t* scale = first_ + uint64_t{line >> table_.format.block.lines_log2} * table_.line_stride;
    return kEarly ? __ldcg(reinterpret_cast<const T*>(scale))
                  : gpu::load_global(reinterpret_cast<const T*>(scale));
  }

 private:
  const ScaleTable& table_;
  const uint8_t* first_;
};

// Those past the end of the weights or of K repeat the last.
class WeightScales {
 public:
  SENNIT_DEVICE WeightScales(const Layer& layer, const Job& job) : layer_(layer), job_(job) {}

  // For FP8 with Promotion::kFolded.
  SENNIT_DEVICE uint32_t load_box(int k, int box) const {
    return column(k).load(min(first_of(box) + gpu::afresh(gpu::lane()), layer_.n - 1));
  }

  // For FP8's other promotions.
  SENNIT_DEVICE void copy(int k, float* to) const {
    constexpr int kEach = kBox / kLanes;
    const ScaleColumn scales = column(k);
    const int lane = gpu::afresh(gpu::lane());
    uint32_t bits[2 * kEach];
    SENNIT_UNROLL
    for (int i = 0; i < 2 * kEach; ++i)
      bits[i] = scales.load(min(first_of(i / kEach) + i % kEach * kLanes + lane, layer_.n - 1));
    SENNIT_UNROLL
    for (int i = 0; i < 2 * kEach; ++i)
      to[i * kLanes + lane] = gemm::decode_scale(bits[i], layer_.weight_scales.format.type);
  }

  // For MXFP4, by boxes.
  SENNIT_DEVICE void load_codes(int k, BoxCodes (&codes)[2]) const {
    const int lane = gpu::afresh(gpu::lane());
    const int first[2]{min(first_of(0) + 4 * lane, layer_.n - 4), min(first_of(1) + 4 * lane, layer_.n - 4)};
    if (layer_.code_words == CodeWords::kOfWeights) {
      SENNIT_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const ScaleColumn words = column(k + group * kGroup);
        SENNIT_UNROLL
        for (int box = 0; box < 2; ++box) codes[box].groups[group] = words.load_as<uint32_t>(first[box]);
      }
      return;
    }
    codes[0] = codes[1] = {};
    SENNIT_NO_UNROLL
    for (int weight = 0; weight < 4; ++weight) {
      const auto own = load_groups(k, {first[0] + weight, first[1] + weight});
      SENNIT_UNROLL
      for (int box = 0; box < 2; ++box) {
        SENNIT_UNROLL
        for (int group = 0; group < kGroups; ++group)
          codes[box].groups[group] = __byte_perm(codes[box].groups[group], own[box], 0x4321 + 0x1000 * group);
      }
    }
  }

 private:
  SENNIT_DEVICE ScaleColumn<true> column(int k) const {
    return ScaleColumn<true>(layer_.weight_scales, job_.group, min(k, layer_.k - 1));
  }
  SENNIT_DEVICE int first_of(int box) const { return job_.across * layer_.pitch + box * layer_.second_box; }

  // The four codes of a step, for one weight of each box.
  SENNIT_DEVICE gpu::Vector<uint32_t, 2> load_groups(int k, const int (&weights)[2]) const {
    if (layer_.code_words == CodeWords::kOfGroups) {
      const ScaleColumn words = column(min(k, layer_.k - kDepth));
      return {words.load_as<uint32_t>(weights[0]), words.load_as<uint32_t>(weights[1])};
    }
    gpu::Vector<uint32_t, 2> words{};
    SENNIT_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const ScaleColumn bytes = column(k + group * kGroup);
      SENNIT_UNROLL
      for (int box = 0; box < 2; ++box)
        words[box] = __byte_perm(words[box], bytes.load_as<uint8_t>(weights[box]), 0x4321);
    }
    return words;
  }

  const Layer& layer_;
  const Job& job_;
};

}  // namespace sennit::grouped::sm90

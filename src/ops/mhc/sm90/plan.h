// How a call of the Hopper boundary is laid over the SMs and their shared memory.
#pragma once

#include "ops/mhc/sm90/params.h"

namespace sennit::mhc::sm90 {

// What a launch may use.
struct Room {
  int blocks;
  int shared_bytes;
  int stages;
};

Plan plan(const Params& p, const Room& room);

// It has a block for each work unit and each token, whatever the SM count.
Plan decode_plan(const Params& p);
int decode_blocks(int64_t tokens, int64_t hidden);
size_t decode_workspace_size(int64_t tokens, int64_t hidden);

}  // namespace sennit::mhc::sm90

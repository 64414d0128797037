#include "ops/comm/launch.h"

#include <algorithm>

#include "ops/comm/backend.h"

namespace sennit::comm {

Params params_for(const ExchangeCall& exchange, Algorithm algorithm) {
  const Call& call = exchange.call;
  Params p{.channel = exchange.channel,
           .type = call.type,
           .units = 0,
           .chunk_units = 0,
           .chunks = 0,
           .owners = {},
           .operands = call.operands};
  p.channel.nonce = exchange.nonce;
  p.channel.header = {call.signature, source_for(call, algorithm)};
  p.channel.header.signature.algorithm = algorithm;
  return p;
}

void cut(Params& p, uint32_t unit_bytes, uint32_t granule, uint32_t most_chunks) {
  p.units = ceil_div(p.operands.largest, unit_bytes);
  p.chunk_units = round_up(std::max(ceil_div(p.units, most_chunks), 1U), granule);
  p.chunks = std::max(ceil_div(p.units, p.chunk_units), 1U);
  p.owners = Owners::of(p.units, p.channel.world);
}

}  // namespace sennit::comm

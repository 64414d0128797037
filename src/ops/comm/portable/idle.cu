// A sharded boundary on a rank that has no tokens: it sends its terms and receives y, for a peer of either
// tier.
//
// Why it cannot hang: a block receives only once it has drawn a blank, when every chunk is with a running
// block.
#include "gpu/pdl.cuh"
#include "ops/comm/portable/record_reader.cuh"
#include "ops/comm/portable/scatter.cuh"

namespace sennit::comm {

extern "C" __global__ void __launch_bounds__(kWorkers, 2)
    comm_post_pre_sharded_idle(const __grid_constant__ ShardedExchange given) {
  __shared__ Ticket first;
  __shared__ Ticket drawn;
  const ShardedExchange& e = gpu::in_place(given);
  const Params& p = e.scatter;
  const TicketCounter counter(p.channel, p.chunks + gridDim.x);
  gpu::pdl_sync_if_supported();
  if (threadIdx.x == 0) drawn = first = counter.enter();
  __syncthreads();

  Link link(p.channel, first.epoch, first.healthy);
  if (gpu::warp() == 0 && first.number == 0) {
    const Handshake handshake(link, first.skipped);
    handshake.announce();
    handshake.retag_old_words();
  }
  while (drawn.healthy && drawn.number < p.chunks) {
    const Scatter<BlockCrew> scatter(e, link, drawn.number);
    e.flags != 0 ? scatter.stage() : scatter.push();
    __syncthreads();
    if (threadIdx.x == 0) drawn = counter.draw();
    __syncthreads();
  }

  receive_and_leave(e, first, blockIdx.x, gridDim.x);
}

}  // namespace sennit::comm

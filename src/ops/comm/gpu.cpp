// The GPU back end: chooses a kernel, cuts the work into chunks and launches.
#include <atomic>

#include "core/status.h"
#include "ops/comm/backend.h"
#include "ops/comm/catalog.h"
#include "ops/comm/params.h"
#include "ops/comm/peer_access.h"
#include "ops/mhc/catalog.h"
#include "ops/mhc/launch.h"

namespace sennit::comm {
namespace {

// A fused launch draws a ticket for each chunk and one for each block, under 1024 in all.
constexpr int kMaxFusedBlocks = 256;

Op op_of(const Signature& call) {
  if (call.algorithm == Algorithm::kElsewhere) return Op::kCommAgree;
  if (call.collective == Collective::kAllGather) return Op::kCommAllGather;
  return call.collective == Collective::kReduceScatter ? Op::kCommReduceScatter : Op::kCommAllReduce;
}

void cut(Params& p, uint32_t unit_bytes, uint32_t granule, uint32_t most_chunks) {
  p.units = ceil_div(p.x.bytes, unit_bytes);
  p.chunk_units = round_up(std::max(ceil_div(p.units, most_chunks), 1U), granule);
  p.chunks = std::max(ceil_div(p.units, p.chunk_units), 1U);
  p.owners = Owners::of(p.units, p.channel.world);
}

// Peers' blocks meet chunk by chunk, so this depends on nothing that ranks may differ in, such as their SMs.
// A chunk is at least a unit for each worker, in the step that has fewest.
void cut_alike(Params& p, Algorithm algorithm) {
  constexpr uint32_t kUsualChunks = 128;  // few enough to be resident together on most partitions
  const uint32_t world = p.channel.world;
  if (algorithm == Algorithm::kPullTwoShot) return cut(p, kPieceBytes, kWorkers * world, kMaxChunks);
  if (algorithm == Algorithm::kPullOneShot) return cut(p, kPieceBytes, kWorkers * 2, kMaxChunks);
  cut(p, kPacketBytes, kWorkers, kUsualChunks);
}

// A chunk that is only sent is small, so that the first tokens leave first. One that is summed too costs its
// block two crossings, so it is as large as still fills a small partition.
void cut_fused(Params& p, Algorithm algorithm) {
  constexpr uint32_t kFewBlocks = 16;
  const uint32_t most_packets = (algorithm == Algorithm::kPushOneShot ? 3 : 21) * kFusedWorkers;
  const uint32_t chunks = std::max(kFewBlocks, ceil_div(p.x.bytes, most_packets * kPacketBytes));
  cut(p, kPacketBytes, kFusedWorkers, std::min(chunks, kMaxChunks));
}

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(const sennit_comm_config& config)
      : where_(config.device),
        gpu_(device::gpu(where_)),
        sharing_(device::open_gpu_sharing(where_)),
        report_(sharing_->allocate_on_host(sizeof(Report))) {
    channel_.report = reinterpret_cast<Report*>(report_.get());
    channel_.timeout_ns = static_cast<uint64_t>(config.timeout_seconds * 1e9 * gpu_.properties().clock_speed);
    channel_.buffer_bytes = buffer_bytes(config);
    channel_.rank = config.rank;
    channel_.world = config.world_size;
    prepare();
  }

  device::Sharing& sharing() override { return *sharing_; }
  [[nodiscard]] size_t window_bytes() const override {
    return sizeof(Window) + size_t{3} * channel_.buffer_bytes;
  }
  Report& report() override { return *channel_.report; }

  void open(const Handle& own, const device::Memory& window) override {
    sharing_->write(&reinterpret_cast<Window*>(window.get())->name, std::as_bytes(std::span(&own.window, 1)));
  }

  std::vector<device::Memory> connect(std::span<const Handle> ranks) override {
    refuse_if_peer_access_is_off(ranks, channel_.rank);
    std::vector<device::Memory> windows = open_windows(ranks, *sharing_, channel_.windows);
    probe_peer_access(*sharing_, gpu_, dispatch(Op::kCommProbe, shape_of(channel_.world, 1)), channel_,
                      ranks);
    return windows;
  }

  void skip(void* stream) override {
    in_order(stream, [&] { launch_skip(stream, 1); });
  }

  void skip_unordered() override {
    ++unordered_skips_;
    if (!is_captured()) return;
    const uint32_t word = fault_word(Fault::kUnordered, 1U << channel_.rank);
    std::atomic_ref(channel_.report->fault).store(word, std::memory_order_release);
    sharing_->write(&channel_.windows[channel_.rank]->fault, std::as_bytes(std::span(&word, 1)));
  }

  void spoil(void* stream, std::span<uint8_t> out) override {
    constexpr unsigned kBlocks = 256;
    const SpoilParams p{channel_, out.data(), out.size()};
    const pack::LoadedKernel kernel = dispatch(Op::kCommSpoil, shape_of(channel_.world, 1));
    in_order(stream, [&] { gpu_.launch(control_launch(kernel, stream, &p, kBlocks)); });
  }

  [[nodiscard]] bool is_captured() const override { return sharing_->is_captured(); }
  bool is_running() override { return sharing_->is_running(); }

  void set_region(int owner, uint32_t slot, const Region& region) override {
    sharing_->write(&channel_.windows[channel_.rank]->regions[owner][slot],
                    std::as_bytes(std::span(&region, 1)));
  }

  void run(const Call& call) override {
    const pack::LoadedKernel kernel = choose(call);
    in_order(call.stream, [&] { launch_collective(kernel, call); });
  }

  void post_pre(const Call& call, mhc::CheckedCall& boundary, const sennit_mhc_args& args) override {
    const mhc::Params& p = boundary.params();
    boundary.footprint().workspace(args.workspace, args.workspace_bytes,
                                   mhc::workspace_needed(where_, p.type, p.tokens, p.streams, p.hidden));
    gpu_.check();
    mhc::Placement placement{
        .stream = call.stream, .sm_count = gpu_.sm_count(call.stream), .workspace = args.workspace};
    placement.timeout_ns += 2 * channel_.timeout_ns;  // the boundary stands still while a peer is late
    Call reduction = call;
    reduction.out = call.x.in(channel_.scratch());
    mhc::Params reduced = p;
    reduced.x = reduction.out.data;

    if (const pack::Shape shape = fused_shape_of(p.type, p.streams, p.hidden, channel_.world, p.tokens);
        can_fuse(shape)) {
      const pack::LoadedKernel kernel = dispatch(Op::kCommPostPre, shape);
      return in_order(call.stream, [&] {
        kernel.spec->variant >= kSm90Boundary ? launch_sm90(kernel, reduction, p, placement)
                                              : launch_portable(kernel, reduction, reduced, placement);
      });
    }
    const pack::LoadedKernel first = choose(reduction);
    const pack::LoadedKernel second =
        pack::dispatch(catalog(), static_cast<size_t>(Op::kMhcPostPre),
                       mhc::shape_of(p.type, p.streams, p.hidden, p.tokens), gpu_, placement.sm_count);
    in_order(call.stream, [&] {
      launch_collective(first, reduction);
      mhc::launch(gpu_, second, reduced, placement);
    });
  }

 private:
  // Loading or allocating can wait for the device, where a peer in this process may be waiting for us.
  void prepare() {
    for (const Op op : {Op::kCommAllReduce, Op::kCommAllGather, Op::kCommReduceScatter, Op::kCommAgree,
                        Op::kCommPostPre, Op::kCommSkip, Op::kCommSpoil, Op::kCommProbe, Op::kMhcPostPre}) {
      for (const pack::LoadedKernel& kernel : pack::load_all(catalog(), static_cast<size_t>(op), gpu_)) {
        sharing_->preload(kernel.handle);
      }
    }
    gpu_.barrier_state(nullptr);
    gpu_.timeout_flag();
  }

  // By the whole card's SMs, so that ranks on unequal partitions choose alike.
  pack::LoadedKernel dispatch(Op op, const pack::Shape& shape) {
    return pack::dispatch(catalog(), static_cast<size_t>(op), shape, gpu_, gpu_.properties().sm_count);
  }

  pack::LoadedKernel choose(const Call& call) {
    const auto bytes = static_cast<int64_t>(std::min<uint64_t>(call.bytes, SENNIT_COMM_MAX_BYTES));
    return dispatch(op_of(call.signature), shape_of(channel_.world, bytes));
  }

  template <class Launches>
  void in_order(void* stream, Launches launches) {
    sharing_->begin_ordered(stream);
    if (unordered_skips_ != 0) launch_skip(stream, unordered_skips_);
    unordered_skips_ = 0;
    launches();
    sharing_->end_ordered(stream);
  }

  Params params_for(const pack::KernelSpec& kernel, const Call& call) {
    Params p{.channel = channel_,
             .x = call.x,
             .out = call.out,
             .type = call.type,
             .units = 0,
             .chunk_units = 0,
             .chunks = 0,
             .owners = {}};
    p.channel.nonce = ++launches_;
    p.channel.header = {call.signature, source_for(call, algorithm_of(kernel))};
    p.channel.header.signature.algorithm = algorithm_of(kernel);
    return p;
  }

  void launch(const pack::LoadedKernel& kernel, void* stream, device::Argument params, unsigned blocks,
              std::optional<unsigned> shared_bytes = {}) {
    gpu_.launch({.kernel = kernel.handle,
                 .stream = stream,
                 .params = params,
                 .blocks = blocks,
                 .threads = kernel.spec->threads,
                 .shared_bytes = shared_bytes.value_or(kernel.spec->shared_bytes),
                 .programmatic = sharing_->has_programmatic_launch()});
  }

  void launch_skip(void* stream, uint64_t calls) {
    const SkipParams p{channel_, calls};
    gpu_.launch(control_launch(dispatch(Op::kCommSkip, shape_of(channel_.world, 1)), stream, &p));
  }

  void launch_collective(const pack::LoadedKernel& kernel, const Call& call) {
    Params p = params_for(*kernel.spec, call);
    cut_alike(p, algorithm_of(*kernel.spec));
    launch(kernel, call.stream, &p, p.chunks);
  }

  void launch_sm90(const pack::LoadedKernel& kernel, const Call& call, const mhc::Params& boundary,
                   const mhc::Placement& placement) {
    const mhc::sm90::Room room{std::min(placement.sm_count, kMaxFusedBlocks), kFusedSharedBytes,
                               kFusedStages};
    const std::shared_ptr<void> state = gpu_.barrier_state(call.stream);
    Sm90FusedParams p{mhc::sm90_arguments(gpu_, boundary, placement, state.get(), room),
                      params_for(*kernel.spec, call)};
    p.exchange.channel.header.signature.fused = 1;
    cut_fused(p.exchange, algorithm_of(*kernel.spec));
    launch(kernel, call.stream, &p, p.boundary.plan.blocks, p.boundary.plan.shared_bytes);
  }

  void launch_portable(const pack::LoadedKernel& kernel, const Call& call, const mhc::Params& boundary,
                       mhc::Placement placement) {
    Params exchange = params_for(*kernel.spec, call);
    exchange.channel.header.signature.fused = 2;
    cut_alike(exchange, algorithm_of(*kernel.spec));
    placement.sm_count = std::min<int>(placement.sm_count, kMaxChunks / mhc::portable::kBlocksPerSm);
    const std::shared_ptr<void> state = gpu_.barrier_state(call.stream);
    PortableFusedParams p{mhc::portable_arguments(gpu_, boundary, placement, state.get(), exchange.chunks),
                          exchange};
    p.exchange.chunks = p.boundary.schedule.blocks;
    launch(kernel, call.stream, &p, p.exchange.chunks);
  }

  DLDevice where_;
  device::Device& gpu_;
  std::unique_ptr<device::GpuSharing> sharing_;
  device::Memory report_;
  Channel channel_{};
  uint32_t launches_ = 0;
  uint64_t unordered_skips_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_gpu_backend(const sennit_comm_config& config) {
  return std::make_unique<GpuBackend>(config);
}

}  // namespace sennit::comm

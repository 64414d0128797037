#include "ops/comm/communicator.h"

#include "core/status.h"
#include "ops/comm/fault.h"

namespace sennit::comm {
namespace {

static_assert(kMaxRanks == SENNIT_COMM_MAX_RANKS);

sennit_comm_config checked(sennit_comm_config config) {
  constexpr double kLongestTimeout = 1e6;
  if (config.world_size < 1 || config.world_size > kMaxRanks) {
    fail(SENNIT_INVALID_VALUE, "world_size: expected 1 to {}, got {}", kMaxRanks, config.world_size);
  }
  if (config.rank < 0 || config.rank >= config.world_size) {
    fail(SENNIT_INVALID_VALUE, "rank: expected 0 to {}, got {}", config.world_size - 1, config.rank);
  }
  if (config.max_bytes > SENNIT_COMM_MAX_BYTES) {
    fail(SENNIT_INVALID_VALUE, "max_bytes: expected at most {}, got {}", SENNIT_COMM_MAX_BYTES,
         config.max_bytes);
  }
  if (!(config.timeout_seconds > 0 && config.timeout_seconds <= kLongestTimeout)) {
    fail(SENNIT_INVALID_VALUE, "timeout_seconds: expected more than 0 and at most {}, got {}",
         kLongestTimeout, config.timeout_seconds);
  }
  return config;
}

}  // namespace

// The config's `interrupted` runs within a call, and may run a signal handler that makes another.
class Communicator::Exclusive {
 public:
  explicit Exclusive(Communicator& comm) : comm_(comm) {
    if (comm.holder_ == std::this_thread::get_id())
      fail(SENNIT_UNSUPPORTED, "comm: this thread is waiting in one of its calls");
    comm.mutex_.lock();
    comm.holder_ = std::this_thread::get_id();
  }
  Exclusive(const Exclusive&) = delete;
  Exclusive& operator=(const Exclusive&) = delete;
  ~Exclusive() {
    comm_.holder_ = std::thread::id();
    comm_.mutex_.unlock();
  }

 private:
  Communicator& comm_;
};

Communicator::Communicator(const sennit_comm_config& config)
    : config_(checked(config)),
      backend_(config.device.device_type == kDLCPU ? make_cpu_backend(config_) : make_gpu_backend(config_)),
      window_(backend_->sharing().allocate(backend_->window_bytes())),
      handle_(Handle::of(config_, publish_window(window_), window_.get(), backend_->window_bytes())) {
  backend_->open(handle_, window_);
  try {
    handle_.exported = backend_->sharing().export_memory(window_.get(), handle_.bytes, -1);
    handle_.is_exported = 1;
  } catch (const Error& error) {  // ranks in this process need no export, and others will say what is lacking
    if (error.status() != SENNIT_UNSUPPORTED) throw;
  }
}

void Communicator::connect(const sennit_comm_handle* handles) {
  const Exclusive exclusive(*this);
  if (!peers_.empty()) fail(SENNIT_INVALID_VALUE, "comm: it has been connected already");
  std::vector<Handle> peers;
  for (int rank = 0; rank < config_.world_size; ++rank) {
    const Handle& peer = peers.emplace_back(Handle::read(handles[rank], "handles"));
    if (peer.rank != rank || peer.world != config_.world_size || peer.region != 0 ||
        (rank == config_.rank && peer.window != handle_.window)) {
      fail(SENNIT_INVALID_VALUE,
           "handles[{}]: expected that of rank {} of this group of {}, got rank {} of {}", rank, rank,
           config_.world_size, peer.rank, peer.world);
    }
    if (peer.max_bytes != config_.max_bytes || peer.device.device_type != config_.device.device_type) {
      fail(SENNIT_INVALID_VALUE, "max_bytes and device: rank {} has {} and {}, but rank {} has {} and {}",
           config_.rank, config_.max_bytes, device_name(config_.device), rank, peer.max_bytes,
           device_name(peer.device));
    }
  }
  windows_ = backend_->connect(peers);
  peers_ = std::move(peers);
}

void Communicator::disconnect() {
  const Exclusive exclusive(*this);
  if (backend_->is_captured()) fail(SENNIT_UNSUPPORTED, "comm: a graph still holds one of its calls");
  if (backend_->is_running()) fail(SENNIT_UNSUPPORTED, "comm: one of its calls has yet to finish");
  attached_.clear();
  windows_.clear();
}

void Communicator::expect_connected() const {
  if (windows_.empty()) fail(SENNIT_INVALID_VALUE, "comm: it is not connected");
}

void Communicator::expect_region(const Handle& region) const {
  expect_connected();
  if (region.region == 0 || region.rank < 0 || region.rank >= config_.world_size ||
      region.window != peers_[region.rank].window) {
    fail(SENNIT_INVALID_VALUE, "handle: expected one that a rank of this group has registered");
  }
}

Handle Communicator::register_region(const uint8_t* data, size_t bytes, int fd) {
  const Exclusive exclusive(*this);
  expect_connected();
  if (bytes == 0) fail(SENNIT_INVALID_VALUE, "bytes: expected at least 1, got 0");
  if (regions_.size() == kMaxRegions)
    fail(SENNIT_UNSUPPORTED, "{} buffers are registered already", kMaxRegions);
  Handle region = Handle::of(config_, handle_.window, data, bytes);
  // GPU memory that cannot be exported is out of peer access too, and so of no use to a rank in this process.
  if (config_.device.device_type != kDLCPU || !std::ranges::all_of(peers_, &Handle::is_local)) {
    region.exported = backend_->sharing().export_memory(data, bytes, fd);
    region.is_exported = 1;
  }
  const auto slot_is_taken = [this](const OwnRegion& own) {
    return own.id % kMaxRegions == registrations_ % kMaxRegions;
  };
  do ++registrations_;
  while (registrations_ == 0 || std::ranges::any_of(regions_, slot_is_taken));
  region.region = registrations_;
  regions_.push_back({region.address, bytes, backend_->sharing().allocation_id(data), region.region});
  return region;
}

void Communicator::attach(const Handle& region) {
  const Exclusive exclusive(*this);
  expect_region(region);
  if (region.rank == config_.rank) return;
  const device::Memory memory = open_memory(region, backend_->sharing());
  backend_->set_region(region.rank, region.region % kMaxRegions, {memory.get(), region.region});
  attached_[{region.rank, region.region}] = memory;
}

void Communicator::release(const Handle& region) {
  const Exclusive exclusive(*this);
  expect_region(region);
  if (region.rank == config_.rank) {
    std::erase_if(regions_, [&](const OwnRegion& own) { return own.id == region.region; });
  } else if (const auto found = attached_.find({region.rank, region.region}); found != attached_.end()) {
    backend_->set_region(region.rank, region.region % kMaxRegions, {});
    attached_.erase(found);
  }
}

// Peers still map the old memory if the allocation was freed and another took its address.
Source Communicator::find_source(const Call& call) {
  const auto address = reinterpret_cast<uintptr_t>(call.x.data());
  for (const OwnRegion& own : regions_) {
    const uintptr_t offset = address - own.address;
    if (address < own.address || offset + call.x.size() > own.bytes || offset > UINT32_MAX) continue;
    if (backend_->sharing().allocation_id(call.x.data()) == own.allocation) {
      return {own.id, static_cast<uint32_t>(offset)};
    }
  }
  return {};
}

void Communicator::check() {
  try {
    throw_if_failed(backend_->report(), config_);
  } catch (const Error&) {
    reported_ = true;
    throw;
  }
}

void Communicator::report() {
  if (!reported_) check();
}

// A communicator that has failed pairs no more calls, and needs no count.
void Communicator::skip(std::optional<void*> stream) {
  const Exclusive exclusive(*this);
  expect_connected();
  if (std::atomic_ref(backend_->report().fault).load() != 0) return;
  if (stream) return backend_->skip(*stream);
  backend_->skip_unordered();
  check();
}

template <class Launch>
void Communicator::take_turn(Call& call, Launch launch) {
  const Exclusive exclusive(*this);
  expect_connected();
  check();
  if (call.bytes == 0) return backend_->skip(call.stream);
  call.source = find_source(call);
  launch();
  if (config_.device.device_type == kDLCPU) check();
}

void Communicator::run(Collective collective, const sennit_comm_args& args) {
  Call call = check_call(collective, args, config_);
  take_turn(call, [&] { backend_->run(call); });
}

void Communicator::agree(Collective collective, const sennit_comm_args& args) {
  Call call = describe_call(collective, args, config_);
  call.signature.algorithm = Algorithm::kElsewhere;
  take_turn(call, [&] { backend_->run(call); });
}

void Communicator::spoil(const sennit_comm_args& args) {
  const std::span<uint8_t> out = check_output(args, config_);
  const Exclusive exclusive(*this);
  expect_connected();
  if (!out.empty()) backend_->spoil(args.stream, out);
}

void Communicator::post_pre(const sennit_mhc_args& args) {
  mhc::CheckedCall boundary(mhc::Op::kPostPre, args);
  Call call = check_boundary_call(Collective::kPostPre, args, std::nullopt, boundary.params(), config_);
  take_turn(call, [&] { backend_->post_pre(call, boundary, args); });
}

void Communicator::post_pre_sharded(const sennit_mhc_args& args, std::optional<Dims> sizes) {
  ShardedBoundary boundary(args, sizes, config_);
  take_turn(boundary.scatter(), [&] { backend_->post_pre_sharded(boundary, args); });
}

}  // namespace sennit::comm

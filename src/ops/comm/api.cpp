// The C entry points.
#include <sennit/comm.h>

#include "core/status.h"
#include "ops/comm/registry.h"

namespace sennit::comm {
namespace {

template <class Body>
sennit_status with(sennit_comm id, Body body) {
  return guarded([&] { body(*registry::find(id)); });
}

sennit_comm_args read_args(const sennit_comm_args* args) {
  return read_struct(args, "args", offsetof(sennit_comm_args, dim) + sizeof(int32_t));
}

sennit_status run(sennit_comm id, Collective collective, const sennit_comm_args* args) {
  return with(id, [=](Communicator& comm) { comm.run(collective, read_args(args)); });
}

Handle read_handle(const sennit_comm_handle* handle) {
  return Handle::read(required(handle, "handle"), "handle");
}

}  // namespace
}  // namespace sennit::comm

using namespace sennit;
using comm::Collective;
using comm::Communicator;

sennit_status sennit_comm_create(const sennit_comm_config* config, sennit_comm* comm,
                                 sennit_comm_handle* handle) {
  return guarded([=] {
    constexpr size_t kFirstSize = offsetof(sennit_comm_config, timeout_seconds) + sizeof(double);
    sennit_comm& id = required(comm, "comm");
    sennit_comm_handle& opaque = required(handle, "handle");
    const auto made = std::make_shared<Communicator>(read_struct(config, "config", kFirstSize));
    id = comm::registry::add(made);
    opaque = made->handle().written();
  });
}

sennit_status sennit_comm_connect(sennit_comm comm, const sennit_comm_handle* handles) {
  return comm::with(comm, [=](Communicator& own) { own.connect(&required(handles, "handles")); });
}

sennit_status sennit_comm_disconnect(sennit_comm comm) {
  return comm::with(comm, [](Communicator& own) { own.disconnect(); });
}

sennit_status sennit_comm_destroy(sennit_comm comm) {
  return guarded([=] { comm::registry::remove(comm); });
}

sennit_status sennit_comm_check(sennit_comm comm) {
  return comm::with(comm, [](Communicator& own) { own.check(); });
}

sennit_status sennit_comm_report(sennit_comm comm) {
  return comm::with(comm, [](Communicator& own) { own.report(); });
}

sennit_status sennit_comm_register(sennit_comm comm, const void* data, size_t bytes, int32_t fd,
                                   sennit_comm_handle* handle) {
  return comm::with(comm, [=](Communicator& own) {
    sennit_comm_handle& opaque = required(handle, "handle");
    opaque = own.register_region(&required(static_cast<const uint8_t*>(data), "data"), bytes, fd).written();
  });
}

sennit_status sennit_comm_attach(sennit_comm comm, const sennit_comm_handle* handle) {
  return comm::with(comm, [=](Communicator& own) { own.attach(comm::read_handle(handle)); });
}

sennit_status sennit_comm_release(sennit_comm comm, const sennit_comm_handle* handle) {
  return comm::with(comm, [=](Communicator& own) { own.release(comm::read_handle(handle)); });
}

sennit_status sennit_comm_all_reduce(sennit_comm comm, const sennit_comm_args* args) {
  return comm::run(comm, Collective::kAllReduce, args);
}

sennit_status sennit_comm_all_gather(sennit_comm comm, const sennit_comm_args* args) {
  return comm::run(comm, Collective::kAllGather, args);
}

sennit_status sennit_comm_reduce_scatter(sennit_comm comm, const sennit_comm_args* args) {
  return comm::run(comm, Collective::kReduceScatter, args);
}

sennit_status sennit_comm_post_pre(sennit_comm comm, const sennit_mhc_args* args) {
  return comm::with(comm, [=](Communicator& own) { own.post_pre(mhc::read_args(args)); });
}

sennit_status sennit_comm_post_pre_sharded(sennit_comm comm, const sennit_mhc_args* args,
                                           const int64_t* sizes, size_t size_count) {
  return comm::with(comm, [=](Communicator& own) {
    own.post_pre_sharded(mhc::read_args(args), comm::read_sizes(sizes, size_count));
  });
}

sennit_status sennit_comm_skip(sennit_comm comm) {
  return comm::with(comm, [](Communicator& own) { own.skip(std::nullopt); });
}

sennit_status sennit_comm_skip_on(sennit_comm comm, void* stream) {
  return comm::with(comm, [=](Communicator& own) { own.skip(stream); });
}

sennit_status sennit_comm_agree(sennit_comm comm, int32_t op, const sennit_comm_args* args) {
  static_assert(static_cast<int>(Collective::kPostPreSharded) == SENNIT_COMM_POST_PRE_SHARDED);
  return comm::with(comm, [=](Communicator& own) {
    if (op < 0 || op > SENNIT_COMM_POST_PRE_SHARDED)
      fail(SENNIT_INVALID_VALUE, "op: expected 0 to 4, got {}", op);
    own.agree(static_cast<Collective>(op), comm::read_args(args));
  });
}

sennit_status sennit_comm_spoil(sennit_comm comm, const sennit_comm_args* args) {
  return comm::with(comm, [=](Communicator& own) { own.spoil(comm::read_args(args)); });
}

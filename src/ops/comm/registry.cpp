#include "ops/comm/registry.h"

#include <pthread.h>

#include "core/status.h"

namespace sennit::comm::registry {
namespace {

using Communicators = std::vector<std::shared_ptr<Communicator>>;

struct Registry {
  std::mutex mutex;
  std::map<sennit_comm, std::shared_ptr<Communicator>> open;
  Communicators removed;
  std::map<int64_t, Error> unreported;  // the first on each device, of communicators that have been freed
  sennit_comm last = 0;
  sennit_comm last_inherited = 0;
};

// Never destroyed: by then the driver may have gone. A forked child starts a new one, so that it can neither
// call nor free what its parent is using.
Registry& current() {
  static Registry* all = [] {
    pthread_atfork(nullptr, nullptr, [] {
      const sennit_comm last = all->last;
      all = new Registry;
      all->last = all->last_inherited = last;
    });
    return new Registry;
  }();
  return *all;
}

int64_t key_of(DLDevice device) { return bits_as<int64_t>(device); }

auto entry_of(Registry& all, sennit_comm id) {
  const auto found = all.open.find(id);
  if (found != all.open.end()) return found;
  if (id != 0 && id <= all.last_inherited)
    fail(SENNIT_INVALID_VALUE, "comm: it belongs to the process that this one was forked from");
  fail(SENNIT_INVALID_VALUE, "comm: expected an open communicator, got {}", id);
}

// Freeing can wait for the device, so it happens after the lock is released.
void free_removed(Registry& all) {
  Communicators freed;
  const std::scoped_lock lock(all.mutex);
  std::erase_if(all.removed, [&](const std::shared_ptr<Communicator>& comm) {
    if (comm->is_captured()) return false;
    try {
      freed.emplace_back(comm)->report();
    } catch (const Error& error) {
      all.unreported.emplace(key_of(comm->handle().device), error);
    }
    return true;
  });
}

}  // namespace

sennit_comm add(std::shared_ptr<Communicator> comm) {
  Registry& all = current();
  free_removed(all);
  const std::scoped_lock lock(all.mutex);
  all.open[++all.last] = std::move(comm);
  return all.last;
}

std::shared_ptr<Communicator> find(sennit_comm id) {
  Registry& all = current();
  const std::scoped_lock lock(all.mutex);
  return entry_of(all, id)->second;
}

void remove(sennit_comm id) {
  Registry& all = current();
  {
    const std::scoped_lock lock(all.mutex);
    const auto entry = entry_of(all, id);
    all.removed.push_back(entry->second);
    all.open.erase(entry);
  }
  free_removed(all);
}

void report(DLDevice device) {
  Registry& all = current();
  const std::scoped_lock lock(all.mutex);
  if (const auto kept = all.unreported.extract(key_of(device))) throw Error(kept.mapped());
  const auto report_if_there = [&](Communicator& comm) {
    if (key_of(comm.handle().device) == key_of(device)) comm.report();
  };
  for (const auto& comm : all.removed) report_if_there(*comm);
  for (const auto& [id, comm] : all.open) report_if_there(*comm);
}

}  // namespace sennit::comm::registry

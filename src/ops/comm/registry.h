// The process's communicators, by the ids that name them.
#pragma once

#include "ops/comm/communicator.h"

namespace sennit::comm::registry {

sennit_comm add(std::shared_ptr<Communicator> comm);

// The caller's pointer keeps it alive, so that another thread may remove it meanwhile.
std::shared_ptr<Communicator> find(sennit_comm id);

// It lives on while a graph holds one of its calls, and a later `add` or `remove` then frees it.
void remove(sennit_comm id);

// Throws a failure on that device that nothing has thrown yet, even if its communicator has been removed.
void report(DLDevice device);

}  // namespace sennit::comm::registry

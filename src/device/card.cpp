#include "device/card.h"

#include "core/status.h"
#include "core/tensor.h"

namespace sennit::device {

Card::Card(DLDevice where)
    : where_(where), states_([this](size_t bytes) { return allocate_zeroed(bytes, Place::kDevice); }) {}

void* Card::barrier_state(void* stream) {
  const auto [graph, id] = inspect(stream);
  if (graph == nullptr) return states_.for_stream(id);
  std::unique_ptr<StatePool::Lease> lease = states_.lease();
  void* state = lease->state();
  give_to_graph(graph, std::move(lease));
  return state;
}

uint32_t* Card::timeout_flag() {
  std::call_once(flag_made_, [this] {
    flag_ = reinterpret_cast<uint32_t*>(allocate_zeroed(sizeof(uint32_t), Place::kHost));
  });
  return flag_;
}

void Card::check() {
  uint32_t* word = flag_;
  if (word == nullptr) return;
  const std::atomic_ref flag(*word);
  if (flag.load(std::memory_order_relaxed) == 0 || flag.exchange(0) == 0) return;
  fail(SENNIT_TIMEOUT, "{}: a wait ran out in an earlier Sennit kernel, whose outputs are not valid",
       device_name(where_));
}

std::byte* Card::allocate_zeroed(size_t bytes, Place place) {
  void* memory = nullptr;
  aside([&] {
    memory = allocate(bytes, place);
    if (place == Place::kHost) {
      std::memset(memory, 0, bytes);
      return;
    }
    try {
      on_side_stream([&](void* stream) { zero(stream, memory, bytes); });
    } catch (...) {
      release(memory, place);
      throw;
    }
  });
  return static_cast<std::byte*>(memory);
}

void Card::write(void* to, std::span<const std::byte> bytes) {
  aside([&] { on_side_stream([&](void* stream) { copy(stream, to, bytes); }); });
}

void Card::fail_capture() {
  fail(SENNIT_DEVICE_ERROR, "stream: an earlier call has invalidated its capture");
}

void Card::on_side_stream(const std::function<void(void*)>& work) {
  const std::shared_ptr<void> stream = make_stream();
  work(stream.get());
  synchronize(stream.get());
}

}  // namespace sennit::device

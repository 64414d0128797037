#include "device/card.h"

#include "core/status.h"
#include "core/tensor.h"

namespace sennit::device {

std::shared_ptr<void> Card::barrier_state(void* stream) {
  const auto [graph, id] = inspect(stream);
  if (graph == nullptr) return states_.for_stream(stream, id);
  std::shared_ptr<void> state = states_.for_graph();
  give_to_graph(graph, state);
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

void Card::overwrite(std::span<void* const> places, std::span<const std::byte> bytes) {
  on_side_stream([&](void* stream) {
    for (void* place : places) copy(stream, place, bytes);
  });
}

Memory Card::owned(void* address, std::function<void()> release) {
  const auto deleter = [this, release = std::move(release)](uint8_t*) {
    try {
      aside(release);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a driver that has gone took the memory along
    }
  };
  return {static_cast<uint8_t*>(address), deleter};
}

std::shared_ptr<void> Card::make_event() {
  void* event = nullptr;
  aside([&] { event = create_event(); });
  return owned(event, [this, event] { destroy_event(event); });
}

void Card::fail_capture() {
  fail(SENNIT_DEVICE_ERROR, "stream: an earlier call has invalidated its capture");
}

void Card::on_side_stream(const std::function<void(void*)>& work) {
  aside([&] {
    const std::shared_ptr<void> stream = make_stream();
    work(stream.get());
    synchronize(stream.get());
  });
}

}  // namespace sennit::device

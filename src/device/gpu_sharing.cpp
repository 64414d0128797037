#include <optional>

#include "core/status.h"
#include "device/card.h"

namespace sennit::device {
namespace {

class CardSharing final : public GpuSharing {
 public:
  explicit CardSharing(Card& gpu) : gpu_(gpu), last_launch_(gpu.make_event()) {}

  Memory allocate(size_t bytes) override { return allocate_in(Place::kPeers, bytes); }
  Memory allocate_on_host(size_t bytes) override { return allocate_in(Place::kHost, bytes); }

  // A handle stands for a whole allocation, of which a caching allocator's tensor is a part.
  Exported export_memory(const uint8_t* data, size_t bytes, int /*fd*/) override {
    Exported exported{};
    share([&] {
      const std::span<const uint8_t> whole = gpu_.allocation_of(data);
      exported.offset = data - whole.data();
      if (bytes > whole.size() - exported.offset)
        fail(SENNIT_UNSUPPORTED, "data: its {} bytes span several allocations", bytes);
      exported.handle = gpu_.export_allocation(whole.data());
    });
    return exported;
  }

  Memory import_memory(const Exported& exported, size_t /*bytes*/) override {
    void* base = nullptr;
    share([&] { base = gpu_.import_allocation(exported.handle); });
    return gpu_.owned(static_cast<uint8_t*>(base) + exported.offset,
                      [&gpu = gpu_, base] { gpu.close_import(base); });
  }

  void reach(DLDevice peer) override {
    if (&card(peer) != &gpu_) share([&] { gpu_.enable_peer(peer.device_id); });
  }

  uint64_t allocation_id(const void* data) override { return gpu_.allocation_id(data); }
  void write(void* to, std::span<const std::byte> bytes) override { gpu_.overwrite({&to, 1}, bytes); }
  void on_side_stream(const std::function<void(void*)>& work) override { gpu_.on_side_stream(work); }

  void preload(Kernel kernel) override {
    gpu_.aside([&] { gpu_.preload(kernel); });
  }

  [[nodiscard]] bool has_programmatic_launch() const override { return gpu_.has_programmatic_launch(); }

  // An event after each launch, because by the next one the stream may be gone or capturing.
  void begin_ordered(void* stream) override {
    const auto [graph, id] = gpu_.inspect(stream);
    capturing_ = graph != nullptr;
    if (capturing_) return gpu_.give_to_graph(graph, graphs_);
    if (last_stream_ && id != *last_stream_) gpu_.wait(stream, last_launch_.get());
    last_stream_ = id;
  }

  void end_ordered(void* stream) override {
    if (!capturing_) gpu_.record(last_launch_.get(), stream);
  }

  [[nodiscard]] bool is_captured() const override { return graphs_.use_count() > 1; }
  bool is_running() override { return !gpu_.has_passed(last_launch_.get()); }

 private:
  Memory allocate_in(Place place, size_t bytes) {
    void* memory = gpu_.allocate_zeroed(bytes, place);
    return gpu_.owned(memory, [&gpu = gpu_, memory, place] { gpu.release(memory, place); });
  }

  // For calls whose failure only means that the memory must travel some other way.
  void share(const std::function<void()>& work) {
    try {
      gpu_.aside(work);
    } catch (const Error& error) {
      throw Error(SENNIT_UNSUPPORTED, error.what());
    }
  }

  Card& gpu_;
  std::shared_ptr<void> last_launch_;
  std::shared_ptr<void> graphs_ = std::make_shared<char>();  // each captured launch shares it
  std::optional<uint64_t> last_stream_;
  bool capturing_ = false;
};

}  // namespace

std::unique_ptr<GpuSharing> open_gpu_sharing(DLDevice device) {
  return std::make_unique<CardSharing>(card(device));
}

}  // namespace sennit::device

// Streams, their masks, events and capture.
#include <algorithm>
#include <bit>
#include <list>
#include <map>
#include <utility>

#include "machine.h"

namespace sennit::device::hip {
namespace {

constexpr hipStreamCaptureMode kCaptureGlobal{0};
constexpr hipStreamCaptureStatus kCaptureInvalidated{2};

struct UserObject {
  void* data;
  hipHostFn_t destroy;
};

struct Graph {
  std::vector<Work> nodes;
  std::vector<UserObject*> owned;
  bool broken = false;
};

struct Stream {
  int device;
  unsigned long long id;
  std::vector<uint32_t> mask;
  Graph* capturing = nullptr;
  int waits = 0;
};

struct Event {
  int device;
};

auto& streams = *new std::list<Stream>;
thread_local hipStreamCaptureMode capture_mode = kCaptureGlobal;

std::vector<uint32_t> whole_card() {
  const int cus = model_of(current_device).cus;
  std::vector<uint32_t> mask((cus + 31) / 32);
  for (int cu = 0; cu < cus; ++cu) mask[cu / 32] |= 1U << cu % 32;
  return mask;
}

Stream* make_stream(std::vector<uint32_t> mask) {
  static unsigned long long made = 0;
  return &streams.emplace_back(Stream{current_device, ++made, std::move(mask)});
}

Stream& made_stream(hipStream_t handle) {
  const auto found = std::ranges::find(streams, handle, [](Stream& stream) -> void* { return &stream; });
  require(found != streams.end(), "no such stream", kInvalidHandle);
  return *found;
}

Stream& stream_of(hipStream_t handle) {
  static auto& defaults = *new std::map<int, Stream*>;
  if (reinterpret_cast<uintptr_t>(handle) <= kLegacyStream) {
    Stream*& stream = defaults[current_device];
    return *(stream = stream != nullptr ? stream : make_stream(whole_card()));
  }
  Stream& stream = made_stream(handle);
  require(stream.device == current_device, "the stream's device is not current", kInvalidHandle);
  return stream;
}

}  // namespace

Work submit(hipStream_t stream, Work work) {
  Graph* graph = stream_of(stream).capturing;
  if (graph == nullptr) return work;
  graph->nodes.push_back(std::move(work));
  return {};
}

int cus_of(hipStream_t stream) {
  int cus = 0;
  for (const uint32_t word : stream_of(stream).mask) cus += std::popcount(word);
  return cus;
}

void require_no_capture() {
  for (const Stream& stream : streams) {
    if (capture_mode == kCaptureRelaxed || stream.capturing == nullptr) continue;
    stream.capturing->broken = true;
    require(false, "the call has broken a capture", kCaptureUnsupported);
  }
}

extern "C" void hip_double_begin_capture(void* stream) {
  serve(__func__, [&] { made_stream(stream).capturing = new Graph; });
}

extern "C" void* hip_double_end_capture(void* stream) {
  Graph* graph = nullptr;
  serve(__func__, [&] { graph = std::exchange(made_stream(stream).capturing, nullptr); });
  if (graph == nullptr || !graph->broken) return graph;
  hip_double_destroy_graph(graph);
  return nullptr;
}

extern "C" int hip_double_replay(void* graph) {
  return std::ranges::all_of(static_cast<Graph*>(graph)->nodes, &Work::operator()) ? 0 : 1;
}

extern "C" void hip_double_destroy_graph(void* graph) {
  for (UserObject* object : static_cast<Graph*>(graph)->owned) hipUserObjectRelease(object, 1);
  delete static_cast<Graph*>(graph);
}

extern "C" int hip_double_waits_of(void* stream) {
  const std::scoped_lock lock(serving);
  return made_stream(stream).waits;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  return serve(__func__, [&] {
    require(flags == kStreamNonBlocking, "the stream would wait for the default stream");
    *stream = make_stream(whole_card());
    ++live_objects;
  });
}

hipError_t hipExtStreamCreateWithCUMask(hipStream_t* stream, uint32_t words, const uint32_t* bits) {
  return serve(__func__, [&] {
    const Model& model = model_of(current_device);
    std::vector<uint32_t> mask = whole_card();
    require(words == mask.size(), "the mask's size is not the card's");
    std::vector<int> shares(model.chiplets);
    for (int cu = 0; cu < model.cus; ++cu) shares[cu % model.chiplets] += bits[cu / 32] >> cu % 32 & 1;
    require(std::ranges::min(shares) > 0, "a chiplet would have no CU for its blocks");
    for (uint32_t i = 0; i < words; ++i) require((bits[i] & ~mask[i]) == 0, "the card has no such CU");
    *stream = make_stream({bits, bits + words});
    ++live_objects;
  });
}

hipError_t hipExtStreamGetCUMask(hipStream_t stream, uint32_t words, uint32_t* bits) {
  return serve(__func__, [&] {
    require(reinterpret_cast<uintptr_t>(stream) != kLegacyStream, "HIP would read from this name");
    require(words >= stream_of(stream).mask.size(), "no room for the mask");
    std::ranges::copy(stream_of(stream).mask, bits);
  });
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  return serve(__func__, [&] {
    streams.remove_if([gone = &made_stream(stream)](const Stream& one) { return &one == gone; });
    --live_objects;
  });
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  return serve(__func__, [&] {
    require_no_capture();
    require(stream_of(stream).capturing == nullptr, "the stream is being captured", kCaptureUnsupported);
  });
}

hipError_t hipStreamGetId(hipStream_t stream, unsigned long long* id) {
  return serve(__func__, [&] { *id = stream_of(stream).id; });
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned /*flags*/) {
  return serve(__func__, [&] {
    *event = new Event{current_device};
    ++live_objects;
  });
}

hipError_t hipEventDestroy(hipEvent_t event) {
  return serve(__func__, [&] {
    delete static_cast<Event*>(event);
    --live_objects;
  });
}

hipError_t hipEventQuery(hipEvent_t /*event*/) {
  return serve(__func__, [] {});
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return serve(__func__, [&] {
    require(static_cast<Event*>(event)->device == stream_of(stream).device, "the event is another device's");
    require(stream_of(stream).capturing == nullptr, "the event would belong to a capture");
  });
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t /*event*/, unsigned flags) {
  return serve(__func__, [&] {
    require(flags == 0 && stream_of(stream).capturing == nullptr, "a capture would wait for work outside it");
    ++stream_of(stream).waits;
  });
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return serve(__func__, [&] { std::swap(*mode, capture_mode); });
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long* /*id*/, hipGraph_t* captured,
                                      const hipGraphNode_t** /*last_nodes*/, size_t* /*count*/) {
  return serve(__func__, [&] {
    Graph* graph = stream_of(stream).capturing;
    *status = graph == nullptr ? kNotCapturing : graph->broken ? kCaptureInvalidated : kCapturing;
    if (*status == kCapturing) *captured = graph;
  });
}

hipError_t hipUserObjectCreate(hipUserObject_t* object, void* data, hipHostFn_t destroy, unsigned count,
                               unsigned flags) {
  return serve(__func__, [&] {
    require(count == 1 && flags == kNoDestructorSync, "the double serves one reference, with the one flag");
    *object = new UserObject{data, destroy};
  });
}

hipError_t hipUserObjectRelease(hipUserObject_t handle, unsigned /*count*/) {
  const auto* object = static_cast<UserObject*>(handle);
  object->destroy(object->data);
  delete object;
  return kSuccess;
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count,
                                    unsigned flags) {
  return serve(__func__, [&] {
    require(count == 1 && flags == kMoveUserObject, "the caller's reference would never be released");
    static_cast<Graph*>(graph)->owned.push_back(static_cast<UserObject*>(object));
  });
}

}  // namespace sennit::device::hip

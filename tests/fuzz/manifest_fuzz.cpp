// Any bytes give a record or a sennit::Error, and what was read is written back in a form that reads alike.
#include <cstdlib>

#include "core/status.h"
#include "pack/runtime/manifest.h"

namespace {

template <class Parse>
void round_trip(std::string_view text, Parse parse) {
  std::string written;
  try {
    written = sennit::pack::to_text(parse(text, "fuzz"));
  } catch (const sennit::Error&) {
    return;
  }
  if (sennit::pack::to_text(parse(written, "fuzz")) != written) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  round_trip(text, sennit::pack::parse_manifest);
  round_trip(text, sennit::pack::parse_receipt);
  return 0;
}

// Any bytes give a code object or a sennit::Error.
#include "core/status.h"
#include "pack/object/code_object.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    sennit::pack::read_code_object({reinterpret_cast<const char*>(data), size});
  } catch (const sennit::Error&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}

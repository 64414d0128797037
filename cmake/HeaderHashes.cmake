# Run as a script: writes OUTPUT, which defines sennit::pack::compiled_headers() for the headers in SOURCES.
file(GLOB_RECURSE headers RELATIVE ${SOURCES} ${SOURCES}/*.h)
foreach(header IN LISTS headers)
  # Comments, white space and includes lay nothing out, so a pack outlives a change of them.
  file(READ ${SOURCES}/${header} text)
  string(REGEX REPLACE "(//|#include)[^\n]*|[ \t\r\n]+" "" code "${text}")
  string(SHA256 hash "${code}")
  string(APPEND rows "      {\"${header}\", \"${hash}\"},\n")
endforeach()

file(WRITE ${OUTPUT} "// Written by cmake/HeaderHashes.cmake.
#include \"pack/runtime/layout.h\"

std::span<const sennit::pack::HeaderHash> sennit::pack::compiled_headers() {
  static constexpr HeaderHash kHeaders[] = {
${rows}  };
  return kHeaders;
}
")

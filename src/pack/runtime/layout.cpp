#include "pack/runtime/layout.h"

#include <fmt/ranges.h>

#include <set>

#include "core/status.h"
#include "pack/sha256.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

// As cmake/HeaderHashes.cmake takes it.
std::string hash_of_code(std::string_view header) {
  std::string code;
  for (const std::string_view line : split(header, '\n'))
    code += line.substr(0, std::min(line.find("//"), line.find("#include")));
  std::erase_if(code, [](char c) { return c == ' ' || c == '\t' || c == '\r'; });
  return sha256(code);
}

template <class HashHeader>
std::string layout(const OpSpec& op, HashHeader hash_header) {
  std::set<std::string> hashes;
  for (const std::string& header : op.layout_headers) hashes.emplace(hash_header(header));
  std::string text = fmt::format("{}\n", fmt::join(hashes, " "));
  for (const KernelSpec& kernel : op.kernels) {
    text += fmt::format("{} {} {} {}\n", kernel.entry_point(), kernel.threads, kernel.shared_bytes,
                        fmt::join(kernel.defines, " "));
  }
  return sha256(text);
}

}  // namespace

std::string library_layout(const OpSpec& op) {
  return layout(op, [&](const std::string& header) {
    const std::span<const HeaderHash> headers = compiled_headers();
    const auto found = std::ranges::find(headers, header, &HeaderHash::path);
    if (found == headers.end())
      fail(SENNIT_INTERNAL_ERROR, "{}: there is no layout header {}", op.name, header);
    return found->sha256;
  });
}

std::string source_layout(const OpSpec& op, const fs::path& sources) {
  return layout(op, [&](const std::string& header) {
    return hash_of_code(read_file(sources / header, kMostSourceBytes));
  });
}

}  // namespace sennit::pack

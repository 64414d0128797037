#include "pack/release.h"

#include <fmt/format.h>

#include <charconv>

namespace sennit::pack {

std::string Release::name() const { return fmt::format("{}.{}", major, minor); }

std::optional<Release> compiler_release(std::string_view version) {
  const char* end = version.data() + version.size();
  for (const std::string_view word : {"release ", "version "}) {
    const size_t at = version.find(word);
    if (at == std::string_view::npos) continue;
    Release release{};
    const auto [dot, error] = std::from_chars(version.data() + at + word.size(), end, release.major);
    if (error != std::errc() || dot == end || *dot != '.') continue;
    if (std::from_chars(dot + 1, end, release.minor).ec == std::errc()) return release;
  }
  return std::nullopt;
}

Release driver_release(int version) { return {version / 1000, version % 1000 / 10}; }

}  // namespace sennit::pack

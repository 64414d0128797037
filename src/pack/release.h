// The release of a compiler or a driver.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace sennit::pack {

struct Release {
  int major;
  int minor;

  [[nodiscard]] std::string name() const;  // "12.8"
  auto operator<=>(const Release&) const = default;
};

// From a compiler's own words: "Cuda compilation tools, release 12.8, V12.8.93", "clang version 22.1.8".
std::optional<Release> compiler_release(std::string_view version);

// From 12080 for 12.8.
Release driver_release(int version);

}  // namespace sennit::pack

#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

#include "core/status.h"
#include "pack/table/table.h"
#include "toy_catalog.h"

namespace sennit::pack {

inline constexpr std::string_view kToyHeader = "target,sm_count,op,recipe,n,m,hidden,kernel\n";

inline const Target& target_named(std::string_view name) { return *parse_target(name).target; }

inline testing::AssertionResult says(std::string_view text, std::initializer_list<std::string_view> phrases) {
  for (const std::string_view phrase : phrases) {
    if (text.find(phrase) == std::string_view::npos) {
      return testing::AssertionFailure() << "no \"" << phrase << "\" in: " << text;
    }
  }
  return testing::AssertionSuccess();
}

template <class Body>
testing::AssertionResult fails_with(Body body, std::initializer_list<std::string_view> phrases) {
  try {
    (void)body();
  } catch (const Error& error) {
    return says(error.what(), phrases);
  }
  return testing::AssertionFailure() << "it did not fail";
}

class InFolder : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = fs::temp_directory_path() / "sennit-test-XXXXXX";
    ASSERT_NE(::mkdtemp(name.data()), nullptr);
    folder_ = name;
  }
  void TearDown() override { fs::remove_all(folder_); }

  [[nodiscard]] const fs::path& folder() const { return folder_; }

  fs::path write(const fs::path& name, std::string_view bytes) {
    const fs::path path = folder_ / name;
    make_folder(path.parent_path());
    fs::remove(path);
    append(path, bytes);
    return path;
  }

  // Each text is the rows of one layer, the winner first.
  Tables layers(std::initializer_list<std::string_view> texts, const Catalog& catalog = toy::catalog()) {
    Tables tables;
    for (const std::string_view rows : texts) {
      const std::string name = fmt::format("t{}.csv", tables.files.size());
      tables.add_layer(catalog, std::array{write(name, fmt::format("{}{}", kToyHeader, rows))});
    }
    return tables;
  }

 private:
  fs::path folder_;
};

}  // namespace sennit::pack

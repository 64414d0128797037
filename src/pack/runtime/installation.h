// The packs and tuned tables in use: the user's, named by SENNIT_PATH, and then the shipped ones.
#pragma once

#include "device/device.h"
#include "pack/runtime/manifest.h"
#include "pack/table/selector.h"

namespace sennit::pack {

// share/sennit, found from the library's own path. Empty if there is none.
fs::path share_folder();

// Folders and table files, the winner first. Throws if SENNIT_PATH names one that does not exist.
std::vector<fs::path> search_path();

bool holds_pack(const fs::path& folder);
bool is_table(const fs::path& path);
std::vector<fs::path> tables_in(const fs::path& place);

// Each place is one layer.
Tables read_tables(const Catalog& catalog, std::span<const fs::path> places);

struct Pack {
  fs::path folder;
  Manifest manifest;
};

// Why a pack's kernels for an op cannot be launched by this library, or nothing.
std::string why_outdated(const Pack& pack, const PackedTarget& target, const OpSpec& op);

// How one op reaches one device.
struct Route {
  const Pack* pack;
  const PackedTarget* target;
  std::vector<const PackedObject*> objects;  // for each of the op's kernels; null if the pack lacks it
  Selector selector;
  std::vector<std::string> passed_over{};  // why each earlier pack that has the op is outdated
};

// It only ever reads.
class Installation {
 public:
  Installation(const Catalog& catalog, std::span<const fs::path> places);
  Installation(const Installation&) = delete;
  Installation& operator=(const Installation&) = delete;
  ~Installation() = default;

  [[nodiscard]] const Catalog& catalog() const { return catalog_; }
  [[nodiscard]] const Tables& tables() const { return tables_; }

  // The first pack that has the op for this device and is not outdated, and in it the best target. Throws,
  // with the command that builds one, if there is none, or if it is too new for the driver.
  [[nodiscard]] Route route(size_t op, const device::Properties& device) const;

  // The same for one exact target, and nothing if no pack has it.
  [[nodiscard]] std::optional<Route> route(size_t op, const TargetId& target) const;

 private:
  template <class Fits>
  std::optional<Route> first_route(size_t op, int max_shared_bytes, Fits fits) const;

  const Catalog& catalog_;
  std::vector<Pack> packs_;
  Tables tables_;
};

// Both releases and the remedy, if a later CUDA than the driver's built the route's kernels. Otherwise
// nothing.
std::string how_newer_than_driver(const Route& route, const device::Properties& device);

// An object's bytes, once its hash and its real target are those that the manifest gives.
std::string read_verified(const Route& route, const PackedObject& object);

}  // namespace sennit::pack

#include "pack/runtime/manifest.h"

#include <nlohmann/json.hpp>
#include <set>

#include "core/status.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

using Json = nlohmann::json;  // its keys are sorted, so equal records give equal bytes
using Strings = std::vector<std::string>;
using StringMap = std::map<std::string, std::string>;

constexpr std::string_view kManifestFormat = "sennit-pack";
constexpr std::string_view kReceiptFormat = "sennit-receipt";

template <class Read>
auto parse(std::string_view text, const std::string& file, std::string_view format, Read read) {
  static constexpr int kDeepest = 16;
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kDeepest) fail(SENNIT_PACK_ERROR, "is nested more than {} deep", kDeepest);
    return true;
  };
  try {
    const Json json = Json::parse(text, limit_depth);
    if (!json.is_object() || json.value("format", Json()) != format) {
      fail(SENNIT_PACK_ERROR, "is not in the format {}", format);
    }
    if (json.at("version") != kManifestVersion) {
      fail(SENNIT_PACK_ERROR, "has format version {}, and Sennit {} reads {}; build it again",
           quote(json.at("version").dump()), sennit_version(), kManifestVersion);
    }
    return read(json);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // after "[json.exception.kind.id] "
    fail(SENNIT_PACK_ERROR, "{}: is corrupt: {}", file, quote(message.substr(message.find(' ') + 1)));
  } catch (const Error& error) {
    fail(SENNIT_PACK_ERROR, "{}: {}", file, error.what());
  }
}

const Json::array_t& list_at(const Json& json, const char* key) {
  const auto& list = json.at(key).get_ref<const Json::array_t&>();
  if (list.empty()) fail(SENNIT_PACK_ERROR, "lists no {}", key);
  return list;
}

PackedObject read_object(const Json& json) {
  PackedObject object{
      json.at("file"), json.at("sha256"), json.at("source"), json.at("defines").get<Strings>(), {}};
  const fs::path path = object.file;
  if (path.parent_path() != kObjectsFolder || !path.has_extension() ||
      object.file.find('\0') != std::string::npos) {
    fail(SENNIT_PACK_ERROR, "names {}, which is not a file in {}/", quote(object.file), kObjectsFolder);
  }
  for (const auto& [name, features] : json.at("kernels").get_ref<const Json::object_t&>()) {
    object.kernels[name] = parse_features(features.get<Strings>());
  }
  if (object.kernels.empty()) fail(SENNIT_PACK_ERROR, "lists no kernels in {}", quote(object.file));
  return object;
}

PackedTarget read_target(const Json& json) {
  PackedTarget target{parse_target(json.at("target").get<std::string>()),
                      json.at("compiler"),
                      json.at("layouts").get<StringMap>(),
                      {}};
  if (target.layouts.empty()) fail(SENNIT_PACK_ERROR, "lists no ops for {}", target.id.name());
  std::set<std::string> kernels;
  for (const Json& object : list_at(json, "objects")) {
    for (const auto& [name, features] : target.objects.emplace_back(read_object(object)).kernels) {
      if (!kernels.insert(name).second) fail(SENNIT_PACK_ERROR, "lists the kernel {} twice", quote(name));
    }
  }
  return target;
}

Json to_json(const PackedTarget& target) {
  Json objects = Json::array();
  for (const PackedObject& object : target.objects) {
    Json kernels = Json::object();
    for (const auto& [name, features] : object.kernels) kernels[name] = feature_names(features);
    objects.push_back({{"file", object.file},
                       {"sha256", object.sha256},
                       {"source", object.source},
                       {"defines", object.defines},
                       {"kernels", kernels}});
  }
  return {{"target", target.id.name()},
          {"compiler", target.compiler},
          {"layouts", target.layouts},
          {"objects", objects}};
}

std::string dump(Json json, std::string_view format) {
  json["format"] = format;
  json["version"] = kManifestVersion;
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::vector<TargetId> Manifest::target_ids() const {
  std::vector<TargetId> ids;
  ids.reserve(targets.size());
  for (const PackedTarget& target : targets) ids.push_back(target.id);
  return ids;
}

Manifest parse_manifest(std::string_view text, const std::string& file) {
  return parse(text, file, kManifestFormat, [](const Json& json) {
    Manifest manifest{json.at("built_by"), {}};
    for (const Json& entry : list_at(json, "targets")) {
      PackedTarget target = read_target(entry);
      if (std::ranges::count(manifest.targets, target.id, &PackedTarget::id) != 0) {
        fail(SENNIT_PACK_ERROR, "lists {} twice", target.id.name());
      }
      manifest.targets.push_back(std::move(target));
    }
    return manifest;
  });
}

Receipt parse_receipt(std::string_view text, const std::string& file) {
  return parse(text, file, kReceiptFormat, [](const Json& json) {
    return Receipt{parse_target(json.at("target").get<std::string>()), json.at("compiler"), json.at("sha256"),
                   json.at("inputs").get<StringMap>()};
  });
}

Manifest read_manifest(const fs::path& pack) {
  const fs::path path = pack / kManifestName;
  return parse_manifest(read_file(path, kMostManifestBytes), path.string());
}

std::string to_text(const Manifest& manifest) {
  Json targets = Json::array();
  for (const PackedTarget& target : manifest.targets) targets.push_back(to_json(target));
  return dump({{"built_by", manifest.built_by}, {"targets", targets}}, kManifestFormat);
}

std::string to_text(const Receipt& receipt) {
  return dump({{"target", receipt.target.name()},
               {"compiler", receipt.compiler},
               {"sha256", receipt.sha256},
               {"inputs", receipt.inputs}},
              kReceiptFormat);
}

}  // namespace sennit::pack

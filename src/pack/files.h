// Files that other processes may be reading or writing. Every failure is a SENNIT_PACK_ERROR with the path.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace sennit::pack {

namespace fs = std::filesystem;

inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr std::string_view kPartial = ".part";  // ends the name of a file that is being written

class FileDescriptor {
 public:
  FileDescriptor(const fs::path& path, int flags);
  explicit FileDescriptor(int descriptor) : descriptor_(descriptor) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor();

  [[nodiscard]] int get() const { return descriptor_; }

 private:
  int descriptor_;
};

// Waits for, and then holds, a folder against other threads and processes. It leaves no file behind, and
// the kernel lets it go when its holders end.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder);
  [[nodiscard]] int descriptor() const { return folder_.get(); }

 private:
  FileDescriptor folder_;
};

// Refuses a file of more than `limit` bytes without reading it.
std::string read_file(const fs::path& path, size_t limit);

// A reader sees the old bytes or the new, even after a crash. The caller holds the folder's lock.
void write_atomically(const fs::path& path, std::string_view bytes);

// One write, so that lines from several processes do not mix.
void append(const fs::path& path, std::string_view bytes);

void make_folder(const fs::path& folder);

// Sorted, and empty if there is no such folder.
std::vector<fs::path> list_folder(const fs::path& folder);
std::vector<fs::path> list_files_below(const fs::path& folder);

std::string environment(const char* name);  // empty if it is not set

}  // namespace sennit::pack

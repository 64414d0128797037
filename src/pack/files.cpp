#include "pack/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "core/status.h"

namespace sennit::pack {
namespace {

[[noreturn]] void fail_on(const fs::path& path, std::string_view action, int error = errno) {
  fail(SENNIT_PACK_ERROR, "{}: cannot {}: {}", path.string(), action, std::generic_category().message(error));
}

void write_all(const FileDescriptor& file, const fs::path& path, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(file.get(), bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_on(path, "write");
    if (count > 0) bytes.remove_prefix(static_cast<size_t>(count));
  }
}

template <class Iterator>
std::vector<fs::path> list(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (Iterator entry(folder, error); !error && entry != Iterator(); entry.increment(error)) {
    paths.push_back(entry->path());
  }
  if (error && error != std::errc::no_such_file_or_directory) fail_on(folder, "list", error.value());
  std::ranges::sort(paths);
  return paths;
}

}  // namespace

FileDescriptor::FileDescriptor(const fs::path& path, int flags)
    : descriptor_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_on(path, "open");
}

FileDescriptor::~FileDescriptor() { ::close(descriptor_); }

FolderLock::FolderLock(const fs::path& folder) : folder_(folder, O_RDONLY | O_DIRECTORY) {
  while (::flock(folder_.get(), LOCK_EX) != 0) {
    if (errno != EINTR) fail_on(folder, "lock");
  }
}

std::string read_file(const fs::path& path, size_t limit) {
  const FileDescriptor file(path, O_RDONLY | O_NONBLOCK);  // opening a FIFO would wait for a writer
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) fail_on(path, "read");
  if (!S_ISREG(status.st_mode)) fail(SENNIT_PACK_ERROR, "{}: is not a regular file", path.string());
  const auto size = static_cast<size_t>(status.st_size);
  if (size > limit) {
    fail(SENNIT_PACK_ERROR, "{}: has {} bytes, and the limit is {} MiB", path.string(), size, limit / kMiB);
  }
  std::string bytes(size, '\0');
  size_t done = 0;
  while (done < size) {
    const ssize_t count = ::read(file.get(), bytes.data() + done, size - done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail_on(path, "read");
    if (count > 0) done += static_cast<size_t>(count);
  }
  bytes.resize(done);
  return bytes;
}

void write_atomically(const fs::path& path, std::string_view bytes) {
  const fs::path partial = path.string() + std::string(kPartial);
  const FileDescriptor file(partial, O_WRONLY | O_CREAT | O_TRUNC);
  try {
    if (struct stat old{}; ::stat(path.c_str(), &old) == 0) ::fchmod(file.get(), old.st_mode & ALLPERMS);
    write_all(file, path, bytes);
    if (::fsync(file.get()) != 0 || ::rename(partial.c_str(), path.c_str()) != 0) fail_on(path, "write");
  } catch (const Error&) {
    ::unlink(partial.c_str());
    throw;
  }
}

void append(const fs::path& path, std::string_view bytes) {
  write_all(FileDescriptor(path, O_WRONLY | O_CREAT | O_APPEND), path, bytes);
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail_on(folder, "make this folder", error.value());
}

std::vector<fs::path> list_folder(const fs::path& folder) { return list<fs::directory_iterator>(folder); }

std::vector<fs::path> list_files_below(const fs::path& folder) {
  std::vector<fs::path> paths = list<fs::recursive_directory_iterator>(folder);
  std::erase_if(paths, [](const fs::path& path) {
    std::error_code ignored;
    return fs::is_directory(path, ignored);
  });
  return paths;
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the library never sets any
  return value == nullptr ? "" : value;
}

}  // namespace sennit::pack

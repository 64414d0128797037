// Host memory is a file with no name, which peers open through /proc. The kernel allows that only to the
// same user, and frees the file with its last mapping, so a crash leaves nothing behind.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "core/host_device.h"
#include "core/status.h"
#include "device/sharing.h"

namespace sennit::device {
namespace {

struct FileHandle {
  int32_t process;
  int32_t fd;
  uint64_t device;
  uint64_t inode;
  uint8_t unused[40];
};

std::string last_failure() { return std::generic_category().message(errno); }

class File {
 public:
  explicit File(int fd) : fd_(fd) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (fd_ >= 0) close(fd_);
  }
  [[nodiscard]] int fd() const { return fd_; }

 private:
  int fd_;
};

// The file stays open as long as the mapping, if it is given.
Memory map(int fd, size_t bytes, const std::shared_ptr<File>& kept = {}) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) fail(SENNIT_OUT_OF_MEMORY, "cannot map {} shared bytes: {}", bytes, last_failure());
  madvise(data, bytes, MADV_DONTFORK);  // a child has no use for it, and would keep it alive
  return {static_cast<uint8_t*>(data), [bytes, kept](uint8_t* mapped) { munmap(mapped, bytes); }};
}

class HostSharing final : public Sharing {
 public:
  Memory allocate(size_t bytes) override {
    const auto file = std::make_shared<File>(memfd_create("sennit", MFD_CLOEXEC));
    if (file->fd() < 0 || fchmod(file->fd(), S_IRUSR | S_IWUSR) != 0 ||
        ftruncate(file->fd(), static_cast<off_t>(bytes)) != 0) {
      fail(SENNIT_OUT_OF_MEMORY, "cannot make {} bytes of shared memory: {}", bytes, last_failure());
    }
    Memory memory = map(file->fd(), bytes, file);
    allocations_.emplace_back(memory.get(), file->fd());
    return memory;
  }

  Exported export_memory(const uint8_t* data, size_t bytes, int fd) override {
    for (const auto& [start, own_fd] : allocations_) {
      if (start == data) fd = own_fd;
    }
    struct stat status{};
    if (fd < 0 || fstat(fd, &status) != 0 || std::cmp_less(status.st_size, bytes)) {
      fail(SENNIT_UNSUPPORTED, "fd: expected the open file of at least {} bytes that holds the data, got {}",
           bytes, fd);
    }
    const FileHandle handle{getpid(), fd, status.st_dev, status.st_ino, {}};
    return {bits_as<decltype(Exported::handle)>(handle), 0};
  }

  Memory import_memory(const Exported& exported, size_t bytes) override {
    const auto handle = bits_as<FileHandle>(exported.handle);
    const std::string path = fmt::format("/proc/{}/fd/{}", handle.process, handle.fd);
    // In another namespace the same numbers may name some other file, which must not even be opened.
    const File place(open(path.c_str(), O_PATH | O_CLOEXEC));
    struct stat status{};
    if (place.fd() < 0 || fstat(place.fd(), &status) != 0) {
      fail(SENNIT_UNSUPPORTED, "cannot open {}: {}", path, last_failure());
    }
    if (status.st_dev != handle.device || status.st_ino != handle.inode || !S_ISREG(status.st_mode) ||
        std::cmp_less(status.st_size, bytes)) {
      fail(SENNIT_UNSUPPORTED, "{} is not the memory that was exported", path);
    }
    const File file(open(fmt::format("/proc/self/fd/{}", place.fd()).c_str(), O_RDWR | O_CLOEXEC));
    if (file.fd() < 0) fail(SENNIT_UNSUPPORTED, "cannot open {}: {}", path, last_failure());
    return map(file.fd(), bytes);
  }

  void reach(DLDevice /*peer*/) override {}
  uint64_t allocation_id(const void* /*data*/) override { return 0; }

 private:
  std::vector<std::pair<const uint8_t*, int>> allocations_;
};

}  // namespace

std::unique_ptr<Sharing> open_host_sharing() { return std::make_unique<HostSharing>(); }

}  // namespace sennit::device

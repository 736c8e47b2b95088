#include "cli/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <random>

#include "meshmul/error.hpp"

namespace meshmul::cli {
namespace {

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

/// Returns errno, or 0.
int write_and_close(int file, std::initializer_list<std::string_view> pieces, bool sync) {
  if (file < 0) return errno;
  const bool written = std::all_of(pieces.begin(), pieces.end(),
                                   [&](std::string_view piece) { return write_all(file, piece); });
  const int error = written && (!sync || fsync(file) == 0) ? 0 : errno;
  return close(file) == 0 || error != 0 ? error : errno;
}

}  // namespace

std::string read_text(const std::filesystem::path& path, std::int64_t max_bytes) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 16384> chunk{};
  while (file.read(chunk.data(), chunk.size()).gcount() > 0) {
    text.append(chunk.data(), file.gcount());
    if (std::ssize(text) > max_bytes)
      throw ValueError(
          fmt::format("{}: the file is larger than {} MiB", path.string(), max_bytes >> 20));
  }
  if (!file.eof()) throw ValueError(fmt::format("{}: {}", path.string(), std::strerror(errno)));
  return text;
}

void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> pieces) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on file sizes is an error like any other
  struct stat old = {};
  const bool exists = stat(path.c_str(), &old) == 0;
  int error = 0;
  if (exists && !S_ISREG(old.st_mode)) {
    error = write_and_close(open(path.c_str(), O_WRONLY | O_CLOEXEC), pieces, false);
  } else {
    const std::filesystem::path target = exists ? std::filesystem::canonical(path) : path;
    const auto temporary =
        target.parent_path() / fmt::format(".meshmul-{:08x}.part", std::random_device()());
    const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file >= 0 && exists) fchmod(file, old.st_mode & 0777);
    error = write_and_close(file, pieces, true);
    if (error == 0 && rename(temporary.c_str(), target.c_str()) != 0) error = errno;
    if (error != 0 && file >= 0) unlink(temporary.c_str());
  }
  if (error != 0)
    throw ValueError(fmt::format("{}: cannot write: {}", path.string(), std::strerror(error)));
}

}  // namespace meshmul::cli

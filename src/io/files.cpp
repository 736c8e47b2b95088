#include "io/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include <cstring>
#include <fstream>
#include <random>

#include "base/text.hpp"
#include "meshmul/error.hpp"

namespace meshmul {
namespace {

[[noreturn]] void fail_to_write(const std::filesystem::path& path, int error) {
  throw ValueError(concat(path.string(), ": cannot write: ", std::strerror(error)));
}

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
          concat(path.string(), ": the file is larger than ", max_bytes >> 20, " MiB"));
  }
  if (!file.eof()) throw ValueError(concat(path.string(), ": ", std::strerror(errno)));
  return text;
}

void write_file(const std::filesystem::path& path, std::initializer_list<std::string_view> pieces) {
  struct stat old = {};
  const bool exists = stat(path.c_str(), &old) == 0;
  int error = 0;
  if (exists && !S_ISREG(old.st_mode)) {
    error = write_and_close(open(path.c_str(), O_WRONLY | O_CLOEXEC), pieces, false);
  } else {
    const std::filesystem::path target = exists ? std::filesystem::canonical(path) : path;
    const auto temporary =
        target.parent_path() / concat(".meshmul-", std::hex, std::random_device()(), ".part");
    const int file = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file >= 0 && exists) fchmod(file, old.st_mode & 0777);
    error = write_and_close(file, pieces, true);
    if (error == 0 && rename(temporary.c_str(), target.c_str()) != 0) error = errno;
    if (error != 0 && file >= 0) unlink(temporary.c_str());
  }
  if (error != 0) fail_to_write(path, error);
}

void prepare_to_write(const std::filesystem::path& path) {
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  std::error_code error;
  if (std::filesystem::is_directory(path, error) || !path.has_filename())
    fail_to_write(path, EISDIR);
  if (std::filesystem::is_other(path, error)) return;
  if (std::filesystem::create_directories(folder, error); error) fail_to_write(path, error.value());
  if (access(folder.c_str(), W_OK) != 0) fail_to_write(path, errno);
}

std::string extension_of(const std::filesystem::path& path) {
  std::string extension = path.extension().string().substr(path.has_extension() ? 1 : 0);
  for (char& letter : extension)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return extension;
}

}  // namespace meshmul

#include "conformance/guarded_bytes.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace meshmul::conformance {

GuardedBytes::GuardedBytes(std::size_t size, bool flush_with_end) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t inner = (size + page - 1) / page * page;
  void* base = mmap(nullptr, inner + 2 * page, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {static_cast<std::byte*>(base), inner + 2 * page};
  mprotect(mapping_.data() + page, inner, PROT_READ | PROT_WRITE);
  bytes_ = mapping_.subspan(page + (flush_with_end ? inner - size : 0), size);
}

GuardedBytes::~GuardedBytes() { munmap(mapping_.data(), mapping_.size()); }

}  // namespace meshmul::conformance

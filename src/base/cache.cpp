#include "base/cache.hpp"

#include <pthread.h>

namespace meshmul {
namespace {

constinit std::mutex mutex;
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

std::mutex& table_mutex() { return mutex; }

}  // namespace meshmul

#pragma once

#include "device/device.hpp"

namespace meshmul::distributed {

/// Stands in for another process's device. That process does whatever is asked of it, so here its
/// buffers have no memory, and its kernels do nothing. It chooses layouts as `twin` does, which is
/// this process's own device of that platform.
std::shared_ptr<backend::Device> make_remote_device(backend::Description description,
                                                    const backend::Device& twin);

}  // namespace meshmul::distributed

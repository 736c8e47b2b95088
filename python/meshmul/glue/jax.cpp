// The FFI handler through which XLA calls our einsum. `meshmul.jax` compiles it against jaxlib's
// headers.
#include <atomic>
#include <meshmul/meshmul.hpp>
#include <thread>

#include "xla/ffi/api/ffi.h"

#define EXPORTED extern "C" [[gnu::visibility("default")]]

namespace {

namespace ffi = xla::ffi;

std::atomic<std::int64_t> taken = 0;

class XlaThreads final : public meshmul::BorrowedThreads {
 public:
  explicit XlaThreads(ffi::ThreadPool& pool)
      : BorrowedThreads(static_cast<int>(pool.num_threads())), pool_(pool) {}

  /// The pool's threads may all be in handlers themselves, so a helper that comes late is turned
  /// away.
  void run(int threads, const std::function<void()>& work) override {
    constexpr int closed = 1 << 30;
    const auto inside = std::make_shared<std::atomic<int>>(0);
    for (int i = 1; i < threads; ++i) {
      pool_.Schedule([inside, &work] {
        if (inside->fetch_add(1) < closed) work();
        inside->fetch_sub(1);
      });
    }
    work();
    inside->fetch_add(closed);
    while (*inside != closed) std::this_thread::yield();
  }

 private:
  ffi::ThreadPool& pool_;
};

meshmul::View view_of(const ffi::AnyBuffer& buffer, std::string_view dtype) {
  const auto extents = buffer.dimensions();
  return {buffer.untyped_data(), meshmul::parse_dtype(dtype), {extents.begin(), extents.end()}};
}

ffi::Error multiply(ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::Result<ffi::AnyBuffer> c,
                    std::string_view spec, std::string_view operands, std::string_view result,
                    ffi::ThreadPool pool) {
  try {
    const XlaThreads threads(pool);
    meshmul::einsum(spec, {view_of(a, operands), view_of(b, operands)}, view_of(*c, result));
    ++taken;
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("meshmul: ") + error.what());
  }
}

XLA_FFI_DEFINE_HANDLER(handler, multiply,
                       ffi::Ffi::Bind()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<std::string_view>("spec")
                           .Attr<std::string_view>("operands")
                           .Attr<std::string_view>("result")
                           .Ctx<ffi::ThreadPool>());

}  // namespace

EXPORTED XLA_FFI_Error* meshmul_einsum(XLA_FFI_CallFrame* frame) { return handler(frame); }
EXPORTED std::int64_t meshmul_taken() { return taken; }

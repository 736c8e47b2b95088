// Our kernels in place of ATen's products on the CPU. `meshmul.torch` compiles this against the
// installed PyTorch; a kernel in Python would cost a tiny product several times its own time.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/addmv_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/dot_cpu_dispatch.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <map>
#include <meshmul/meshmul.hpp>
#include <mutex>
#include <shared_mutex>

#define EXPORTED extern "C" [[gnu::visibility("default")]]

namespace {

using at::Scalar;
using at::Tensor;
using meshmul::DType;

/// `meshmul.torch` has their names, in this order.
enum Outcome : std::uint8_t {
  taken,
  taken_packed,
  other_type,
  matrix_units,
  unusual_arguments,
  no_quicker,
  outcomes
};

std::array<std::atomic<std::int64_t>, outcomes> counts;
std::optional<torch::Library> library;
bool leaves_16_bits = false;

class TorchThreads final : public meshmul::BorrowedThreads {
 public:
  TorchThreads() : BorrowedThreads(at::get_num_threads()) {}

  void run(int threads, const std::function<void()>& work) override {
    at::parallel_for(0, threads, 1, [&](std::int64_t, std::int64_t) { work(); });
  }
};

std::optional<DType> dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat: return DType::f32;
    case at::kDouble: return DType::f64;
    case at::kHalf: return DType::f16;
    case at::kBFloat16: return DType::bf16;
    default: return std::nullopt;
  }
}

meshmul::Dims dims_of(at::IntArrayRef values) {
  return {values.data(), values.data() + values.size()};
}

meshmul::ConstView view_of(const Tensor& tensor) {
  return {tensor.const_data_ptr(), *dtype_of(tensor), dims_of(tensor.sizes()),
          dims_of(tensor.strides())};
}

/// A weight's values in our kernels' layout.
///
/// `original` shares the weight's memory copy-on-write. So a weight that is changed in any way, or
/// whose address is handed out for writing, first moves elsewhere; whatever is still at this
/// address has the values that were packed.
struct Packed {
  Tensor original;
  meshmul::Array values;
};

std::shared_mutex weights_mutex;
auto& weights = *new std::map<const void*, Packed>;

std::optional<meshmul::Array> packed_form_of(const Tensor& weight) {
  const std::shared_lock lock(weights_mutex);
  const auto found = weights.find(weight.const_data_ptr());
  if (found == weights.end()) return std::nullopt;
  const Tensor& original = found->second.original;
  const bool is_same = original.sizes() == weight.sizes() &&
                       original.strides() == weight.strides() && original.dtype() == weight.dtype();
  return is_same ? std::optional(found->second.values) : std::nullopt;
}

/// out = alpha * a * b + beta * addend, for operands of fixed ranks.
struct Product {
  const Tensor& a;
  const Tensor& b;
  int a_rank, b_rank;
  const Tensor* addend = nullptr;
  Scalar beta = 0, alpha = 1;

  /// The result's shape; or nothing, if ATen should compute the product or report its fault.
  std::optional<at::DimVector> accept(const Tensor* out) const {
    const auto decline = [](Outcome reason) {
      ++counts[reason];
      return std::nullopt;
    };
    if (!dtype_of(a)) return decline(other_type);
    if (leaves_16_bits && a.element_size() == 2) return decline(matrix_units);
    for (const Tensor* tensor : {&a, &b, addend, out}) {
      if (tensor != nullptr &&
          (tensor->dtype() != a.dtype() || !tensor->is_cpu() || tensor->layout() != at::kStrided ||
           tensor->is_neg() || tensor->_is_zerotensor() ||
           reinterpret_cast<std::uintptr_t>(tensor->const_data_ptr()) % tensor->element_size() !=
               0))
        return decline(unusual_arguments);
    }
    if (a.dim() != a_rank || b.dim() != b_rank || a.size(-1) != b.size(b_rank == 3 ? 1 : 0) ||
        (a_rank == 3 && a.size(0) != b.size(0)) || alpha.isComplex() || beta.isComplex())
      return decline(unusual_arguments);
    constexpr std::int64_t long_dot = 1 << 16;
    if (a_rank == 1 && a.element_size() >= 4 && a.numel() >= long_dot) return decline(no_quicker);
    at::DimVector shape(a.sizes().begin(), a.sizes().end() - 1);
    if (b_rank > 1) shape.push_back(b.size(-1));
    // With alpha 0, PyTorch's treatment of NaN depends on its BLAS.
    const bool is_usual =
        alpha.toDouble() != 0 && (addend == nullptr || broadcasts(*addend, shape)) &&
        (out == nullptr ||
         (out->sizes() == at::IntArrayRef(shape) && out->is_non_overlapping_and_dense()));
    if (!is_usual) return decline(unusual_arguments);
    return shape;
  }

  static bool broadcasts(const Tensor& tensor, at::IntArrayRef shape) {
    for (int64_t i = 1; i <= tensor.dim(); ++i) {
      if (i > std::ssize(shape) ||
          (tensor.size(-i) != 1 && tensor.size(-i) != shape[shape.size() - i]))
        return false;
    }
    return true;
  }

  void run(const Tensor& out) const {
    const meshmul::Scaling scaling = {alpha.toDouble(), addend != nullptr ? beta.toDouble() : 0};
    const meshmul::View result(out.mutable_data_ptr(), *dtype_of(out), dims_of(out.sizes()),
                               dims_of(out.strides()));
    if (scaling.beta != 0.0 && !addend->is_same(out)) start_from_addend(out);
    const std::optional<meshmul::Array> packed = b_rank == 2 ? packed_form_of(b) : std::nullopt;
    const meshmul::ConstView plain = view_of(b);
    const TorchThreads threads;
    meshmul::matmul(view_of(a), packed ? meshmul::Operand(*packed) : plain, result, scaling);
    ++counts[taken];
    if (packed) ++counts[taken_packed];
  }

  void start_from_addend(const Tensor& out) const {
    const bool is_bias = addend->dim() == 1 && addend->is_contiguous() &&
                         addend->size(0) == out.size(-1) && out.is_contiguous() &&
                         !addend->is_alias_of(out);
    constexpr std::int64_t worth_atens_copy = 1 << 15;
    if (!is_bias || out.numel() > worth_atens_copy) return void(out.copy_(*addend));
    for (size_t done = 0; done < out.nbytes(); done += addend->nbytes())
      std::memcpy(static_cast<char*>(out.mutable_data_ptr()) + done, addend->const_data_ptr(),
                  addend->nbytes());
  }

  template <class Stock>
  Tensor into_new(const Stock& stock) const {
    const auto shape = accept(nullptr);
    if (!shape) return stock();
    Tensor out = at::detail::empty_cpu(*shape, a.scalar_type());
    run(out);
    return out;
  }

  template <class Stock>
  Tensor& into(Tensor& out, const Stock& stock) const {
    // Copying the addend would overwrite an operand that shares the result's memory.
    if (out.is_alias_of(a) || out.is_alias_of(b)) {
      ++counts[unusual_arguments];
      return stock();
    }
    if (!accept(&out)) return stock();
    run(out);
    return out;
  }
};

// These have the signatures of ATen's own.
#define PLAIN_PRODUCT(name, rank)                                                       \
  library->impl(                                                                        \
      #name, +[](const Tensor& a, const Tensor& b) {                                    \
        return Product{a, b, rank, rank}.into_new([&] { return at::cpu::name(a, b); }); \
      });                                                                               \
  library->impl(                                                                        \
      #name ".out", +[](const Tensor& a, const Tensor& b, Tensor& out) -> Tensor& {     \
        return Product{a, b, rank, rank}.into(                                          \
            out, [&]() -> Tensor& { return at::cpu::name##_outf(a, b, out); });         \
      })

#define ADDING_PRODUCT(name, a_rank, b_rank)                                                    \
  library->impl(                                                                                \
      #name, +[](const Tensor& c, const Tensor& a, const Tensor& b, const Scalar& beta,         \
                 const Scalar& alpha) {                                                         \
        return Product{a, b, a_rank, b_rank, &c, beta, alpha}.into_new(                         \
            [&] { return at::cpu::name(c, a, b, beta, alpha); });                               \
      });                                                                                       \
  library->impl(                                                                                \
      #name ".out",                                                                             \
      +[](const Tensor& c, const Tensor& a, const Tensor& b, const Scalar& beta,                \
          const Scalar& alpha, Tensor& out) -> Tensor& {                                        \
        return Product{a, b, a_rank, b_rank, &c, beta, alpha}.into(                             \
            out, [&]() -> Tensor& { return at::cpu::name##_outf(c, a, b, beta, alpha, out); }); \
      });                                                                                       \
  library->impl(                                                                                \
      #name "_",                                                                                \
      +[](Tensor& c, const Tensor& a, const Tensor& b, const Scalar& beta,                      \
          const Scalar& alpha) -> Tensor& {                                                     \
        return Product{a, b, a_rank, b_rank, &c, beta, alpha}.into(                             \
            c, [&]() -> Tensor& { return at::cpu::name##_(c, a, b, beta, alpha); });            \
      })

/// `mv` and `dot.out` are made of these by ATen.
void override_kernels() {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning& /*that a kernel is overridden*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  library.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  PLAIN_PRODUCT(mm, 2);
  PLAIN_PRODUCT(bmm, 3);
  ADDING_PRODUCT(addmm, 2, 2);
  ADDING_PRODUCT(baddbmm, 3, 3);
  ADDING_PRODUCT(addmv, 2, 1);
  library->impl(
      "dot", +[](const Tensor& a, const Tensor& b) {
        return Product{a, b, 1, 1}.into_new([&] { return at::cpu::dot(a, b); });
      });
}

/// `weight` is the right operand as products will get it.
void pack(const Tensor& weight) {
  using namespace meshmul;
  const ConstView values = view_of(weight);
  const ShapeDtypeStruct rows({128, weight.size(0)}, values.dtype());
  const Jitted layer = jit([](const Arrays& x) { return Arrays{matmul(x[0], x[1])}; },
                           {.in_shardings = {Format(), Format(Layout::AUTO)}, .backend = "cpu"});
  const TorchThreads threads;
  Packed packed = {weight,
                   device_put(values, layer.lower({rows, values}).compile().input_formats()[1])};
  const std::unique_lock lock(weights_mutex);
  weights.insert_or_assign(values.data(), std::move(packed));
}

/// Null, or what went wrong.
template <class Work>
const char* attempt(const Work& work) {
  static thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

Tensor tensor_at(at::TensorImpl* tensor) {
  return Tensor(c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>::reclaim_copy(tensor));
}

}  // namespace

EXPORTED const char* meshmul_install(bool has_matrix_units) {
  leaves_16_bits = has_matrix_units;
  return attempt(override_kernels);
}

EXPORTED void meshmul_uninstall() { library.reset(); }
EXPORTED std::int64_t meshmul_count(int outcome) { return counts.at(outcome); }
EXPORTED const void* meshmul_address(at::TensorImpl* tensor) {
  return tensor_at(tensor).const_data_ptr();
}
EXPORTED const char* meshmul_pack(at::TensorImpl* weight) {
  return attempt([&] { pack(tensor_at(weight)); });
}

EXPORTED void meshmul_forget(const void* address) {
  std::unique_lock lock(weights_mutex);
  const auto forgotten = weights.extract(address);
  lock.unlock();  // freeing a tensor can run Python, and so come back here
}

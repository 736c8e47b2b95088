#include "backends/cpu/storing.hpp"

#include <algorithm>

namespace meshmul::cpu {
namespace {

constexpr int64_t transposed_columns = 32;  // at a time, to stay in the first-level cache

}  // namespace

StoreFormat::StoreFormat(const KernelSets& sets, DType accumulator, DType result)
    : to_c(sets, accumulator, result),
      from_c(sets, result, accumulator),
      transposer(&find_packer(sets, itemsize(accumulator), 1)) {}

Storer::Storer(const Problem& p, const StoreFormat& format, int64_t max_columns, int64_t sums_row,
               Carver& carver)
    : problem_(p),
      format_(format),
      size_(itemsize(p.accumulator)),
      transposes_(p.c.run(p.c.rows, p.m) > p.c.run(p.c.columns, p.n)),
      sums_rows_(sums_row),
      sums_columns_(size_),
      c_rows_(p.c.rows, p.c.size(), max_rows, carver),
      c_columns_(p.c.columns, p.c.size(), max_columns, carver),
      sums_rows_table_(sums_rows_, size_, max_rows, carver),
      sums_columns_table_(sums_columns_, size_, transposed_columns, carver),
      old_(carver.take(std::max(max_rows, max_columns) * size_)),
      transposed_(carver.take(transposes_ ? transposed_columns * max_rows * size_ : 0)) {}

void Storer::store(byte* c, Range m, Range n, byte* sums, const Scaling& scaling) {
  const Window rows = c_rows_.window(m);
  const Window columns = c_columns_.window(n);
  c += rows.origin + columns.origin;
  if (!transposes_) {
    for (int64_t i = 0; i < m.size(); ++i)
      store_line(c + rows.axis.offsets[i], columns.axis, sums + sums_rows_(i), scaling);
    return;
  }
  for (int64_t first = 0; first < n.size(); first += transposed_columns) {
    const Axis some = slice(columns.axis, first, transposed_columns);
    format_.transposer->as_rows({.source = sums + first * size_,
                                 .lanes = sums_columns_table_.window({0, some.count}).axis,
                                 .depth = sums_rows_table_.window({0, m.size()}).axis,
                                 .packed = transposed_,
                                 .major = max_rows * size_,
                                 .step = 0,
                                 .width = 0});
    for (int64_t j = 0; j < some.count; ++j)
      store_line(c + some.offsets[j], rows.axis, transposed_ + j * max_rows * size_, scaling);
  }
}

void Storer::store_line(byte* c, const Axis& axis, byte* sums, const Scaling& scaling) {
  if (scaling.beta != 0.0) format_.from_c.gather(old_, c, axis);
  if (scaling.beta != 0.0 || scaling.alpha != 1.0)
    scale_and_add(problem_.accumulator, sums, old_, axis.count, scaling);
  format_.to_c.scatter(c, axis, sums);
}

}  // namespace meshmul::cpu

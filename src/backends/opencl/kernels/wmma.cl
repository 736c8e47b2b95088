// f16 and bf16 on the matrix instructions of AMD's RDNA3. Each of eight waves of 32 multiplies 64
// by 32 of a 128x128 tile, from local memory that is refilled through registers.
//
// In the instruction, lanes l and l + 16 both give line l's 16 values along k, of A and of B. Lane
// l gets column l % 16 of the result: element i is row 2 i + l / 16.

enum { wmma_side = 128, wmma_depth = 32, wmma_items = 256 };
// Eight more elements in a line spread the lines over the banks.
enum { wmma_pitch = wmma_depth + 8 };

#if WMMA_MODEL
// The instruction as plain loops, so that the rest of this file can be tested on any device.
#define MULTIPLY(a, b, sums) model_multiply(a, b, sums, exchange)
FUNCTION float8 model_multiply(ushort16 a, ushort16 b, float8 sums, __local ushort* exchange) {
  const int lane = ITEM_INDEX % 32;
  float elements[8];
  ushort column[16];
  vstore8(sums, 0, elements);
  vstore16(b, 0, column);
  vstore16(a, ITEM_INDEX, exchange);
  BARRIER();
  ROLLED for (int i = 0; i < 8 * 16; ++i) {
    const int giver = ITEM_INDEX - lane % 16 + 2 * (i / 16) + lane / 16;
    elements[i / 16] += from_16_bits(exchange[16 * giver + i % 16], OPERAND_TYPE) *
                        from_16_bits(column[i % 16], OPERAND_TYPE);
  }
  BARRIER();
  return vload8(0, elements);
}
#define EACH_FRAGMENT(f) ROLLED for (int f = 0; f < 8; ++f)
#else
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define MULTIPLY(a, b, sums)                                                          \
  (OPERAND_TYPE == type_f16                                                           \
       ? __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_half16(a), as_half16(b), sums) \
       : __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_short16(a), as_short16(b), sums))
#define EACH_FRAGMENT(f) UNROLLED for (int f = 0; f < 8; ++f)
#endif

/// Where a work-item's `pass`th eight elements start. They lie as the operand does.
FUNCTION int2 line_and_k(bool is_along_depth, int pass) {
  const int i = pass * wmma_items + ITEM_INDEX;
  return is_along_depth ? (int2)(i / 4, i % 4 * 8) : (int2)(i / 32 * 8, i % 32);
}

/// Zeros lie beyond the edges.
FUNCTION ushort8 fetch(const Arguments* given, int array, Tile tile, long first_k, int pass) {
  const bool is_along_depth = given->is_along_depth[array] != 0;
  const int2 at = line_and_k(is_along_depth, pass);
  const long line = (array == array_a ? tile.row : tile.column) + at.x;
  const long lines_left = (array == array_a ? given->rows : given->columns) - line;
  const long depth_left = tile.end_k - first_k - at.y;
  const long count =
      is_along_depth ? (lines_left > 0 ? depth_left : 0) : (depth_left > 0 ? lines_left : 0);
  GLOBAL const ushort* from =
      (GLOBAL const ushort*)given->arrays[array] +
      tile.batch * stride_of(given, array, along_batch) +
      line * stride_of(given, array, array == array_a ? along_rows : along_columns) +
      (first_k + at.y) * stride_of(given, array, along_depth);
  if (count >= 8) return *(GLOBAL const ushort8*)from;
  ushort8 values = 0;
  if (count > 0) {
    ROLLED for (int i = 0; i < 8; ++i)
      values = (ushort8)(values.s1234, values.s567, i < count ? from[i] : (ushort)0);
  }
  return values;
}

FUNCTION void deliver(__local ushort* staged, ushort8 values, bool is_along_depth, int pass) {
  const int2 at = line_and_k(is_along_depth, pass);
  __local ushort* to = staged + at.x * wmma_pitch + at.y;
  if (is_along_depth) {
    *(__local ushort8*)to = values;
    return;
  }
  UNROLLED for (int i = 0; i < 8; ++i) {
    to[i * wmma_pitch] = values.s0;
    values = values.s12345670;
  }
}

FUNCTION ushort16 fragment_at(__local const ushort* staged, int first_line, int k) {
  __local const ushort8* from =
      (__local const ushort8*)(staged + (first_line + ITEM_INDEX % 16) * wmma_pitch + k);
  return (ushort16)(from[0], from[1]);
}

KERNEL(wmma, wmma_items) {
  FIND_ARGUMENTS;
  // The store reuses this memory.
  SHARED ushort staged[2 * wmma_side * wmma_pitch] __attribute__((aligned(16)));
#if WMMA_MODEL
  SHARED ushort exchange[16 * wmma_items];
#endif
  __local ushort* const a_tile = staged;
  __local ushort* const b_tile = staged + wmma_side * wmma_pitch;
  const Tile tile = find_tile(given, GROUP_INDEX, wmma_side, wmma_side);
  const int wave = ITEM_INDEX / 32;
  const int lane = ITEM_INDEX % 32;
  const int row = wave / 4 * 64;
  const int column = wave % 4 * 32;

  float8 sums[8];
  UNROLLED for (int f = 0; f < 8; ++f)
    sums[f] = 0;
  ushort8 held[4];
  UNROLLED for (int i = 0; i < 4; ++i)
    held[i] = fetch(given, i / 2, tile, tile.first_k, i % 2);
  for (long first_k = tile.first_k; first_k < tile.end_k; first_k += wmma_depth) {
    UNROLLED for (int i = 0; i < 4; ++i)
      deliver(i < 2 ? a_tile : b_tile, held[i], given->is_along_depth[i / 2] != 0, i % 2);
    BARRIER();
    UNROLLED for (int i = 0; i < 4; ++i)
      held[i] = fetch(given, i / 2, tile, first_k + wmma_depth, i % 2);
    ROLLED for (int k = 0; k < wmma_depth; k += 16) {
      EACH_FRAGMENT (f)
        sums[f] = MULTIPLY(fragment_at(a_tile, row + f / 2 * 16, k),
                           fragment_at(b_tile, column + f % 2 * 16, k), sums[f]);
    }
    BARRIER();
  }

  // Each fragment passes through its wave's own square of local memory, and comes back as runs.
  float8 done[8];
  UNROLLED for (int f = 0; f < 8; ++f)
    done[f] = sums[f];
  __local float* const square = (__local float*)staged + wave * 256;
  ROLLED for (int f = 0; f < 8; ++f) {
    float8 elements = done[f];
    UNROLLED for (int i = 0; i < 8; ++i) {
      square[32 * i + lane] = elements.s0;
      elements = elements.s12345670;
    }
    BARRIER();
    ROLLED for (int at = lane * run_length; at < 256; at += 32 * run_length)
      finish_clipped(given, tile.result_batch, tile.row + row + f / 2 * 16 + at / 16,
                     tile.column + column + f % 2 * 16 + at % 16, *(__local Run*)&square[at]);
    BARRIER();
  }
}

// A product of any types and layouts, with a tile of each operand in local memory and a tile of
// sums in each work-item's registers.
//
// A work-group has TILE_ROWS by TILE_COLUMNS of C, and takes TILE_DEPTH at a time. A work-item has
// ITEM_ROWS by ITEM_COLUMNS, in vectors of WIDTH.

enum {
  items_across = TILE_COLUMNS / ITEM_COLUMNS,
  tile_items = TILE_ROWS / ITEM_ROWS * items_across,
  // A work-item's columns come in spans that alternate with its neighbours', to spread the banks.
  span = WIDTH > 4 ? WIDTH : 4,
  a_pitch = TILE_ROWS + run_length,
  b_pitch = TILE_COLUMNS + span,
};

#if WIDTH == 1
typedef Sum Sums;
FUNCTION Sums multiply_add_vector(Sum x, Sums y, Sums sums) { return multiply_add(x, y, sums); }
#else
typedef VECTOR_OF(PART, WIDTH) Sums;
#if SUM_KIND == WHOLE_SUMS
FUNCTION Sums multiply_add_vector(Sum x, Sums y, Sums sums) { return x * y + sums; }
#else
FUNCTION Sums multiply_add_vector(Sum x, Sums y, Sums sums) { return fma((Sums)x, y, sums); }
#endif
#endif

/// Copies `lines` rows of A or columns of B into staged[k][line], a run at a time along the way
/// that the operand lies. What is beyond the edges reaches no element of C, and is left as it is.
FUNCTION void stage_one_way(const Arguments* given, int array, bool is_along_depth, int lines,
                            int pitch, IN_SHARED Sum* staged, Tile tile, long first_k, int item) {
  const int along_lines = array == array_a ? along_rows : along_columns;
  const long first_line = array == array_a ? tile.row : tile.column;
  const int lines_inside =
      (int)smaller((array == array_a ? given->rows : given->columns) - first_line, lines);
  const int depth_inside = (int)smaller(tile.end_k - first_k, TILE_DEPTH);
  const int inner_way = is_along_depth ? along_depth : along_lines;
  const int outer_way = is_along_depth ? along_lines : along_depth;
  const long first_inner = is_along_depth ? first_k : first_line;
  const long first_outer = is_along_depth ? first_line : first_k;
  const uint inner_size = is_along_depth ? TILE_DEPTH : lines;
  const uint end = inner_size * (is_along_depth ? lines_inside : depth_inside);
  const Address data = given->arrays[array];
  const int type = type_of(given, array);
  const long batch = offset_along(given, array, along_batch, tile.batch);
  const long outer_stride = stride_of(given, array, outer_way);
  const long origin = batch + first_outer * outer_stride + first_inner;

  ROLLED for (uint i = item * run_length; i < end; i += (uint)tile_items * run_length) {
    const int outer = (int)(i / inner_size);
    const int inner = (int)(i % inner_size);
    const int count = (is_along_depth ? depth_inside : lines_inside) - inner;
    IN_SHARED Sum* const to =
        staged + (is_along_depth ? inner * pitch + outer : outer * pitch + inner);
    const int spacing = is_along_depth ? pitch : 1;
    if (given->is_plain[array] && count >= run_length) {
      const Run run = load_run(data, type, origin + outer * outer_stride + inner);
      UNROLLED for (int j = 0; j < run_length; ++j)
        to[j * spacing] = run.at[j];
    } else {
      const long start = batch + offset_along(given, array, outer_way, first_outer + outer);
      ROLLED for (int j = 0; j < count && j < run_length; ++j)
        to[j * spacing] = load_sum(
            data, type, start + offset_along(given, array, inner_way, first_inner + inner + j),
            given->is_conjugate[array]);
    }
  }
}

/// The way becomes a constant, and so do the divisors.
FUNCTION void stage(const Arguments* given, int array, int lines, int pitch, IN_SHARED Sum* staged,
                    Tile tile, long first_k, int item) {
  if (given->is_along_depth[array]) {
    stage_one_way(given, array, true, lines, pitch, staged, tile, first_k, item);
  } else {
    stage_one_way(given, array, false, lines, pitch, staged, tile, first_k, item);
  }
}

/// Where a work-item's `j`th column is, from its first.
FUNCTION int column_offset(int j) { return j / span * span * items_across + j % span; }

KERNEL(TILED_NAME, tile_items) {
  FIND_ARGUMENTS;
  SHARED Sum a_tile[TILE_DEPTH * a_pitch] __attribute__((aligned(64)));
  SHARED Sum b_tile[TILE_DEPTH * b_pitch] __attribute__((aligned(128)));
  const Tile tile = find_tile(given, GROUP_INDEX, TILE_ROWS, TILE_COLUMNS);
  const int row = ITEM_INDEX / items_across * ITEM_ROWS;
  const int column = ITEM_INDEX % items_across * span;
  const bool is_inside = tile.row + row < given->rows && tile.column + column < given->columns;

  Sums sums[ITEM_ROWS][ITEM_COLUMNS / WIDTH];
  UNROLLED for (int i = 0; i < ITEM_ROWS; ++i) {
    UNROLLED for (int j = 0; j < ITEM_COLUMNS / WIDTH; ++j)
      sums[i][j] = (Sums)make_sum(0, 0);
  }
  for (long first_k = tile.first_k; first_k < tile.end_k; first_k += TILE_DEPTH) {
    stage(given, array_a, TILE_ROWS, a_pitch, a_tile, tile, first_k, ITEM_INDEX);
    stage(given, array_b, TILE_COLUMNS, b_pitch, b_tile, tile, first_k, ITEM_INDEX);
    BARRIER();

    const int depth = is_inside ? (int)smaller(tile.end_k - first_k, TILE_DEPTH) : 0;
    for (int k = 0; k < depth; ++k) {
      Sums b[ITEM_COLUMNS / WIDTH];
      UNROLLED for (int j = 0; j < ITEM_COLUMNS / WIDTH; ++j)
        b[j] = *(IN_SHARED Sums*)&b_tile[k * b_pitch + column + column_offset(j * WIDTH)];
      UNROLLED for (int i = 0; i < ITEM_ROWS; ++i) {
        const Sum a = a_tile[k * a_pitch + row + i];
        UNROLLED for (int j = 0; j < ITEM_COLUMNS / WIDTH; ++j)
          sums[i][j] = multiply_add_vector(a, b[j], sums[i][j]);
      }
    }
    BARRIER();
  }

  if (!is_inside) return;
  // The sums move to memory, so that the store's code is needed only once.
  union {
    Sums sums[ITEM_ROWS][ITEM_COLUMNS / WIDTH];
    Run runs[ITEM_ROWS][ITEM_COLUMNS / run_length];
  } done;
  UNROLLED for (int i = 0; i < ITEM_ROWS; ++i) {
    UNROLLED for (int j = 0; j < ITEM_COLUMNS / WIDTH; ++j)
      done.sums[i][j] = sums[i][j];
  }
  ROLLED for (int at = 0; at < ITEM_ROWS * ITEM_COLUMNS; at += run_length) {
    finish_clipped(given, tile.result_batch, tile.row + row + at / ITEM_COLUMNS,
                   tile.column + column + column_offset(at % ITEM_COLUMNS),
                   done.runs[at / ITEM_COLUMNS][at % ITEM_COLUMNS / run_length]);
  }
}

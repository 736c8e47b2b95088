// c = expression(a). A work-group covers `lanes` runs of several rows, which suits both sides of a
// transpose.

KERNEL(MAP_NAME, GROUP_SIZE) {
  FIND_ARGUMENTS;
  const long group_columns = given->lanes * run_length;
  const uint across = (uint)((given->columns + group_columns - 1) / group_columns);
  const long first = GROUP_INDEX % across * group_columns + ITEM_INDEX % given->lanes * run_length;
  const long end = smaller(first + run_length, given->columns);
  Place place = {
      0, (long)(GROUP_INDEX / across) * (GROUP_SIZE / given->lanes) + ITEM_INDEX / given->lanes,
      first, 0};
  if (place.row >= given->rows) return;
  ROLLED for (; place.column < end; place.column += value_length) {
    place.count = (int)smaller(end - place.column, value_length);
    evaluate_and_store(given, place, load_value(given, array_a, place), type_of(given, array_a));
  }
}

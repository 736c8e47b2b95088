#include "trees.hpp"

// A structure lists the nodes in prefix order: Ellipsis for a leaf; None; or a container's type,
// followed by its length or its keys.
namespace meshmul::python {
namespace {

constexpr int max_depth = 200;

void walk(nb::handle node, nb::list& leaves, nb::list& structure, int depth) {
  if (depth > max_depth) throw ValueError("the containers are nested more than 200 deep");
  if (nb::isinstance<nb::tuple>(node) || nb::isinstance<nb::list>(node)) {
    const nb::tuple children(node);
    structure.append(node.type());
    structure.append(children.size());
    for (const nb::handle child : children) walk(child, leaves, structure, depth + 1);
  } else if (nb::isinstance<nb::dict>(node)) {
    const bool is_ordered = PyODict_Check(node.ptr());
    const nb::list keys(node);
    // Keys that cannot be sorted keep whatever order that attempt leaves.
    if (!is_ordered && PyList_Sort(keys.ptr()) < 0) PyErr_Clear();
    structure.append(is_ordered ? node.type()
                                : nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type)));
    structure.append(nb::tuple(keys));
    for (const nb::handle key : keys) walk(nb::object(node[key]), leaves, structure, depth + 1);
  } else if (node.is_none()) {
    structure.append(node);
  } else {
    structure.append(nb::ellipsis());
    leaves.append(node);
  }
}

struct Builder {
  const nb::tuple& structure;
  const nb::list& leaves;
  size_t tokens_used = 0, leaves_used = 0;

  nb::object next() {
    const nb::handle type = structure[tokens_used++];
    if (type.is_none()) return nb::none();
    if (type.is(nb::ellipsis())) {
      if (leaves_used == leaves.size())
        throw ValueError("there are too few leaves for the structure");
      return leaves[leaves_used++];
    }
    const nb::handle contents = structure[tokens_used++];
    if (nb::isinstance<nb::tuple>(contents)) {
      nb::object mapping = type();
      for (const nb::handle key : contents) mapping[key] = next();
      return mapping;
    }
    nb::list children;
    for (auto count = nb::cast<size_t>(contents); count > 0; --count) children.append(next());
    if (type.is(reinterpret_cast<PyObject*>(&PyTuple_Type))) return nb::tuple(children);
    return nb::hasattr(type, "_fields") ? type(*children) : type(children);
  }
};

}  // namespace

nb::tuple flatten(nb::handle tree) {
  nb::list leaves;
  nb::list structure;
  walk(tree, leaves, structure, 0);
  return nb::make_tuple(leaves, nb::tuple(structure));
}

nb::object unflatten(const nb::tuple& structure, const nb::list& leaves) {
  return Builder{structure, leaves}.next();
}

}  // namespace meshmul::python

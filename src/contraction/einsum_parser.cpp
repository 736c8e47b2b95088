// The einsum grammar: terms of letters, each with at most one "...", joined by commas, and then
// perhaps "->" and the output's term. Spaces mean nothing.
#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "base/text.hpp"
#include "contraction/equation.hpp"
#include "meshmul/error.hpp"

namespace meshmul {
namespace {

// In the order of an implicit output. The axes under an ellipsis take the labels after these.
constexpr std::string_view letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
constexpr auto letter_count = static_cast<int64_t>(letters.size());

struct Term {
  Dims labels;
  std::optional<size_t> ellipsis;  ///< how many labels come before it
};

class Parser {
 public:
  Parser(std::string_view spec, std::span<const Shape> operands)
      : spec_(spec), operands_(operands) {}

  Equation parse() {
    const size_t arrow = spec_.find("->");
    const std::vector<Term> terms = read_inputs(spec_.substr(0, arrow));
    for (size_t i = 0; i < terms.size(); ++i) {
      broadcast_rank_ = std::max(broadcast_rank_, axes_under_ellipsis(terms[i], i));
    }
    equation_.extents = Dims::filled(letter_count + broadcast_rank_, 1);
    for (size_t i = 0; i < terms.size(); ++i) {
      equation_.inputs.push_back(expand(terms[i], axes_under_ellipsis(terms[i], i)));
      record_extents(i);
    }
    const Term output =
        arrow == std::string_view::npos ? implicit_output() : read_output(spec_.substr(arrow + 2));
    equation_.output = expand(output, broadcast_rank_);
    return std::move(equation_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw ValueError(concat("einsum ", in_quotes(spec_), ": ", parts...));
  }

  Term read_term(std::string_view text) const {
    Term term;
    for (size_t at = 0; at < text.size(); ++at) {
      if (const size_t label = letters.find(text[at]); label != std::string_view::npos) {
        if (term.labels.size() == max_rank) fail("a term names more than ", max_rank, " axes");
        term.labels.push_back(static_cast<int64_t>(label));
      } else if (text.substr(at).starts_with("...")) {
        if (term.ellipsis) fail("the term ", in_quotes(text), " has two ellipses");
        term.ellipsis = term.labels.size();
        at += 2;
      } else if (text[at] != ' ') {
        fail(in_quotes(text.substr(at, 1)), " is out of place; a term holds letters and one '...'");
      }
    }
    return term;
  }

  std::vector<Term> read_inputs(std::string_view text) const {
    const auto count = static_cast<size_t>(std::count(text.begin(), text.end(), ',')) + 1;
    if (count != operands_.size()) {
      fail("the number of terms is ", count, ", but the number of operands is ", operands_.size());
    }
    std::vector<Term> terms;
    for (size_t first = 0; terms.size() < count;) {
      const size_t comma = std::min(text.find(',', first), text.size());
      terms.push_back(read_term(text.substr(first, comma - first)));
      first = comma + 1;
    }
    return terms;
  }

  Term read_output(std::string_view text) const {
    Term term = read_term(text);
    for (const int64_t label : term.labels) {
      if (uses_[label] == 0) fail("the output's index '", letters[label], "' is in no operand");
      if (std::count(term.labels.begin(), term.labels.end(), label) > 1) {
        fail("the output repeats the index '", letters[label], "'");
      }
    }
    if (broadcast_rank_ > 0 && !term.ellipsis)
      fail("the output needs a '...' for the axes under the operands' own");
    return term;
  }

  Term implicit_output() const {
    Term term = {.labels = {}, .ellipsis = 0};
    for (int64_t label = 0; label < letter_count; ++label) {
      if (uses_[label] == 1) term.labels.push_back(label);
    }
    return term;
  }

  int64_t axes_under_ellipsis(const Term& term, size_t operand) const {
    const int64_t spare = operands_[operand].rank() - static_cast<int64_t>(term.labels.size());
    if (spare < 0 || (spare > 0 && !term.ellipsis)) {
      fail("operand ", operand, " is ", operands_[operand], ", but its term names ",
           term.labels.size(), term.labels.size() == 1 ? " axis" : " axes");
    }
    return spare;
  }

  /// Replaces the ellipsis with the last `count` of the broadcast labels.
  Dims expand(const Term& term, int64_t count) const {
    const auto* const split = term.labels.begin() + term.ellipsis.value_or(0);
    Dims labels(term.labels.begin(), split);
    for (int64_t i = broadcast_rank_ - count; i < broadcast_rank_; ++i)
      labels.push_back(letter_count + i);
    std::copy(split, term.labels.end(), std::back_inserter(labels));
    return labels;
  }

  void record_extents(size_t operand) {
    const Shape& shape = operands_[operand];
    const Dims& labels = equation_.inputs[operand];
    for (size_t axis = 0; axis < labels.size(); ++axis) {
      const int64_t label = labels[axis];
      const int64_t size = shape.dims[axis];
      const auto first = std::find(labels.begin(), labels.end(), label) - labels.begin();
      if (shape.dims[first] != size) {
        fail("the diagonal '", letters[label], "' of operand ", operand, ", ", shape,
             ", has sizes ", shape.dims[first], " and ", size);
      }
      int64_t& extent = equation_.extents[label];
      if (size != 1 && extent != 1 && size != extent) {
        fail("sizes differ for '", label < letter_count ? letters.substr(label, 1) : "...",
             "': operand ", operand, ", ", shape, ", has ", size, " on axis ", axis,
             ", but an earlier operand has ", extent);
      }
      if (size != 1) extent = size;
      if (label < letter_count) ++uses_[label];
    }
  }

  std::string_view spec_;
  std::span<const Shape> operands_;
  Equation equation_;
  int64_t broadcast_rank_ = 0;
  std::array<int, letter_count> uses_{};
};

}  // namespace

Equation einsum_equation(std::string_view spec, std::span<const Shape> operands) {
  return Parser(spec, operands).parse();
}

}  // namespace meshmul

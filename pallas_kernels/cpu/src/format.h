// How a weight matrix is stored, and so which product serves it and how that wants its inputs.
#pragma once

#include "integer_product.h"

namespace specjax {

struct Format {
  Index columns;
  bool in_words;  // whether the panels are of uint32, and so bfloat16 or narrow
  bool round_inputs;
  Coding coding;

  Index words() const {
    return coding.kind ? coding.words(columns) : in_words ? ceil_div(columns, 2) : columns;
  }
  bool is_integer() const { return round_inputs && (coding.kind == kInt4 || coding.kind == kInt8); }

  // The floats that so many rows of inputs take.
  Index room(Index rows) const {
    if (!is_integer()) return Inputs::size(rows, columns);
    return rows * ceil_div(columns, span_columns(coding)) * span_words(coding.kind);
  }

  template <typename Value>
  void fill(Inputs rows, Index row, const Value& value) const {
    if (is_integer()) return fill_integers(coding, rows, row, columns, value);
    rows.fill(row, columns, mode(), round_inputs, value);
  }

  void multiply(Inputs rows, const Panels& panels, float* out) const {
    if (is_integer()) return multiply_integers(coding, rows, columns, panels, out);
    if (coding.kind) return multiply_widened(coding, rows, columns, panels, out);
    specjax::multiply(mode(), rows, panels, out, kRowStride, false);
  }

 private:
  Mode mode() const { return coding.kind || !in_words ? kFloat : round_inputs ? kNarrow : kWiden; }
};

}  // namespace specjax

// The entry points of products with weights.
#pragma once

#include "bindings.h"
#include "experts.h"
#include "linear.h"

namespace specjax::handlers {

using Numbers = ffi::Span<const Index>;

inline bool is_coding(Numbers coding) {
  if (coding.size() != 3 || coding[0] < kWide || coding[0] > kFp8) return false;
  const bool has_groups = coding[1] == 32 || coding[1] == 64 || coding[1] == 128;
  return coding[2] ? coding[0] == kInt4 && coding[1] == 32 : coding[0] == kWide || has_groups;
}

inline Format format_of(const Any& weights, Index columns, Numbers coding, bool round_inputs) {
  const bool in_words = weights.element_type() == ffi::U32;
  return {columns, in_words, round_inputs, {Kind(coding[0]), coding[1], coding[2] != 0}};
}

inline Error linear(F32 x, Any weights, S32 size, F32 norm, F32 bias, F32 residual, Numbers parts,
                    Numbers coding, Index first_panel, float eps, bool gated, bool gelu,
                    bool round_inputs, Result<F32> out) {
  const Index batch = extent(x, 0), nodes = extent(x, 1), inputs = extent(x, 2);
  REQUIRE(is_coding(coding));
  const Format format = format_of(weights, inputs, coding, round_inputs);
  const Index words = format.words();
  Index rows = 0, panels = first_panel;
  for (Index part : parts) rows += part, panels += ceil_div(part, kPanel);
  const Index outputs = gated ? rows / 2 : rows;
  REQUIRE(!gated || (parts.size() == 2 && parts[0] == parts[1]));
  REQUIRE(shaped(weights, format.in_words ? ffi::U32 : ffi::F32, {panels, words, kPanel}));
  REQUIRE(shaped(x, {batch, nodes, inputs}) && shaped(*out, {batch, nodes, outputs}));
  REQUIRE(shaped(size, {batch}));
  REQUIRE(!optional(norm) || shaped(norm, {inputs}));
  REQUIRE(!optional(bias) || shaped(bias, {rows}));
  REQUIRE(!optional(residual) || shaped(residual, {batch, nodes, outputs}));
  Linear{x.typed_data(),
         size.typed_data(),
         batch,
         nodes,
         inputs,
         outputs,
         (const Word*)weights.untyped_data() + first_panel * words * kPanel,
         format,
         gated,
         gelu,
         {parts.begin(), parts.end()},
         optional(norm),
         optional(bias),
         optional(residual),
         eps,
         out->typed_data()}
      .run();
  return Error::Success();
}
EXPORT_HANDLER(linear, "parts", "coding", "first_panel", "eps", "gated", "gelu", "round_inputs")

inline Error mix_experts(F32 x, F32 logits, S32 size, F32 norm, F32 bias, F32 scales, Any gate_up,
                         Any down, Index width, Index active, Index groups, Index groups_kept,
                         Index shared, bool sigmoid, bool renormalize, bool shared_gate, bool gelu,
                         bool adds_input, float scale, float routed_limit, float shared_limit,
                         float eps, Numbers gate_up_coding, Numbers down_coding, bool round_inputs,
                         Result<F32> out) {
  const Index batch = extent(x, 0), nodes = extent(x, 1), hidden = extent(x, 2);
  const Index experts = extent(gate_up, 0) - shared, logit_count = experts + shared_gate;
  REQUIRE(shared >= 0 && groups > 0 && experts % groups == 0 && groups_kept <= groups);
  REQUIRE(0 < active && active <= experts / groups * groups_kept && experts > 0);
  REQUIRE(shaped(x, {batch, nodes, hidden}) && shaped(*out, {batch, nodes, hidden}));
  REQUIRE(shaped(logits, {batch, nodes, logit_count}) && shaped(size, {batch}));
  REQUIRE(shaped(norm, {hidden}) && (!optional(bias) || shaped(bias, {experts})));
  REQUIRE(!optional(scales) || shaped(scales, {experts}));
  REQUIRE(is_coding(gate_up_coding) && is_coding(down_coding));
  const auto fits = [&](const Any& weights, const Stack& stack) {
    return shaped(weights, stack.format.in_words ? ffi::U32 : ffi::F32,
                  {experts + shared, stack.parts * stack.units(), stack.words(), kPanel});
  };
  const Stack up_stack{(const Word*)gate_up.untyped_data(), 2, width,
                       format_of(gate_up, hidden, gate_up_coding, round_inputs)};
  const Stack down_stack{(const Word*)down.untyped_data(), 1, hidden,
                         format_of(down, width, down_coding, round_inputs)};
  REQUIRE(fits(gate_up, up_stack) && fits(down, down_stack));
  const Routing routing{experts,     active,      groups, groups_kept,    shared,          sigmoid,
                        renormalize, shared_gate, scale,  optional(bias), optional(scales)};
  Experts{x.typed_data(),    size.typed_data(),   batch,        nodes,        hidden,
          norm.typed_data(), logits.typed_data(), eps,          logit_count,  routing,
          up_stack,          down_stack,          routed_limit, shared_limit, gelu,
          adds_input,        out->typed_data()}
      .run();
  return Error::Success();
}
EXPORT_HANDLER(mix_experts, "width", "active", "groups", "groups_kept", "shared", "sigmoid",
               "renormalize", "shared_gate", "gelu", "adds_input", "scale", "routed_limit",
               "shared_limit", "eps", "gate_up_coding", "down_coding", "round_inputs")

}  // namespace specjax::handlers

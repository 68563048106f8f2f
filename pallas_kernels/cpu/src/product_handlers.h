// The entry points of products with weights.
#pragma once

#include "bindings.h"
#include "experts.h"
#include "linear.h"

namespace specjax::handlers {

inline Error linear(F32 x, Any weights, S32 size, F32 norm, F32 bias, F32 residual,
                    ffi::Span<const Index> parts, Index first_panel, float eps, bool gated,
                    bool gelu, bool round_inputs, Result<F32> out) {
  const Index batch = extent(x, 0), nodes = extent(x, 1), inputs = extent(x, 2);
  const bool narrow = weights.element_type() == ffi::U32;
  const Index words = narrow ? ceil_div(inputs, 2) : inputs;
  Index rows = 0, panels = first_panel;
  for (Index part : parts) rows += part, panels += ceil_div(part, kPanel);
  const Index outputs = gated ? rows / 2 : rows;
  REQUIRE(!gated || (parts.size() == 2 && parts[0] == parts[1]));
  REQUIRE(shaped(weights, narrow ? ffi::U32 : ffi::F32, {panels, words, kPanel}));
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
         words,
         narrow,
         round_inputs,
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
EXPORT_HANDLER(linear, "parts", "first_panel", "eps", "gated", "gelu", "round_inputs")

inline Error mix_experts(F32 x, F32 logits, S32 size, F32 norm, F32 bias, F32 scales, Any gate_up,
                         Any down, Index width, Index active, Index groups, Index groups_kept,
                         Index shared, bool sigmoid, bool renormalize, bool shared_gate, bool gelu,
                         bool adds_input, float scale, float routed_limit, float shared_limit,
                         float eps, bool round_inputs, Result<F32> out) {
  const Index batch = extent(x, 0), nodes = extent(x, 1), hidden = extent(x, 2);
  const Index experts = extent(gate_up, 0) - shared, logit_count = experts + shared_gate;
  REQUIRE(shared >= 0 && groups > 0 && experts % groups == 0 && groups_kept <= groups);
  REQUIRE(0 < active && active <= experts / groups * groups_kept && experts > 0);
  REQUIRE(shaped(x, {batch, nodes, hidden}) && shaped(*out, {batch, nodes, hidden}));
  REQUIRE(shaped(logits, {batch, nodes, logit_count}) && shaped(size, {batch}));
  REQUIRE(shaped(norm, {hidden}) && (!optional(bias) || shaped(bias, {experts})));
  REQUIRE(!optional(scales) || shaped(scales, {experts}));
  const auto stack = [&](const Any& weights, Index parts, Index outputs, Index inputs) {
    const bool narrow = weights.element_type() == ffi::U32;
    return Stack{(const Word*)weights.untyped_data(), parts, outputs, inputs, narrow, round_inputs};
  };
  const auto fits = [&](const Any& weights, const Stack& stack) {
    return shaped(weights, stack.narrow_weights ? ffi::U32 : ffi::F32,
                  {experts + shared, stack.parts * stack.units(), stack.words(), kPanel});
  };
  const Stack up_stack = stack(gate_up, 2, width, hidden),
              down_stack = stack(down, 1, hidden, width);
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
               "shared_limit", "eps", "round_inputs")

}  // namespace specjax::handlers

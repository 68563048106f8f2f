// The library's entry points. Each handler checks its shapes, so that no kernel leaves a buffer.
#include "attention.h"
#include "cutoff.h"
#include "draw.h"
#include "experts.h"
#include "heads.h"
#include "linear.h"
#include "probes.h"
#include "xla/ffi/api/ffi.h"

namespace specjax {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using Mask = ffi::Buffer<ffi::PRED>;
using ffi::Error;
using ffi::Result;

#define REQUIRE(condition) \
  if (!(condition)) return Error::InvalidArgument("specjax kernel: expected " #condition)

template <typename Buffer>
bool shaped(const Buffer& buffer, std::initializer_list<Index> shape) {
  const auto found = buffer.dimensions();
  return std::equal(found.begin(), found.end(), shape.begin(), shape.end());
}

bool shaped(const Any& buffer, ffi::DataType type, std::initializer_list<Index> shape) {
  return buffer.element_type() == type && shaped(buffer, shape);
}

template <typename Buffer>
Index extent(const Buffer& buffer, std::size_t axis) {
  return axis < buffer.dimensions().size() ? buffer.dimensions()[axis] : 0;
}

// An empty buffer stands for an operand that is left out.
const float* optional(const F32& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

template <typename Run>
Error with_element(ffi::DataType type, const Run& run) {
  REQUIRE(type == ffi::BF16 || type == ffi::F32);
  type == ffi::BF16 ? run(Half{}) : run(float{});
  return Error::Success();
}

Error linear(F32 x, Any weights, S32 size, F32 norm, F32 bias, F32 residual,
             ffi::Span<const Index> parts, Index first_panel, float eps, bool gated, bool gelu,
             bool round_inputs, Result<F32> out) {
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

Error mix_experts(F32 x, F32 logits, S32 size, F32 norm, F32 bias, F32 scales, Any gate_up,
                  Any down, Index width, Index active, Index groups, Index groups_kept,
                  Index shared, bool sigmoid, bool renormalize, bool shared_gate, bool gelu,
                  bool adds_input, float scale, float routed_limit, float shared_limit, float eps,
                  bool round_inputs, Result<F32> out) {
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

Error rotary_heads(F32 projected, F32 cos, F32 sin, F32 query_norm, F32 key_norm, F32 value_norm,
                   float query_eps, float key_eps, float value_eps, Result<Any> queries,
                   Result<Any> keys, Result<Any> values) {
  const Index batch = extent(*queries, 0), nodes = extent(*queries, 1), heads = extent(*queries, 2);
  const Index head_size = extent(*queries, 3), kv_heads = extent(*keys, 1), pairs = extent(cos, 2);
  const ffi::DataType type = queries->element_type();
  REQUIRE(shaped(projected, {batch, nodes, (heads + 2 * kv_heads) * head_size}));
  REQUIRE(shaped(cos, {batch, nodes, pairs}) && shaped(sin, {batch, nodes, pairs}));
  REQUIRE(2 * pairs <= head_size);
  for (const F32& norm : {query_norm, key_norm, value_norm})
    REQUIRE(!optional(norm) || shaped(norm, {head_size}));
  for (const Any& rows : {*keys, *values})
    REQUIRE(shaped(rows, type, {batch, kv_heads, nodes, head_size}));
  return with_element(type, [&](auto element) {
    using Element = decltype(element);
    RotaryHeads<Element>{projected.typed_data(),
                         cos.typed_data(),
                         sin.typed_data(),
                         {optional(query_norm), query_eps},
                         {optional(key_norm), key_eps},
                         {optional(value_norm), value_eps},
                         batch,
                         nodes,
                         heads,
                         kv_heads,
                         head_size,
                         pairs,
                         (Element*)queries->untyped_data(),
                         (Element*)keys->untyped_data(),
                         (Element*)values->untyped_data()}
        .run();
  });
}

Error tree_attention(Any queries, Any new_keys, Any new_values, Any old_keys, Any old_values,
                     Mask mask, S32 depths, S32 size, S32 length, float scale, Index window,
                     Result<F32> out) {
  const Index batch = extent(queries, 0), asked = extent(queries, 1), heads = extent(queries, 2);
  const Index head_size = extent(queries, 3), kv_heads = extent(old_keys, 1);
  const Index capacity = extent(old_keys, 2), nodes = extent(new_keys, 2);
  const ffi::DataType type = queries.element_type();
  REQUIRE(kv_heads > 0 && heads % kv_heads == 0 && head_size % kPanel == 0 && scale > 0 &&
          window >= 0 && (!window || capacity > 0));
  for (const Any& rows : {new_keys, new_values}) {
    REQUIRE(shaped(rows, type, {batch, kv_heads, nodes, head_size}));
  }
  for (const Any& rows : {old_keys, old_values}) {
    REQUIRE(shaped(rows, type, {batch, kv_heads, capacity, head_size}));
  }
  REQUIRE(shaped(mask, {batch, nodes, nodes}) && shaped(depths, {batch, nodes}));
  REQUIRE(shaped(size, {batch}) && shaped(length, {batch}));
  REQUIRE(shaped(*out, {batch, asked, heads, head_size}) && asked <= nodes);
  return with_element(type, [&](auto element) {
    const auto data = [](const Any& buffer) {
      return (const decltype(element)*)buffer.untyped_data();
    };
    TreeAttention<decltype(element)>{data(queries),
                                     data(new_keys),
                                     data(new_values),
                                     data(old_keys),
                                     data(old_values),
                                     mask.typed_data(),
                                     depths.typed_data(),
                                     size.typed_data(),
                                     length.typed_data(),
                                     batch,
                                     asked,
                                     nodes,
                                     heads,
                                     kv_heads,
                                     head_size,
                                     capacity,
                                     window,
                                     scale,
                                     out->typed_data()}
        .run();
  });
}

Error append_rows(Any old_keys, Any old_values, Any new_keys, Any new_values, S32 start, S32 rows,
                  S32 count, bool ring, Result<Any> keys, Result<Any> values) {
  const Index batch = extent(*keys, 0), kv_heads = extent(*keys, 1), capacity = extent(*keys, 2);
  const Index head_size = extent(*keys, 3), nodes = extent(new_keys, 2), path = extent(rows, 1);
  const ffi::DataType type = keys->element_type();
  REQUIRE(keys->untyped_data() == old_keys.untyped_data());
  REQUIRE(values->untyped_data() == old_values.untyped_data());
  REQUIRE(shaped(*values, type, {batch, kv_heads, capacity, head_size}) && nodes > 0);
  for (const Any& fresh : {new_keys, new_values}) {
    REQUIRE(shaped(fresh, type, {batch, kv_heads, nodes, head_size}));
  }
  REQUIRE(shaped(start, {batch}) && shaped(rows, {batch, path}) && shaped(count, {batch}));
  REQUIRE(!ring || capacity > 0);
  const AppendRows append{start.typed_data(),
                          rows.typed_data(),
                          count.typed_data(),
                          batch,
                          kv_heads,
                          capacity,
                          nodes,
                          path,
                          head_size * Index(ffi::ByteWidth(type)),
                          ring};
  append.run((const char*)new_keys.untyped_data(), (char*)keys->untyped_data());
  append.run((const char*)new_values.untyped_data(), (char*)values->untyped_data());
  return Error::Success();
}

Error cutoffs(F32 scores, S32 top_k, F32 top_p, Result<F32> out) {
  const Index rows = extent(scores, 0), count = extent(scores, 1);
  REQUIRE(shaped(scores, {rows, count}) && shaped(top_k, {rows}) && shaped(top_p, {rows}));
  REQUIRE(shaped(*out, {rows}));
  Pool::instance().run(rows, [&](Index row) {
    out->typed_data()[row] = score_cutoff(scores.typed_data() + row * count, count,
                                          top_k.typed_data()[row], top_p.typed_data()[row]);
  });
  return Error::Success();
}

Error draw_tokens(F32 scores, ffi::Buffer<ffi::U32> seed, S32 positions, F32 temperature, S32 top_k,
                  F32 top_p, F32 min_p, Result<S32> out) {
  const Index batch = extent(scores, 0), rows = extent(scores, 1), count = extent(scores, 2);
  REQUIRE(count > 0 && shaped(scores, {batch, rows, count}) && shaped(seed, {batch, 2}));
  REQUIRE(shaped(positions, {batch, rows}) && shaped(*out, {batch, rows}));
  REQUIRE(shaped(temperature, {batch}) && shaped(top_k, {batch}));
  REQUIRE(shaped(top_p, {batch}) && shaped(min_p, {batch}));
  Pool::instance().run(batch * rows, [&](Index row) {
    const Index b = row / rows;
    const Draw draw{seed.typed_data() + 2 * b,   Word(positions.typed_data()[row]),
                    temperature.typed_data()[b], top_k.typed_data()[b],
                    top_p.typed_data()[b],       min_p.typed_data()[b]};
    out->typed_data()[row] = draw.from(scores.typed_data() + row * count, count);
  });
  return Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_linear, linear,
                              ffi::Ffi::Bind()
                                  .Arg<F32>()
                                  .Arg<Any>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Attr<ffi::Span<const Index>>("parts")
                                  .Attr<Index>("first_panel")
                                  .Attr<float>("eps")
                                  .Attr<bool>("gated")
                                  .Attr<bool>("gelu")
                                  .Attr<bool>("round_inputs")
                                  .Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_mix_experts, mix_experts,
                              ffi::Ffi::Bind()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Attr<Index>("width")
                                  .Attr<Index>("active")
                                  .Attr<Index>("groups")
                                  .Attr<Index>("groups_kept")
                                  .Attr<Index>("shared")
                                  .Attr<bool>("sigmoid")
                                  .Attr<bool>("renormalize")
                                  .Attr<bool>("shared_gate")
                                  .Attr<bool>("gelu")
                                  .Attr<bool>("adds_input")
                                  .Attr<float>("scale")
                                  .Attr<float>("routed_limit")
                                  .Attr<float>("shared_limit")
                                  .Attr<float>("eps")
                                  .Attr<bool>("round_inputs")
                                  .Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_rotary_heads, rotary_heads,
                              ffi::Ffi::Bind()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Attr<float>("query_eps")
                                  .Attr<float>("key_eps")
                                  .Attr<float>("value_eps")
                                  .Ret<Any>()
                                  .Ret<Any>()
                                  .Ret<Any>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_tree_attention, tree_attention,
                              ffi::Ffi::Bind()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Mask>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Attr<float>("scale")
                                  .Attr<Index>("window")
                                  .Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_append_rows, append_rows,
                              ffi::Ffi::Bind()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Attr<bool>("ring")
                                  .Ret<Any>()
                                  .Ret<Any>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_score_cutoff, cutoffs,
                              ffi::Ffi::Bind().Arg<F32>().Arg<S32>().Arg<F32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_draw_tokens, draw_tokens,
                              ffi::Ffi::Bind()
                                  .Arg<F32>()
                                  .Arg<ffi::Buffer<ffi::U32>>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Ret<S32>());

extern "C" void specjax_start_threads(int threads) { Pool::instance().start(threads); }

extern "C" void specjax_read_memory(const char* memory, Index bytes, Index streams) {
  read_memory(memory, bytes, streams);
}

extern "C" double specjax_multiply_in_registers(Index repeats) {
  return multiply_in_registers(repeats);
}

#pragma GCC visibility pop

}  // namespace specjax

#include "delta_handlers.h"

// The entry points of attention and of its cache.
#pragma once

#include "attention.h"
#include "bindings.h"
#include "heads.h"

namespace specjax::handlers {

inline Error rotary_heads(F32 projected, F32 cos, F32 sin, F32 query_norm, F32 key_norm,
                          F32 value_norm, float query_eps, float key_eps, float value_eps,
                          Result<Any> queries, Result<Any> keys, Result<Any> values) {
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
EXPORT_HANDLER(rotary_heads, "query_eps", "key_eps", "value_eps")

inline Error tree_attention(Any queries, Any new_keys, Any new_values, Any old_keys, Any old_values,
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
EXPORT_HANDLER(tree_attention, "scale", "window")

inline Error append_rows(Any old_keys, Any old_values, Any new_keys, Any new_values, S32 start,
                         S32 rows, S32 count, bool ring, Result<Any> keys, Result<Any> values,
                         Result<S32> /* unused */) {
  const Index batch = extent(*keys, 0), kv_heads = extent(*keys, 1), capacity = extent(*keys, 2);
  const Index head_size = extent(*keys, 3), nodes = extent(new_keys, 2), path = extent(rows, 1);
  const ffi::DataType type = keys->element_type();
  REQUIRE(keys->untyped_data() == old_keys.untyped_data());
  const Index value_size = extent(*values, 3) ? head_size : 0;  // Keys may serve as values.
  REQUIRE(!value_size || values->untyped_data() == old_values.untyped_data());
  REQUIRE(shaped(*values, type, {batch, kv_heads, capacity, value_size}) && nodes > 0);
  REQUIRE(shaped(new_keys, type, {batch, kv_heads, nodes, head_size}));
  REQUIRE(shaped(new_values, type, {batch, kv_heads, nodes, value_size}));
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
  if (value_size) append.run((const char*)new_values.untyped_data(), (char*)values->untyped_data());
  return Error::Success();
}
EXPORT_HANDLER(append_rows, "ring")

}  // namespace specjax::handlers

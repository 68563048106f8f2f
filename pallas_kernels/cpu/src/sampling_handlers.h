// The entry points of sampling.
#pragma once

#include "bindings.h"
#include "cutoff.h"
#include "draw.h"
#include "pool.h"

namespace specjax::handlers {

inline Error score_cutoff(F32 scores, S32 top_k, F32 top_p, Result<F32> out) {
  const Index rows = extent(scores, 0), count = extent(scores, 1);
  REQUIRE(shaped(scores, {rows, count}) && shaped(top_k, {rows}) && shaped(top_p, {rows}));
  REQUIRE(shaped(*out, {rows}));
  Pool::instance().run(rows, [&](Index row) {
    out->typed_data()[row] = specjax::score_cutoff(
        scores.typed_data() + row * count, count, top_k.typed_data()[row], top_p.typed_data()[row]);
  });
  return Error::Success();
}
EXPORT_HANDLER(score_cutoff)

inline Error draw_tokens(F32 scores, ffi::Buffer<ffi::U32> seed, S32 positions, F32 temperature,
                         S32 top_k, F32 top_p, F32 min_p, Result<S32> out) {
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
EXPORT_HANDLER(draw_tokens)

}  // namespace specjax::handlers

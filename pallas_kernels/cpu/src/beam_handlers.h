// The entry points of the search for a draft tree.
#pragma once

#include "beam.h"
#include "bindings.h"
#include "pool.h"

namespace specjax::handlers {

inline bool are_prefixes(const S32& tokens, const S32& parents, const F32& scores, Index batch,
                         Index depth) {
  const Index width = extent(scores, 2);
  return width > 0 && shaped(tokens, {batch, depth, width}) &&
         shaped(parents, {batch, depth, width}) && shaped(scores, {batch, depth, width});
}

inline Prefixes prefixes_of(const S32& tokens, const S32& parents, const F32& scores, Index b) {
  const Index depth = extent(scores, 1), width = extent(scores, 2), at = b * depth * width;
  return {tokens.typed_data() + at, parents.typed_data() + at, scores.typed_data() + at, depth,
          width};
}

inline Error paired_beam(F32 ranking, F32 singles, F32 context, F32 first, F32 predecessors,
                         F32 successors, Result<S32> tokens, Result<S32> parents,
                         Result<F32> scores, Index count, float bonus) {
  const Index batch = extent(ranking, 0), depth = extent(ranking, 1), columns = extent(ranking, 2);
  const Index rank = extent(first, 1);
  REQUIRE(shaped(ranking, {batch, depth, columns}) && shaped(singles, {batch, depth, columns}));
  REQUIRE(shaped(context, {batch, depth, rank}) && shaped(first, {batch, rank}) && rank > 0);
  REQUIRE(shaped(predecessors, {columns, rank}) && shaped(successors, {columns, rank}));
  REQUIRE(are_prefixes(*tokens, *parents, *scores, batch, depth) && count > 0);
  Pool::instance().run(batch, [&](Index b) {
    const PairedBeam beam{ranking.typed_data() + b * depth * columns,
                          singles.typed_data() + b * depth * columns,
                          context.typed_data() + b * depth * rank,
                          first.typed_data() + b * rank,
                          predecessors.typed_data(),
                          successors.typed_data(),
                          columns,
                          rank,
                          count,
                          bonus};
    beam.grow(prefixes_of(*tokens, *parents, *scores, b));
  });
  return Error::Success();
}
EXPORT_HANDLER(paired_beam, "count", "bonus")

inline Error pool_prefixes(S32 tokens, S32 parents, F32 scores, Result<S32> kept_tokens,
                           Result<S32> kept_parents, Result<F32> kept_scores) {
  const Index batch = extent(scores, 0), depth = extent(scores, 1);
  REQUIRE(are_prefixes(tokens, parents, scores, batch, depth));
  REQUIRE(are_prefixes(*kept_tokens, *kept_parents, *kept_scores, batch, depth));
  Pool::instance().run(batch, [&](Index b) {
    specjax::pool_prefixes(prefixes_of(tokens, parents, scores, b),
                           prefixes_of(*kept_tokens, *kept_parents, *kept_scores, b));
  });
  return Error::Success();
}
EXPORT_HANDLER(pool_prefixes)

}  // namespace specjax::handlers

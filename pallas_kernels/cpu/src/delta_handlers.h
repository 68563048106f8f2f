// The delta rule's entry points.
#pragma once

#include "bindings.h"
#include "delta_commit.h"

namespace specjax::handlers {

inline DeltaSizes delta_sizes(const F32& recurrent, const F32& recent, const F32& keys,
                              const F32& log_decay) {
  return {extent(recurrent, 0), extent(keys, 1),      extent(keys, 2),      extent(recurrent, 1),
          extent(recurrent, 2), extent(recurrent, 3), extent(log_decay, 3), extent(recent, 1) + 1};
}

inline bool fits_state(const DeltaSizes& n, const F32& recurrent, const F32& recent,
                       const F32& inputs) {
  return shaped(recurrent, {n.batch, n.heads, n.key_size, n.value_size}) &&
         shaped(recent, {n.batch, n.taps - 1, n.channels()}) &&
         shaped(inputs, {n.batch, n.nodes, n.channels()});
}

inline Error check_pending(const DeltaSizes& n, const F32& keys, const F32& updates,
                           const F32& log_decay) {
  REQUIRE(n.nodes > 0 && n.key_heads > 0 && n.heads % n.key_heads == 0);
  REQUIRE(n.key_size % kPanel == 0 && n.value_size % kPanel == 0);
  REQUIRE(n.decays == 1 || n.decays == n.key_size);
  REQUIRE(shaped(keys, {n.batch, n.nodes, n.key_heads, n.key_size}));
  REQUIRE(shaped(updates, {n.batch, n.nodes, n.heads, n.value_size}));
  REQUIRE(shaped(log_decay, {n.batch, n.nodes, n.heads, n.decays}));
  return Error::Success();
}

inline bool fits_snapshots(const DeltaSizes& n, const F32& snapshots) {
  return shaped(snapshots, {n.batch, n.nodes, n.heads, n.key_size, n.value_size});
}

inline Error delta_verify(F32 projected, F32 convolution, F32 rate, F32 bias, F32 norm,
                          F32 recurrent, F32 recent, Mask mask, S32 size, float decay_floor,
                          bool silu_gate, float eps, Result<F32> mixed, Result<F32> inputs,
                          Result<F32> keys, Result<F32> updates, Result<F32> log_decay,
                          Result<F32> snapshots) {
  const DeltaSizes n = delta_sizes(recurrent, recent, *keys, *log_decay);
  const Error error = check_pending(n, *keys, *updates, *log_decay);
  if (error.failure()) return error;
  REQUIRE(fits_state(n, recurrent, recent, *inputs));
  REQUIRE(shaped(projected, {n.batch, n.nodes, n.width()}));
  REQUIRE(shaped(convolution, {n.taps, n.channels()}) && shaped(norm, {n.value_size}));
  REQUIRE(shaped(rate, {n.heads}) && shaped(bias, {n.heads, n.decays}));
  REQUIRE(shaped(mask, {n.batch, n.nodes, n.nodes}) && shaped(size, {n.batch}));
  REQUIRE(shaped(*mixed, {n.batch, n.nodes, n.heads * n.value_size}));
  REQUIRE(!optional(*snapshots) || fits_snapshots(n, *snapshots));
  DeltaVerify{n,
              projected.typed_data(),
              convolution.typed_data(),
              rate.typed_data(),
              bias.typed_data(),
              norm.typed_data(),
              recurrent.typed_data(),
              recent.typed_data(),
              mask.typed_data(),
              size.typed_data(),
              decay_floor,
              silu_gate,
              eps,
              mixed->typed_data(),
              inputs->typed_data(),
              keys->typed_data(),
              updates->typed_data(),
              log_decay->typed_data(),
              optional(*snapshots) ? snapshots->typed_data() : nullptr}
      .run();
  return Error::Success();
}
EXPORT_HANDLER(delta_verify, "decay_floor", "silu_gate", "eps")

// Hands `advance` the commit of a path to a state that is overwritten in place.
template <typename Advance>
Error with_commit(const DeltaSizes& n, const F32& old_recurrent, const F32& old_recent,
                  const F32& inputs, const S32& path, const S32& count, const F32& recurrent,
                  const F32& recent, const Advance& advance) {
  const Index steps = extent(path, 1);
  REQUIRE(fits_state(n, recurrent, recent, inputs));
  REQUIRE(recurrent.typed_data() == old_recurrent.typed_data());
  REQUIRE(recent.typed_data() == old_recent.typed_data());
  REQUIRE(shaped(path, {n.batch, steps}) && shaped(count, {n.batch}));
  advance(DeltaCommit{n, path.typed_data(), count.typed_data(), steps, inputs.typed_data(),
                      recurrent.typed_data(), recent.typed_data()});
  return Error::Success();
}

inline Error delta_commit(F32 old_recurrent, F32 old_recent, F32 inputs, F32 keys, F32 updates,
                          F32 log_decay, S32 path, S32 count, Result<F32> recurrent,
                          Result<F32> recent) {
  const DeltaSizes n = delta_sizes(*recurrent, *recent, keys, log_decay);
  const Error error = check_pending(n, keys, updates, log_decay);
  if (error.failure()) return error;
  const auto replay = [&](const DeltaCommit& commit) {
    commit.run(keys.typed_data(), updates.typed_data(), log_decay.typed_data());
  };
  return with_commit(n, old_recurrent, old_recent, inputs, path, count, *recurrent, *recent,
                     replay);
}
EXPORT_HANDLER(delta_commit)

inline Error delta_restore(F32 old_recurrent, F32 old_recent, F32 inputs, F32 snapshots, S32 path,
                           S32 count, Result<F32> recurrent, Result<F32> recent) {
  DeltaSizes n{extent(snapshots, 0), extent(snapshots, 1), 0, extent(snapshots, 2),
               extent(snapshots, 3), extent(snapshots, 4), 1, extent(*recent, 1) + 1};
  REQUIRE(n.nodes > 0 && n.key_size > 0 && fits_snapshots(n, snapshots));
  n.key_heads = (extent(inputs, 2) - n.heads * n.value_size) / (2 * n.key_size);
  const auto copy = [&](const DeltaCommit& commit) { commit.restore(snapshots.typed_data()); };
  return with_commit(n, old_recurrent, old_recent, inputs, path, count, *recurrent, *recent, copy);
}
EXPORT_HANDLER(delta_restore)

}  // namespace specjax::handlers

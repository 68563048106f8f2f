// Intel's matrix unit (AMX): eight registers of up to 16 rows of 16 words. Where the build lacks
// them, plain loops stand in for them, so that tests reach the code around them anywhere.
#pragma once

#include <array>

#include "vectors.h"

#if SPECJAX_MATRIX && (defined(__AMX_BF16__) || defined(__AMXBF16__))
#define SPECJAX_HAS_MATRIX_UNIT 1
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace specjax {

constexpr int kSide = 16;  // a register's words in a row, and its most rows
using RegisterRows = std::array<std::uint8_t, 8>;

#if SPECJAX_HAS_MATRIX_UNIT

// Linux kills a process that uses the registers without asking first.
inline bool request_matrix_unit() {
  constexpr long request_permission = 0x1023, tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

// Holds the registers, zeroed, while it lives. Other libraries on this thread shape them their way.
struct MatrixUnit {
  explicit MatrixUnit(RegisterRows rows) {
    struct alignas(64) {
      std::uint8_t palette = 1, unused[15] = {};
      std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      RegisterRows rows, no_rows = {};
    } shapes;
    shapes.rows = rows;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~MatrixUnit() { asm volatile("tilerelease"); }

  template <int to>
  INLINE void read(const void* from, Index stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(to), "r"(from), "r"(stride) : "memory");
  }
  template <int from>
  INLINE void write(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(from), "r"(to), "r"(stride) : "memory");
  }
  template <int which>
  INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(which));
  }
  template <int sums, int left, int right>
  INLINE void accumulate() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(left), "i"(right));
  }
};

#else

inline bool request_matrix_unit() { return true; }

struct MatrixUnit {
  explicit MatrixUnit(RegisterRows rows) : rows(rows) {}

  template <int to>
  void read(const void* from, Index stride) {
    for (int r = 0; r < rows[to]; ++r) std::memcpy(words[to][r], (char*)from + r * stride, 64);
  }
  template <int from>
  void write(void* to, Index stride) {
    for (int r = 0; r < rows[from]; ++r) std::memcpy((char*)to + r * stride, words[from][r], 64);
  }
  template <int which>
  void clear() {
    std::memset(words[which], 0, sizeof words[which]);
  }
  // sums[r][c] += the dot products of the pairs left[r][k] and right[k][c].
  template <int sums, int left, int right>
  void accumulate() {
    for (int r = 0; r < rows[sums]; ++r) {
      for (int c = 0; c < kSide; c += kLanes) {
        Floats sum = load<Floats>(words[sums][r] + c);
        for (int k = 0; k < kSide; ++k) {
          accumulate_pairs(words[left][r][k] + Words{}, load<Words>(words[right][k] + c), sum);
        }
        store(words[sums][r] + c, sum);
      }
    }
  }

  RegisterRows rows;
  Word words[8][kSide][kSide] = {};
};

#endif

}  // namespace specjax

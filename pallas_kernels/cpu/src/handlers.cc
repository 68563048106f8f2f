// The library's entry points. Each handler checks its shapes, so that no kernel leaves a buffer.
#include "attention_handlers.h"
#include "beam_handlers.h"
#include "delta_handlers.h"
#include "probes.h"
#include "product_handlers.h"
#include "sampling_handlers.h"

namespace specjax {

extern "C" EXPORTED int specjax_request_instructions() { return request_matrix_unit(); }

extern "C" EXPORTED void specjax_start_threads(int threads) { Pool::instance().start(threads); }

extern "C" EXPORTED void specjax_read_memory(const char* memory, Index bytes, Index streams) {
  read_memory(memory, bytes, streams);
}

extern "C" EXPORTED double specjax_multiply_in_registers(Index repeats) {
  return multiply_in_registers(repeats);
}

}  // namespace specjax

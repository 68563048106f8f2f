// What handlers share: the buffers' types, the checks of their shapes, and the binding to XLA.
#pragma once

#include <tuple>

#include "vectors.h"
#include "xla/ffi/api/ffi.h"

namespace specjax::handlers {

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

inline bool shaped(const Any& buffer, ffi::DataType type, std::initializer_list<Index> shape) {
  return buffer.element_type() == type && shaped(buffer, shape);
}

template <typename Buffer>
Index extent(const Buffer& buffer, std::size_t axis) {
  return axis < buffer.dimensions().size() ? buffer.dimensions()[axis] : 0;
}

// An empty buffer stands for an operand that is left out.
inline const float* optional(const F32& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

template <typename Run>
Error with_element(ffi::DataType type, const Run& run) {
  REQUIRE(type == ffi::BF16 || type == ffi::F32);
  type == ffi::BF16 ? run(Half{}) : run(float{});
  return Error::Success();
}

// A parameter is a buffer to read, a `Result` to write, or else an attribute.
template <typename T>
constexpr bool kIsBuffer = std::is_same_v<T, Any>;
template <ffi::DataType type>
constexpr bool kIsBuffer<ffi::Buffer<type>> = true;

template <typename T>
struct Written {
  using Buffer = void;
};
template <typename T>
struct Written<Result<T>> {
  using Buffer = T;
};

// Binds the parameters that `rest` has, one by one, and then makes the handler.
template <auto function, int named, typename Binding, typename Names>
auto* bind_rest(Binding&& binding, const Names&, Error (*rest)()) {
  static_assert(named == std::tuple_size_v<Names>, "more names than attributes");
  return binding.To(function).release();
}

template <auto function, int named, typename Binding, typename Names, typename Next,
          typename... Later>
auto* bind_rest(Binding&& binding, const Names& names, Error (*rest)(Next, Later...)) {
  using Output = typename Written<Next>::Buffer;
  Error (*later)(Later...) = nullptr;
  if constexpr (kIsBuffer<Next>) {
    return bind_rest<function, named>(std::move(binding).template Arg<Next>(), names, later);
  } else if constexpr (kIsBuffer<Output>) {
    return bind_rest<function, named>(std::move(binding).template Ret<Output>(), names, later);
  } else {
    return bind_rest<function, named + 1>(
        std::move(binding).template Attr<Next>(std::get<named>(names)), names, later);
  }
}

#define EXPORTED __attribute__((visibility("default")))

// Makes `function` the library's `specjax_<function>`. Its attributes' names follow, in order.
#define EXPORT_HANDLER(function, ...)                                                     \
  extern "C" EXPORTED XLA_FFI_Error* specjax_##function(XLA_FFI_CallFrame* frame) {       \
    static auto* handler =                                                                \
        bind_rest<function, 0>(ffi::Ffi::Bind(), std::make_tuple(__VA_ARGS__), function); \
    return handler->Call(frame);                                                          \
  }

}  // namespace specjax::handlers

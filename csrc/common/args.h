// How an op in csrc/torch/ reaches a kernel. A kernel is a function of named arguments, and
// FASTRNN_KERNEL adds it to its library's table.
//
// A parameter struct names each argument once:
//
//   struct ScaleParams {
//     const Args& args;                 // Host only, and only while the struct is built.
//     float* values = args["values"];   // [count]
//     int64_t count = args["count"];
//   };
//   FASTRNN_KERNEL(scale_forward) { const ScaleParams p{args}; ...; return 0; }
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace fastrnn {

// A tensor (as its address), None (as null or zero), an int, a float, or a list of these.
struct Value {
  int64_t integer = 0;
  double real = 0;
  std::vector<Value> items;
  // For kernels that are launched from Python. The `source` of a tensor is the boundary's record.
  enum class Kind { kNone, kBool, kInteger, kReal, kTensor, kList } kind = Kind::kNone;
  void* source = nullptr;

  template <class T>
    requires std::is_pointer_v<T> || std::is_arithmetic_v<T> || std::is_enum_v<T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(integer);
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(real);
    } else {
      return static_cast<T>(integer);
    }
  }
};

struct Args {
  std::vector<std::pair<std::string_view, Value>> entries;

  // Inlined, so that a literal name is compared as a length and a word or two.
  __attribute__((always_inline)) const Value& operator[](std::string_view name) const {
    for (const auto& [key, value] : entries) {
      if (key == name) return value;
    }
    missing(name);
  }

  [[noreturn, gnu::noinline]] static void missing(std::string_view name) {
    throw std::invalid_argument("missing kernel argument " + std::string(name));
  }
};

// Refuses offsets, lengths or indices that would leave their tensor. Python receives an IndexError
// and then looks for the row and value to name, so each message is written once, there.
inline void require_in_bounds(bool in_bounds) {
  if (!in_bounds) throw std::out_of_range("fastrnn: an offset, length or index is out of range");
}

struct Kernel {
  std::string_view name;
  int64_t (*run)(const Args&);
};

inline std::vector<Kernel>& registered_kernels() {
  static std::vector<Kernel> kernels;
  return kernels;
}

}  // namespace fastrnn

#define FASTRNN_KERNEL(name)                                                    \
  static int64_t name##_entry(const ::fastrnn::Args& args);                     \
  [[maybe_unused]] static const bool name##_registered =                        \
      (::fastrnn::registered_kernels().push_back({#name, name##_entry}), true); \
  static int64_t name##_entry([[maybe_unused]] const ::fastrnn::Args& args)

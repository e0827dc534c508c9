// One call of an op. An op checks its arguments, allocates its results and launches its kernels:
//
//   FASTRNN_OP(scale) {                                  // scale(Tensor x, float by) -> Tensor
//     const Tensor x = call[0];
//     if (!call.start(x, Gpu::kTriton)) return;          // No kernel for this device and dtype.
//     require(x.dim() == 1);
//     const Tensor y = call.empty(x.sizes());
//     call.launch("scale_forward", {{"x", call.dense(x)}, {"y", y}, {"by", call[1].real}});
//     call.give({y});
//   }
//
// A failed check only declines the call. Python then finds the cause, so each message stands once.
// Ops run without the GIL.
#pragma once

#include <memory>
#include <memory_resource>
#include <optional>
#include <utility>

#include "common/args.h"
#include "torch/tensor.h"

namespace fastrnn::boundary {

// An argument or a result, whose kind the op's schema tells.
struct Argument {
  bool none = false;
  Tensor tensor;
  int64_t integer = 0;  // Or a bool.
  double real = 0;
  std::string_view text;
  std::span<Argument> items;

  operator Tensor() const { return tensor; }
  std::optional<int64_t> optional() const { return none ? std::nullopt : std::optional(integer); }
};

using Arguments = std::span<const Argument>;

struct Declined {};

inline void require(bool valid) {
  if (!valid) [[unlikely]]
    throw Declined{};
}

constexpr int64_t kAny = INT64_MIN;  // As an expected size.

// A kernel's argument.
struct Param : Value {
  Param(Tensor tensor) {
    kind = tensor ? Kind::kTensor : Kind::kNone;
    source = tensor.operator->();
    if (tensor) integer = reinterpret_cast<int64_t>(tensor->data);
  }

  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  Param(T number) {
    if constexpr (std::is_floating_point_v<T>) {
      kind = Kind::kReal, real = number;
    } else {
      kind = std::is_same_v<T, bool> ? Kind::kBool : Kind::kInteger;
      real = integer = int64_t(number);
    }
  }

  // The list of item(0), ..., item(count - 1).
  template <class Item>
  static Param list(size_t count, Item item) {
    Param list{Tensor()};
    list.kind = Kind::kList;
    list.items.reserve(count);
    for (size_t i = 0; i < count; ++i) list.items.push_back(Param(item(i)));
    return list;
  }
};

struct Named {
  std::string_view name;
  mutable Param value;  // So that it can be moved out of a braced list.
};

struct Params : Args {
  Params(std::initializer_list<Named> named = {}) {
    entries.reserve(kUsualCount);
    add(named);
  }

  void add(std::initializer_list<Named> named) {
    for (const Named& entry : named) entries.emplace_back(entry.name, std::move(entry.value));
  }

  // Replaces an earlier entry.
  void set(std::string_view name, Param value) {
    const_cast<Value&>((*this)[name]) = std::move(value);
  }

  bool has_settings = false;  // Whether a launch has added its own.

 private:
  static constexpr int kUsualCount = 56;
};

// What an op's GPU kernels are written in.
enum class Gpu { kTriton, kTritonWithCublas, kCuda, kCudaWithCublas };

class Call {
 public:
  Call() = default;
  Call(const Call&) = delete;
  ~Call();

  std::span<Argument> arguments, results;

  const Argument& operator[](int i) const { return arguments[i]; }

  // Takes the device and dtype from `like`. False if they have no kernels. An op that only copies
  // takes integers too.
  bool start(Tensor like, Gpu gpu, bool only_copies = false);
  // The same for an op that launches nothing.
  void start(Tensor like) { dtype_ = like.dtype(), device_ = like->device; }

  Scalar dtype() const { return dtype_; }
  bool on_gpu() const { return on_gpu_; }

  // Unless it is None, `tensor` must be on the call's device, with the shape `head` + `tail`.
  void expect(Tensor tensor, Scalar dtype, Sizes head, Sizes tail = {}) const;
  void expect(Tensor tensor, Sizes head, Sizes tail = {}) const {
    expect(tensor, dtype_, head, tail);
  }
  // Returns the number of rows.
  int64_t expect_offsets(Tensor offsets, int64_t rows = kAny) const;
  // For offsets that no kernel will read.
  void check_on_host(Tensor offsets, int64_t total);

  Tensor empty(Scalar dtype, Sizes head, Sizes tail = {}) {
    return allocate(device_, dtype, head, tail);
  }
  Tensor empty(Sizes head, Sizes tail = {}) { return allocate(device_, dtype_, head, tail); }
  Tensor allocate(int device, Scalar dtype, Sizes head, Sizes tail = {});
  // A dispatcher's op cannot return None, so a result that is not wanted has no elements.
  Tensor or_empty(Tensor tensor) { return tensor ? tensor : empty({0}); }

  // These pass None on, and copy only if they must. `dense_as` converts floating-point tensors.
  Tensor dense(Tensor tensor) {
    return !tensor || tensor->contiguous ? tensor : copy(tensor, tensor.dtype());
  }
  Tensor dense_as(Tensor tensor, Scalar dtype) {
    const bool converts = tensor && is_floating(tensor.dtype()) && tensor.dtype() != dtype;
    return converts ? copy(tensor, dtype) : dense(tensor);
  }
  Param dense_list(Arguments tensors) {
    return Param::list(tensors.size(), [&](size_t i) { return dense(tensors[i]); });
  }
  Tensor on_host(Tensor tensor);  // Synchronises.

  Tensor copy(Tensor tensor, Scalar dtype);
  Tensor zero(Tensor tensor);
  void assign(Tensor to, Tensor from);  // Broadcasts and converts.
  void multiply(Tensor a, Tensor b, Tensor out);
  // Part `index` of `count` equal parts of a contiguous tensor, flattened. It passes None on.
  Tensor part(Tensor tensor, int64_t index, int64_t count);
  // Frees a tensor that this call allocated, before the call ends.
  void discard(Tensor tensor);

  // Runs the kernel of this name for the call's device. All but Triton's also get the `dtype`, and
  // the `threads` or the `device`, `stream` and `blas` handle. They stay in `params`.
  int64_t launch(std::string_view kernel, Params& params);
  int64_t launch(std::string_view kernel, Params&& params) { return launch(kernel, params); }
  void launch_triton(std::string_view kernel, const Params& params);

  void give(std::initializer_list<Tensor> tensors);
  // A single result, which is the list of those that are not None.
  void give_list(Arguments tensors);

  // Memory that lasts as long as the call.
  template <class T>
  std::span<T> make(size_t count) {
    T* items = static_cast<T*>(memory_.allocate(count * sizeof(T), alignof(T)));
    std::uninitialized_default_construct_n(items, count);
    return {items, count};
  }
  TensorInfo* track(Handle handle, bool owned);
  // Calls release(thing) when the call ends.
  void keep(void* thing, void (*release)(void*)) {
    kept_ = &(make<Kept>(1)[0] = {thing, release, kept_});
  }

 private:
  struct Kept {
    void *thing, (*release)(void*);
    Kept* older;
  };

  alignas(16) char buffer_[8192];
  std::pmr::monotonic_buffer_resource memory_{buffer_, sizeof buffer_};
  TensorInfo* newest_ = nullptr;
  Kept* kept_ = nullptr;
  Scalar dtype_ = Scalar::kOther;
  int device_ = kHost;
  Gpu gpu_ = Gpu::kTriton;
  bool on_gpu_ = false;
};

// Tests turn this on. Fresh memory then holds NaN or huge integers, as torch's does when it is
// deterministic, so a kernel that skips part of an output cannot pass by luck.
inline bool poisons_fresh_memory = false;

struct Op {
  std::string_view name;
  void (*run)(Call&);
};

inline std::vector<Op>& registered_ops() {
  static std::vector<Op> ops;
  return ops;
}

}  // namespace fastrnn::boundary

#define FASTRNN_OP_AS(name, ...)                  \
  [[maybe_unused]] const bool name##_registered = \
      (::fastrnn::boundary::registered_ops().push_back({#name, __VA_ARGS__}), true)

#define FASTRNN_OP(name)                 \
  void name(::fastrnn::boundary::Call&); \
  FASTRNN_OP_AS(name, name);             \
  void name(::fastrnn::boundary::Call& call)

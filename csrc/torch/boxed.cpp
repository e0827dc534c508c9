// Calls of an op from torch's dispatcher, as AOTInductor makes them. They reach Python only to
// launch Triton, to read a GPU's settings, and to word an error.
#include <array>

#include "torch/python.h"

namespace fastrnn::boundary {
namespace {

// Takes over what `word` owns. False for a tensor that the kernels cannot read.
bool unbox_one(Call& call, uint64_t word, Kind kind, Argument& to) {
  if (kind.optional) {
    const std::unique_ptr<uint64_t> box(reinterpret_cast<uint64_t*>(word));
    if (!box) return to.none = true;
    word = *box;
  }
  if (kind.base == Kind::kTensor) {
    to.tensor = call.track(reinterpret_cast<Handle>(word), true);
    return to.tensor->describe();
  }
  if (kind.base == Kind::kText) {
    const char* characters;
    call.keep(reinterpret_cast<void*>(word),
              [](void* text) { abi.torch_delete_string(static_cast<StringOpaque*>(text)); });
    succeed(abi.torch_string_c_str(reinterpret_cast<StringOpaque*>(word), &characters));
    to.text = characters;
  }
  to.integer = kind.base == Kind::kBool ? uint8_t(word) : word;
  to.real = bit_cast<double>(word);
  return true;
}

bool unbox(Call& call, uint64_t word, Kind kind, Argument& to) {
  if (!kind.list) return unbox_one(call, word, kind, to);
  auto* list = reinterpret_cast<StableListOpaque*>(word);
  size_t size;
  succeed(abi.torch_list_size(list, &size));
  to.items = call.make<Argument>(size);
  bool readable = true;
  for (size_t i = 0; i < size; ++i) {
    succeed(abi.torch_list_get_item(list, i, &word));
    readable &= unbox_one(call, word, kind, to.items[i]);
  }
  abi.torch_delete_list(list);
  return readable;
}

uint64_t box(const Argument& result, Kind kind) {
  if (!kind.list) return reinterpret_cast<uint64_t>(new_handle(result));
  StableListOpaque* list;
  succeed(abi.torch_new_list_reserve_size(result.items.size(), &list));
  for (const Argument& item : result.items) succeed(abi.torch_list_push_back(list, box(item, {})));
  return reinterpret_cast<uint64_t>(list);
}

// torch turns any C++ exception of ours into a RuntimeError, so only the message can pass.
[[noreturn]] void rethrow(const PythonError& error) {
  const HoldGil gil;
  const Object exception(error.exception), message(PyObject_Str(exception));
  throw std::runtime_error(PyUnicode_AsUTF8AndSize(message, nullptr));
}

void run_boxed(const Binding& binding, uint64_t* stack) try {
  Call call;
  call.arguments = call.make<Argument>(binding.arguments.size());
  bool readable = true;
  for (size_t i = 0; i < binding.arguments.size(); ++i) {
    readable &= unbox(call, stack[i], binding.arguments[i], call.arguments[i]);
  }
  try {
    if (readable) binding.run(call);
  } catch (Declined) {
  } catch (const std::out_of_range&) {
  }
  if (call.results.empty()) {
    const HoldGil gil;
    Object(PyObject_CallObject(binding.explain, to_python(call.arguments, binding.arguments)));
    throw std::logic_error("fastrnn: an op declined a call for no reason");
  }
  for (size_t i = 0; i < binding.results.size(); ++i) {
    stack[i] = box(call.results[i], binding.results[i]);
  }
} catch (const PythonError& error) {
  rethrow(error);
}

// A boxed kernel is a bare function, so each op needs one of its own.
constexpr int kMostOps = 96;
const Binding* bindings[kMostOps];

constexpr auto kKernels = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array<BoxedKernel, kMostOps>{
      [](uint64_t* stack, uint64_t, uint64_t) { run_boxed(*bindings[I], stack); }...};
}(std::make_integer_sequence<int, kMostOps>{});

}  // namespace

void register_boxed(const Binding& binding, const char* space, const char* name) {
  static int count = 0;
  if (count == kMostOps) throw std::length_error("fastrnn: too many ops; raise kMostOps");
  bindings[count] = &binding;
  for (const char* key : {"CPU", "CUDA"}) {
    TorchLibraryOpaque* library;  // Never deleted, since that would remove the kernel.
    succeed(abi.aoti_torch_library_init_impl(space, key, "csrc/torch/boxed.cpp", 0, &library));
    succeed(abi.torch_library_impl(library, name, kKernels[count], kAbiVersion));
  }
  ++count;
}

}  // namespace fastrnn::boundary

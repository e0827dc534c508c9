#include "torch/backend.h"

#include <dlfcn.h>

#include <cstdlib>

#include "torch/python.h"

namespace fastrnn::boundary {
namespace {

Object to_python(const Value& value) {
  switch (value.kind) {
    case Value::Kind::kNone:
      return Object::borrow(Py_None);
    case Value::Kind::kBool:
      return Object(PyBool_FromLong(value.integer));
    case Value::Kind::kInteger:
      return Object(PyLong_FromLongLong(value.integer));
    case Value::Kind::kReal:
      return Object(PyFloat_FromDouble(value.real));
    case Value::Kind::kTensor:
      return boundary::to_python(static_cast<TensorInfo*>(value.source));
    default:
      return list_of(value.items.size(), [&](size_t i) { return to_python(value.items[i]); });
  }
}

template <class... Values>
Object ask(const char* function, const char* format, Values... values) {
  return Object(
      PyObject_CallMethod(static_cast<PyObject*>(backend.module), function, format, values...));
}

}  // namespace

int64_t Library::launch(std::string_view name, const Args& args) const {
  if (kernels) {
    for (const Kernel& kernel : *kernels) {
      if (kernel.name == name) return kernel.run(args);
    }
    throw std::runtime_error("fastrnn: no kernel " + std::string(name) + "; rebuild the library");
  }
  const HoldGil gil;
  const Object params(PyDict_New());
  for (const auto& [key, value] : args.entries) {
    if (PyDict_SetItem(params, text(key), to_python(value))) throw PythonError();
  }
  const Object result(PyObject_CallMethodObjArgs(static_cast<PyObject*>(object), text(name),
                                                 params.get(), nullptr));
  return result == Py_None ? 0 : integer(result);
}

const std::vector<Kernel>* load_kernels(const char* path) {
  void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* const entry = library ? dlsym(library, "fastrnn_kernels") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return reinterpret_cast<const std::vector<Kernel>* (*)()>(entry)();
}

bool Backend::ready(int device, bool needs_cuda_build) {
  std::atomic<Answer>& answer = answers_[device + 1][needs_cuda_build];
  if (answer == kUnknown) {
    const HoldGil gil;
    answer = ask("is_ready", "ii", device, int(needs_cuda_build)) == Py_True ? kYes : kNo;
  }
  return answer == kYes;
}

void Backend::forget_readiness() {
  for (auto& answers : answers_) answers[0] = answers[1] = kUnknown;
}

GpuSettings Backend::gpu_settings(bool decoder) const {
  const HoldGil gil;
  // `os.environ` takes microseconds to find that a variable is not set.
  const Object settings = ask("gpu_settings", "iz", int(decoder), getenv("FASTRNN_LSTM_VARIANT"));
  const auto field = [&](int i) { return integer(PyTuple_GetItem(settings, i)); };
  return {field(0), field(1), field(2), field(3)};
}

void* Backend::cublas_handle() const {
  void* handle;
  if (abi.torch_get_current_cuda_blas_handle(&handle) == 0) return handle;
  const HoldGil gil;  // For torch's own error: its workspace may not fit.
  return reinterpret_cast<void*>(integer(ask("cublas_handle", nullptr)));
}

void Backend::raise_if_out_of_memory(int device, int64_t bytes) const {
  const HoldGil gil;
  ask("try_allocating", "iL", device, static_cast<long long>(bytes));
}

}  // namespace fastrnn::boundary

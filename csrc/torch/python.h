// Python objects, through the limited API, so that one binary serves every Python from 3.12.
#pragma once

#include <Python.h>

#include <utility>

#include "torch/call.h"

namespace fastrnn::boundary {

// Python's current exception, taken along through C++. Whoever catches it owns `exception`.
struct PythonError {
  PyObject* exception = PyErr_GetRaisedException();
};

// An owned reference.
class Object {
 public:
  explicit Object(PyObject* fresh) : object_(fresh) {
    if (!fresh) throw PythonError();
  }
  static Object borrow(PyObject* object) { return Object(Py_NewRef(object)); }
  Object(Object&& other) : object_(other.release()) {}
  ~Object() { Py_XDECREF(object_); }

  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

struct HoldGil {
  PyGILState_STATE state = PyGILState_Ensure();
  ~HoldGil() { PyGILState_Release(state); }
};

struct ReleaseGil {
  PyThreadState* state = PyEval_SaveThread();
  ~ReleaseGil() { PyEval_RestoreThread(state); }
};

inline Object text(std::string_view view) {
  return Object(PyUnicode_FromStringAndSize(view.data(), view.size()));
}

inline int64_t integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError();
  return value;
}

template <class Item>
Object list_of(size_t count, Item item) {
  Object list(PyList_New(count));
  for (size_t i = 0; i < count; ++i) PyList_SetItem(list, i, item(i).release());
  return list;
}

// The type of an argument or a result in a schema. `_KINDS` in fastrnn/_native_op.py has the same.
struct Kind {
  enum Base : char { kTensor = 'T', kInteger = 'i', kBool = 'b', kReal = 'f', kText = 's' } base;
  bool optional;  // If it is a list, each item is.
  bool list;
};

// An op with its schema, and the Python function that says why it declined a call.
struct Binding {
  void (*run)(Call&);
  std::vector<Kind> arguments, results;
  PyObject* explain;
  bool needs_cuda_build;
};

Object to_python(Tensor tensor);
Object to_python(Arguments values, const std::vector<Kind>& kinds);  // A tuple.

// Teaches the functions below about torch's Python side: see `connect` in fastrnn/_native_op.py.
void learn_torch(PyObject* facts);

// Both take the op's arguments and return a tuple of its results, or None if the op declines.
// `call_eagerly` also declines whenever torch's dispatcher has work to do, and returns True if a
// tensor needs a gradient and the first one's device and dtype have kernels.
Object call_op(const Binding& binding, std::span<PyObject* const> arguments);
Object call_eagerly(const Binding& binding, std::span<PyObject* const> arguments);

// Registers the op as the CPU and CUDA kernel of the dispatcher's op `name`.
void register_boxed(const Binding& binding, const char* space, const char* name);

}  // namespace fastrnn::boundary

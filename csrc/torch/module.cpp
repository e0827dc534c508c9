// The module fastrnn._native, which fastrnn/_backend.py and fastrnn/_native_op.py alone use.
#include <algorithm>

#include "torch/backend.h"
#include "torch/python.h"

namespace fastrnn::boundary {
namespace {

using Objects = std::span<PyObject* const>;

// Gives `Function` Python's calling convention, and its exceptions Python's types.
template <Object (*Function)(PyObject* self, Objects), int Count = -1>
PyObject* exposed(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (Count >= 0 && count != Count) throw std::invalid_argument("wrong number of arguments");
    return Function(self, {arguments, size_t(count)}).release();
  } catch (const PythonError& error) {
    PyErr_SetRaisedException(error.exception);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <auto Function, int Count = -1>
PyMethodDef method(const char* name) {
  void* const function = reinterpret_cast<void*>(exposed<Function, Count>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

Object none() { return Object::borrow(Py_None); }

const char* characters(PyObject* object) {
  const char* found = PyUnicode_AsUTF8AndSize(object, nullptr);
  if (!found) throw PythonError();
  return found;
}

template <class T>
const T& inside(PyObject* capsule) {
  const void* pointer = PyCapsule_GetPointer(capsule, nullptr);
  if (!pointer) throw PythonError();
  return *static_cast<const T*>(pointer);
}

Object capsule(const void* pointer) {
  return Object(PyCapsule_New(const_cast<void*>(pointer), nullptr, nullptr));
}

Object connect(PyObject*, Objects given) {
  load_abi(characters(given[0]));
  learn_torch(given[1]);
  backend.module = Py_NewRef(given[2]);
  return none();
}

// Each kind is a letter, then "?" if it is optional, then "*" if it is a list.
std::vector<Kind> parse_kinds(std::string_view letters) {
  std::vector<Kind> kinds;
  for (const char letter : letters) {
    if (letter == '?' || letter == '*') {
      (letter == '?' ? kinds.back().optional : kinds.back().list) = true;
    } else {
      kinds.push_back({Kind::Base(letter)});
    }
  }
  return kinds;
}

template <auto Caller>
Object call_bound(PyObject* self, Objects arguments) {
  return Caller(inside<Binding>(self), arguments);
}

Object bind(PyObject*, Objects given) {
  const auto op = std::ranges::find(registered_ops(), characters(given[0]), &Op::name);
  if (op == registered_ops().end()) {
    throw std::runtime_error(std::string("the native library has no op ") + characters(given[0]));
  }
  const Object binding = capsule(new Binding{op->run, parse_kinds(characters(given[1])),
                                             parse_kinds(characters(given[2])), Py_NewRef(given[3]),
                                             given[4] == Py_True});
  static PyMethodDef eager = method<call_bound<call_eagerly>>("call_eagerly");
  static PyMethodDef plain = method<call_bound<call_op>>("call");
  return Object(PyTuple_Pack(3, binding.get(), Object(PyCFunction_New(&eager, binding)).get(),
                             Object(PyCFunction_New(&plain, binding)).get()));
}

// `self` is a binding's capsule and a function, which gets the calls that the op cannot take as
// they are. As in the dispatcher, a single result is not a tuple.
PyObject* call_in_graph(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                        PyObject* keywords) {
  PyObject *const binding = PyTuple_GetItem(self, 0), *const otherwise = PyTuple_GetItem(self, 1);
  if (!keywords && size_t(count) == inside<Binding>(binding).arguments.size()) {
    PyObject* const found = exposed<call_bound<call_eagerly>>(binding, arguments, count);
    if (!found) return nullptr;
    Object results(found);
    if (PyTuple_Check(found)) {
      return Py_SIZE(found) == 1 ? Py_NewRef(PyTuple_GetItem(found, 0)) : results.release();
    }
  }
  return PyObject_Vectorcall(otherwise, arguments, count, keywords);
}

Object shortcut(PyObject*, Objects given) {
  static PyMethodDef definition{
      "call_in_graph", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_in_graph)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  inside<Binding>(given[0]);
  return Object(PyCFunction_New(&definition, Object(PyTuple_Pack(2, given[0], given[1]))));
}

Object register_op(PyObject*, Objects given) {
  register_boxed(inside<Binding>(given[0]), characters(given[1]), characters(given[2]));
  return none();
}

Object load(PyObject*, Objects given) { return capsule(load_kernels(characters(given[0]))); }

Object use(PyObject*, Objects given) {
  const std::string_view slot = characters(given[0]);
  Library& library = slot == "cpu" ? backend.cpu : slot == "cuda" ? backend.cuda : backend.triton;
  // The old object is not released: a call on another thread may be using it.
  library = PyCapsule_CheckExact(given[1]) ? Library{&inside<std::vector<Kernel>>(given[1])}
                                           : Library{nullptr, Py_NewRef(given[1])};
  return none();
}

Object configure(PyObject*, Objects given) {
  backend.host_is_gpu = given[0] == Py_True;
  poisons_fresh_memory = given[1] == Py_True;
  backend.forget_readiness();
  return none();
}

Value read_value(PyObject* object) {
  if (object == Py_None) return {};
  if (PyLong_Check(object)) return Param(integer(object));
  if (PyFloat_Check(object)) return Param(PyFloat_AsDouble(object));
  if (!PyList_Check(object) && !PyTuple_Check(object)) {
    return Param(integer(Object(PyObject_CallMethod(object, "data_ptr", nullptr))));
  }
  Value list;
  for (Py_ssize_t i = 0; i < PySequence_Size(object); ++i) {
    list.items.push_back(read_value(Object(PySequence_GetItem(object, i))));
  }
  return list;
}

Object launch(PyObject*, Objects given) {
  const Library library{&inside<std::vector<Kernel>>(given[0])};
  const char* name = characters(given[1]);
  if (!PyDict_Check(given[2])) throw std::invalid_argument("a kernel takes a dictionary");
  Args args;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(given[2], &position, &key, &value);) {
    args.entries.emplace_back(characters(key), read_value(value));
  }
  const auto run = [&] {
    const ReleaseGil released;
    return library.launch(name, args);
  };
  return Object(PyLong_FromLongLong(run()));
}

PyMethodDef methods[] = {method<connect, 3>("connect"),
                         method<bind, 5>("bind"),
                         method<register_op, 3>("register"),
                         method<load, 1>("load"),
                         method<use, 2>("use"),
                         method<configure, 2>("configure"),
                         method<launch, 3>("launch"),
                         method<shortcut, 2>("shortcut"),
                         {}};

PyModuleDef definition{PyModuleDef_HEAD_INIT, "fastrnn._native", nullptr, -1, methods};

}  // namespace
}  // namespace fastrnn::boundary

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&fastrnn::boundary::definition); }

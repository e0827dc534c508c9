// Calls of an op straight from Python. The dispatcher would cost more than a small kernel does.
#include "torch/backend.h"
#include "torch/python.h"

namespace fastrnn::boundary {
namespace {

struct Torch {
  PyTypeObject *tensor_type, *parameter_type;
  PyObject *requires_grad, *is_neg;  // Attribute names.
  PyObject* is_subclass_like;        // Of a tensor. Any dispatch mode makes it true as well.
  // A function, and what it returns when nothing watches or transforms the ops.
  std::vector<std::pair<PyObject*, PyObject*>> probes;
  // Whether a tensor object starts with its at::Tensor. A handle is a pointer to one, so it can
  // then be borrowed. Releases without torch_tensor_from_pyobject are all laid out so.
  bool lends_handles;
} torch;

Handle lent_handle(PyObject* tensor) { return reinterpret_cast<Handle>(tensor + 1); }

bool is_true(PyObject* fresh) { return Object(fresh) == Py_True; }

class Reader {
 public:
  Reader(Call& call, bool eager)
      : call_(call), eager_(eager), grad_mode_(eager && abi.aoti_torch_grad_mode_is_enabled()) {}

  bool needs_gradient = false;
  Tensor first;

  bool read(std::span<PyObject* const> objects, const std::vector<Kind>& kinds) {
    if (objects.size() != kinds.size()) throw std::invalid_argument("wrong number of arguments");
    call_.arguments = call_.make<Argument>(kinds.size());
    for (size_t i = 0; i < kinds.size(); ++i) {
      const auto reader = kinds[i].list ? &Reader::read_list : &Reader::read_one;
      if (!(this->*reader)(objects[i], kinds[i], call_.arguments[i])) return false;
    }
    return true;
  }

 private:
  bool read_list(PyObject* object, Kind kind, Argument& to) {
    const bool is_list = PyList_Check(object);
    if (!is_list && !PyTuple_Check(object)) return false;
    to.items = call_.make<Argument>(Py_SIZE(object));
    for (size_t i = 0; i < to.items.size(); ++i) {
      PyObject* item = is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i);
      if (!item) throw PythonError();
      if (!read_one(item, kind, to.items[i])) return false;
      // Another thread may change a list while the kernels run.
      if (is_list && to.items[i].tensor) call_.keep(Py_NewRef(item), release);
    }
    return true;
  }

  static void release(void* object) { Py_DECREF(static_cast<PyObject*>(object)); }

  bool read_one(PyObject* object, Kind kind, Argument& to) {
    if (object == Py_None) return (to.none = true) && kind.optional;
    Py_ssize_t size;
    switch (kind.base) {
      case Kind::kTensor:
        return read_tensor(object, to.tensor);
      case Kind::kInteger:
        to.integer = PyLong_AsLongLong(object);
        return to.integer != -1 || succeeded();
      case Kind::kBool:
        to.integer = PyObject_IsTrue(object);
        return to.integer != -1 || succeeded();
      case Kind::kReal:
        to.real = PyFloat_AsDouble(object);
        return to.real != -1 || succeeded();
      default:
        const char* characters = PyUnicode_AsUTF8AndSize(object, &size);
        if (characters) to.text = {characters, size_t(size)};
        return characters || succeeded();
    }
  }

  static bool succeeded() { return !PyErr_Occurred() || (PyErr_Clear(), false); }

  bool read_tensor(PyObject* object, Tensor& to) {
    const bool parameter = Py_TYPE(object) == torch.parameter_type;
    if (!parameter && Py_TYPE(object) != torch.tensor_type &&
        (eager_ || !PyObject_TypeCheck(object, torch.tensor_type))) {
      return false;
    }
    // A parameter wraps nothing, and the first tensor tells of any dispatch mode.
    if (eager_ && (!first || !parameter) &&
        is_true(PyObject_Vectorcall(torch.is_subclass_like, &object, 1, nullptr))) {
      return false;
    }
    Handle handle = lent_handle(object);
    if (!torch.lends_handles) succeed(abi.torch_tensor_from_pyobject(object, &handle));
    to = call_.track(handle, !torch.lends_handles);
    to->object = object;
    if (!first) first = to;
    if (!to->describe() || (eager_ && is_negated(object, handle))) return false;
    if (grad_mode_ && !needs_gradient && is_floating(to.dtype())) {
      needs_gradient = is_true(PyObject_GetAttr(object, torch.requires_grad));
    }
    return true;
  }

  static bool is_negated(PyObject* object, Handle handle) {
    bool negated;
    if (abi.torch_is_neg) return abi.torch_is_neg(handle, &negated) || negated;
    return is_true(PyObject_VectorcallMethod(torch.is_neg, &object, 1, nullptr));
  }

  Call& call_;
  const bool eager_, grad_mode_;
};

Object run(const Binding& binding, std::span<PyObject* const> arguments, bool eager) {
  Call call;
  Reader reader(call, eager);
  if (!reader.read(arguments, binding.arguments)) return Object::borrow(Py_None);
  if (reader.needs_gradient) {
    const bool served = is_floating(reader.first.dtype()) &&
                        backend.ready(reader.first->device, binding.needs_cuda_build);
    return Object::borrow(served ? Py_True : Py_None);
  }
  try {
    const ReleaseGil released;
    binding.run(call);
  } catch (Declined) {
  } catch (const std::out_of_range&) {
  } catch (const PythonError& error) {
    if (!PyErr_GivenExceptionMatches(error.exception, PyExc_IndexError)) throw;
    Py_DECREF(error.exception);
  }
  return call.results.empty() ? Object::borrow(Py_None) : to_python(call.results, binding.results);
}

Object item_to_python(const Argument& value, Kind kind) {
  if (value.none) return Object::borrow(Py_None);
  switch (kind.base) {
    case Kind::kTensor:
      return to_python(value.tensor);
    case Kind::kInteger:
      return Object(PyLong_FromLongLong(value.integer));
    case Kind::kBool:
      return Object(PyBool_FromLong(value.integer));
    case Kind::kReal:
      return Object(PyFloat_FromDouble(value.real));
    default:
      return text(value.text);
  }
}

}  // namespace

void learn_torch(PyObject* facts) {
  const auto fact = [&](const char* name) {
    return Object(PyMapping_GetItemString(facts, name)).release();
  };
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(fact("tensor_type"));
  torch.parameter_type = reinterpret_cast<PyTypeObject*>(fact("parameter_type"));
  torch.is_subclass_like = fact("is_subclass_like");
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  torch.is_neg = PyUnicode_InternFromString("is_neg");
  PyObject* probes = fact("probes");
  torch.probes.clear();
  for (Py_ssize_t i = 0; i < PyList_Size(probes); ++i) {
    PyObject* pair = PyList_GetItem(probes, i);
    torch.probes.emplace_back(PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1));
  }
  const Object specimen(fact("specimen")), address(fact("specimen_address"));
  torch.lends_handles = *reinterpret_cast<int64_t*>(lent_handle(specimen)) == integer(address);
  if (!torch.lends_handles && !abi.torch_tensor_from_pyobject) {
    throw std::runtime_error("this torch's tensors cannot be read");
  }
}

Object to_python(Tensor tensor) {
  if (!tensor) return Object::borrow(Py_None);
  if (tensor->object) return Object::borrow(static_cast<PyObject*>(tensor->object));
  const Handle handle = tensor->is_view ? new_handle(tensor) : tensor->handle;
  void* object = nullptr;
  if (abi.wrap_tensor) {
    object = abi.wrap_tensor(handle);
  } else if (abi.torch_tensor_to_pyobject(handle, nullptr, &object)) {
    PyErr_NoMemory();
  }
  if (tensor->is_view) abi.aoti_torch_delete_tensor_object(handle);
  return Object(static_cast<PyObject*>(object));
}

Object to_python(Arguments values, const std::vector<Kind>& kinds) {
  Object tuple(PyTuple_New(values.size()));
  for (size_t i = 0; i < values.size(); ++i) {
    const auto item = [&](size_t j) { return item_to_python(values[i].items[j], kinds[i]); };
    Object value =
        kinds[i].list ? list_of(values[i].items.size(), item) : item_to_python(values[i], kinds[i]);
    PyTuple_SetItem(tuple, i, value.release());
  }
  return tuple;
}

Object call_op(const Binding& binding, std::span<PyObject* const> arguments) {
  return run(binding, arguments, false);
}

Object call_eagerly(const Binding& binding, std::span<PyObject* const> arguments) {
  for (const auto& [probe, quiet] : torch.probes) {
    if (Object(PyObject_CallNoArgs(probe)) != quiet) return Object::borrow(Py_None);
  }
  return run(binding, arguments, true);
}

}  // namespace fastrnn::boundary

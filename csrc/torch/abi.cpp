#include "torch/abi.h"

#include <dlfcn.h>

#include <string>

namespace fastrnn::boundary {

void load_abi(const char* path) {
  void* const library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error(std::string(path) + " is not loaded");
  const auto find = [&]<class Function>(Function& function, const char* name, bool needed) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (needed && !function) throw std::runtime_error(std::string("this torch lacks ") + name);
  };
#define FASTRNN_NEEDED(result, name, ...) find(abi.name, #name, true);
#define FASTRNN_OPTIONAL(result, name, ...) find(abi.name, #name, false);
  FASTRNN_TORCH_FUNCTIONS(FASTRNN_NEEDED)
  FASTRNN_TORCH_CUDA_FUNCTIONS(FASTRNN_OPTIONAL)
  FASTRNN_TORCH_RECENT_FUNCTIONS(FASTRNN_OPTIONAL)
  if (!abi.torch_tensor_to_pyobject) {
    find(abi.wrap_tensor, "_Z16THPVariable_WrapRKN2at10TensorBaseE", true);
  }
  abi.cpu = abi.aoti_torch_device_type_cpu();
  abi.cuda = abi.aoti_torch_device_type_cuda();
  abi.strided = abi.aoti_torch_layout_strided();
}

}  // namespace fastrnn::boundary

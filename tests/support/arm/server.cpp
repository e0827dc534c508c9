// Stands in for the Python bindings in a build for another processor: runs the calls that arrive on
// standard input. __init__.py describes the messages.
#include <iostream>

#include "common/args.h"
#include "cpu/runtime/memory.h"

namespace fastrnn {
namespace {

Value read_value(char* memory) {
  Value value;
  char kind;
  std::cin >> kind;
  if (kind == 'f') {
    std::string text;  // The stream cannot parse "inf".
    std::cin >> text;
    value.real = std::stod(text);
    return value;
  }
  std::cin >> value.integer;
  value.real = value.integer;
  if (kind == 'p') value.integer += reinterpret_cast<int64_t>(memory);
  for (int64_t i = 0; kind == 'l' && i < value.integer; ++i) {
    value.items.push_back(read_value(memory));
  }
  return value;
}

void serve(const std::string& name, int64_t count, int64_t bytes) {
  const Scratch<char> memory(bytes);
  std::vector<std::string> names(count);
  Args args;
  for (std::string& key : names) {
    std::cin >> key;
    args.entries.emplace_back(key, read_value(memory.data()));
  }
  std::cin.ignore().read(memory.data(), bytes);
  try {
    for (const Kernel& kernel : registered_kernels()) {
      if (kernel.name == name) std::cout << kernel.run(args);
    }
  } catch (const std::out_of_range&) {
    std::cout << "refused";
  }
  std::cout.put('\n').write(memory.data(), bytes).flush();
}

}  // namespace
}  // namespace fastrnn

int main() {
  std::ios::sync_with_stdio(false);
  std::string name;
  for (int64_t count, bytes; std::cin >> name >> count >> bytes;)
    fastrnn::serve(name, count, bytes);
}

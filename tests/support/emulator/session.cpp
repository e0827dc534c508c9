// What Python tells the emulator before each call, and what it may ask afterwards.
#include <algorithm>
#include <map>

#include "machine.h"

namespace fastrnn::emulator {
namespace {

// Every synchronising line met so far, and the numbers of those that the last call reached.
std::vector<std::string> site_names;
std::vector<int> reached;

int number_of(Site site) {
  static std::map<std::pair<const char*, int>, int> numbers;
  const auto [entry, is_new] = numbers.try_emplace({site.file, site.line});
  if (is_new) {
    const std::string name = describe(site);
    entry->second = std::ranges::find(site_names, name) - site_names.begin();
    if (entry->second == std::ssize(site_names)) site_names.push_back(name);
  }
  return entry->second;
}

FASTRNN_KERNEL(emulator_prepare) {
  const int cluster_multiprocessors = args["cluster_multiprocessors"];
  const DeviceLimits limits{args["capability"], args["multiprocessors"], args["shared_bytes"],
                            cluster_multiprocessors > 0};
  machine.spec = {limits, cluster_multiprocessors, args["cooperative"],
                  args["refuses_cooperation"]};
  machine.seed = args["seed"];
  machine.random.seed(machine.seed);
  machine.omitted_site = args["omitted_site"];
  machine.tensors.clear();
  for (const Value& extent : args["extents"].items) {
    machine.tensors.push_back({extent.items[0], extent.items[1]});
  }
  machine.threads.clear();
  machine.first_of_launch = machine.first_resident = 1;
  forget_all_accesses();
  reached.clear();
  return 0;
}

FASTRNN_KERNEL(emulator_launches) { return machine.launches; }
FASTRNN_KERNEL(emulator_gemms) { return machine.gemms; }

// The number of the last call's `index`th site, or -1 past the end.
FASTRNN_KERNEL(emulator_reached_site) {
  const size_t index = args["index"];
  return index < reached.size() ? reached[index] : -1;
}

// The address of a site's name.
FASTRNN_KERNEL(emulator_site_name) {
  const size_t number = args["number"];
  return reinterpret_cast<int64_t>(site_names.at(number).c_str());
}

}  // namespace

DeviceLimits described_limits() { return machine.spec.limits; }
bool can_cooperate() { return machine.spec.cooperative; }

// Every thread is taken to use the most registers it could, and every block 1 KiB of shared memory
// beyond its own.
int resident_teams(const Grid& group) {
  const GpuSpec& spec = machine.spec;
  const int by_registers = std::max(1, 256 / group.threads);
  const int by_memory = (spec.limits.shared_bytes + 1024) / (group.shared_bytes + 1024);
  const int each = std::min(by_registers, by_memory), all = spec.limits.multiprocessors;
  if (!group.cluster) return each * all / group.blocks;
  const int together = spec.cluster_multiprocessors;
  return group.cluster > together ? 0 : all / together * (each * together / group.cluster);
}

bool omitted(Site site) {
  const int number = number_of(site);
  if (std::ranges::find(reached, number) == reached.end()) reached.push_back(number);
  return number == machine.omitted_site;
}

}  // namespace fastrnn::emulator

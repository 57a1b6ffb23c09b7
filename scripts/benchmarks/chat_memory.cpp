// Prints, as JSON, the megabytes that a chat adds to an idle C++ process: chat_memory PROGRAM.pte

#include <numeric>
#include <optional>

#include "../../docs/cpp/cache.h"

using executorch::aten::ScalarType;
using executorch::extension::from_blob;
using executorch::extension::Module;

double megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field + ":") {
  }
  double kib = 0;
  require(bool(status >> kib), "no " + field);
  return kib * 1024 / 1e6;
}

// The tokens are spread over the vocabulary, so each touches another page of the embedding.
void fill(Module& module, const std::optional<Cache>& cache, int total) {
  for (int start = 0, count; (count = std::min(500, total - start)) > 0; start += count) {
    std::vector<int64_t> positions(count), tokens;
    std::iota(positions.begin(), positions.end(), start);
    for (const int64_t position : positions) {
      tokens.push_back(position * 7919 % 49000);
    }
    const auto first = from_blob(tokens.data(), {1, count}, ScalarType::Long);
    const auto second = from_blob(positions.data(), {count}, ScalarType::Long);
    std::vector<executorch::runtime::EValue> inputs{*first, *second};
    if (cache) {
      for (const auto& tensor : cache->tensors()) {
        inputs.emplace_back(*tensor);
      }
    }
    require(module.forward(inputs).ok(), "a call failed");
  }
}

int main(int, char** argv) {
  const double idle = megabytes("VmRSS");
  Module module(argv[1], Module::LoadMode::Mmap);
  std::optional<Cache> cache, second;
  if (module.method_names()->count("get_cache_format")) {
    cache.emplace(module);
  }
  fill(module, cache, 300);
  const double early = megabytes("VmRSS");
  std::printf("{\"MB at 300\": %.0f, ", early - idle);
  if (cache) {
    second.emplace(module);
    fill(module, second, 300);
    std::printf("\"a second one\": %.0f, ", megabytes("VmRSS") - early);
    second.reset();
  }
  fill(module, cache, 4096);
  std::printf("\"when full\": %.0f, \"peak\": %.0f}\n", megabytes("VmRSS") - idle,
              megabytes("VmHWM") - idle);
}

// Loads saved caches with the manual's cache.h, one over the other, and saves the result:
//
//   resave PROGRAM.pte DATA.ptd|- OUT TOKENS SAVED...
//
// It prints what each load returns, or why it is refused.

#include "../../docs/cpp/cache.h"

int main(int argc, char** argv) try {
  executorch::extension::Module module(argv[1]);
  std::vector<std::string> data;
  if (std::strcmp(argv[2], "-")) {
    data.push_back(argv[2]);
  }
  Cache cache(module, nullptr, data);
  for (int at = 5; at < argc; ++at) {
    try {
      std::printf("%ld\n", long(cache.load(argv[at])));
    } catch (const std::exception& error) {
      std::printf("%s\n", error.what());
    }
  }
  cache.save(argv[3], std::stol(argv[4]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return EXIT_FAILURE;
}

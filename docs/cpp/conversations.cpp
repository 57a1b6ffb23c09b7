// Two conversations on one copy of the weights, which both resume a saved prompt:
//
//   conversations PROGRAM.pte SAVED [TOKEN ...]
//
// With tokens, it first computes that prompt and saves it. PROGRAM is a float32 language model
// from `unclone lower --caller_cache --logits last`.

#include "cache.h"

using executorch::aten::ScalarType;
using executorch::extension::from_blob;
using executorch::extension::Module;
using executorch::runtime::EValue;

struct Conversation {
  Module& module;
  Cache cache;
  // To rewind, set it back.
  int64_t position = 0;

  // Returns the likeliest next token. A call with many tokens would be faster for a prompt.
  int64_t feed(int64_t token) {
    const auto tokens = from_blob(&token, {1, 1}, ScalarType::Long);
    const auto positions = from_blob(&position, {1}, ScalarType::Long);
    std::vector<EValue> inputs{*tokens, *positions};
    for (const auto& tensor : cache.tensors()) {
      inputs.emplace_back(*tensor);
    }
    const auto outputs = module.forward(inputs);
    require(outputs.ok(), "the call failed");
    ++position;
    const auto logits = outputs->at(0).toTensor();
    const float* first = logits.const_data_ptr<float>();
    return std::max_element(first, first + logits.numel()) - first;
  }

  // Feeds `token` and what follows from it, and returns the token that would come next.
  int64_t continue_with(const char* name, int64_t token) {
    std::printf("%s:", name);
    for (int step = 0; step < 4; ++step) {
      std::printf(" %ld", long(token = feed(token)));
    }
    std::printf("\n");
    return token;
  }
};

int main(int argc, char** argv) try {
  require(argc >= 3, "usage: conversations PROGRAM.pte SAVED [TOKEN ...]");
  Module module(argv[1]);
  const std::string saved = argv[2], backing = saved + ".second";
  if (argc > 3) {
    Conversation prompt{module, Cache(module)};
    std::for_each(argv + 3, argv + argc, [&](char* token) { prompt.feed(std::stol(token)); });
    prompt.cache.save(saved, prompt.position);
  }

  Conversation first{module, Cache(module)}, second{module, Cache(module, backing.c_str())};
  unlink(backing.c_str());
  const int64_t start = first.position = first.cache.load(saved);
  second.position = second.cache.load(saved);

  const int64_t next = first.continue_with("first", 1);
  second.continue_with("second", 2);
  first.continue_with("first goes on", next);
  first.position = start;
  first.continue_with("first, rewound", 3);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return EXIT_FAILURE;
}

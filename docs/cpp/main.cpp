// Keeps a moving average in the caller's own memory, with no copy in or out.
// export.py writes the program. Nothing of unclone is linked here.

#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

using executorch::extension::from_blob;
using executorch::extension::Module;

namespace {

constexpr int kSize = 1024;
constexpr int kCalls = 4;

// XNNPACK may read 16 bytes past the end of a tensor. The arena is padded for
// that; a donated buffer is not in the arena, so the padding is up to us.
constexpr std::size_t kPadding = 16 / sizeof(float);

void require(bool holds, const char* problem) {
  if (!holds) {
    std::fprintf(stderr, "error: %s\n", problem);
    std::exit(EXIT_FAILURE);
  }
}

} // namespace

int main(int argc, char** argv) {
  require(argc == 2, "usage: donate PROGRAM.pte");

  // The runtime keeps only a pointer to the donated buffer. It must stay alive
  // and in place during the call, and for as long as the output is read.
  std::vector<float> average(kSize + kPadding, 8.0f);
  // A separate allocation: a donated buffer must not overlap another argument.
  // The runtime does not check this.
  std::vector<float> sample(kSize);
  std::vector<float> expected(average.begin(), average.begin() + kSize);

  Module module(argv[1]);
  const auto meta = module.method_meta("forward");
  require(meta.ok(), "cannot load the program");
  // A planned input would be copied into the arena, and ours left as it was.
  const auto input = meta->input_tensor_meta(0);
  require(input.ok() && !input->is_memory_planned(), "input 0 is not donated");

  // from_blob borrows the memory. The shape leaves the padding out.
  const auto average_tensor = from_blob(average.data(), {kSize});
  const auto sample_tensor = from_blob(sample.data(), {kSize});

  for (int call = 1; call <= kCalls; ++call) {
    for (int i = 0; i < kSize; ++i) {
      sample[i] = static_cast<float>(call * (i % 7));
      expected[i] = expected[i] * 0.75f + sample[i] * 0.25f;
    }

    // No set_output: this output has its place already.
    const auto outputs = module.forward({average_tensor, sample_tensor});
    require(outputs.ok(), "the call failed");

    const float* result = outputs->at(0).toTensor().const_data_ptr<float>();
    require(result == average.data(), "the output is not in our buffer");
    for (int i = 0; i < kSize; ++i) {
      require(std::fabs(average[i] - expected[i]) < 1e-4f, "wrong average");
    }
    std::printf(
        "call %d: average[0] = %g, and the output points at it\n",
        call,
        average[0]);
  }
  return EXIT_SUCCESS;
}

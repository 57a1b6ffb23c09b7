// Calls any program's `forward` once, and prints the start of each output:
//
//   run PROGRAM.pte [INPUT.bin ...]
//
// Each file holds the raw bytes of one input, at its largest size. An input
// without a file is zeros. Nothing of unclone is linked here.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::extension::make_tensor_ptr;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using executorch::runtime::EValue;

namespace {

// XNNPACK may read this far past the end of an input.
constexpr std::size_t kPadding = 16;
constexpr long kShown = 8;

void require(bool holds, const std::string& problem) {
  if (!holds) {
    std::fprintf(stderr, "error: %s\n", problem.c_str());
    std::exit(EXIT_FAILURE);
  }
}

void read_exactly(const std::string& path, char* data, std::size_t size) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "cannot open " + path);
  require(
      file.read(data, size) && file.peek() == EOF,
      path + " must hold " + std::to_string(size) + " bytes");
}

void print(const Tensor& tensor) {
  for (long i = 0; i < std::min<long>(tensor.numel(), kShown); ++i) {
    if (tensor.scalar_type() == ScalarType::Float) {
      std::printf(" %.4f", tensor.const_data_ptr<float>()[i]);
    } else if (tensor.scalar_type() == ScalarType::Long) {
      std::printf(" %ld", long(tensor.const_data_ptr<int64_t>()[i]));
    } else {
      std::printf(" (only float32 and int64 are printed)");
      break;
    }
  }
}

} // namespace

int main(int argc, char** argv) {
  require(argc >= 2, "usage: run PROGRAM.pte [INPUT.bin ...]");
  const std::vector<std::string> files(argv + 2, argv + argc);

  Module module(argv[1]);
  const auto meta = module.method_meta("forward");
  require(meta.ok(), "cannot load the program's `forward`");
  require(files.size() <= meta->num_inputs(), "more files than inputs");

  // A tensor only borrows its bytes, and an EValue its tensor.
  std::vector<std::vector<char>> bytes(meta->num_inputs());
  std::vector<TensorPtr> tensors;
  std::vector<EValue> inputs;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    const auto info = meta->input_tensor_meta(i);
    require(info.ok(), "input " + std::to_string(i) + " is not a tensor");
    bytes[i].resize(info->nbytes() + kPadding);
    if (i < files.size()) {
      read_exactly(files[i], bytes[i].data(), info->nbytes());
    }
    tensors.push_back(make_tensor_ptr(
        {info->sizes().begin(), info->sizes().end()},
        static_cast<void*>(bytes[i].data()),
        {info->dim_order().begin(), info->dim_order().end()},
        /*strides=*/{},
        info->scalar_type()));
    inputs.emplace_back(*tensors.back());
  }

  const auto outputs = module.forward(inputs);
  require(outputs.ok(), "the call failed");
  for (std::size_t i = 0; i < outputs->size(); ++i) {
    std::printf("output %zu:", i);
    if (outputs->at(i).isTensor()) {
      print(outputs->at(i).toTensor());
    }
    std::printf("\n");
  }
  return EXIT_SUCCESS;
}

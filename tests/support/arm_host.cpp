// Runs .pte files through ExecuTorch's C++ Module, as an app does. arm_host.py drives it.
//
// A request is a line of words, and a tensor's bytes follow its line:
//   load ID ARENA PTE PTD     ARENA is default, garbage, shared or in_memory; PTD may be -
//   call ID METHOD COUNT      then COUNT values
//   drop ID
//   measure ID PTE COUNT      then COUNT operators to stand in for; answers the method memory in bytes
// A value is one of:
//   none | int N | bool N | double X | returned POSITION
//   tensor DTYPE RANK SIZES... DIM_ORDER... NBYTES
// The answer is `ok` or `error CODE`. After a call come the outputs, each with the input
// that holds it, and then what the input tensors hold afterwards.

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/operator_registry.h>

using executorch::aten::ScalarType;
using executorch::extension::BufferDataLoader;
using executorch::extension::make_tensor_ptr;
using executorch::extension::Module;
using executorch::extension::TensorPtr;
using executorch::runtime::Error;
using executorch::runtime::EValue;
using executorch::runtime::HierarchicalAllocator;
using executorch::runtime::MemoryAllocator;
using executorch::runtime::Span;

namespace {

// Huge as a float or an integer. A NaN could vanish in a maximum.
constexpr uint8_t kGarbage = 0x7b;
// What XNNPACK may read past a tensor that the caller owns.
constexpr size_t kPadding = 16;

// Not std::cout: Eigen prints its complaints there.
std::ofstream answers;

using Bytes = std::vector<uint8_t>;

struct Input {
  Bytes bytes;
  size_t size = 0;
  TensorPtr tensor;
};

struct Loaded {
  std::list<Bytes> memory;
  std::list<std::vector<Span<uint8_t>>> spans;
  std::list<HierarchicalAllocator> arenas;
  std::list<TensorPtr> unplanned_outputs;
  // A returned tensor may point into the inputs of its call.
  std::vector<Input> inputs;
  std::vector<EValue> returned;
  std::unique_ptr<Module> module;

  uint8_t* garbage(size_t size) {
    return memory.emplace_back(size, kGarbage).data();
  }
};

std::string word() {
  std::string value;
  std::cin >> std::quoted(value);
  return value;
}

int64_t number() {
  return std::stoll(word());
}

Error load_method(Loaded& loaded, const std::string& name, bool dirty) {
  auto meta = loaded.module->method_meta(name);
  ET_CHECK_OK_OR_RETURN_ERROR(meta.error());
  HierarchicalAllocator* arena = nullptr;
  if (dirty) {
    auto& spans = loaded.spans.emplace_back();
    for (size_t i = 0; i < meta->num_memory_planned_buffers(); ++i) {
      const size_t size = meta->memory_planned_buffer_size(i).get();
      spans.emplace_back(loaded.garbage(size), size);
    }
    arena = &loaded.arenas.emplace_back(Span<Span<uint8_t>>(spans.data(), spans.size()));
  }
  ET_CHECK_OK_OR_RETURN_ERROR(loaded.module->load_method(name, arena));
  for (size_t i = 0; i < meta->num_outputs(); ++i) {
    if (meta->output_tag(i).get() != executorch::runtime::Tag::Tensor) {
      continue;
    }
    const auto output = meta->output_tensor_meta(i);
    if (!output->is_memory_planned() && output->nbytes()) {
      const auto size = static_cast<int>(output->nbytes());
      const auto& buffer = loaded.unplanned_outputs.emplace_back(
          make_tensor_ptr({size}, loaded.garbage(size + kPadding), ScalarType::Byte));
      ET_CHECK_OK_OR_RETURN_ERROR(loaded.module->set_output(name, buffer, i));
    }
  }
  return Error::Ok;
}

Error load(Loaded& loaded) {
  const auto arena = word(), program = word();
  std::vector<std::string> data{word()};
  if (data[0] == "-") {
    data.clear();
  }
  // The Android and iOS builds have the cache on, and it frees more of a delegate's constants.
  executorch::runtime::BackendOptions<1> options;
  options.set_option("weight_cache_enabled", arena != "default");
  ET_CHECK_OK_OR_RETURN_ERROR(executorch::runtime::set_option("XnnpackBackend", options.view()));
  if (arena == "in_memory") {
    // Two names for the same bytes then have one address. From a file, each is read anew.
    std::ifstream file(program, std::ios::binary);
    const auto& bytes = loaded.memory.emplace_back(
        std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    loaded.module =
        std::make_unique<Module>(std::make_unique<BufferDataLoader>(bytes.data(), bytes.size()));
  } else {
    loaded.module = std::make_unique<Module>(
        program, data, Module::LoadMode::File, nullptr, nullptr, nullptr, arena == "shared");
  }
  const auto names = loaded.module->method_names();
  ET_CHECK_OK_OR_RETURN_ERROR(names.error());
  for (const auto& name : *names) {
    ET_CHECK_OK_OR_RETURN_ERROR(load_method(loaded, name, arena == "garbage"));
  }
  return Error::Ok;
}

EValue read_tensor(Input& input) {
  const auto dtype = static_cast<ScalarType>(number());
  const size_t rank = number();
  std::vector<executorch::aten::SizesType> sizes(rank);
  std::vector<executorch::aten::DimOrderType> order(rank);
  for (auto& size : sizes) {
    size = number();
  }
  for (auto& dim : order) {
    dim = number();
  }
  input.size = number();
  input.bytes.assign(input.size + kPadding, kGarbage);
  std::cin.ignore().read(reinterpret_cast<char*>(input.bytes.data()), input.size);
  input.tensor = make_tensor_ptr(sizes, input.bytes.data(), order, {}, dtype);
  return EValue(*input.tensor);
}

EValue read_value(const Loaded& loaded, Input& input) {
  const auto kind = word();
  if (kind == "tensor") {
    return read_tensor(input);
  } else if (kind == "returned") {
    return loaded.returned.at(number());
  } else if (kind == "int") {
    return EValue(number());
  } else if (kind == "bool") {
    return EValue(number() != 0);
  } else if (kind == "double") {
    return EValue(std::stod(word()));
  }
  return EValue();
}

void write_tensor(const executorch::aten::Tensor& tensor, const std::vector<Input>& inputs) {
  answers << "tensor " << static_cast<int>(tensor.scalar_type()) << ' ' << tensor.dim();
  for (const auto size : tensor.sizes()) {
    answers << ' ' << size;
  }
  for (const int dim : tensor.dim_order()) {
    answers << ' ' << dim;
  }
  const auto* data = static_cast<const uint8_t*>(tensor.const_data_ptr());
  int holder = -1;
  size_t offset = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto* start = inputs[i].bytes.data();
    if (start <= data && data < start + inputs[i].size) {
      holder = i;
      offset = data - start;
    }
  }
  answers << ' ' << tensor.nbytes() << ' ' << holder << ' ' << offset << '\n';
  answers.write(reinterpret_cast<const char*>(data), tensor.nbytes());
}

void write_value(const EValue& value, const std::vector<Input>& inputs) {
  if (value.isTensor()) {
    write_tensor(value.toTensor(), inputs);
  } else if (value.isInt()) {
    answers << "int " << value.toInt() << '\n';
  } else if (value.isBool()) {
    answers << "bool " << value.toBool() << '\n';
  } else if (value.isDouble()) {
    answers << "double " << std::setprecision(17) << value.toDouble() << '\n';
  } else {
    answers << "none\n";
  }
}

bool answer(Error error) {
  if (error == Error::Ok) {
    answers << "ok\n";
  } else {
    answers << "error " << static_cast<int>(error) << '\n';
  }
  return error == Error::Ok;
}

void call(Loaded& loaded) {
  const auto method = word();
  std::vector<Input> inputs(number());
  std::vector<EValue> values;
  for (auto& input : inputs) {
    values.push_back(read_value(loaded, input));
  }
  const auto outputs = loaded.module->execute(method, values);
  if (!answer(outputs.error())) {
    return;
  }
  answers << outputs->size() << '\n';
  for (const auto& output : *outputs) {
    write_value(output, inputs);
  }
  for (const auto& input : inputs) {
    answers.write(reinterpret_cast<const char*>(input.bytes.data()), input.size);
  }
  loaded.returned = *outputs;
  loaded.inputs = std::move(inputs);
}

// What loading `forward` takes from a plain allocator, such as a board has.
void measure() {
  static std::set<std::string> stood_in;
  const auto program = word();
  for (auto count = number(); count > 0; --count) {
    if (const auto [name, is_new] = stood_in.insert(word()); is_new) {
      (void)register_kernel(executorch::runtime::Kernel(name->c_str(), [](auto&, auto) {}));
    }
  }
  Bytes pool(8 << 20);
  auto owned = std::make_unique<MemoryAllocator>(pool.size(), pool.data());
  auto* allocator = owned.get();
  Module module(program, Module::LoadMode::File, nullptr, std::move(owned));
  if (answer(module.load_method("forward"))) {
    answers << static_cast<uint8_t*>(allocator->allocate(1, 1)) - pool.data() << '\n';
  }
}

} // namespace

// ExecuTorch 1.6 leaves a callback of its weight cache unset, and works only if that reads as null.
void* operator new(size_t size) {
  return std::calloc(1, size);
}

int main() {
  answers.open("/dev/fd/" + std::to_string(dup(STDOUT_FILENO)), std::ios::binary);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  std::map<int64_t, Loaded> programs;
  for (std::string request; std::cin >> std::quoted(request); answers.flush()) {
    const auto id = number();
    if (request == "load") {
      answer(load(programs[id]));
    } else if (request == "call") {
      call(programs.at(id));
    } else if (request == "measure") {
      measure();
    } else {
      programs.erase(id);
    }
  }
}

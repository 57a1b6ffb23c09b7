// Calls a .pte file's `forward` twice on one thread, and stores ExecuTorch's trace of the calls.
//
// Usage: host FOLDER SIZES...   with one argument such as "1 3 8 8" for each input
// FOLDER has model.pte and the inputs' bytes as 0, 1 and so on. It gets `trace` and `output`.

#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include <executorch/devtools/etdump/etdump_flatcc.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/extension/threadpool/threadpool_guard.h>

using namespace executorch::extension;

// The runtime and XNNPACK read the clock around every operator. This one advances by a second at
// each reading and tells the plugin, so an event's times are the numbers of the plugin's spans.
extern "C" int clock_gettime(clockid_t, timespec* now) noexcept {
  static time_t readings = 0;
  syscall(SYS_getppid);
  *now = {++readings, 0};
  return 0;
}

int main(int count, char** arguments) {
  threadpool::NoThreadPoolGuard one_thread;
  const std::string folder = std::string(arguments[1]) + "/";
  auto owned_trace = std::make_unique<executorch::etdump::ETDumpGen>();
  auto& trace = *owned_trace;
  Module module(folder + "model.pte", Module::LoadMode::File, std::move(owned_trace));
  const auto meta = module.method_meta("forward");
  if (!meta.ok()) return 2;

  std::vector<TensorPtr> tensors;
  std::vector<executorch::runtime::EValue> inputs;
  for (int at = 0; at + 2 < count; ++at) {
    std::istringstream sizes(arguments[at + 2]);
    std::ifstream file(folder + std::to_string(at), std::ios::binary);
    tensors.push_back(make_tensor_ptr(
        std::vector<int32_t>(std::istream_iterator<int32_t>(sizes), {}),
        std::vector<uint8_t>(std::istreambuf_iterator<char>(file), {}),
        meta->input_tensor_meta(at)->scalar_type()));
    inputs.emplace_back(tensors.back());
  }

  if (!module.forward(inputs).ok()) return 3;
  const auto outputs = module.forward(inputs);
  if (!outputs.ok()) return 3;
  const auto& first = outputs->front().toTensor();
  std::ofstream(folder + "output").write(first.const_data_ptr<char>(), first.nbytes());
  const auto dump = trace.get_etdump_data();
  std::ofstream(folder + "trace").write(static_cast<const char*>(dump.buf), dump.size);
}

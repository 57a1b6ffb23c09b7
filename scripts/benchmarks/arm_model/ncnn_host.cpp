// Calls an ncnn model twice, in float32 on one thread. Each layer of the second call is one span.
//
// Usage: ncnn_host FOLDER SIZES   with the sizes of one signal or image, such as "1 3 8 8"
// FOLDER has model.param, model.bin and the input's bytes as 0. It gets `output`.

#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include <ncnn/net.h>

using ncnn::Mat;
using ncnn::Option;

static int end_span(int status) {
  syscall(SYS_getppid);
  return status;
}

struct Counted : ncnn::Layer {
  explicit Counted(const Layer* layer) : Layer(*layer), layer(layer) {}
  int forward(const Mat& in, Mat& out, const Option& options) const override {
    return end_span(layer->forward(in, out, options));
  }
  int forward(const std::vector<Mat>& in, std::vector<Mat>& out, const Option& options) const override {
    return end_span(layer->forward(in, out, options));
  }
  int forward_inplace(Mat& both, const Option& options) const override {
    return end_span(layer->forward_inplace(both, options));
  }
  int forward_inplace(std::vector<Mat>& both, const Option& options) const override {
    return end_span(layer->forward_inplace(both, options));
  }
  const Layer* layer;
};

static int call(const ncnn::Net& net, const Mat& input, Mat& output) {
  auto extractor = net.create_extractor();
  return extractor.input("in0", input) || extractor.extract("out0", output);
}

int main(int, char** arguments) {
  const std::string folder = std::string(arguments[1]) + "/";
  ncnn::Net net;
  net.opt.num_threads = 1;
  net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = false;
  net.opt.use_bf16_storage = false;
  if (net.load_param((folder + "model.param").c_str())) return 2;
  if (net.load_model((folder + "model.bin").c_str())) return 2;

  std::istringstream words(arguments[2]);
  const std::vector<int> sizes(std::istream_iterator<int>(words), {});
  Mat input(sizes.back(), sizes[1] * (sizes.size() == 4 ? sizes[2] : 1)), output;
  std::ifstream(folder + "0").read(input, input.w * input.h * sizeof(float));
  if (sizes.size() == 4) input = input.reshape(sizes[3], sizes[2], sizes[1]);

  if (call(net, input, output)) return 3;
  for (auto& layer : net.mutable_layers()) layer = new Counted(layer);
  end_span(0);
  if (end_span(call(net, input, output))) return 3;
  // Its channels are padded, and one row is not.
  output = output.reshape(output.w * output.h * output.d * output.c);
  std::ofstream(folder + "output").write(output, output.w * sizeof(float));
}

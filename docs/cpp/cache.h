// One conversation's memory, for a file from `unclone lower --caller_cache`.
// It needs POSIX, as Android, iOS and Linux have. Nothing of unclone is linked.

#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

inline void require(bool holds, const std::string& problem) {
  if (!holds) {
    throw std::runtime_error(problem);
  }
}

class Cache {
 public:
  // With a `backing` file, the system can drop the cache from memory and read it again.
  explicit Cache(executorch::extension::Module& module, const char* backing = nullptr) {
    const auto ask = [&](const char* method) {
      const auto answer = module.get(method);
      require(answer.ok(), "the program was not lowered with --caller_cache");
      return *answer;
    };
    require(ask("get_cache_format").toInt() == kFormat, "the cache has an unknown format");
    id_ = ask("get_cache_id").toInt();
    const auto layout = ask("get_cache_layout").toTensor();
    size_t size = 0;
    for (long i = 0; i < layout.size(0); ++i) {
      const int64_t* row = layout.const_data_ptr<int64_t>() + 3 * i;
      parts_.push_back({size, row[0], row[1], row[2]});
      // XNNPACK may read 16 bytes past the end of a tensor.
      size += (row[0] + 16 + 63) / 64 * 64;
    }
    map(size, backing);

    const auto meta = module.method_meta("forward");
    const auto taken = ask("get_cache_inputs_forward").toTensor();
    for (long i = 0; i < taken.numel(); ++i) {
      const auto info = meta->input_tensor_meta(meta->num_inputs() - taken.numel() + i);
      tensors_.push_back(executorch::extension::make_tensor_ptr(
          {info->sizes().begin(), info->sizes().end()},
          static_cast<void*>(memory_.get() + parts_[taken.const_data_ptr<int64_t>()[i]].offset),
          {info->dim_order().begin(), info->dim_order().end()},
          /*strides=*/{},
          info->scalar_type()));
    }
  }

  // What `forward` takes after the model's own inputs.
  const std::vector<executorch::extension::TensorPtr>& tensors() const {
    return tensors_;
  }

  // Writes what the first `tokens` tokens need, in the format that Python's `Cache` has too.
  void save(const std::string& path, int64_t tokens) const {
    const std::string partial = path + ".partial";
    std::ofstream file(partial, std::ios::binary);
    const Header header{"unclone", kFormat, id_, tokens};
    file.write(reinterpret_cast<const char*>(&header), sizeof header);
    for (const Part& part : parts_) {
      file.write(memory_.get() + part.offset, part.used_by(tokens));
    }
    file.close();
    require(file.good() && !std::rename(partial.c_str(), path.c_str()), "cannot write " + path);
  }

  // For a new cache. Returns the number of tokens, which is the next position.
  int64_t load(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    Header header{};
    file.read(reinterpret_cast<char*>(&header), sizeof header);
    require(file && !std::memcmp(header.mark, "unclone", 8), path + " is not a saved cache");
    require(header.format == kFormat, path + " has an unknown format");
    require(header.id == id_, path + " belongs to another program");
    for (const Part& part : parts_) {
      file.read(memory_.get() + part.offset, part.used_by(header.tokens));
    }
    require(file && file.peek() == EOF, path + " is cut short or damaged");
    return header.tokens;
  }

 private:
  static constexpr int64_t kFormat = 1;

  struct Header {
    char mark[8];
    int64_t format, id, tokens;
  };

  struct Part {
    size_t offset;
    int64_t bytes, page_tokens, page_bytes;

    int64_t used_by(int64_t tokens) const {
      if (!page_tokens) {
        return bytes;
      }
      require(0 <= tokens && tokens <= bytes / page_bytes * page_tokens, "too many tokens");
      return (tokens + page_tokens - 1) / page_tokens * page_bytes;
    }
  };

  // Both kinds of memory start as zeros, and become resident only where they are touched.
  void map(size_t size, const char* backing) {
    const int file = backing ? open(backing, O_RDWR | O_CREAT | O_TRUNC, 0600) : -1;
    const bool is_ready = !backing || (file >= 0 && !ftruncate(file, size));
    const int kind = backing ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
    void* data = is_ready ? mmap(nullptr, size, PROT_READ | PROT_WRITE, kind, file, 0) : MAP_FAILED;
    if (file >= 0) {
      close(file);
    }
    require(data != MAP_FAILED, "cannot map the cache");
    memory_.reset(static_cast<char*>(data), [size](char* start) { munmap(start, size); });
    // Otherwise the system would read ahead, or make 2 MB of each tensor resident at once.
    madvise(data, size, MADV_RANDOM);
#ifdef MADV_NOHUGEPAGE
    madvise(data, size, MADV_NOHUGEPAGE);
#endif
  }

  int64_t id_;
  std::vector<Part> parts_;
  std::shared_ptr<char> memory_;
  std::vector<executorch::extension::TensorPtr> tensors_;
};

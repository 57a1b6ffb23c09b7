// One conversation's memory, for a file from `unclone lower --caller_cache`.
// It needs POSIX, as Android, iOS and Linux have. Nothing of unclone is linked.

#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <set>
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

namespace cache_files {

// CRC-32, as zlib computes it, eight bytes at a time.
inline uint32_t crc32(const void* data, size_t size, uint32_t so_far) {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 8> made{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 64; ++bit) {
        made[bit / 8][byte] = crc = crc >> 1 ^ (crc & 1) * 0xedb88320;
      }
    }
    return made;
  }();
  const auto* bytes = static_cast<const uint8_t*>(data);
  uint32_t crc = ~so_far;
  for (; size >= 8; size -= 8, bytes += 8) {
    uint64_t word;
    std::memcpy(&word, bytes, 8);
    word ^= crc;
    crc = 0;
    for (int at = 0; at < 8; ++at) {
      crc ^= tables[7 - at][word >> 8 * at & 0xff];
    }
  }
  for (; size; --size) {
    crc = crc >> 8 ^ tables[0][(crc ^ *bytes++) & 0xff];
  }
  return ~crc;
}

// Stands for the weights in these .ptd files, in any order.
inline int64_t data_id(const std::vector<std::string>& paths) {
  int64_t id = 0;
  std::vector<char> chunk(paths.empty() ? 0 : 1 << 20);
  for (const auto& path : paths) {
    std::ifstream file(path, std::ios::binary);
    uint32_t crc = 0;
    while (file.read(chunk.data(), chunk.size()).gcount()) {
      crc = crc32(chunk.data(), file.gcount(), crc);
    }
    require(file.eof() && !file.bad(), "cannot read " + path);
    id += int64_t{1} << 32 | crc;
  }
  return id;
}

// A new file that only its owner can read. It takes the place of `path` once it is on disk.
class Writer {
 public:
  explicit Writer(const std::string& path) : path_(path) {
    // Through a link, so that the old conversation does not stay behind it.
    if (char* real = realpath(path.c_str(), nullptr)) {
      path_ = real;
      std::free(real);
    }
    partial_ = path_ + ".XXXXXX";
    expect((file_ = mkstemp(partial_.data())) >= 0);
  }
  Writer(const Writer&) = delete;
  ~Writer() {
    close(file_);
    if (!partial_.empty()) {
      unlink(partial_.c_str());
    }
  }

  void write(const void* data, size_t size) {
    crc_ = crc32(data, size, crc_);
    for (const char* rest = static_cast<const char*>(data); size;) {
      const ssize_t written = ::write(file_, rest, size);
      expect(written > 0);
      rest += written;
      size -= written;
    }
  }

  void finish() {
    const int64_t checksum = crc_;
    write(&checksum, sizeof checksum);
    if (struct stat old, made; !stat(path_.c_str(), &old)) {
      expect(!fstat(file_, &made));
      // The rights of one group must not pass to another.
      expect(!fchmod(file_, old.st_mode & (old.st_gid == made.st_gid ? 0777 : 0707)));
    }
    expect(!fsync(file_) && !std::rename(partial_.c_str(), path_.c_str()));
    partial_.clear();
    close(file_);
    file_ = open((path_.substr(0, path_.rfind('/') + 1) + ".").c_str(), O_RDONLY);
    expect(file_ >= 0 && !fsync(file_));
  }

 private:
  void expect(bool worked) const {
    require(worked, "cannot write " + path_);
  }

  std::string path_, partial_;
  int file_ = -1;
  uint32_t crc_ = 0;
};

} // namespace cache_files

class Cache {
 public:
  // In place of a number of tokens: all that the cache holds.
  static constexpr int64_t kAll = -1;

  // With a `backing` file, the system can drop the cache from memory and read it again.
  // `data_files` are the module's .ptd files. Saving and loading read them, to know the weights.
  explicit Cache(
      executorch::extension::Module& module,
      const char* backing = nullptr,
      std::vector<std::string> data_files = {})
      : data_files_(std::move(data_files)) {
    const auto ask = [&](const std::string& method) {
      const auto answer = module.get(method);
      require(answer.ok(), "the program was not lowered with --caller_cache");
      return *answer;
    };
    const auto numbers = [&](const std::string& method) {
      const auto tensor = ask(method).toTensor();
      const int64_t* first = tensor.const_data_ptr<int64_t>();
      return std::vector<int64_t>(first, first + tensor.numel());
    };
    require(ask("get_cache_format").toInt() == 1, "the cache has an unknown format");
    id_ = ask("get_cache_id").toInt();
    const auto methods = *module.method_names();
    needs_data_ = methods.count("get_cache_needs_data") && ask("get_cache_needs_data").toInt();

    const auto layout = numbers("get_cache_layout");
    size_t size = 0;
    for (auto row = layout.begin(); row != layout.end(); row += 3) {
      parts_.push_back({size, row[0], row[1], row[2]});
      // XNNPACK may read 16 bytes past the end of a tensor.
      size += (row[0] + 16 + 63) / 64 * 64;
    }
    map(size, backing);
    if (methods.count("get_cache_roles")) {
      auto part = parts_.begin();
      for (const int64_t role : numbers("get_cache_roles")) {
        if (((part++)->role = role) >= 0) {
          parts_[role].is_table = true;
        }
      }
    }

    for (const std::string& method : methods) {
      if (!methods.count("get_cache_inputs_" + method)) {
        continue;
      }
      const auto meta = module.method_meta(method);
      const auto taken = numbers("get_cache_inputs_" + method);
      for (size_t i = 0; i < taken.size(); ++i) {
        const auto info = meta->input_tensor_meta(meta->num_inputs() - taken.size() + i);
        Part& part = parts_[taken[i]];
        part.methods.insert(method);
        part.is_int8 = info->scalar_type() == executorch::aten::ScalarType::Char;
        if (part.is_paged()) {
          part.pages = info->sizes()[0];
          part.heads = info->sizes()[1];
          part.page = part.role < 0 ? part.page_tokens : parts_[part.role].bytes / 8 / part.pages;
        }
        if (method == "forward") {
          tensors_.push_back(executorch::extension::make_tensor_ptr(
              {info->sizes().begin(), info->sizes().end()},
              static_cast<void*>(data(part)),
              {info->dim_order().begin(), info->dim_order().end()},
              /*strides=*/{},
              info->scalar_type()));
        }
      }
    }
  }

  // What `forward` takes after the model's own inputs.
  const std::vector<executorch::extension::TensorPtr>& tensors() const {
    *may_be_filled_ = true;
    return tensors_;
  }

  // Writes the first `tokens` tokens and nothing of later ones, as Python's `Cache` does.
  // Throws if the state cannot go back to there. A failure leaves `path` as it was.
  void save(const std::string& path, int64_t tokens = kAll) const {
    const int64_t limit = where_to_cut(tokens);
    const int64_t header[] = {kFormat, id_, tokens, data_id()};
    cache_files::Writer file(path);
    file.write("unclone", 8);
    file.write(header, sizeof header);
    for (const Part& part : parts_) {
      const std::vector<char> bytes = kept(part, limit);
      const int64_t size = bytes.size();
      file.write(&size, sizeof size);
      file.write(bytes.data(), size);
    }
    file.finish();
  }

  // Returns the number of tokens, which is the next position, or kAll if none was given.
  // A file that is refused leaves the cache as it was.
  int64_t load(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (*may_be_filled_) {
      read(file, path, /*keeps=*/false);
      file.seekg(0);
      clear();
    }
    *may_be_filled_ = true;
    try {
      return read(file, path, /*keeps=*/true);
    } catch (...) {
      clear();
      throw;
    }
  }

 private:
  // Of a saved cache.
  static constexpr int64_t kFormat = 2;
  // The role of a rolling cache is the row of its table of positions.
  static constexpr int64_t kPlain = -1;

  struct Part {
    size_t offset;
    int64_t bytes, page_tokens, page_bytes;
    int64_t role = kPlain, pages = 0, heads = 0, page = 0;
    bool is_table = false, is_int8 = false;
    std::set<std::string> methods = {};

    bool is_paged() const {
      return page_tokens || role >= 0;
    }
    int64_t used_by(int64_t tokens) const {
      if (!page_tokens || tokens >= pages * page) {
        return bytes;
      }
      return (tokens + page - 1) / page * page_bytes;
    }
    int64_t row_bytes() const {
      return bytes / (pages * heads * page);
    }
  };

  char* data(const Part& part) const {
    return memory_.get() + part.offset;
  }

  static bool is_zero(const char* bytes, size_t size) {
    return !size || (!bytes[0] && !std::memcmp(bytes, bytes + 1, size - 1));
  }

  // Of the token in a row. Rows are ordered by page, head and slot.
  int64_t position(const Part& part, int64_t row) const {
    const int64_t slot = row / (part.heads * part.page) * part.page + row % part.page;
    return part.role < 0 ? slot : slot + reinterpret_cast<int64_t*>(data(parts_[part.role]))[slot];
  }

  // State starts at zero, so the last row that is not zero says how far the text has come.
  int64_t end_of(const Part& part) const {
    int64_t end = 0;
    const int64_t width = part.row_bytes();
    for (int64_t row = 0; row * width < part.bytes; ++row) {
      if (!is_zero(data(part) + row * width, width)) {
        end = std::max(end, position(part, row) + 1);
      }
    }
    return end;
  }

  int64_t where_to_cut(int64_t tokens) const {
    std::set<std::pair<int64_t, int64_t>> lengths;
    std::set<std::set<std::string>> methods;
    int64_t furthest = 0;
    bool can_go_back = true;
    for (const Part& part : parts_) {
      can_go_back &= part.is_paged() || part.is_table || part.role != kPlain;
      // Clearing an int8 cache zeroes only its scales, so those say what it holds.
      if (part.is_paged() && !part.is_int8) {
        const int64_t end = end_of(part);
        furthest = std::max(furthest, end);
        methods.insert(part.methods);
        if (part.page_tokens) {
          lengths.emplace(end, part.pages * part.page);
        }
      }
    }
    if (tokens == kAll) {
      return furthest;
    }
    // A rolling cache may still hold the end of an earlier, longer text.
    const int64_t reached =
        !lengths.empty() && methods.size() == 1 ? lengths.rbegin()->first : furthest;
    const std::string refusal = "cannot save " + std::to_string(tokens) + " tokens: ";
    const std::string seen = std::to_string(reached);
    require(!methods.empty(), refusal + "no cache of keys and values says how many there are");
    require(0 <= tokens && tokens <= reached, refusal + "the cache holds only " + seen);
    if (tokens < reached) {
      const std::string ahead = "the state has seen " + seen + ", and not all of it can go back";
      const bool are_alike = lengths.size() < 2 && methods.size() < 2;
      require(can_go_back, refusal + ahead);
      require(are_alike, refusal + "the caches have different lengths");
    }
    return tokens;
  }

  // The first bytes of a part, without the tokens from `limit` on. The others are zeros.
  std::vector<char> kept(const Part& part, int64_t limit) const {
    std::vector<char> bytes(data(part), data(part) + part.used_by(limit));
    if (part.is_paged()) {
      const size_t width = part.row_bytes();
      for (size_t row = 0; row * width < bytes.size(); ++row) {
        if (position(part, row) >= limit) {
          std::memset(&bytes[row * width], 0, width);
        }
      }
    } else if (part.is_table) {
      auto* entries = reinterpret_cast<int64_t*>(bytes.data());
      for (int64_t slot = 0, slots = part.bytes / 8; slot < slots; ++slot) {
        // An entry of 0 would say that the slot still has the first position that it had.
        if (entries[slot] > 0 && entries[slot] + slot >= limit) {
          entries[slot] = -slots;
        }
      }
    }
    return bytes;
  }

  int64_t data_id() const {
    require(!needs_data_ || !data_files_.empty(), "give the cache the program's .ptd files");
    return cache_files::data_id(data_files_);
  }

  int64_t read(std::ifstream& file, const std::string& path, bool keeps) {
    const std::string damaged = path + " is cut short or damaged";
    char mark[8] = {};
    file.read(mark, sizeof mark);
    require(file && !std::memcmp(mark, "unclone", 8), path + " is not a saved cache");
    uint32_t crc = cache_files::crc32(mark, sizeof mark, 0);
    const auto fill = [&](void* bytes, size_t size) {
      require(file.read(static_cast<char*>(bytes), size).good(), damaged);
      crc = cache_files::crc32(bytes, size, crc);
    };
    const auto number = [&] {
      int64_t value;
      fill(&value, sizeof value);
      return value;
    };
    const int64_t format = number();
    require(format == 1 || format == kFormat, path + " has an unknown format");
    require(number() == id_, path + " belongs to another program");
    const int64_t tokens = number();
    require(tokens >= (format == 1 ? 0 : kAll), damaged);
    require(format == 1 || number() == data_id(), path + " belongs to the weights of another .ptd");
    int64_t most_tokens = 0;
    for (const Part& part : parts_) {
      const int64_t size = format == 1 ? part.used_by(tokens) : number();
      require(0 <= size && size <= part.bytes, damaged);
      std::vector<char> unused(keeps ? 0 : size);
      fill(keeps ? data(part) : unused.data(), size);
      most_tokens = std::max(most_tokens, part.pages * part.page_tokens);
    }
    const int64_t checksum = crc;
    require(format == 1 ? !most_tokens || tokens <= most_tokens : number() == checksum, damaged);
    require(file.peek() == EOF, damaged);
    return tokens;
  }

  // Only where something is, so that the rest does not become resident.
  void clear() {
    for (const Part& part : parts_) {
      const int64_t step = part.page_tokens ? part.page_bytes : part.bytes;
      for (char* page = data(part); page < data(part) + part.bytes; page += step) {
        if (!is_zero(page, step)) {
          std::memset(page, 0, step);
        }
      }
    }
  }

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
  bool needs_data_;
  std::vector<std::string> data_files_;
  std::vector<Part> parts_;
  // Copies of a Cache share both.
  std::shared_ptr<char> memory_;
  std::shared_ptr<bool> may_be_filled_ = std::make_shared<bool>(false);
  std::vector<executorch::extension::TensorPtr> tensors_;
};

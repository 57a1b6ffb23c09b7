// A plugin for qemu 7.2 that counts, between two readings of the guest's clock, how often each block
// of instructions runs and how many cache lines pass between the levels of a simulated cache.
//
// Its arguments are log=PATH, then cache=BYTES,ways=N for each of three levels. The log has lines of
//   code BLOCK WORD...                     a block's instructions, before its first use
//   span LINES LINES LINES BLOCK:RUNS...   one for each reading of the clock

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Debian ships no header for plugins, so these declare the part of the interface that is used.
int qemu_plugin_version = 1;
enum { NO_REGISTERS = 0, READS_AND_WRITES = 3 };
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void* callback);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void* callback);
void qemu_plugin_register_vcpu_tb_exec_cb(void* block, void* callback, int flags, void* data);
void qemu_plugin_register_vcpu_mem_cb(void* insn, void* callback, int flags, int kinds, void* data);
size_t qemu_plugin_tb_n_insns(void* block);
void* qemu_plugin_tb_get_insn(void* block, size_t index);
const uint32_t* qemu_plugin_insn_data(void* insn);
bool qemu_plugin_mem_is_store(uint32_t access);

// host.cpp makes this system call, getppid, whenever the runtime reads the clock.
enum { CLOCK_READING = 173, LEVELS = 3, LINE_BITS = 6 };

typedef struct Block {
  struct Block* ran_before;
  uint64_t runs;
  uint32_t number, length;
  bool is_logged;
  uint32_t words[];
} Block;

// Each set lists its lines from the most recently used on. An entry is `line << 1 | is_dirty`.
typedef struct {
  uint64_t* entries;
  uint64_t sets, ways, lines_moved;
} Cache;

static Cache caches[LEVELS];
static Block* last_to_run;
static FILE* log_file;

static void use_line(int level, uint64_t line, bool is_write) {
  if (level == LEVELS) return;
  Cache* cache = &caches[level];
  uint64_t* set = cache->entries + (line & (cache->sets - 1)) * cache->ways;
  uint64_t way = 0;
  while (way + 1 < cache->ways && set[way] >> 1 != line) ++way;
  uint64_t found = set[way];
  if (found >> 1 != line) {
    if (found & 1) ++cache->lines_moved, use_line(level + 1, found >> 1, true);
    // These cores do not fetch a line that a run of stores is about to fill.
    if (!is_write) ++cache->lines_moved, use_line(level + 1, line, false);
    found = line << 1;
  }
  for (; way; --way) set[way] = set[way - 1];
  set[0] = found | is_write;
}

static void on_access(unsigned cpu, uint32_t access, uint64_t address, void* unused) {
  use_line(0, address >> LINE_BITS, qemu_plugin_mem_is_store(access));
}

static void on_run(unsigned cpu, Block* block) {
  if (!block->runs++) block->ran_before = last_to_run, last_to_run = block;
}

static void on_translation(uint64_t plugin, void* translated) {
  static uint32_t count;
  const size_t length = qemu_plugin_tb_n_insns(translated);
  Block* block = calloc(1, sizeof(Block) + length * sizeof(uint32_t));
  block->number = count++, block->length = length;
  for (size_t at = 0; at < length; ++at) {
    void* insn = qemu_plugin_tb_get_insn(translated, at);
    block->words[at] = *qemu_plugin_insn_data(insn);
    qemu_plugin_register_vcpu_mem_cb(insn, on_access, NO_REGISTERS, READS_AND_WRITES, NULL);
  }
  qemu_plugin_register_vcpu_tb_exec_cb(translated, on_run, NO_REGISTERS, block);
}

static void on_system_call(uint64_t plugin, unsigned cpu, int64_t number) {
  if (number != CLOCK_READING) return;
  for (Block* block = last_to_run; block; block = block->ran_before) {
    if (block->is_logged) continue;
    fprintf(log_file, "code %" PRIu32, block->number);
    for (uint32_t at = 0; at < block->length; ++at) fprintf(log_file, " %" PRIu32, block->words[at]);
    fputc('\n', log_file);
    block->is_logged = true;
  }
  fputs("span", log_file);
  for (Cache* cache = caches; cache < caches + LEVELS; cache++->lines_moved = 0) {
    fprintf(log_file, " %" PRIu64, cache->lines_moved);
  }
  for (; last_to_run; last_to_run = last_to_run->ran_before) {
    fprintf(log_file, " %" PRIu32 ":%" PRIu64, last_to_run->number, last_to_run->runs);
    last_to_run->runs = 0;
  }
  fputc('\n', log_file);
  fflush(log_file);
}

static const char* value_of(const char* argument) { return strchr(argument, '=') + 1; }

int qemu_plugin_install(uint64_t plugin, void* info, int count, char** arguments) {
  if (count != 1 + 2 * LEVELS || !(log_file = fopen(value_of(arguments[0]), "w"))) return 1;
  for (int level = 0; level < LEVELS; ++level) {
    const uint64_t lines = atoll(value_of(arguments[1 + 2 * level])) >> LINE_BITS;
    const uint64_t ways = atoll(value_of(arguments[2 + 2 * level]));
    caches[level] = (Cache){calloc(lines, sizeof(uint64_t)), lines / ways, ways};
  }
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(plugin, on_system_call);
  return 0;
}

// Hides AVX-512 from one process, so that every library in it picks its AVX2 kernels.
//
//   gcc -O2 -shared -fPIC without_avx512.c -o without_avx512.so
//   LD_PRELOAD=$PWD/without_avx512.so python speed.py
//
// Linux makes the process's `cpuid` instructions fault, and the handler answers in their place.

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { EXTENDED_FEATURES = 7 };
// The bits of that leaf which stand for a part of AVX-512.
static const unsigned IN_EBX = 0xDC230000, IN_ECX = 0x5842, IN_EDX = 0x80010C;

static long allow_cpuid(int is_allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed); }

static void answer(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || memcmp((void*)registers[REG_RIP], "\x0f\xa2", 2)) {
    signal(number, SIG_DFL);
    return;
  }
  const unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(0);
  if (leaf == EXTENDED_FEATURES && part == 0) b &= ~IN_EBX, c &= ~IN_ECX, d &= ~IN_EDX;
  if (leaf == EXTENDED_FEATURES && part == 1) a = d = 0;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
  if (allow_cpuid(0)) {
    perror("This processor or kernel cannot make cpuid fault");
    exit(1);
  }
}

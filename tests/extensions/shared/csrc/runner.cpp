// Runs kernels for tests/extensions/shared/csrc/remote.py, which describes the messages.
//
// Each tensor gets memory that ends where the tensor does, and new memory reads as NaN, so that a
// stray or uninitialised access crashes, upsets a sanitizer or spoils the result.
#include <dlfcn.h>
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <string>
#include <thread>
#include <vector>

#include "shared/csrc/abi.h"

namespace {

using kl::KL_ISA::About, kl::KL_ISA::Header, kl::KL_ISA::Host;

[[noreturn]] void fail(const char* why) {
  fprintf(stderr, "runner: %s\n", why);
  exit(2);
}

void receive(void* to, size_t bytes) {
  if (bytes && fread(to, bytes, 1, stdin) != 1) exit(0);
}
int64_t receive_number() {
  int64_t number;
  receive(&number, sizeof number);
  return number;
}
std::string receive_text() {
  std::string text(receive_number(), '\0');
  receive(text.data(), text.size());
  return text;
}

void send_number(int64_t number) { fwrite(&number, sizeof number, 1, stdout); }
void send_text(const std::string& text) {
  send_number(text.size());
  fputs(text.c_str(), stdout);
}

#if defined(KL_SANITIZED)
// The sanitizer watches both ends, so the caller's alignment can be kept as well.
struct Region {
  Region(size_t size, size_t misalignment) : size(size) {
    if (posix_memalign(&block, 64, misalignment + size)) fail("out of memory");
    data = static_cast<char*>(block) + misalignment;
  }
  void release() { free(block); }

  size_t size;
  void* block;
  char* data;
};
#else
// Lies between two forbidden pages, and touches the second.
struct Region {
  Region(size_t size, size_t) : size(size) {
    const size_t page = getpagesize(), usable = (size + page - 1) / page * page;
    mapped = usable + 2 * page;
    block = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) fail("out of memory");
    char* first = static_cast<char*>(block) + page;
    if (usable && mprotect(first, usable, PROT_READ | PROT_WRITE)) fail("out of memory");
    slack = usable - size;
    memset(first, 0xff, slack);
    data = first + slack;
  }
  void release() {
    for (const char* byte = data - slack; byte < data; ++byte) {
      if (*byte != char(0xff)) fail("the kernel wrote before the start of a tensor");
    }
    munmap(block, mapped);
  }

  size_t size, mapped, slack;
  void* block;
  char* data;
};
#endif

void on_new_threads(void (*body)(void*), void* context, unsigned count, unsigned) {
  std::vector<std::thread> threads;
  for (unsigned i = 1; i < count; ++i) threads.emplace_back(body, context);
  body(context);
  for (std::thread& thread : threads) thread.join();
}

// What a tensor's handle points to here: torch's answers, as arguments.py gathered them.
struct Described {
  int64_t failed, dims, dtype;
  int64_t *sizes, *strides;
  void* data;
};

template <auto member, class T>
int32_t get(void* handle, T* answer) {
  const Described& tensor = **static_cast<const Described**>(handle);
  *answer = tensor.*member;
  return tensor.failed;
}

void stand_in_for_torch(Host& host) {
  host.gomp_parallel = on_new_threads;
  host.torch_parallel_for = nullptr;
  host.get_dim = get<&Described::dims>;
  host.get_sizes = get<&Described::sizes>;
  host.get_strides = get<&Described::strides>;
  host.get_dtype = get<&Described::dtype>;
  host.get_data_ptr = get<&Described::data>;
}

void send_about(const About* about) {
  send_number(about != nullptr);
  if (!about) return;
  send_number(about->version);
  send_number(about->size);
  send_text(std::string(about->fields) + about->more_fields);
}

void call(const char* (*kernel)(const char*)) {
  if (!kernel) fail("the library lacks this kernel");
  std::vector<Region> regions;  // the first is the packed argument
  for (int64_t left = receive_number(); left > 0; --left) {
    const int64_t size = receive_number(), misalignment = receive_number();
    receive(regions.emplace_back(size, misalignment).data, size);
  }
  for (int64_t left = receive_number(); left > 0; --left) {
    int64_t pointer[4];
    receive(pointer, sizeof pointer);
    const char* address = regions[pointer[2]].data + pointer[3];
    memcpy(regions[pointer[0]].data + pointer[1], &address, sizeof address);
  }
  stand_in_for_torch(*const_cast<Host*>(kl::KL_ISA::read<Header>(regions[0].data).host));

  const char* error = kernel(regions[0].data);
  for (Region& region : regions) {
    fwrite(region.data, 1, region.size, stdout);
    region.release();
  }
  send_text(error ? error : "");
}

void serve_one_request() {
  const std::string path = receive_text(), symbol = receive_text(), about = "_about";
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) fail(dlerror());
  void* found = dlsym(library, symbol.c_str());
  if (symbol.size() > about.size() && symbol.substr(symbol.size() - about.size()) == about) {
    const auto check = reinterpret_cast<const char* (*)()>(dlsym(library, "kl_wrong_isa"));
    if (check && check()) fail("the first-use check failed");
    send_about(static_cast<const About*>(found));
  } else {
    call(reinterpret_cast<const char* (*)(const char*)>(found));
  }
  fflush(stdout);
}

}  // namespace

int main() {
#if defined(M_PERTURB) && !defined(KL_SANITIZED)
  mallopt(M_PERTURB, 0x100);  // new blocks are filled with the complement of its low byte
#endif
#if defined(__x86_64__)
  syscall(SYS_arch_prctl, 0x1023, 18);  // asks for AMX, as op_builder/isa.py does
#endif
  for (;;) serve_one_request();
}

// Runs kernels for tests/native/remote.py, which describes the messages.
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
#include <unistd.h>

#include <string>
#include <thread>
#include <vector>

namespace {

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

void serve_one_call() {
  const std::string path = receive_text(), symbol = receive_text();
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) fail(dlerror());
  auto kernel = reinterpret_cast<const char* (*)(const void*)>(dlsym(library, symbol.c_str()));
  auto abi = static_cast<const int64_t*>(dlsym(library, (symbol + "_abi").c_str()));
  if (!kernel || !abi) fail("the library lacks this kernel");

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
  if (abi[1] != int64_t(regions[0].size)) fail("the argument's size differs on this target");
  const void* pool[2] = {reinterpret_cast<void*>(on_new_threads), nullptr};
  memcpy(regions[0].data, pool, sizeof pool);

  const char* error = kernel(regions[0].data);
  const int64_t length = error ? strlen(error) : 0;
  for (Region& region : regions) {
    fwrite(region.data, 1, region.size, stdout);
    region.release();
  }
  fwrite(&length, sizeof length, 1, stdout);
  if (error) fputs(error, stdout);
  fflush(stdout);
}

}  // namespace

int main() {
#if defined(M_PERTURB) && !defined(KL_SANITIZED)
  mallopt(M_PERTURB, 0x100);  // new blocks are filled with the complement of its low byte
#endif
  for (;;) serve_one_call();
}

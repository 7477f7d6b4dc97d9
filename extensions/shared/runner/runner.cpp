// Calls a list of kernels. They reach tensors and threads through a Host, so they get one of ours.
//
// steps.py writes the list. Each step is its length in words, the kernel's entry point, its letters,
// and a word for each field. A tensor's word is the address of its Place.
#include "shared/csrc/threading.h"
#include "shared/runner/team.h"

namespace kl::KL_ISA {
namespace {

constexpr int64_t kMostFields = 128;

struct Arguments {
  // `bases` is the address of a table of addresses. `together` asks for a team.
  KL_FIELDS(int64_t steps, words, bases, together;)
};

// Its sizes follow it, and then its strides.
struct Place {
  int64_t base, offset, dtype, dims;
};

struct Step {
  int64_t words;
  const char* (*entry)(const char*);
  const char* letters;
};

// A Host's functions take no context.
thread_local const uintptr_t* current_bases;
thread_local Team* current_team;

Place& place_of(void* handle) { return **static_cast<Place**>(handle); }
int64_t* sizes_of(void* handle) { return reinterpret_cast<int64_t*>(&place_of(handle) + 1); }

Host host_of_places() {
  Host host{};
  host.gomp_parallel = [](void (*body)(void*), void* data, unsigned, unsigned) {
    current_team->share(body, data);
  };
  host.get_dim = [](void* handle, int64_t* to) { return *to = place_of(handle).dims, 0; };
  host.get_sizes = [](void* handle, int64_t** to) { return *to = sizes_of(handle), 0; };
  host.get_strides = [](void* handle, int64_t** to) {
    return *to = sizes_of(handle) + place_of(handle).dims, 0;
  };
  host.get_dtype = [](void* handle, int32_t* to) { return *to = place_of(handle).dtype, 0; };
  host.get_data_ptr = [](void* handle, void** to) {
    const Place& place = place_of(handle);
    return *to = reinterpret_cast<void*>(current_bases[place.base] + place.offset), 0;
  };
  for (int dtype = 0; dtype <= int(Dtype::kU8); ++dtype) host.dtypes[dtype] = dtype;
  return host;
}

Error walk(const Arguments& a, Team& team, int64_t threads) {
  const Host host = host_of_places();
  current_bases = reinterpret_cast<const uintptr_t*>(a.bases), current_team = &team;
  const char *next = reinterpret_cast<const char*>(a.steps), *end = next + 8 * a.words;
  for (Step step; next < end; next += 8 * step.words) {
    step = read<Step>(next);
    char packed[sizeof(Header) + 8 * kMostFields];
    const int64_t field_bytes = 8 * step.words - sizeof step;
    KL_REQUIRE(field_bytes <= 8 * kMostFields, "a kernel has too many fields");
    write(packed, Header{&host, step.letters, threads});
    memcpy(packed + sizeof(Header), next + sizeof step, field_bytes);
    if (Error error = step.entry(packed)) return error;
  }
  return nullptr;
}

Error run(const Arguments& a) {
  Team team;
  if (!a.together || a.runtime.threads == 1) return walk(a, team, 1);
  Error error = nullptr;
  on_every_thread(a.runtime, [&] { team.join([&] { error = walk(a, team, a.runtime.threads); }); });
  return error;
}

}  // namespace

KL_EXPORT(run, Arguments, run)

}  // namespace kl::KL_ISA

// Eight stand-in CUDA devices: torch's real dispatch key and real storages, with host memory behind them.
//
// - Addresses are tagged, so host code that reads one crashes, as it would on a GPU.
// - A non-blocking copy to or from the host is put off until something waits for the device.
// - Every other operator runs on the CPU, once it is checked that its tensors are on one device.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <thread>

using at::Tensor;
using std::optional;

namespace {

constexpr int DEVICES = 8;
constexpr uintptr_t TAG = uintptr_t(1) << 62;
const c10::DispatchKeySet KEYS(c10::DispatchKey::CUDA);

// Python reads and sets these by their numbers.
enum Table { USED, PEAK, LIMIT, ALLOCATIONS, COUNTERS, TABLES };
enum Counter { WAITS, UNALIGNED, COPYING, MOST_COPYING, PAUSE_MICROSECONDS, PENDING };
std::atomic<long> tables[TABLES][DEVICES];
auto& counters = tables[COUNTERS];

thread_local c10::DeviceIndex current = 0;

void raise_to(std::atomic<long>& most, long value) {
  for (long seen = most; seen < value && !most.compare_exchange_weak(seen, value);) {}
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  c10::Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto old = getDevice();
    setDevice(device);
    return old;
  }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Memory.

struct Block {
  void* memory;
  long size;
  int device;
};

void release(void* context) {
  auto* block = static_cast<Block*>(context);
  tables[USED][block->device] -= block->size;
  free(block->memory);
  delete block;
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Device device(c10::kCUDA, current);
    if (!bytes) return {nullptr, device};
    long size = bytes, limit = tables[LIMIT][current];
    TORCH_CHECK_WITH(OutOfMemoryError, !limit || tables[USED][current] + size <= limit, "CUDA out of memory.");
    auto* block = new Block{aligned_alloc(512, (size + 511) / 512 * 512), size, current};
    raise_to(tables[PEAK][current], tables[USED][current] += size);
    tables[ALLOCATIONS][current]++;
    return {reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(block->memory) | TAG), block, release, device};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not implemented"); }
} allocator;

Tensor empty(c10::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  TORCH_CHECK_TYPE(current != DEVICES - 1 || dtype != at::kDouble, "The last device has no float64, like MPS");
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, c10::dtype_or_default(dtype));
}

Tensor& set_view(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                 c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on another device");
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  auto needed = at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(), offset);
  TORCH_CHECK(needed <= storage.nbytes(), "The storage is too small");
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage) {
  int64_t count = storage.nbytes() / self.itemsize();
  return set_view(self, storage, 0, {count}, {});
}

const Tensor& resize_(const Tensor& self, c10::IntArrayRef size, optional<at::MemoryFormat>) {
  if (Tensor same = self; self.sizes() != size) {
    set_view(same, empty(size, self.scalar_type(), {}, self.device(), {}, {}).storage(), 0, size, {});
  }
  return self;
}

// Copies.

Tensor on_host(const Tensor& tensor) {
  auto start = reinterpret_cast<uintptr_t>(tensor.storage().data()) & ~TAG;
  auto* first = reinterpret_cast<void*>(start + tensor.storage_offset() * tensor.itemsize());
  auto host = at::from_blob(first, tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

struct Copy {
  Tensor to, from;
  c10::Storage kept[2];

  void run() {
    c10::InferenceMode whatever_they_were_made_in;
    to.copy_(from);
  }
};
std::vector<Copy> pending;
std::mutex pending_lock;

void finish_pending() {
  std::vector<Copy> finished;  // They are freed after the lock is, since that may need the GIL.
  std::lock_guard lock(pending_lock);
  finished.swap(pending);
  for (auto& copy : finished) copy.run();
  counters[PENDING] = 0;
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  Copy copy{on_host(to), on_host(from), {to.storage(), from.storage()}};
  bool involves_host = !(to.is_cuda() && from.is_cuda());
  if (involves_host && non_blocking) {
    std::lock_guard lock(pending_lock);
    pending.push_back(std::move(copy));
    counters[PENDING]++;
    return to;
  }
  finish_pending();
  counters[WAITS] += involves_host;
  counters[UNALIGNED] += !to.is_cuda() && reinterpret_cast<uintptr_t>(to.data_ptr()) % 4;
  raise_to(counters[MOST_COPYING], ++counters[COPYING]);
  std::this_thread::sleep_for(std::chrono::microseconds(counters[PAUSE_MICROSECONDS]));
  copy.run();
  counters[COPYING]--;
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  Tensor target = to.is_cuda() ? resize_(to, from.sizes(), {}) : to;
  return copy_(target, from, false);
}

// Every other operator.

void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  bool may_mix = name.find("index") != std::string::npos || name == "aten::fill_";
  optional<at::Device> seen;
  for (auto& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (may_mix || !value.isTensor() || !value.toTensor().defined()) continue;
    const auto& tensor = value.toTensor();
    if (!tensor.is_cuda() && !tensor.dim()) continue;
    TORCH_CHECK(!seen || seen == tensor.device(), "Expected all tensors to be on the same device, but found ",
                *seen, " and ", tensor.device());
    seen = tensor.device();
  }
  at::native::cpu_fallback(op, stack);
}

torch::CppFunction fallback() { return torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>(); }

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(fallback()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  c10::SetAllocator(c10::kCUDA, &allocator);
  // A CUDA build of torch has real kernels, which would go ahead of the fallback.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    if (name.name.starts_with("aten::") && dispatcher.findOp(name)->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) {
      library.impl(c10::toString(name).c_str(), fallback());
    }
  }
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("resize_", resize_);
  library.impl("copy_", copy_);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

extern "C" {
long get_number(int table, int index) { return tables[table][index]; }
void set_number(int table, int index, long value) { tables[table][index] = value; }
int current_device() { return current; }
void set_device(int index) { current = index; }
void synchronize() {
  finish_pending();
  counters[WAITS]++;
}
}

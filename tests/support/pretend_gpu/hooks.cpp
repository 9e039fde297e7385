// Lets torch hold tensors that say "cuda", run backward through them, and pin host memory.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <mutex>
#include <set>

static c10::DeviceIndex current = 0;

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return {c10::kCUDA, current}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 8; }
  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag)
      const override {}
  void block(void*, const c10::Stream&) const override {}
};

static std::mutex lock;
static auto& pinned = *new std::set<const void*>;  // Never destroyed: tensors outlive statics.

struct PinnedAllocator : c10::Allocator {
  static void release(void* data) {
    std::lock_guard<std::mutex> held(lock);
    pinned.erase(data);
    std::free(data);
  }
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard<std::mutex> held(lock);
    void* data = std::aligned_alloc(64, (size / 64 + 1) * 64);
    pinned.insert(data);
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

namespace at {
struct PretendHooks : CUDAHooksInterface {
  PretendHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> held(lock);
    return pinned.count(data);
  }
};
// torch keeps the first hooks that it finds, so this library is loaded before it is imported.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, PretendHooks)
}  // namespace at

// After the import, in which a CUDA build of torch registers its own guard.
extern "C" void register_guard() { c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard); }
extern "C" void set_device(int index) { current = index; }

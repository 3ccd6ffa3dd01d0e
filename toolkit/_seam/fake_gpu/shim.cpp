// What torch's C++ asks about a CUDA device while it traces: autograd wants a device guard, and convolution and
// batch norm choose their backend, and so their memory layout, by what the vendor's library supports.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace {
bool amd;
long cudnn_version;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool hasROCM() const override { return amd; }
  bool hasCuDNN() const override { return !amd; }
  bool compiledWithCuDNN() const override { return !amd; }
  bool compiledWithMIOpen() const override { return amd; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return !amd; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return !amd; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return !amd; }
  long versionCuDNN() const override { return cudnn_version; }
  long versionRuntimeCuDNN() const override { return cudnn_version; }
  long versionMIOpen() const override { return 30500; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};
}  // namespace

extern "C" void install(bool is_amd, long cudnn) {
  amd = is_amd;
  cudnn_version = cudnn;
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new c10::impl::FakeGuardImpl<c10::kCUDA>());
  // torch keeps the one hooks object in a static. Both classes hold nothing but a pointer to their methods.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
}

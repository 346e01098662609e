// One kind of node in MLX's graph, which runs any of our kernels.
#pragma once

#include <dlfcn.h>

#include <memory>

#include "kernels.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/utils.h"

namespace joined {

namespace mx = mlx::core;

// An array as a kernel's thread may know it. MLX keeps the memory until the kernel has run.
class Operand {
 public:
  explicit Operand(const mx::array& array)
      : shape(array.shape()),
        size(array.size()),
        data_(array.data<char>()),
        strides_(array.strides()),
        item_size_(array.itemsize()),
        is_packed_(array.flags().row_contiguous) {}

  mx::Shape shape;
  size_t size;

  // The values in order, copied if they do not lie so.
  template <typename T>
  T* packed() {
    if (!is_packed_) pack();
    return (T*)data_;
  }

  // With up to four axes. Those of length one repeat, and missing ones are the first.
  template <typename T>
  kernels::Heads<T> broadcast() {
    kernels::Heads<T> view{(T*)data_};
    for (size_t axis = 0; axis < shape.size(); axis++)
      view.strides[4 - shape.size() + axis] = shape[axis] == 1 ? 0 : strides_[axis];
    return view;
  }

  // With four axes, and rows that BLAS can take. A slice of a KV cache is not copied.
  template <typename T>
  kernels::Heads<T> heads() {
    if (strides_[3] != 1 || (strides_[2] < shape[3] && shape[2] > 1)) packed<T>();
    return {(T*)data_, {strides_[0], strides_[1], std::max<int64_t>(strides_[2], shape[3]), 1}};
  }

 private:
  void pack() {
    copy_ = std::make_shared<std::vector<char>>(size * item_size_);
    size_t run = strides_.back() == 1 ? shape.back() : 1;
    for (size_t item = 0; item < size; item += run) {
      int64_t offset = 0;
      size_t rest = item;
      for (int axis = shape.size() - 1; axis >= 0; rest /= shape[axis--])
        offset += (int64_t)(rest % shape[axis]) * strides_[axis];
      std::copy_n(data_ + offset * (int64_t)item_size_, run * item_size_,
                  copy_->data() + item * item_size_);
    }
    int64_t stride = 1;
    for (int axis = shape.size() - 1; axis >= 0; stride *= shape[axis--]) strides_[axis] = stride;
    data_ = copy_->data();
    is_packed_ = true;
  }

  const char* data_;
  mx::Strides strides_;
  size_t item_size_;
  bool is_packed_;
  std::shared_ptr<std::vector<char>> copy_;
};

using Run = std::function<void(std::vector<Operand>& inputs, Operand& out)>;

inline mx::array computed(std::vector<mx::array> inputs, int width, mx::StreamOrDevice stream,
                          Run run);

// It has no gradient: a worker only generates.
class Kernel : public mx::UnaryPrimitive {
 public:
  // The result has the first input's shape, but for a last axis of `width`, if that is not 0.
  Kernel(mx::Stream stream, int width, Run run)
      : UnaryPrimitive(stream), width_(width), run_(std::move(run)) {}

  const char* name() const override { return "ConsoleKernel"; }

  std::vector<mx::Shape> output_shapes(const std::vector<mx::array>& inputs) override {
    mx::Shape shape = inputs[0].shape();
    if (width_) shape.back() = width_;
    return {shape};
  }

  // The engine's samplers are mapped over rows. A kernel of one input treats all rows alike, so the
  // mapped axis only has to come before the last.
  std::pair<std::vector<mx::array>, std::vector<int>> vmap(const std::vector<mx::array>& inputs,
                                                           const std::vector<int>& axes) override {
    if (inputs.size() != 1) return UnaryPrimitive::vmap(inputs, axes);
    bool is_mapped = axes[0] >= 0;
    mx::array moved = is_mapped ? mx::moveaxis(inputs[0], axes[0], 0, stream()) : inputs[0];
    return {{computed({moved}, width_, stream(), run_)}, {is_mapped ? 0 : -1}};
  }

  void eval_cpu(const std::vector<mx::array>& arrays, mx::array& result) override {
    result.set_data(mx::allocator::malloc(result.nbytes()));
    if (result.size() == 0) return;
    std::vector<Operand> inputs(arrays.begin(), arrays.end());
    mx::cpu::get_command_encoder(stream()).dispatch(
        [run = run_, inputs = std::move(inputs), out = Operand(result)]() mutable {
          run(inputs, out);
        });
  }

  void eval_gpu(const std::vector<mx::array>&, mx::array&) override {
    throw std::logic_error("This kernel is for the CPU.");
  }

 private:
  int width_;
  Run run_;
};

inline mx::array computed(std::vector<mx::array> inputs, int width, mx::StreamOrDevice stream,
                          Run run) {
  auto kernel = std::make_shared<Kernel>(mx::to_stream(stream), width, std::move(run));
  mx::Shape shape = kernel->output_shapes(inputs)[0];
  return mx::array(std::move(shape), mx::float32, std::move(kernel), std::move(inputs));
}

// MLX's own function of the name that ours has taken.
template <typename Function>
Function* original(Function* ours) {
  Dl_info found;
  dladdr((void*)ours, &found);
  return (Function*)dlsym(RTLD_NEXT, found.dli_sname);
}

}  // namespace joined

// Arm Compute Library behind three C functions. An exception ends the runner, which reports it.
#include <arm_compute/core/Version.h>
#include <arm_compute/runtime/NEON/functions/NEConvolutionLayer.h>
#include <arm_compute/runtime/NEON/functions/NEDepthwiseConvolutionLayer.h>
#include <arm_compute/runtime/NEON/functions/NEFullyConnectedLayer.h>
#include <arm_compute/runtime/NEON/functions/NEPoolingLayer.h>
#include <arm_compute/runtime/Scheduler.h>
#include <arm_compute/runtime/Tensor.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <stdexcept>

using namespace arm_compute;

namespace {

// As in layers.py.
enum Kind : int32_t { CONV, DEPTHWISE, DENSE, MAX_POOL, AVERAGE_POOL, AVERAGE_POOL_INSIDE };
struct Image { uint32_t n, h, w, c; };
struct Pair { uint32_t y, x; };
struct Layer {
  Kind kind;
  int32_t type, weights_type;
  Image in, out;
  Pair size, stride;
  uint32_t top, bottom, left, right;
  Pair dilation;
  int32_t in_zero, weights_zero, out_zero, scales, groups, threads;
  float low, high;
};

constexpr DataType TYPES[] = {DataType::F32, DataType::QASYMM8, DataType::QASYMM8_SIGNED};

// Some releases pad a tensor when a function is configured, and would then misread our memory.
// Such a tensor gets memory of its own, and is copied row by row.
struct Operand : Tensor {
  uint8_t *ours = nullptr;

  void describe(TensorShape shape, DataType type, QuantizationInfo quantization, DataLayout layout) {
    TensorInfo info(shape, 1, type);
    if (is_data_type_quantized(type)) info.set_quantization_info(quantization);
    info.set_data_layout(layout);
    allocator()->init(info);
  }

  void bind(void *memory) {
    if (!memory) return;
    if (info()->has_padding()) {
      ours = static_cast<uint8_t *>(memory);
      allocator()->allocate();
    } else if (Status status = allocator()->import_memory(memory); !status) {
      throw std::runtime_error(status.error_description());
    }
  }

  void copy(bool inward) {
    if (!ours) return;
    const TensorShape &shape = info()->tensor_shape();
    size_t bytes = shape[0] * info()->element_size();
    for (size_t row = 0; row < shape.total_size_upper(1); row++) {
      Coordinates place(0, row % shape[1], row / shape[1] % shape[2], row / shape[1] / shape[2]);
      uint8_t *padded = ptr_to_element(place), *dense = ours + row * bytes;
      std::memcpy(inward ? padded : dense, inward ? dense : padded, bytes);
    }
  }
};

struct Call {
  const Layer &l;
  Operand out, in, weights, bias;
  std::unique_ptr<IFunction> function;

  Call(const Layer &l, const float *scales) : l(l) {
    bool dense = l.kind == DENSE;
    DataLayout layout = dense ? DataLayout::NCHW : DataLayout::NHWC;
    auto shape = [=](Image x) { return dense ? TensorShape(x.c, x.n) : TensorShape(x.c, x.w, x.h, x.n); };
    in.describe(shape(l.in), TYPES[l.type], {1, l.in_zero}, layout);
    out.describe(shape(l.out), TYPES[l.type], {1, l.out_zero}, layout);
    Image filter = l.kind == DEPTHWISE ? Image{1, l.size.y, l.size.x, l.out.c}
                                       : Image{l.out.c, l.size.y, l.size.x, l.in.c / l.groups};
    if (l.scales > 1)
      weights.describe(shape(filter), DataType::QSYMM8_PER_CHANNEL,
                       std::vector(scales, scales + l.scales), layout);
    else
      weights.describe(shape(filter), TYPES[l.weights_type], {l.scales ? *scales : 1, l.weights_zero}, layout);
    bias.describe(TensorShape(l.out.c), l.scales ? DataType::S32 : DataType::F32, {}, layout);
  }

  ActivationLayerInfo activation() const {
    using Function = ActivationLayerInfo::ActivationFunction;
    if (l.scales ? l.high - l.low == 255 : std::isinf(l.low) && std::isinf(l.high)) return {};
    if (l.low != 0) return {Function::LU_BOUNDED_RELU, l.high, l.low};
    return {std::isinf(l.high) ? Function::RELU : Function::BOUNDED_RELU, std::isinf(l.high) ? 0 : l.high};
  }

  // Validates, and then configures if asked to. Release builds would run an invalid layer silently.
  Status prepare(bool configure) {
    PadStrideInfo steps(l.stride.x, l.stride.y, l.left, l.right, l.top, l.bottom,
                        DimensionRoundingType::FLOOR);
    Size2D dilation(l.dilation.x, l.dilation.y);
    if (l.kind == CONV)
      return make<NEConvolutionLayer>(configure, &in, &weights, &bias, &out, steps, WeightsInfo(),
                                      dilation, activation(), /* fast math */ false, l.groups);
    if (l.kind == DEPTHWISE)
      return make<NEDepthwiseConvolutionLayer>(configure, &in, &weights, &bias, &out, steps,
                                               l.out.c / l.in.c, activation(), dilation);
    if (l.kind == DENSE) {
      FullyConnectedLayerInfo info;
      info.activation_info = activation();
      return make<NEFullyConnectedLayer>(configure, &in, &weights, &bias, &out, info);
    }
    PoolingLayerInfo info(l.kind == MAX_POOL ? PoolingType::MAX : PoolingType::AVG, Size2D(l.size.x, l.size.y),
                          DataLayout::NHWC, steps, l.kind != AVERAGE_POOL);
    return make<NEPoolingLayer>(configure, &in, &out, info);
  }

  static ITensorInfo *described(Operand *tensor) { return tensor->info(); }
  template <class T> static T described(T other) { return other; }

  template <class Function, class... Arguments> Status make(bool configure, Arguments... arguments) {
    Status status = Function::validate(described(arguments)...);
    if (status && configure) {
      auto made = std::make_unique<Function>();
      made->configure(arguments...);
      function = std::move(made);
    }
    return status;
  }
};

}  // namespace

// The runner asks this before it opens the model.
extern "C" const char *core_problem() {
  static std::string found = build_information();
  found.erase(found.find(' ')).erase(0, found.find_first_not_of("=v", found.find('=')));
  if (found == CORE_ACL_VERSION) return nullptr;
  found = "it has the wrong version of Arm Compute Library, " + found + " and not " CORE_ACL_VERSION
          "; name the right one's folder with ?libs=FOLDER, or compile with -version or -library";
  return found.c_str();
}

// Writes why the library rejects a layer, or an empty string.
extern "C" void core_acl_validate(const Layer *layer, char *answer, int32_t size) {
  std::memset(answer, 0, size);
  try {
    std::vector<float> scales(layer->scales, 0.5f);
    Status status = Call(*layer, scales.data()).prepare(false);
    if (!status) std::snprintf(answer, size, "%s.", status.error_description().c_str());
  } catch (const std::exception &error) {
    std::snprintf(answer, size, "%s.", error.what());
  }
}

// A step of the plan always has the same addresses, so they name its function, which is configured,
// and has its weights prepared, at the first call only.
extern "C" void core_acl_run(Layer *layer, void *out, void *in, void *weights, void *bias, float *scales) {
  static std::map<std::array<void *, 6>, std::unique_ptr<Call>> calls;
  std::unique_ptr<Call> &call = calls[{layer, out, in, weights, bias, scales}];
  if (!call) {
    if (layer->threads && calls.size() == 1) Scheduler::get().set_num_threads(layer->threads);
    call = std::make_unique<Call>(*layer, scales);
    if (Status status = call->prepare(true); !status) throw std::runtime_error(status.error_description());
    call->out.bind(out), call->in.bind(in), call->weights.bind(weights), call->bias.bind(bias);
    call->weights.copy(true), call->bias.copy(true);
  }
  call->in.copy(true);
  call->function->run();
  call->out.copy(false);
}

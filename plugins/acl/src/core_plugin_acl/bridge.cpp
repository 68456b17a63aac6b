// Arm Compute Library behind a few C functions.
#include <arm_compute/core/Version.h>
#include <arm_compute/runtime/NEON/functions/NEConvolutionLayer.h>
#include <arm_compute/runtime/NEON/functions/NEDepthwiseConvolutionLayer.h>
#include <arm_compute/runtime/NEON/functions/NEFullyConnectedLayer.h>
#include <arm_compute/runtime/NEON/functions/NEGEMMConvolutionLayer.h>
#include <arm_compute/runtime/NEON/functions/NEPoolingLayer.h>
#include <arm_compute/runtime/Scheduler.h>
#include <arm_compute/runtime/Tensor.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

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
    if (!memory || memory == buffer()) return;
    if (info()->has_padding()) {
      if (!ours) allocator()->allocate();
      ours = static_cast<uint8_t *>(memory);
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
    // Left to choose, the library would take Winograd's method, which turns exact zeros into noise and
    // lets one huge or NaN pixel spoil windows that do not hold it.
    if (l.kind == CONV && !l.scales && l.groups == 1 && l.size.x * l.size.y > 1 && l.stride.x * l.stride.y == 1)
      return make<NEGEMMConvolutionLayer>(configure, &in, &weights, &bias, &out, steps, WeightsInfo(),
                                          dilation, activation());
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

// A function is configured, and has its weights prepared, at its first call only.
struct Model {
  int threads = 0;
  std::map<std::array<void *, 4>, std::unique_ptr<Call>> calls;
  std::string failure;
};

// The library's scheduler serves one caller at a time. These outlive every thread, even at exit.
std::mutex &turn = *new std::mutex;
std::map<void *, Model> &exported = *new std::map<void *, Model>;
Model *running;

void use_threads(unsigned count) {
  if (count && count != Scheduler::get().num_threads()) Scheduler::get().set_num_threads(count);
}

void run(Model &model, Layer *layer, void *out, void *in, void *weights, void *bias, float *scales) {
  std::unique_ptr<Call> &call = model.calls[{layer, weights, bias, scales}];
  if (!call) {
    use_threads(model.threads ? model.threads : layer->threads);
    auto made = std::make_unique<Call>(*layer, scales);
    if (Status status = made->prepare(true); !status) throw std::runtime_error(status.error_description());
    made->weights.bind(weights), made->bias.bind(bias);
    made->weights.copy(true), made->bias.copy(true);
    call = std::move(made);
  }
  call->out.bind(out), call->in.bind(in);
  call->in.copy(true);
  call->function->run();
  call->out.copy(false);
}

}  // namespace

// The runner asks this before it opens the model.
extern "C" const char *core_problem() {
  static const std::string problem = [] {
    std::string found = build_information();
    found.erase(found.find(' ')).erase(0, found.find_first_not_of("=v", found.find('=')));
    if (found == CORE_ACL_VERSION) return std::string();
    return "it has the wrong version of Arm Compute Library, " + found + " and not " CORE_ACL_VERSION
           "; name the right one's folder with ?libs=FOLDER or LD_LIBRARY_PATH, or compile with -version"
           " or -library";
  }();
  return problem.empty() ? nullptr : problem.c_str();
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

// In the runner an exception ends the process, which reports it. In an export it fails the run.
extern "C" void core_acl_run(Layer *layer, void *out, void *in, void *weights, void *bias, float *scales) {
  static Model &runners = *new Model;
  if (!running) return run(runners, layer, out, in, weights, bias, scales);
  try {
    if (running->failure.empty()) run(*running, layer, out, in, weights, bias, scales);
  } catch (const std::exception &error) {
    running->failure = std::string("Arm Compute Library failed: ") + error.what();
  }
}

// An export calls these three from its own open, run and close. A frame names a model.
extern "C" const char *core_acl_open(void *frame, int threads) {
  std::lock_guard lock(turn);
  exported[frame].threads = threads;
  return core_problem();
}

extern "C" const char *core_acl_guard(void *frame, void (*steps)(void *)) {
  std::lock_guard lock(turn);
  Model &model = *(running = &exported[frame]);
  model.failure.clear();
  use_threads(model.threads);
  steps(frame);
  return model.failure.empty() ? nullptr : model.failure.c_str();
}

extern "C" void core_acl_close(void *frame) {
  std::lock_guard lock(turn);
  exported.erase(frame);
}

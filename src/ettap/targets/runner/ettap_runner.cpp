// Runs one method of a .pte for ettap: any number of calls, on one loaded program.
//
//   ettap_runner --model_path model.pte --method_name forward --calls in/calls --output_folder out
//       [--data_path a.ptd]... [--library backend.so]...
//       [--etdump_path F --debug_output_path F --debug_buffer_size N]
//
// The calls file begins with "ettap-calls 1". Each call is the word "call", and then its inputs:
// "tensor FILE RANK SIZE...", "int N", "double X", "bool 0|1" or "none". FILE holds raw bytes.
// Output i of call c goes to out/c-i.bin, and out/results has a line for each in the same form,
// without FILE. That file is made once the method has loaded.

#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>
#ifdef ET_EVENT_TRACER_ENABLED
#include <executorch/devtools/etdump/etdump_flatcc.h>
#endif

using namespace executorch::extension;
using namespace executorch::runtime;

namespace {

void check(bool holds, const std::string& problem) {
  if (!holds) {
    std::cerr << "ettap_runner: " << problem << std::endl;
    std::_Exit(1);
  }
}

void check(Error error, const std::string& step) {
  check(error == Error::Ok, step + " failed with error " + std::to_string(static_cast<int>(error)));
}

void write_file(const std::string& path, const void* data, size_t size) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(data), size).flush();
  check(file.good(), "cannot write " + path);
}

TensorPtr tensor_like(const TensorInfo& info, std::vector<executorch::aten::SizesType> sizes) {
  size_t count = 1;
  for (auto size : sizes) count *= size;
  return make_tensor_ptr(
      sizes,
      std::vector<uint8_t>(count * elementSize(info.scalar_type())),
      {info.dim_order().begin(), info.dim_order().end()},
      {},
      info.scalar_type());
}

EValue read_input(
    std::istream& calls, const MethodMeta& meta, size_t index, std::vector<TensorPtr>& held) {
  std::string kind, word;
  calls >> kind;
  if (kind == "none") return EValue();
  check(bool(calls >> word), "the calls file is cut short");
  if (kind == "int") return EValue(static_cast<int64_t>(std::strtoll(word.c_str(), nullptr, 10)));
  if (kind == "double") return EValue(std::strtod(word.c_str(), nullptr));
  if (kind == "bool") return EValue(word == "1");

  const auto info = meta.input_tensor_meta(index);
  size_t rank = 0;
  calls >> rank;
  check(kind == "tensor" && info.ok() && rank == info->sizes().size(), word + " does not fit");
  std::vector<executorch::aten::SizesType> sizes(rank);
  for (auto& size : sizes) calls >> size;
  auto& tensor = held.emplace_back(tensor_like(*info, sizes));
  std::ifstream file(word, std::ios::binary);
  file.read(tensor->mutable_data_ptr<char>(), tensor->nbytes());
  check(file.good() && file.peek() == EOF, word + " is missing, or has another size");
  return EValue(*tensor);
}

void write_output(const EValue& value, const std::string& path, std::ostream& results) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    write_file(path, tensor.const_data_ptr(), tensor.nbytes());
    results << "tensor " << tensor.dim();
    for (auto size : tensor.sizes()) results << ' ' << size;
  } else if (value.isInt()) {
    results << "int " << value.toInt();
  } else if (value.isDouble()) {
    results << "double " << std::hexfloat << value.toDouble();
  } else {
    results << (value.isBool() ? value.toBool() ? "bool 1" : "bool 0" : "none");
  }
  results << std::endl;
}

} // namespace

int main(int argc, char** argv) {
  std::map<std::string, std::vector<std::string>> flags;
  for (int i = 1; i + 1 < argc; i += 2) flags[argv[i]].push_back(argv[i + 1]);
  auto flag = [&](const std::string& name) {
    check(!flags[name].empty(), "give " + name + ", or pass this program to ettap as --runner");
    return flags[name].back();
  };
  const auto path = flag("--model_path"), name = flag("--method_name");
  const auto folder = flag("--output_folder") + "/";
  for (const auto& library : flags["--library"]) {
    if (!dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL)) check(false, dlerror());
  }

  // As in ExecuTorch's builds for Android and iOS. A runtime without XNNPACK refuses the option.
  runtime_init();
  BackendOptions<1> as_in_apps;
  as_in_apps.set_option("weight_cache_enabled", true);
  (void)set_option("XnnpackBackend", as_in_apps.view());

  std::unique_ptr<EventTracer> tracer;
  std::vector<uint8_t> buffer;
  if (flags.count("--etdump_path")) {
#ifdef ET_EVENT_TRACER_ENABLED
    auto dump = std::make_unique<executorch::etdump::ETDumpGen>();
    buffer.resize(std::strtoull(flag("--debug_buffer_size").c_str(), nullptr, 10));
    check(dump->set_debug_buffer({buffer.data(), buffer.size()}).error(), "the debug buffer");
    dump->set_event_tracer_debug_level(EventTracerDebugLogLevel::kIntermediateOutputs);
    tracer = std::move(dump);
#endif
    check(bool(tracer), "an ETDump needs a build with EXECUTORCH_ENABLE_EVENT_TRACER");
  }
  Module module(path, flags["--data_path"], Module::LoadMode::File, std::move(tracer));
  check(module.load_method(name), "loading " + name);
  const auto meta = module.method_meta(name).get();

  std::vector<TensorPtr> unplanned;
  for (size_t i = 0; i < meta.num_outputs(); ++i) {
    if (meta.output_tag(i).get() != Tag::Tensor) continue;
    const auto info = meta.output_tensor_meta(i).get();
    if (info.is_memory_planned()) continue;
    unplanned.push_back(tensor_like(info, {info.sizes().begin(), info.sizes().end()}));
    check(module.set_output(name, unplanned.back(), i), "placing an output");
  }

  std::ifstream calls(flag("--calls"));
  std::string format, version, word;
  calls >> format >> version;
  check(format == "ettap-calls" && version == "1", "the calls file is of another ettap: rebuild");
  std::ofstream results(folder + "results");
  for (size_t call = 0; calls >> word; ++call) {
    check(word == "call", "the calls do not fit the method's inputs");
    std::vector<TensorPtr> held;
    std::vector<EValue> inputs;
    for (size_t i = 0; i < meta.num_inputs(); ++i) {
      inputs.push_back(read_input(calls, meta, i, held));
    }
    const auto outputs = module.execute(name, inputs);
    check(outputs.error(), "call " + std::to_string(call));
    for (size_t i = 0; i < outputs->size(); ++i) {
      const auto file = folder + std::to_string(call) + "-" + std::to_string(i) + ".bin";
      write_output(outputs->at(i), file, results);
    }
  }
  check(results.good(), "cannot write to " + folder);

#ifdef ET_EVENT_TRACER_ENABLED
  if (!buffer.empty()) {
    const auto dump =
        static_cast<executorch::etdump::ETDumpGen*>(module.event_tracer())->get_etdump_data();
    write_file(flag("--etdump_path"), dump.buf, dump.size);
    write_file(flag("--debug_output_path"), buffer.data(), buffer.size());
  }
#endif
  return 0;
}

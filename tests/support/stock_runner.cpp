// Stands in for ExecuTorch's executor_runner or, given --input_list_path, its qnn_executor_runner,
// which the wheel cannot build. Flags, defaults, file names and refusals are those of their sources.
// ETTAP_TEST_EXECUTOR_RUNNER and ETTAP_TEST_QNN_EXECUTOR_RUNNER put real builds in its place.

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

using namespace executorch::extension;
using namespace executorch::runtime;
using Words = std::vector<std::string>;

void require(bool holds, const char* problem) {
  if (!holds) std::cerr << problem << std::endl, std::abort();
}

std::string read(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

Words split(const std::string& text, char by) {
  Words words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, by);) words.push_back(word);
  return words;
}

int main(int argc, char** argv) {
  std::map<std::string, std::string> flags;
  for (int i = 1; i < argc; ++i) {
    const std::string name = argv[i];
    flags[name] = name == "--server_mode" ? "on" : argv[++i];
  }
  const bool is_qnn = flags.count("--input_list_path");
  Module module(flags["--model_path"], split(flags["--data_path"], ','));
  require(module.load() == Error::Ok, "Failed to parse model file");
  std::string name = flags["--method_name"];
  if (name.empty()) name = *module.program()->get_method_name(0);
  require(module.load_method(name) == Error::Ok, "Loading of method failed");
  const auto meta = module.method_meta(name).get();
  const auto shapes = split(read(flags["--input_shape_path"]), '\n');

  auto call = [&](const Words& files, const std::string& before, const std::string& after) {
    require(files.size() == meta.num_inputs(), "Wrong number of inputs");
    std::vector<TensorPtr> held;
    std::vector<EValue> inputs;
    for (size_t i = 0; i < files.size(); ++i) {
      const auto data = read(files[i]);
      if (meta.input_tag(i).get() == Tag::Int && !is_qnn) {
        inputs.emplace_back(*reinterpret_cast<const int64_t*>(data.data()));
        continue;
      }
      const auto info = meta.input_tensor_meta(i).get();
      std::vector<int32_t> sizes(info.sizes().begin(), info.sizes().end());
      require(!shapes.empty() || data.size() == info.nbytes(), "input size mismatch");
      for (size_t dim = 0; !shapes.empty() && dim < sizes.size(); ++dim) {
        sizes[dim] = std::stoi(split(shapes.at(i), ',').at(dim));
      }
      held.push_back(make_tensor_ptr(
          sizes, std::vector<uint8_t>(data.begin(), data.end()), info.scalar_type()));
      inputs.emplace_back(*held.back());
    }
    const auto outputs = module.execute(name, inputs);
    require(outputs.ok(), "Execution of method failed");
    for (size_t i = 0; i < outputs->size(); ++i) {
      require(!is_qnn || outputs->at(i).isTensor(), "EValue is not a Tensor");
      if (!outputs->at(i).isTensor() || before == "-") continue;
      const auto& tensor = outputs->at(i).toTensor();
      std::ofstream(before + std::to_string(i) + after, std::ios::binary)
          .write(tensor.const_data_ptr<char>(), tensor.nbytes());
    }
  };

  auto stock = [&] { call(split(flags["--inputs"], ','), flags["--output_file"] + "-", ".bin"); };
  if (is_qnn) {
    int index = 0;
    for (const auto& line : split(read(flags["--input_list_path"]), '\n')) {
      const auto before = flags["--output_folder_path"] + "/output_" + std::to_string(index++);
      call(split(line, ' '), before + "_", ".raw");
    }
  } else if (flags.count("--server_mode")) {
    for (std::string line; std::getline(std::cin, line);) stock();
  } else {
    stock();
  }
}

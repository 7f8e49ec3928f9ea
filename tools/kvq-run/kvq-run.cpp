// Runs one entry of a bundle on the tensors of a safetensors file.

#include "Invocation.h"
#include "Options.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <iostream>

using namespace kvq::run;
using kvq::bundle::OutputFiles;
using nlohmann::json;

static constexpr int statsVersion = 1;

using BundleHandle = std::unique_ptr<KvqBundle, decltype(&kvqUnload)>;

static BundleHandle load(const Options &options) {
  KvqBundle *bundle = nullptr;
  KvqStatus status = kvqLoad(
      options.bundle.c_str(),
      options.emulate ? KVQ_BACKEND_EMULATOR : KVQ_BACKEND_NATIVE, &bundle);
  if (status == KVQ_ERROR_UNAVAILABLE && !options.emulate)
    throw std::runtime_error(
        std::string(kvqLastError()) +
        "\nTo run an AMD bundle without its GPU, add --emulate.");
  check(status);
  return {bundle, kvqUnload};
}

static json resourcesOf(const KvqBundleInfo &info, const std::string &name) {
  json manifest = json::parse(info.manifest);
  json resources = json::object();
  for (const json &entry : manifest.at("entries"))
    if (entry.at("name") == name)
      for (const json &launch : entry.at("launches"))
        resources[launch.at("kernel").get<std::string>()] =
            launch.at("resources");
  return resources;
}

static json emulatorStats(KvqBundle *bundle) {
  const char *text = nullptr;
  check(kvqTakeEmulatorStats(bundle, &text));
  return json::parse(text);
}

static void printTimes(std::vector<double> microseconds, const Options &options,
                       const char *device) {
  std::ranges::sort(microseconds);
  size_t count = microseconds.size();
  double median = (microseconds[(count - 1) / 2] + microseconds[count / 2]) / 2;
  std::cout << options.entry << " on " << device << ": median " << median
            << " us, from " << microseconds.front() << " to "
            << microseconds.back() << " over " << count << " runs\n";
}

/// So that a bad path fails before a long run.
static void checkOutputPaths(const Options &options) {
  OutputFiles neverCommitted;
  neverCommitted.add(options.output);
  if (options.stats.empty())
    return;
  neverCommitted.add(options.stats);
  for (const std::string &tensors : {options.input, options.output})
    if (std::filesystem::weakly_canonical(std::filesystem::absolute(tensors)) ==
        std::filesystem::weakly_canonical(
            std::filesystem::absolute(options.stats)))
      throw std::runtime_error("expected a file of its own for --stats, got '" +
                               options.stats + "', which holds tensors");
}

static void run(const Options &options) {
  if (options.repeat != 0 && options.emulate)
    throw std::runtime_error(
        "--repeat times a real GPU, so it cannot go with --emulate");
  BundleHandle bundle = load(options);
  KvqBundleInfo info;
  check(kvqGetBundleInfo(bundle.get(), &info));

  checkOutputPaths(options);
  SafetensorsReader input(options.input);
  Invocation invocation(bundle.get(), options.entry, input);
  if (!options.unchecked)
    invocation.checkIndices();
  const std::vector<HostTensor> outputs = invocation.run();

  bool emulated = options.emulate && std::string_view(info.chip) != "cpu";
  json stats = emulated ? emulatorStats(bundle.get()) : json::object();
  stats["version"] = statsVersion;
  stats["chip"] = info.chip;
  stats["device"] = info.device;
  stats["resources"] = resourcesOf(info, options.entry);
  if (options.repeat != 0) {
    std::vector<double> microseconds = invocation.time(options.repeat);
    stats["microseconds"] = microseconds;
    printTimes(std::move(microseconds), options, info.device);
  }

  OutputFiles files;
  writeSafetensors(files.add(options.output), outputs,
                   invocation.outputMetadata());
  if (!options.stats.empty())
    files.add(options.stats).append(stats.dump(2) + "\n");
  files.commit();
}

int main(int argc, char **argv) {
  kvq::bundle::reportFileSizeLimit();
  try {
    run(parseOptions(argc, argv));
    return 0;
  } catch (const std::exception &error) {
    std::cerr << "kvq-run: error: " << error.what() << "\n";
    return 1;
  }
}

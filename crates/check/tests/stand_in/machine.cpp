#include "machine.h"

#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <map>
#include <sstream>

void breach(const char* rule, const char* format, ...) {
  char text[400];
  va_list values;
  va_start(values, format), vsnprintf(text, sizeof text, format, values), va_end(values);
  fprintf(stderr, "stand-in: breach of the rule `%s`: %s\n", rule, text), _exit(70);
}

int Machine::ordinal_of(int gpu) const {
  auto found = std::find(visible.begin(), visible.end(), gpu);
  return found == visible.end() ? -1 : found - visible.begin();
}

static Machine read_description() {
  std::map<std::string, std::string> words;
  std::istringstream description(getenv("STAND_IN_MACHINE") ?: "");
  for (std::string word; description >> word;) words[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  auto take = [&](std::string name, std::string usual) {
    auto word = words.extract(name);
    return word ? word.mapped() : usual;
  };
  auto number = [&](std::string name, int usual) { return std::stoi(take(name, std::to_string(usual))); };

  Machine all{};
  all.gpus = std::clamp(number("gpus", 1), 1, MOST_GPUS);
  all.multiprocessors = number("multiprocessors", 8), all.mib = number("mib", 1 << 20), all.patience = number("patience", 120);
  all.has_multicast = number("multicast", all.gpus > 1), all.has_mps = number("mps", 1);
  all.has_virtual_memory = number("virtual", 1), all.groups = number("groups", 16), all.allows_leaks = number("leaks", 1);
  all.destroy_waits = number("destroy_waits", 0), all.holds_up = number("holds_up", 0);
  all.has_cgroups = number("cgroups", 0), all.has_jitter = number("jitter", 0), all.bad_switch = take("bad_switch", "");
  const std::map<std::string, Link> KINDS = {{"nvlink", Link::NvLink}, {"pcie", Link::Pcie}, {"none", Link::None}, {"lying", Link::Lying}, {"stale", Link::Stale}};
  std::string usual_link = take("link", "nvlink");
  for (int gpu = 0, arch = number("arch", all.gpus > 1 ? 90 : 80); gpu < all.gpus; ++gpu) {
    all.arch[gpu] = number("arch" + std::to_string(gpu), arch);
    for (int peer = 0; peer < gpu; ++peer)
      all.links[gpu][peer] = all.links[peer][gpu] = KINDS.at(take(std::to_string(peer) + "-" + std::to_string(gpu), usual_link));
  }
  if (!words.empty()) breach("machine", "`%s` describes nothing", words.begin()->first.c_str());

  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  for (int gpu = 0; gpu < all.gpus && !chosen; ++gpu) all.visible.push_back(gpu);
  std::istringstream list(chosen ?: "");
  for (int gpu; list >> gpu && gpu >= 0 && gpu < all.gpus; list.ignore()) all.visible.push_back(gpu);
  return all;
}

const Machine& machine() {
  static const Machine& all = *new Machine(read_description());
  return all;
}

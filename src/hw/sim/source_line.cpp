#include "hw/sim/source_line.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "hw/sim/fault.hpp"

namespace tilesieve::hw::sim {
namespace {

struct Line {
  std::string file;
  int number;
};

// From the innermost inlined function outwards. Empty without addr2line or debug information.
std::vector<Line> lines_at(const char* code) {
  Dl_info info{};
  link_map* module = nullptr;
  if (dladdr1(code, &info, reinterpret_cast<void**>(&module), RTLD_DL_LINKMAP) == 0) return {};
  // Named by its descriptor, the file needs no quoting.
  const int file = open(*module->l_name != '\0' ? module->l_name : "/proc/self/exe", O_RDONLY);
  const std::string command = text("addr2line --inlines --exe=/dev/fd/", file, ' ',
                                   static_cast<const void*>(code - module->l_addr));
  std::vector<Line> lines;
  if (std::FILE* output = popen(command.c_str(), "r")) {  // NOLINT(bugprone-command-processor)
    std::array<char, 4096> row{};
    while (std::fgets(row.data(), row.size(), output) != nullptr) {
      const std::string_view words = row.data();
      const std::size_t colon = words.rfind(':');
      if (colon == std::string_view::npos || words.starts_with("??")) continue;
      lines.push_back({std::string(words.substr(0, colon)),
                       static_cast<int>(std::strtol(&words[colon + 1], nullptr, 10))});
    }
    pclose(output);
  }
  close(file);
  return lines;
}

bool is_users(const Line& line) {
  constexpr std::array kLibraries = {"/include/c++/", "/usr/include/", "/hw/sim/"};
  return std::ranges::none_of(
      kLibraries, [&](const char* folder) { return line.file.find(folder) != std::string::npos; });
}

Line line_at(const char* code) {
  const std::vector<Line> lines = lines_at(code);
  if (lines.empty()) return {"an unknown line (it takes -g and addr2line)", 0};
  const auto found = std::ranges::find_if(lines, is_users);
  return found != lines.end() ? *found : lines.back();
}

}  // namespace

Site located(Site site) {
  if (site.line >= 0) return site;
  static std::mutex mutex;
  static std::map<const void*, Line> known;
  const std::lock_guard lock(mutex);
  auto found = known.find(site.file);
  if (found == known.end()) found = known.emplace(site.file, line_at(site.file)).first;
  return {found->second.file.c_str(), found->second.number};
}

bool on_one_line(Site a, Site b) {
  return (a.file == b.file && a.line == b.line) || text(a) == text(b);
}

}  // namespace tilesieve::hw::sim

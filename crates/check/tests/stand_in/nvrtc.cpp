// Stands in for NVRTC and hipRTC. An image is the path of a folder with the sources, which the driver compiles when it needs them.
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

struct Program {
  std::map<std::string, std::string> files;
  std::string image;
};

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 0; }
int nvrtcGetSupportedArchs(int*) { return 0; }

int nvrtcCreateProgram(Program** program, const char* text, const char* name, int count, const char** texts, const char** names) {
  name = name ? name : "main.cu";
  *program = new Program{{{name, text}, {"options", std::string(name) + "\n"}}, {}};
  for (int header = 0; header < count; ++header) (*program)->files[names[header]] = texts[header];
  return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
  namespace fs = std::filesystem;
  for (int option = 0; option < count; ++option) program->files["options"] += std::string(options[option]) + "\n";
  std::string all;
  for (auto& [name, text] : program->files) all += name + text;
  program->image = KERNELS "/" + std::to_string(std::hash<std::string>()(all));
  fs::path draft = program->image + "." + std::to_string(gettid());
  for (auto& [name, text] : program->files) fs::create_directories((draft / name).parent_path()), std::ofstream(draft / name) << text;
  if (rename(draft.c_str(), program->image.c_str())) fs::remove_all(draft);
  return 0;
}

int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
int nvrtcGetProgramLogSize(Program*, size_t* size) { return *size = 1, 0; }
int nvrtcGetProgramLog(Program*, char* log) { return *log = 0; }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->image.size() + 1, 0; }
int nvrtcGetCUBIN(Program* program, char* image) { return strcpy(image, program->image.c_str()), 0; }
int nvrtcGetPTXSize(Program* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetPTX(Program* program, char* image) { return nvrtcGetCUBIN(program, image); }

#define ALIAS(HIP, CUDA) decltype(nvrtc##CUDA) hiprtc##HIP __attribute__((alias("nvrtc" #CUDA)));
ALIAS(Version, Version) ALIAS(CreateProgram, CreateProgram) ALIAS(CompileProgram, CompileProgram) ALIAS(DestroyProgram, DestroyProgram)
ALIAS(GetProgramLogSize, GetProgramLogSize) ALIAS(GetProgramLog, GetProgramLog) ALIAS(GetCodeSize, GetCUBINSize) ALIAS(GetCode, GetCUBIN)
}

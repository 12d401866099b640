"""The C++ library as `make install` leaves it, and the C++ of the docs. This needs no torch."""

import re
from pathlib import Path

import pytest
from commands import run

ROOT = Path(__file__).resolve().parents[2]
PROJECT = Path(__file__).parent / "project"
HEADERS = sorted(path.name for path in (ROOT / "include/shoal").glob("*.h"))
CXX = ["g++", "-std=c++20", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def code_blocks(language):
    """Each block of the docs in that language, with its page and line."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text()
        for block in re.finditer(rf"```{language}\n(.*?)```", text, re.DOTALL):
            yield page, text.count("\n", 0, block.start(1)) + 1, block[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installed tree that has been moved since."""
    folder = tmp_path_factory.mktemp("install")
    run("tools/install.sh", folder / "first", cwd=ROOT)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def gpu_doubles():
    names = ["libcuda.so.1", "libnccl.so.2"]
    run("tools/bazel.sh", "build", *(f"//tests/cuda:{name}" for name in names), cwd=ROOT)
    return " ".join(str((ROOT / "bazel-bin/tests/cuda" / name).resolve()) for name in names)


def build_with_cmake(source, build, prefix):
    run("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", cwd=source)
    run("cmake", "--build", build, cwd=source)


def test_outside_cmake_project(prefix, gpu_doubles, tmp_path):
    build_with_cmake(PROJECT, tmp_path, prefix)
    cases = run("./api_test", cwd=tmp_path).split()
    assert "collectives" in cases
    for case in cases:
        run("./api_test", case, cwd=tmp_path, LD_PRELOAD=gpu_doubles if case == "gpus" else "")


@pytest.mark.parametrize("name", HEADERS)
def test_header_needs_only_the_standard_library(name, prefix):
    header = prefix / "include/shoal" / name
    for included in re.findall(r"#include (.*)", header.read_text()):
        assert re.fullmatch(r'<\w+>|"shoal/\w+\.h"', included)
    run(*CXX, "-fsyntax-only", "-Iinclude", "-xc++", header, cwd=prefix)


@pytest.mark.parametrize("name", ["libshoal.so", "libshoal_gloo.so"])
def test_library_exports_only_its_own_names(name, prefix):
    listed = run("nm", "--dynamic", "--defined-only", "--just-symbols", name, cwd=prefix / "lib")
    assert "N5shoal2v1" in listed
    for symbol in listed.split():
        assert re.match(r"_Z(T.)?N[KOR]*5shoal|SHOAL_", symbol)
        if re.match(r"_Z(T.)?N[KOR]*5shoal2v1", symbol):
            assert symbol.endswith("@@SHOAL_1")


def test_program_of_the_docs_builds_with_their_cmake_file(prefix, tmp_path):
    ((_, _, cmake),) = code_blocks("cmake")
    programs = [code for _, _, code in code_blocks("cpp") if "int main(" in code]
    assert programs
    (tmp_path / "CMakeLists.txt").write_text(cmake)
    for program in programs:
        (tmp_path / "main.cc").write_text(program)
        build_with_cmake(tmp_path, tmp_path / "build", prefix)
        run("build/main", cwd=tmp_path)


# Any other block is the body of a function that two ranks run, and may use these variables.
FRAGMENT = """
ForkRanks(2, [](shoal::FileStore& opened, const int rank) {{
  const int size = 2;
  shoal::FileStore* const store = &opened;
  const auto group = shoal::ProcessGroup::Create(*store, rank, size).value();
  const int gpu = rank;
  const size_t count = 256;
  const shoal::Stream own_stream = shoal::Stream::Cuda(gpu).value();
  const auto on_gpu = shoal::Allocate(count * sizeof(float), shoal::Memory::OnGpu(gpu)).value();
  CUstream_st* const stream = own_stream.cuda_handle();
  float* const pointer = reinterpret_cast<float*>(on_gpu->data);
  [&] {{
#line {line} "{page}"
{code}
  }}();
}});
"""


def test_fragments_of_the_docs_run_when_built_with_pkg_config(prefix, gpu_doubles, tmp_path):
    fragments = [
        FRAGMENT.format(page=page, line=line, code=code)
        for page, line, code in code_blocks("cpp")
        if "int main(" not in code
    ]
    assert fragments
    includes = [*(f"shoal/{name}" for name in HEADERS), "iostream", "thread", PROJECT / "ranks.h"]
    source = "".join(f"#include <{name}>\n" for name in includes)
    (tmp_path / "docs.cc").write_text(source + "int main() {" + "".join(fragments) + "}")
    query = ["pkg-config", "--cflags", "--libs", "shoal-gloo"]
    flags = run(*query, cwd=tmp_path, PKG_CONFIG_PATH=prefix / "lib/pkgconfig").split()
    run(*CXX, "-Wno-unused-variable", "docs.cc", *flags, "-o", "docs", cwd=tmp_path)
    run("./docs", cwd=tmp_path, LD_LIBRARY_PATH=prefix / "lib", LD_PRELOAD=gpu_doubles)

"""Runs the formatters and linters on the given files, or on all that git does not ignore."""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "third_party"))
from locate_torch import locate  # noqa: E402

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal")
CUDA_HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
# A source with one of these is checked by itself.
ALONE = re.compile(r"\bmain\(|LLVMFuzzerTest|foreach_target|<nccl.h>|CudaDoubleReplaceKernels")


def run(command: list[str], files: list[str]) -> bool:
    """Runs a tool on its files, if there are any, and says whether it passed."""
    return not files or subprocess.run(command + files).returncode == 0


def with_project_headers(source: str) -> list[str]:
    """The file, and the files of this project that it includes, directly or not."""
    files = [source]
    for file in files:
        for header in re.findall(r'^#include "(.+)"', Path(file).read_text(), re.MULTILINE):
            for path in (header, f"include/{header}"):
                if path not in files and Path(path).exists():
                    files.append(path)
    return files


def compiler_flags(links: Path) -> list[str]:
    """Flags under which any source file parses. Fills `links` as third_party/torch.bzl does."""
    torch = locate()
    for folder, path in torch["headers"].items():
        (links / folder).symlink_to(path)
    system = [links, links / "torch/csrc/api/include", torch["python_headers"], CUDA_HEADERS]
    system += Path("/usr/include").glob("*/mpi")
    # Highway would parse its kernels once for each instruction set.
    defines = ["-DHWY_COMPILE_ONLY_STATIC", "-DOMPI_SKIP_MPICXX"]
    return ["-std=c++20", "-I.", "-Iinclude", *defines, *(f"-isystem{folder}" for folder in system)]


def batches(sources: list[str]) -> list[list[str]]:
    """The sources by folder, but for those that can't share a translation unit with any other."""
    found: dict[object, list[str]] = {}
    for source in sources:
        alone = ALONE.search(Path(source).read_text())
        found.setdefault(source if alone else Path(source).parent, []).append(source)
    return sorted(found.values(), key=len, reverse=True)


def clang_tidy(sources: list[str]) -> bool:
    """Checks the sources that have not passed before with the same content and headers."""
    passed = CACHE / "clang-tidy"
    passed.mkdir(parents=True, exist_ok=True)

    def marker(source: str) -> Path:
        digest = hashlib.sha256(locate()["version"].encode())
        for file in [".clang-tidy", __file__, *with_project_headers(source)]:
            digest.update(Path(file).read_bytes())
        return passed / digest.hexdigest()

    def check(batch: list[str], flags: list[str]) -> bool:
        # Nearly all of the time goes on the libraries' headers, so a batch reads them once.
        with tempfile.NamedTemporaryFile("w", suffix=".cc") as unit:
            unit.writelines(f'#include "{source}"\n' for source in batch)
            unit.flush()
            main = unit.name if len(batch) > 1 else batch[0]
            command = ["clang-tidy-19", "--quiet", "--config-file=.clang-tidy", main, "--", *flags]
            result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0:
            for source in batch:
                marker(source).touch()
            return True
        if len(batch) > 1 and (clashes := re.findall(r"(.*)-diagnostic-error]", result.stdout)):
            print(f"Checking a folder in parts, which is slower: {clashes[0]}]", flush=True)
            return all([check(batch[::2], flags), check(batch[1::2], flags)])
        print(result.stdout or result.stderr, flush=True)
        return False

    if not (CUDA_HEADERS / "nccl.h").exists():
        sources = [source for source in sources if "<nccl.h>" not in Path(source).read_text()]
    due = batches([source for source in sources if not marker(source).exists()])
    jobs = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as links, ThreadPoolExecutor(jobs) as pool:
        flags = compiler_flags(Path(links))
        return all(list(pool.map(lambda batch: check(batch, flags), due)))


def buildifier(options: list[str], files: list[str]) -> bool:
    """Runs buildifier, which Debian does not package, where it is installed."""
    program = shutil.which("buildifier") or shutil.which(CACHE / "buildifier/bin/buildifier")
    if not program:
        print("Bazel's files are NOT checked: install buildifier, or micromamba to fetch it.")
        return "CI" not in os.environ
    return run([str(program), *options], files)


def main() -> None:
    """Runs every tool, then names those that failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="store_true", help="rewrite the files instead")
    parser.add_argument("files", nargs="*")
    arguments = parser.parse_args()
    files = arguments.files
    if not files:
        listed = subprocess.check_output(
            ["git", "ls-files", "-co", "--exclude-standard"], text=True
        )
        files = [file for file in listed.splitlines() if Path(file).exists()]

    def matching(pattern: str) -> list[str]:
        return [file for file in files if re.search(pattern, file)]

    cc, python = matching(r"\.(cc|cu|h)$"), matching(r"\.pyi?$")
    starlark = matching(r"(^|/)(BUILD|WORKSPACE)$|\.(bzl|bazel)$")
    ruff = [sys.executable, "-m", "ruff"]
    if arguments.format:
        results = {
            "clang-format": run(["clang-format-19", "-i"], cc),
            "buildifier": buildifier([], starlark),
            "ruff check": run([*ruff, "check", "-q", "--fix"], python),
            "ruff format": run([*ruff, "format", "-q"], python),
        }
    else:
        mypy = [sys.executable, "-m", "mypy", f"--cache-dir={sys.prefix}/mypy_cache"]
        results = {
            "clang-format": run(["clang-format-19", "--dry-run", "--Werror"], cc),
            "buildifier": buildifier(["-mode=check"], starlark),
            "ruff check": run([*ruff, "check", "-q"], python),
            "ruff format": run([*ruff, "format", "-q", "--diff"], python),
            "mypy": run(mypy, ["python"] if matching(r"^python/") else []),
            "clang-tidy": clang_tidy(matching(r"\.cc$")),
        }
    if failed := [tool for tool, passed in results.items() if not passed]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

#!/bin/bash
# Compiles a program in a Bazel module that depends on this checkout, as docs/install.md describes.
# With the argument `run`, it also builds Shoal and runs the program. BAZEL may name Bazel 7 or 8.
#
# The tests use no registry, so the modules that Bazel would download are stand-ins.
set -euo pipefail
shoal=$(realpath "$(dirname "$0")/..")
folder=$(mktemp -d)
trap 'chmod -R u+w "$folder"; rm -rf "$folder"' EXIT
bazel=("$shoal/tools/bazel.sh" --batch --output_base="$folder/output")
if [[ $("$shoal/tools/bazel.sh" --version 2>/dev/null) =~ ^bazel\ ([4-6]\.|no_version) ]]; then
  echo "Modules are NOT tested: they need Bazel 7 or later."
  exit
fi
mkdir "$folder/project"
cd "$folder/project"

modules=(apple_support bazel_features buildozer platforms protobuf zlib)
for name in "${modules[@]}" rules_{cc,java,license,proto,python,shell}; do
  mkdir "../$name"
  echo "module(name = '$name')" >"../$name/MODULE.bazel"
  echo "bazel_dep(name = '$name')" >>MODULE.bazel
  echo "common --override_module=$name=$folder/$name" >>.bazelrc
done
cat >>.bazelrc <<END
common --registry=file://$folder --lockfile_mode=off --noenable_workspace
build --incompatible_autoload_externally= --host_platform=//:host --platforms=//:host --extra_toolchains=//:toolchain
build --repo_env=BAZEL_DO_NOT_DETECT_CPP_TOOLCHAIN=1
build --sandbox_add_mount_pair=/tmp --incompatible_strict_action_env
build --copt=-fno-canonical-system-headers --linkopt=-lstdc++ --linkopt=-lm
build --copt=-DHWY_COMPILE_ONLY_STATIC
END

# stand_in FILE LINE...: writes a file of those modules.
stand_in() {
  mkdir -p "$(dirname "../$1")"
  touch "$(dirname "../$1")/BUILD"
  printf '%s\n' "${@:2}" >>"../$1"
}
for rule in cc_binary cc_library cc_test; do
  stand_in rules_cc/cc/defs.bzl "def $rule(**kwargs):" "    native.$rule(**kwargs)"
done
# Bazel's own packages refer to these.
public='visibility = ["//visibility:public"]'
stand_in rules_shell/shell/sh_binary.bzl 'def sh_binary(**kwargs):' '    pass'
stand_in rules_cc/cc/BUILD "cc_toolchain_alias(name = 'current_cc_toolchain', $public)" \
  "cc_libc_top_alias(name = 'current_libc_top', $public)"
for tool in grep-includes interface_library_builder link_dynamic_library; do
  stand_in rules_cc/cc/private/toolchain/BUILD "exports_files(['$tool'])"
  stand_in "rules_cc/cc/private/toolchain/$tool"
done
stand_in platforms/host/constraints.bzl 'HOST_CONSTRAINTS = []'
stand_in platforms/os/BUILD 'constraint_setting(name = "os")'
for os in windows osx macos linux; do
  stand_in platforms/os/BUILD "constraint_value(name = '$os', constraint_setting = 'os', $public)"
done

cat >toolchain.bzl <<'END'
ToolPathInfo = provider(fields = ["name", "path", "type_name"])

def _config_impl(ctx):
    return cc_common.create_cc_toolchain_config_info(
        ctx = ctx,
        toolchain_identifier = "host",
        target_system_name = "host",
        target_cpu = "host",
        target_libc = "glibc",
        compiler = "gcc",
        cxx_builtin_include_directories = ["/usr"],
        tool_paths = [
            ToolPathInfo(name = name, path = "/usr/bin/" + name, type_name = "tool_path")
            for name in ["ar", "cpp", "gcc", "ld", "nm", "objdump", "strip"]
        ],
    )

config = rule(implementation = _config_impl, provides = [CcToolchainConfigInfo])
END
cat >>MODULE.bazel <<END
bazel_dep(name = "shoal")
local_path_override(module_name = "shoal", path = "$shoal")
END
cat >BUILD <<'END'
load(":toolchain.bzl", "config")

cc_library(name = "new", srcs = ["new.cc"], copts = ["-std=c++20"], deps = ["@shoal"])
cc_library(
    name = "released",
    srcs = ["released.cc"],
    copts = ["-std=c++20"],
    deps = ["@shoal//backend:process_group", "@shoal//rendezvous:file_store"],
)
cc_binary(name = "main", deps = [":new"])

platform(name = "host")
config(name = "config")
filegroup(name = "none")
cc_toolchain(
    name = "gcc",
    toolchain_config = ":config",
    all_files = ":none",
    compiler_files = ":none",
    dwp_files = ":none",
    linker_files = ":none",
    objcopy_files = ":none",
    strip_files = ":none",
)
toolchain(name = "toolchain", toolchain = ":gcc", toolchain_type = "@bazel_tools//tools/cpp:toolchain_type")
END
awk '/^```$/ && found { exit } found; /^```cpp$/ { found = 1 }' "$shoal/docs/cpp.md" >new.cc
cp "$shoal/examples/fork_all_reduce.cc" released.cc

"${bazel[@]}" build --noshow_progress --output_groups=compilation_outputs //:new //:released
if [[ ${1:-} == run ]]; then "${bazel[@]}" run --noshow_progress //:main; fi

"""The shared libraries that are installed: libshoal.so, and those that link it.

Nearly all of the compiler's time goes on the headers of torch and of the standard library. So these
are compiled with one translation unit for each folder, which also lets the compiler inline across
files. The sources are found by following `deps`, so there is no second list of them.
"""

load(":rules.bzl", "COMPILED_ALONE", "COPTS", "EXPORTED_COPTS")

_SourcesInfo = provider(
    doc = "What a target and its dependencies consist of.",
    fields = {
        "alone": "The labels of the libraries that are compiled as usual.",
        "cc_info": "Their headers and linker flags.",
        "files": "The sources of the other libraries, and the headers of all.",
    },
)

def _merge(infos, alone = [], files = [], cc_infos = []):
    return _SourcesInfo(
        alone = depset(alone, transitive = [info.alone for info in infos]),
        cc_info = cc_common.merge_cc_infos(cc_infos = cc_infos or [info.cc_info for info in infos]),
        files = depset(files, transitive = [info.files for info in infos]),
    )

def _sources_aspect_impl(target, ctx):
    if ctx.rule.kind not in ("cc_binary", "cc_library"):
        return []
    infos = [dep[_SourcesInfo] for dep in ctx.rule.attr.deps if _SourcesInfo in dep]
    if ctx.rule.kind == "cc_binary":
        return [_merge(infos, files = ctx.rule.files.srcs)]
    if target.label.workspace_name:
        return [_merge(infos, cc_infos = [target[CcInfo]])]
    if COMPILED_ALONE in ctx.rule.attr.tags:
        return [_merge(infos, [target.label], ctx.rule.files.hdrs, [target[CcInfo]])]
    return [_merge(infos, [], ctx.rule.files.srcs + ctx.rule.files.hdrs, [target[CcInfo]])]

_sources_aspect = aspect(implementation = _sources_aspect_impl, attr_aspects = ["deps"])

def _translation_units_impl(ctx):
    own = _merge([dep[_SourcesInfo] for dep in ctx.attr.deps])
    linked = _merge([dep[_SourcesInfo] for dep in ctx.attr.linked])

    left_out = {file: True for file in linked.files.to_list()}
    folders = {}
    for file in own.files.to_list():
        if file.extension == "cc" and file not in left_out:
            folders.setdefault(file.short_path.rpartition("/")[0], []).append(file.path)
    units = []
    for folder, paths in folders.items():
        unit = ctx.actions.declare_file("{}/{}.cc".format(ctx.label.name, folder.replace("/", "_")))
        ctx.actions.write(unit, "".join(['#include "{}"\n'.format(path) for path in sorted(paths)]))
        units.append(unit)

    alone = [label for label in own.alone.to_list() if label not in linked.alone.to_list()]

    # For the portable wheel, which must find the C++ library before the parts of it in torch.
    first_flags = depset([ctx.var["first_linkopt"]] if "first_linkopt" in ctx.var else [])
    linker_inputs = [cc_common.create_linker_input(owner = ctx.label, user_link_flags = first_flags)]
    linker_inputs += [
        input if input.owner in alone else cc_common.create_linker_input(
            owner = input.owner,
            user_link_flags = depset(input.user_link_flags),
        )
        for input in own.cc_info.linking_context.linker_inputs.to_list()
    ]
    cc_info = cc_common.merge_cc_infos(cc_infos = [
        CcInfo(compilation_context = own.cc_info.compilation_context),
        CcInfo(
            compilation_context = cc_common.create_compilation_context(headers = own.files),
            linking_context = cc_common.create_linking_context(
                # In any other order, Bazel would reverse the list.
                linker_inputs = depset(linker_inputs, order = "topological"),
            ),
        ),
    ])
    return [DefaultInfo(files = depset(units)), cc_info, own]

_translation_units = rule(
    implementation = _translation_units_impl,
    attrs = {
        "deps": attr.label_list(aspects = [_sources_aspect]),
        "linked": attr.label_list(doc = "The units of other shared libraries, which are left out."),
    },
)

def _version_script_impl(ctx):
    files = ctx.attr.units[_SourcesInfo].files.to_list()
    headers = sorted([file.path for file in files if file.extension == "h"])
    ctx.actions.run_shell(
        inputs = files + [ctx.file.template],
        outputs = [ctx.outputs.out],
        arguments = [ctx.file.template.path, ctx.outputs.out.path] + headers,
        command = 'sed "s/DIGEST/$(cat "${@:3}" | sha256sum | cut -c-12)/" "$1" >"$2"',
        use_default_shell_env = True,
    )

_version_script = rule(
    implementation = _version_script_impl,
    attrs = {
        "out": attr.output(),
        "template": attr.label(allow_single_file = True),
        "units": attr.label(),
    },
)

def shoal_shared_library(name, deps, exports, links = [], copts = EXPORTED_COPTS):
    """A shared library of `deps`, less what the libraries in `links` hold already.

    Args:
      name: the file's name, and its soname.
      deps: libraries, or a binary whose sources and libraries to take.
      exports: a version script, in which DIGEST stands for a digest of the headers.
      links: other targets of this macro, which the library looks for in its own folder.
      copts: flags for the compiler.
    """
    units, script = name + "_units", name + ".lds"
    _translation_units(
        name = units,
        deps = deps,
        linked = [library + "_units" for library in links],
        tags = ["manual"],
    )
    _version_script(
        name = name + "_exports",
        out = script,
        template = exports,
        units = units,
        tags = ["manual"],
    )
    native.cc_binary(
        name = name,
        srcs = [units],
        additional_linker_inputs = links + [script],
        # GCC takes an included source for a header, and warns about its private types.
        copts = COPTS + ["-Wno-subobject-linkage", "-Wno-unknown-warning-option"] + copts,
        linkopts = [
            "-Wl,-soname," + name,
            "-Wl,--version-script=$(location {})".format(script),
            "-Wl,-Bsymbolic-functions",
            "-Wl,--as-needed",
            "-Wl,--disable-new-dtags,-rpath,$$ORIGIN",
        ] + ["$(location {})".format(library) for library in links],
        linkshared = True,
        tags = ["manual"],
        deps = [units],
    )

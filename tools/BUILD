# Build macros and developer scripts.

exports_files(["torch_stamp.cc"])

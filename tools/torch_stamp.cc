// Writes the version of torch into the extension's file, where shoal/_extension.py reads it before
// loading anything: under another version of torch, loading can already crash.

#include <torch/version.h>

asm(".ident \"shoal is built for torch " TORCH_VERSION "\"");

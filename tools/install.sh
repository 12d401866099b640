#!/bin/bash
# install.sh PREFIX: builds the C++ library, and installs it with its files for CMake and
# pkg-config. None of them names the prefix, so the tree can be moved.
set -euo pipefail
prefix=$(realpath -m "$1")
cd "$(dirname "$0")/.."
version=$(sed -n 's/.* kVersion = "\(.*\)";/\1/p' base/version.h)

libraries=(shoal)
if [[ -d /usr/include/gloo || -d /usr/local/include/gloo ]]; then
  libraries+=(shoal_gloo)
else
  echo "Gloo is not installed, so groups can't span machines. Debian's package is libgloo-dev."
fi
tools/bazel.sh build --show_progress $(printf '//backend/package:lib%s.so.0 ' "${libraries[@]}")

# Copies standard input to a file of the prefix.
write() {
  sed "s/@VERSION@/$version/" | install -D -m 644 /dev/stdin "$prefix/$1"
}

install -D -m 644 -t "$prefix/include/shoal" include/shoal/*.h
for name in "${libraries[@]}"; do
  install -D -m 755 -t "$prefix/lib" "bazel-bin/backend/package/lib$name.so.0"
  ln -sfn "lib$name.so.0" "$prefix/lib/lib$name.so"
  write "lib/pkgconfig/${name/_/-}.pc" <"backend/package/${name/_/-}.pc"
done
for file in shoalConfig.cmake shoalConfigVersion.cmake; do
  write "lib/cmake/shoal/$file" <"backend/package/$file"
done
echo "Installed Shoal $version in $prefix"

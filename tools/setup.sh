#!/bin/bash
# Installs what a `make` target is missing, on Debian. All but system packages go in the user's
# cache folder.
#
#   setup.sh apt PACKAGE...               system packages
#   setup.sh bazel | buildifier           that tool
#   setup.sh torch_env NAME               the Python and torch that TORCH_ENV=NAME stands for
#   setup.sh python ENV [REQUIREMENT...]  an environment with torch and the requirements
#   setup.sh shoal ENV                    this checkout, as a package in that environment
#   setup.sh conda NAME PACKAGE...        a folder with those packages from conda-forge
#   setup.sh wheel_tools ENV [REQUIREMENT...]  what builds the portable wheel, and no torch
set -euo pipefail
cd "$(dirname "$0")/.."
cache=${XDG_CACHE_HOME:-$HOME/.cache}/shoal
conda=$(type -p micromamba mamba conda | head -n 1 || true)

fail() {
  echo "$1" >&2
  exit 1
}

install_apt() {
  # Elsewhere, the build names what it lacks.
  command -v apt-get >/dev/null || return 0
  local package missing=() sudo=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq || true # One unreachable source need not stop the install.
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# Makes $cache/NAME from conda-forge packages. Fails if it can't, so that callers can fall back.
install_conda() {
  local prefix=$cache/$1
  shift
  [[ -e $prefix/.complete ]] && return
  [[ -n $conda ]] || return 1
  echo "Installing $* from conda-forge in $prefix"
  rm -rf "$prefix"
  "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "$@" &&
    touch "$prefix/.complete"
}

install_bazel() {
  tools/bazel.sh --version &>/dev/null || install_conda bazel bazel=7 || install_apt bazel-bootstrap
}

install_buildifier() {
  command -v buildifier >/dev/null || install_conda buildifier buildifier || true
}

# Makes $cache/torch-NAME, with Python from conda-forge and torch from there or from PyPI.
install_torch_env() {
  local prefix=$cache/torch-$1 packages from_pypi=
  case $1 in
    py310) packages=(python=3.10) from_pypi='torch==2.11.*' ;;
    pypi2.13) packages=(python=3.11) from_pypi='torch==2.13.*' ;;
    newest) packages=(python=3.14) from_pypi=torch ;;
    openblas) packages=(python=3.12 'pytorch=2.13.0=cpu_generic*' 'libblas=*=*openblas') ;;
    2.14) packages=(python=3.13 'pytorch=2.14.*=cpu*') ;;
    *) fail "TORCH_ENV is \"$1\", but must be py310, openblas, pypi2.13, 2.14 or newest." ;;
  esac
  install_conda "torch-$1" "${packages[@]}" pip ||
    fail "TORCH_ENV=$1 needs micromamba, mamba or conda, and these from conda-forge: ${packages[*]}"
  [[ -n $from_pypi && ! -e $prefix/.complete-pypi ]] || return 0
  echo "Installing $from_pypi from PyPI in $prefix (several GB)"
  "$prefix/bin/python" -m pip install -q --disable-pip-version-check "$from_pypi" numpy
  touch "$prefix/.complete-pypi"
}

# Sets PYTHON to an interpreter with torch, shared by all checkouts.
install_torch() {
  if [[ -n ${TORCH_ENV:-} ]]; then
    install_torch_env "$TORCH_ENV"
    PYTHON=$cache/torch-$TORCH_ENV/bin/python
    return
  fi
  local venv=$cache/torch-pypi
  if [[ ! -e $venv/.complete ]] && install_conda torch-conda python=3.11 pytorch-cpu=2.13 pip; then
    PYTHON=$cache/torch-conda/bin/python
    return
  fi
  PYTHON=$venv/bin/python
  [[ -e $venv/.complete ]] && return
  install_apt python3 python3-dev python3-venv
  echo "Installing torch from PyPI in $venv (several GB)"
  python3 -m venv --clear "$venv"
  "$PYTHON" -m pip install torch
  touch "$venv/.complete"
}

# The environment sees the packages of $PYTHON and takes all additions, so $PYTHON never changes.
install_python() {
  local env=$1
  shift
  [[ -n ${PYTHON:-} ]] || install_torch
  local base
  base=$("$PYTHON" -c 'import sys; print(sys.executable, sys.version)')
  if [[ $(cat "$env/.base" 2>/dev/null) != "$base" ]]; then
    "$PYTHON" -m venv --clear --without-pip "$env"
    "$PYTHON" - >"$("$env/bin/python" -c 'import site; print(site.getsitepackages()[0])')/base.pth" <<'END'
import site, sys
for folder in sys.path:
    if folder.endswith("-packages"):
        print(f"import site; site.addsitedir({folder!r})")
END
    "$env/bin/python" -m pip --version &>/dev/null || "$env/bin/python" -m ensurepip
    echo "$base" >"$env/.base"
  fi
  "$env/bin/python" -m pip install -q --disable-pip-version-check "setuptools>=77" torch numpy "$@"
}

install_shoal() {
  local env=$1 inputs
  inputs=$({
    "$env/bin/python" third_party/locate_torch.py
    find . \( -name '.?*' -o -name __pycache__ -o -name '*venv' -o -name docs -o -name tests \) \
      -prune -o -type f -print0 | sort -z | xargs -0 sha256sum .bazelrc
  } | sha256sum)
  [[ $(cat "$env/.shoal" 2>/dev/null) == "$inputs" ]] && return
  echo "Building Shoal and installing it in $env"
  rm -f "$env/.shoal"
  # Only with -v does pip pass on Bazel's progress. The rest of its output is shown if it fails.
  "$env/bin/python" -m pip install -v --disable-pip-version-check --no-build-isolation --no-deps \
    --force-reinstall . 2>&1 | tee "$env/build.log" |
    sed -nuE '/^ *(Analyzing:|\[[0-9]+ \/ [0-9]+\]|Successfully installed)/p' ||
    fail "$(cat "$env/build.log")"
  echo "$inputs" >"$env/.shoal"
}

# The compiler targets glibc 2.28. tools/build_wheel.py says what the old C++ library is for.
install_wheel_tools() {
  local env=$1 base
  [[ $(uname -m) == x86_64 ]] || fail "The portable wheel is for x86-64. Here, use: pip install ."
  install_conda manylinux-compiler gxx_impl_linux-64=12 sysroot_linux-64=2.28 \
    libabseil-static=20220623 && install_conda manylinux-libstdcxx libstdcxx-ng=7.3 ||
    fail "The portable wheel needs micromamba, mamba or conda, to fetch a compiler from conda-forge."
  base=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable, sys.version)')
  if [[ $(cat "$env/.base" 2>/dev/null) != "$base" ]]; then
    [[ $base != /usr/bin/* ]] || install_apt python3-dev python3-venv
    "${PYTHON:-python3}" -m venv --clear "$env"
    echo "$base" >"$env/.base"
  fi
  "$env/bin/python" -m pip install -q --disable-pip-version-check "setuptools>=77" auditwheel \
    patchelf "${@:2}"
}

# Two runs of make may need one environment at once.
if [[ $1 == python || $1 == shoal ]]; then
  mkdir -p "$(dirname "$2")"
  exec 9>"$2.lock"
  flock 9
fi
"install_$1" "${@:2}"

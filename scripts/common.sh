# Sourced by the other scripts: enters the checkout and installs missing Debian packages.

set -euo pipefail
caller=$PWD
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=build/venv/bin

fail() {
  echo "kvq: $*" >&2
  exit 1
}

# Without dpkg this does nothing, and whichever tool lacks something names it.
install_packages() {
  command -v dpkg-query >/dev/null || return 0
  local package missing=() sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "install these as root, then run this again: ${missing[*]}"
    sudo=(sudo)
  fi
  echo "kvq: installing with ${sudo[*]:+sudo }apt-get: ${missing[*]}" >&2
  "${sudo[@]}" apt-get update -qq >&2 || echo "kvq: using the package lists already here" >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2 ||
    fail "cannot install ${missing[*]}. If this system has no LLVM 22 packages," \
      "set MLIR_DIR to the lib/cmake/mlir folder of an MLIR 22."
}

# cached <build folder> <CMake variable>: prints nothing if there is no such thing.
cached() {
  sed -n "s/^$2:[A-Z]*=//p" "$1/CMakeCache.txt" 2>/dev/null || true
}

create_venv() {
  [[ ! -x $venv/pip ]] || return 0
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "expected Python 3.11 or later, got $(python3 --version)"
  python3 -m venv build/venv
  local site
  site=$($venv/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  echo "$PWD/python" >"$site/kvq.pth"
}

# Downloads run beside the compiler. A script that fails first still waits, and leaves none behind.
background=()
in_background() {
  "$@" &
  background+=($!)
  trap wait EXIT
}

wait_for_background() {
  local job
  for job in "${background[@]}"; do
    wait "$job"
  done
  background=()
}

# Runs a module of python/kvq from the caller's folder, so that relative paths mean what they say.
run_module() {
  local python=$PWD/$venv/python
  cd "$caller"
  exec "$python" -m "$@"
}

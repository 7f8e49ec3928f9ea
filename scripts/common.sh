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

# Runs a module of python/kvq from the caller's folder, so that relative paths mean what they say.
run_module() {
  local python=$PWD/$venv/python
  cd "$caller"
  exec "$python" -m "$@"
}

# The set-up that scripts/demo, scripts/test and .ci/run share. They source this file.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
export PIP_DISABLE_PIP_VERSION_CHECK=1
# The tests start many processes, and without bytecode each would compile all of litegpu.
unset PYTHONDONTWRITEBYTECODE

vk_packages=(libvulkan1 mesa-vulkan-drivers)
gl_packages=(libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libgles2 libopengl0)
cl_packages=(pocl-opencl-icd)

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# Installs those of the named Debian packages that are missing. Fails where it cannot or may not.
install_system_packages() {
  local package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  if ! command -v apt-get >/dev/null; then
    say "Only apt is driven from here; docs/install.md says what to install on other systems"
    return 1
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  say "These system packages are missing, and will be installed with apt-get: ${missing[*]}"
  if ((EUID != 0)); then
    # A password is asked for only at a terminal.
    if ! command -v sudo >/dev/null || ! { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
      say "That needs root or sudo, so it is left out"
      return 1
    fi
    as_root=(sudo "${as_root[@]}")
  fi
  "${as_root[@]}" apt-get -qq update || say "Some package lists could not be updated"
  "${as_root[@]}" apt-get -qq -y --no-install-recommends install "${missing[@]}" >/dev/null
}

find_python() {
  local name
  for name in ${PYTHON:-python3 python3.13 python3.12 python3.11 python3.10 python}; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  return 1
}

make_venv() {
  local python
  if ! find_python >/dev/null && [[ -z ${PYTHON:-} ]]; then
    install_system_packages python3 python3-venv || true
  fi
  python=$(find_python) || die "Python 3.10 or later is needed; install it, or name it in PYTHON"

  # Debian ships Python without the part of venv that brings pip.
  if ! "$python" -c 'import ensurepip' 2>/dev/null; then
    install_system_packages "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')" || true
  fi
  say "Making a Python environment in $venv"
  if "$python" -c 'import ensurepip' 2>/dev/null; then
    "$python" -m venv --clear "$venv"
  else
    "$python" -m venv --clear --without-pip "$venv"
    "$python" -m pip --python "$venv/bin/python" install --quiet pip ||
      die "$python has neither ensurepip nor a recent pip; install one (Debian: python3-venv)"
  fi
}

# Installs litegpu, with the extras in $1 (as "[dev]"), and its plugins, unless that is already done.
install_python_packages() {
  local stamp=$venv/litegpu-installed${1:-} wanted plugin editable=(-e "$root${1:-}")
  wanted=$({ echo "$root" && cat "$root/pyproject.toml" "$root"/plugins/*/pyproject.toml; } | cksum)
  # pip's script also fails if the environment was moved here, or its Python is gone.
  "$venv/bin/pip" --version >/dev/null 2>&1 || make_venv
  export PATH=$venv/bin:$PATH
  [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]] || return 0

  say "Installing litegpu${1:-} and its plugins there, which takes a minute or two"
  for plugin in "$root"/plugins/*/pyproject.toml; do
    editable+=(-e "${plugin%/*}")
  done
  python -m pip install --quiet "${editable[@]}"
  # An install with extras also serves as one without.
  echo "$wanted" | tee "$venv/litegpu-installed" >"$stamp"
}

working_backends() {
  python -c 'import litegpu; print(*sorted({device.backend for device in litegpu.devices()}))'
}

# Gets a driver for each backend that has no device. Mesa's serve AMD and Intel GPUs, and else the CPU.
install_drivers() {
  local working packages=()
  working=$(working_backends)
  [[ $working == *vk* ]] || packages+=("${vk_packages[@]}")
  [[ $working == *gl* ]] || packages+=("${gl_packages[@]}")
  [[ $working == *cl* ]] || packages+=("${cl_packages[@]}")
  ((${#packages[@]})) || return 0

  install_system_packages "${packages[@]}" || true
  working=$(working_backends)
  if [[ -z $working ]]; then
    say "There is no driver, so PoCL, an OpenCL driver for the CPU, goes into $venv"
    python -m pip install --quiet --only-binary=:all: 'pyopencl[pocl]' || say "PoCL has no wheel for this machine"
  fi
}

# shellcheck shell=bash
# Sourced by quickstart, test and the scripts in .ci: installing packages, building, and launching ranks.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$root" || exit 1
[[ ! -d /usr/local/cuda/bin ]] || PATH=$PATH:/usr/local/cuda/bin

# Each entry is "package:a command that succeeds if what it brings is there", from whatever source.
required_packages=(
    "gcc:command -v cc"
    "libc6-dev:has_header stdio.h"
    "meson:command -v meson"
    "ninja-build:command -v ninja"
    "pkg-config:command -v pkg-config"
    "python3:command -v python3"
)
optional_packages=(
    "openmpi-bin:command -v mpirun"
    "libopenmpi-dev:command -v mpicc"
    "libibverbs-dev:has_header infiniband/verbs.h"
    "ibverbs-providers:test -e /etc/libibverbs.d/rxe.driver"
    "libucx-dev:has_header ucp/api/ucp.h"
    "libfabric-dev:has_header rdma/fabric.h"
)
# shellcheck disable=SC2034 # the scripts that source this use it
test_packages=(
    "abigail-tools:command -v abidw"
    "cmake:command -v cmake"
    "g++:command -v c++"
    "git:command -v git"
    "iproute2:command -v ip"
    "python3-dev:has_python_headers"
    "python3-matplotlib:has_matplotlib"
    "spin:command -v spin"
    "valgrind:command -v valgrind"
)
# For tools/with-soft-roce, which only the tests use. Its guest is for x86-64.
soft_roce_packages=()
[[ $(uname -m) != x86_64 ]] || soft_roce_packages+=(
    "qemu-system-x86:command -v qemu-system-x86_64"
    "busybox-static:dpkg-query --status busybox-static"
    "kmod:command -v kmod"
    "iproute2:command -v ip"
)

# For the tests' cross-build for Arm.
# shellcheck disable=SC2034 # the scripts that source this use it
aarch64_packages=(
    "gcc-aarch64-linux-gnu:command -v aarch64-linux-gnu-gcc"
    "libc6-dev-arm64-cross:test -e /usr/aarch64-linux-gnu/include/stdio.h"
    "qemu-user:command -v qemu-aarch64"
)

# For the fuzzers.
# shellcheck disable=SC2034 # the scripts that source this use it
fuzz_packages=("clang-14:command -v clang-14" "libclang-rt-14-dev:has_libfuzzer")

# Meson's options for a build with none of the optional libraries.
# shellcheck disable=SC2034 # the scripts that source this use it
bare_options=(-Dcuda=disabled -Dmpi=disabled -Dverbs=disabled -Ducx=disabled -Dlibfabric=disabled)

has_libfuzzer() {
    test -e "$(clang-14 -print-file-name="libclang_rt.fuzzer-$(uname -m).a")"
}

has_matplotlib() {
    python3 -c "import matplotlib"
}

has_python_headers() {
    test -e "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
}

has_header() {
    echo "#include <$1>" | cc -E -x c -
}

missing_from() {
    local entry
    for entry in "$@"; do
        ${entry#*:} >/dev/null 2>&1 || echo "${entry%%:*}"
    done
}

apt_install() {
    local as_root=()
    command -v apt-get >/dev/null || return 1
    [[ $EUID -eq 0 ]] || as_root=(sudo)
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=0 -o Acquire::http::Timeout=15)
    [[ -n ${apt_updated:-} ]] || "${apt[@]}" update || true
    apt_updated=yes
    "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

install_packages() {
    local missing
    mapfile -t missing < <(missing_from "${required_packages[@]}")
    if ((${#missing[@]})); then
        echo "Installing missing packages: ${missing[*]}"
        apt_install "${missing[@]}" || {
            echo "Cannot install ${missing[*]}, without which Ferry does not build." >&2
            exit 1
        }
    fi
    mapfile -t missing < <(missing_from "${optional_packages[@]}")
    if ((${#missing[@]})); then
        echo "Installing missing optional packages: ${missing[*]}"
        apt_install "${missing[@]}" || echo "Carrying on without: ${missing[*]}"
    fi
}

# [target=NAME] build FOLDER [MESON OPTION...]
build() {
    local folder=$1 again=() lock
    shift
    mkdir -p "$folder"
    echo "Building in $folder"
    # .ci/run builds ahead in the background.
    exec {lock}<"$folder"
    flock "$lock"
    [[ ! -f $folder/build.ninja ]] || again=(--reconfigure)
    if ! { meson setup "${again[@]}" "$folder" "$@" && meson compile -C "$folder" ${target:+"$target"}; } >"$folder/build.log" 2>&1; then
        tail -n 60 "$folder/build.log" >&2
        exit 1
    fi
    flock --unlock "$lock"
    exec {lock}<&-
}

# count_gpus FOLDER
count_gpus() {
    "$1/tools/ferry-info" --json | python3 -c 'import json, sys; print(len(json.load(sys.stdin)["gpus"]))'
}

# sharing_gpus FOLDER COMMAND...: under MPS, where there is a GPU and MPS is installed.
sharing_gpus() {
    local folder=$1
    shift
    if (($(count_gpus "$folder") > 0)) && command -v nvidia-cuda-mps-control >/dev/null; then
        tools/with-mps "$@"
    else
        "$@"
    fi
}

# Open MPI refuses root, and more ranks than cores, unless it is told. Other MPIs ignore these.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

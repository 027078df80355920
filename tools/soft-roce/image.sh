# shellcheck shell=bash disable=SC2154
# Sourced by with-soft-roce: what the guest needs from this machine, and its kernel and initial file system.

# rdma_rxe looks its checksum up by name when it runs, so no dependency leads to crc32_generic.
modules=(virtio_pci 9pnet_virtio 9p veth crc32_generic rdma_rxe rdma_ucm)

check_machine() {
    local package missing=()
    [[ $(uname -m) == x86_64 ]] ||
        quit "$UNAVAILABLE" "the guest runs this machine's programs on x86-64, and this is $(uname -m)"
    type dpkg-query apt-get >/dev/null 2>&1 ||
        quit "$UNAVAILABLE" "the guest's kernel is a Debian package, and this machine has no dpkg and apt"
    for package in qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} == 0)) || quit "$UNAVAILABLE" "these packages are not installed: ${missing[*]}"
}

# unpack_kernel FOLDER. The package is never installed.
unpack_kernel() {
    local package said
    package=$(apt-cache depends linux-image-amd64 2>/dev/null | grep -om 1 'linux-image-[0-9].*') || true
    [[ -n $package ]] ||
        quit "$UNAVAILABLE" "apt does not know Debian's linux-image-amd64; on Debian, run apt-get update"
    echo "with-soft-roce: downloading $package for $image" >&2
    said=$(cd "$1" && apt-get -qq -o Acquire::Retries=0 -o Acquire::http::Timeout=15 download "$package" 2>&1) ||
        quit "$UNAVAILABLE" "cannot download $package: ${said##*$'\n'}"
    dpkg-deb --extract "$1"/*.deb "$1"
    [[ -d $1/lib/modules ]] || ln -s usr/lib "$1/lib"
}

# copy_modules KERNEL'S_FOLDER TO: with a list, "order", in which each comes after those that it needs.
copy_modules() {
    local PATH=$PATH:/usr/sbin:/sbin version path name
    version=$(basename "$1"/lib/modules/*)
    depmod --basedir "$1" "$version"
    modprobe --config /dev/null --dirname "$1" --set-version "$version" --show-depends --all "${modules[@]}" \
        >"$1/needed" || quit "$UNAVAILABLE" "Linux $version lacks one of these modules: ${modules[*]}"
    sed -n 's/^insmod //p' "$1/needed" | while read -r path; do
        name=$(basename "$path" .xz)
        [[ ! -f $2/$name ]] || continue
        if [[ $path == *.xz ]]; then busybox xzcat "$path"; else cat "$path"; fi >"$2/$name"
        echo "$name" >>"$2/order"
    done
}

# make_image SCRATCH_FOLDER
make_image() {
    mkdir -p "$1"/{package,files/bin,files/modules} "$image.part"
    unpack_kernel "$1/package"
    copy_modules "$1/package" "$1/files/modules"
    cp /bin/busybox "$1/files/bin"
    install -m 755 "$parts/init" "$1/files/init"
    (cd "$1/files" && find . | busybox cpio -o -H newc 2>/dev/null) >"$image.part/initrd"
    cp "$1"/package/boot/vmlinuz-* "$image.part/kernel"
    mv "$image.part" "$image"
    rm -rf "$1"
}

# find_image SCRATCH_FOLDER: sets `image`. Delete the cache to get a newer kernel.
find_image() {
    local cache=${XDG_CACHE_HOME:-${HOME:-}/.cache}/ferry/soft-roce
    mkdir -p "$cache" 2>/dev/null || true
    [[ -w $cache ]] || quit "$UNAVAILABLE" "cannot keep the guest's kernel in $cache; set XDG_CACHE_HOME"
    image=$cache/$(cat "$parts/init" - <<<"${modules[*]}" | sha256sum | head -c 16)
    {
        flock 9
        [[ -d $image ]] || make_image "$1"
    } 9>"$cache/lock"
}

#!/usr/bin/env bash
# Checks that the CUDA image has every library that Baton loads on a GPU. It needs no container
# engine: Baton serves a model, joins ranks and hands off pages with the image's libraries first on
# its path, and the dynamic loader's record must show that it took no other from the host.
#
#   run.sh image [FOLDER]
#
# FOLDER is what packaging/fetch-cuda-libraries.sh made. `cargo xtask gpu-test
# --with-image-libraries` puts one in the bundle.
set -euo pipefail
libraries=$(realpath -m "${1:-cuda}/lib")
[ -d "$libraries" ] || {
    echo "there is no $libraries; pack the bundle with --with-image-libraries" >&2
    exit 1
}
checks='process-checks .*(smollm2_answers|two_ranks_give|hand_off_over_nccl)'
# What the image's Debian has, and what the container runtime mounts of the driver.
system='ld-linux[^/]*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|nss_[a-z]+)|libcuda|libnvidia-[^/]*'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# The cache is empty so that NVRTC compiles. NCCL is kept from the host's RDMA and plugins, which
# it uses only if it finds them, and which the image lacks.
cat >"$work/baton" <<END
#!/bin/sh
export LD_LIBRARY_PATH="$libraries:\${LD_LIBRARY_PATH:-/usr/local/nvidia/lib64}"
export LD_DEBUG=libs LD_DEBUG_OUTPUT="$work/record" XDG_CACHE_HOME="$work/cache"
export NCCL_IB_DISABLE=1 NCCL_NET_PLUGIN=none NCCL_TUNER_PLUGIN=none NCCL_PROFILER_PLUGIN=none
exec "$BATON_TESTS_BINARY" "\$@"
END
chmod +x "$work/baton"
BATON_TESTS_BINARY=$work/baton ./run.sh "$checks"

sed -n 's/.*calling init: //p' "$work"/record.* | sort -u >"$LOGS/libraries"
faults=$(
    grep -vF "$libraries/" "$LOGS/libraries" | grep -vE "/($system)\.so[.0-9]*$" | sed 's/^/the image lacks /' || true
    printf '%s\n' "$libraries"/* | grep -vxFf "$LOGS/libraries" | sed 's/^/Baton never loaded /' || true
)
echo "${faults:-Baton loaded all of the libraries of the image, and no others}"
[ -z "$faults" ]

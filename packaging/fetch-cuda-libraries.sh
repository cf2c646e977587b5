#!/bin/sh
# Puts the libraries that Baton loads on a GPU into FOLDER/lib, and their licences into
# FOLDER/licenses. The CUDA image has these, and nothing else of the toolkit.
#
#   fetch-cuda-libraries.sh FOLDER
set -eu
folder=$1
wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
python3 -m pip install --quiet --no-cache-dir --no-deps --target "$wheels" \
    --requirement "$(dirname "$0")/cuda-requirements.txt"

mkdir -p "$folder/lib" "$folder/licenses"
cuda=$wheels/nvidia/cu13/lib
mv "$cuda/libnvrtc.so.13" "$cuda"/libnvrtc-builtins.so.13.* "$cuda/libcublasLt.so.13" \
    "$wheels/nvidia/nccl/lib/libnccl.so.2" "$folder/lib"
for info in "$wheels"/*.dist-info; do
    mv "$info/licenses/License.txt" "$folder/licenses/$(basename "$info" .dist-info).txt"
done

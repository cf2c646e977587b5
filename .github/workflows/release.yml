# Publishes a release when a tag such as v0.2.0 is pushed. The binary is compiled once, and the
# archive, the wheel and both images hold that one file.
#
# Set these for the repository:
#   variable REGISTRY        the host of an OCI registry, for the images and the chart
#   variable REGISTRY_OWNER  the namespace in it, in lower case
#   variable REGISTRY_USER, secret REGISTRY_TOKEN
#                            the login, unless the workflow's own token may push there
#   variable PUBLISH_TO_PYPI `true`, once PyPI trusts this workflow to publish the wheel's name
name: Release

on:
  push:
    tags: ["v[0-9]*"]

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      OWNER: ${{ vars.REGISTRY_OWNER }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Check the settings and the versions
        run: |
          : "${REGISTRY:?set the variable REGISTRY}" "${OWNER:?set the variable REGISTRY_OWNER}"
          version=${GITHUB_REF_NAME#v}
          has() { grep -qxF "$2" "$1" || { echo "::error::$1 lacks the line $2"; exit 1; }; }
          has Cargo.toml "version = \"$version\""
          has charts/baton/Chart.yaml "version: $version"
          has charts/baton/Chart.yaml "appVersion: $version"
          printf '%s\n' "VERSION=$version" "IMAGE=$REGISTRY/$OWNER/baton" >>"$GITHUB_ENV"

      # In the Dockerfile's Debian, whose glibc is older than the runner's.
      - name: Compile
        run: docker build --target binary --output target/binary .

      - name: Pack the archive, the wheel and the chart
        run: |
          rustup toolchain install 1.95 --profile minimal
          cargo +1.95 xtask dist --binary target/binary/baton
          yq --inplace '.image.repository = strenv(IMAGE)' charts/baton/values.yaml
          helm package charts/baton --destination target/dist

      - name: Build the images
        run: |
          build() {
            docker build --build-context binary=target/binary --target "$1" --tag "$IMAGE:$2" \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
              --label "org.opencontainers.image.revision=$GITHUB_SHA" \
              --label "org.opencontainers.image.version=$VERSION" .
          }
          build cpu "$VERSION"
          build cuda "$VERSION-cuda"

      - name: Try the wheel and the images
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --no-cache-dir "$(echo target/dist/*.whl)[cuda]"
          # NVRTC, cuBLASLt and NCCL.
          test "$("$RUNNER_TEMP/venv/bin/baton" collect-env | grep -c "at $RUNNER_TEMP/venv/")" = 3
          test "$(docker run --rm "$IMAGE:$VERSION-cuda" collect-env | grep -c 'at /opt/cuda/')" = 3

          docker run --detach --name baton --read-only --volume /cache --publish 127.0.0.1:8000:8000 \
            "$IMAGE:$VERSION" serve HuggingFaceTB/SmolLM2-135M-Instruct
          trap 'docker logs baton; docker rm --force --volumes baton' EXIT
          curl --fail --silent --retry 100 --retry-delay 3 --retry-all-errors 127.0.0.1:8000/ready
          curl --fail --silent 127.0.0.1:8000/v1/completions --header 'Content-Type: application/json' \
            --data '{"prompt": "The capital of France is", "temperature": 0}' | grep Paris

      - name: Push the images and the chart
        env:
          LOGIN: ${{ vars.REGISTRY_USER || github.actor }}
          TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          docker login "$REGISTRY" --username "$LOGIN" --password-stdin <<<"$TOKEN"
          helm registry login "$REGISTRY" --username "$LOGIN" --password-stdin <<<"$TOKEN"
          docker push "$IMAGE:$VERSION"
          docker push "$IMAGE:$VERSION-cuda"
          helm push "target/dist/baton-$VERSION.tgz" "oci://$REGISTRY/$OWNER/charts"

      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          flags=(--verify-tag --notes "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md")
          [[ $VERSION != *-* ]] || flags+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" target/dist/*.{tar.gz,whl,tgz,sha256}

  # A job of its own, so that nothing that builds can use the identity that PyPI trusts.
  pypi:
    if: vars.PUBLISH_TO_PYPI == 'true'
    needs: release
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      contents: read
      id-token: write
    steps:
      - name: Fetch the wheel
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release download "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --pattern '*.whl' --dir dist
      - uses: pypa/gh-action-pypi-publish@release/v1

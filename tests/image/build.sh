#!/bin/sh
# Builds the Dockerfile's targets with buildah, on base images made here, so that no registry is needed.
# It needs root, and Debian's buildah and mmdebstrap.
# Usage, from the repository's root: tests/image/build.sh FOLDER [base|torch|own-vllm|own-sglang]...
set -eu
unset PYTHONPATH
mkdir -p "$1"
folder=$(realpath "$1")
shift
[ $# -gt 0 ] || set -- base torch own-vllm own-sglang
export BUILDAH_ISOLATION=chroot
buildah="buildah --root $folder/storage --runroot $folder/run --storage-driver overlay"

# pip in the build finds packages as pip here does: the same variables, and the files that they name.
pip_variables=$(env | grep '^PIP_[A-Z_]*=[^ ]*$' || true)
volumes=$(for path in $(echo "$pip_variables" | sed -n 's/^[^=]*=\//\//p'); do echo "--volume $path:$path:ro"; done)

build() {
    $buildah bud --pull-never --network host $volumes --target "$1" --build-arg "$2" --tag "localhost/$image" .
}

for image; do
    case $image in
    base)
        mmdebstrap --quiet --variant apt --include python3-venv,python3-dev,ca-certificates bookworm "$folder/base.tar"
        container=$($buildah from scratch)
        $buildah add --quiet "$container" "$folder/base.tar" /
        rm "$folder/base.tar"
        $buildah config $(printf -- '--env %s ' PATH=/usr/sbin:/usr/bin $pip_variables) "$container"
        $buildah commit --quiet --rm "$container" localhost/base
        ;;
    torch)
        build torch BASE=localhost/base
        ;;
    own-vllm | own-sglang)
        engine=${image#own-}
        # A user's image: the tests' CPU variant, patched, in a virtual environment and with an entry point.
        container=$($buildah from --pull-never localhost/base)
        $buildah run --network host "$container" sh -c \
            'apt-get update -qq && apt-get install -qq --no-install-recommends g++ libnuma1 && python3 -m venv --without-pip /opt/venv'
        packages=$($buildah mount "$container")/opt/venv/lib/python3.11/site-packages
        tar -C ".venv-$engine/lib/python3.11/site-packages" -c --anchored --no-wildcards-match-slash \
            --exclude './*baton*' --exclude './ray' --exclude './ray-*' --exclude './nixl*' --exclude './.nixl*' . |
            tar -C "$packages" -x
        echo 'PATCHED = True' >> "$packages/$engine/version.py"
        $buildah config --env PATH=/opt/venv/bin:/usr/sbin:/usr/bin --entrypoint "[\"$engine\", \"serve\"]" "$container"
        $buildah commit --quiet --rm "$container" "localhost/users-$engine"
        build own-engine "ENGINE_IMAGE=localhost/users-$engine"
        ;;
    *)
        echo "$0: '$image' is not base, torch, own-vllm or own-sglang" >&2
        exit 2
        ;;
    esac
done
$buildah rmi --prune

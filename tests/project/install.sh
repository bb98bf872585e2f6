#!/bin/sh
# Installs Baton into a new, temporary virtual environment, and runs test_install.py against it.
# Usage, from the repository's root: tests/project/install.sh HOW [PYTEST_ARGUMENT...]
#   wheel    from a wheel, with the newest dependencies that pyproject.toml allows
#   lowest   from a wheel, with each dependency at its lower bound
#   git      from a git URL, with the newest dependencies
set -eu
# pip would take what it finds there for installed.
unset PYTHONPATH
how=$1
shift
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
trap 'exit 130' INT TERM

.venv/bin/python -m venv "$folder/venv"
pip="$folder/venv/bin/pip --quiet"

case $how in
wheel | lowest)
    $pip wheel --no-deps --wheel-dir "$folder" .
    baton=$(echo "$folder"/*.whl)
    ;;
git)
    # A repository of its own, so that the commit has the files as they are now.
    git init --quiet --bare "$folder/baton.git"
    git="git --git-dir $folder/baton.git --work-tree . -c user.name=test -c user.email=test@localhost"
    $git add --all
    $git commit --quiet --no-gpg-sign --message Snapshot
    baton=git+file://$folder/baton.git
    # Without a compiler it still builds, as pure Python.
    CC=no-such-compiler $pip wheel --no-cache-dir --no-deps --wheel-dir "$folder/plain" "$baton"
    test -f "$folder"/plain/*-none-any.whl
    ;;
*)
    echo "$0: '$how' is not wheel, lowest or git" >&2
    exit 2
    ;;
esac

if [ "$how" = lowest ]; then
    .venv/bin/python -m tests.support.dependencies
else
    grep '^torch==' constraints.txt
fi > "$folder/pins.txt"
$pip install --no-compile --requirement "$folder/pins.txt" "$baton"
# A failure is most often a dependency's new release, so the log names them all.
"$folder/venv/bin/pip" list --format freeze | xargs

INSTALLED_VENV=$folder/venv .venv/bin/python -m pytest tests/project/test_install.py "$@"

#!/usr/bin/env bash
# The tests of engines and trainers on the oldest and the newest supported releases. Extra arguments go to pytest.
# Each row has its environment in .matrix/. ROWS=newest runs one row.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/python-env.sh

failed=""
for row in ${ROWS:-oldest newest}; do
    case $row in
    oldest) python=python3.11 locks="cpu test" ;;
    newest) python=python3.12 locks="cpu test newest" ;;
    *) echo "error: ROWS has $row, but the rows are oldest and newest." >&2 && exit 2 ;;
    esac
    venv=.matrix/$row
    # Locks go over one another, so after a change to any of them the last must be installed again.
    for name in $locks; do cmp -s "requirements/$name.lock" "$venv/$name.lock" || rm -f "$venv/newest.lock"; done
    if [ ! -x "$venv/bin/pip" ] && ! "$python" -m venv "$venv"; then
        echo "error: the row $row needs $python. Install it, and put it on PATH." >&2
        exit 2
    fi
    SLIME_VENV=$venv ensure_environment $locks
    "$venv/bin/python" -c 'from slime.core.versions import *; print({name: installed_version(name) for name in TESTED})'
    "$venv/bin/python" -m compileall -q slime
    "$venv/bin/python" -m pytest --slow tests/engines tests/training "$@" || failed+=" $row"
done
[ -z "$failed" ] || { echo "Failed:$failed" >&2 && exit 1; }

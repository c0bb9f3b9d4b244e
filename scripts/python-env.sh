# Source this from the repository's root. It makes .venv/ from the lock files, unless that is up to date.

# usage: ensure_environment NAME...      where requirements/NAME.lock is a lock file; SLIME_VENV names another folder
ensure_environment() {
    local name python bare venv=${SLIME_VENV:-.venv}
    if [ ! -x "$venv/bin/pip" ]; then
        for python in python3.12 python3.11 python3 ""; do
            "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null && break
        done
        if [ -z "$python" ]; then
            echo "error: slime needs Python 3.11 or 3.12. Install one, and put it on PATH." >&2
            exit 2
        fi
        "$python" -m venv "$venv"
    fi
    for name in "$@"; do
        if ! cmp -s "requirements/$name.lock" "$venv/$name.lock"; then
            echo "Installing requirements/$name.lock in $venv/ ..."
            [ "$name" = cpu ] && bare="" || bare=--no-deps # each file's first line says why
            "$venv/bin/pip" install --quiet --disable-pip-version-check $bare -r "requirements/$name.lock"
            cp "requirements/$name.lock" "$venv/$name.lock"
        fi
    done
    [ -x "$venv/bin/slime" ] || "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --editable .
}

#!/usr/bin/env bash
# Installs the source above this folder into ~/langdit-env, at its pinned versions. `ray up` runs it on every node.
set -euo pipefail
source_folder=$(cd "$(dirname "$0")/.." && pwd)
environment=$HOME/langdit-env

python3 -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "langdit needs Python 3.11 or newer.")'
# resources.compile needs a compiler and Python's headers.
headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
if ! python3 -c 'import ensurepip' 2>/dev/null || ! type g++ >/dev/null 2>&1 || [ ! -e "$headers/Python.h" ]; then
  sudo -n apt-get update
  sudo -n apt-get install -y python3-venv python3-dev g++
fi
[ -x "$environment/bin/pip" ] || python3 -m venv "$environment"
"$environment/bin/pip" install --quiet --constraint "$source_folder/constraints.txt" "$source_folder"

# `ray exec`, `ray attach` and `ray down` look for their commands in a login shell.
line='export PATH="$HOME/langdit-env/bin:$PATH"'
grep -qxF "$line" "$HOME/.bashrc" 2>/dev/null || echo "$line" >> "$HOME/.bashrc"

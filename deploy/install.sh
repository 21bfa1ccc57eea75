#!/usr/bin/env bash
# Installs the wheel beside it:  install.sh PYTHON
# `make wheel` puts both into dist/, with constraints.txt, and `ray up` copies that folder to each node.
set -euo pipefail
python=$1
cd "$(dirname "$0")"

# `ray up` never removes the wheel of an earlier version.
wheel=$(find . -name 'cdcls-*.whl' -printf '%T@ %p\n' | sort -n | tail -n 1 | cut -d ' ' -f 2)

# Nodes that share a home share this environment too, and the head is already running from it.
installed=$("$python" -c 'import sys; print(sys.prefix)')/cdcls.sha256
sha256sum "$wheel" constraints.txt | cmp --silent - "$installed" && exit

"$python" -m pip install --quiet --constraint constraints.txt "$wheel"
"$python" -m pip install --quiet --force-reinstall --no-deps "$wheel"  # the first skips new code that has the old version
sha256sum "$wheel" constraints.txt >"$installed"

#!/usr/bin/env bash
# Runs the README's program, the epoch-length example and test_systems.py with a Windows Python under Wine.
# It needs wine (Debian's wine and wine64), micromamba and uv.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD env=$PWD/.compat/windows

if [ ! -e "$env/.installed" ]; then
    micromamba create -q -y -p "$env" --platform win-64 -c conda-forge python=3.11
    uv pip install -q --target "$env/Lib/site-packages" --python-platform x86_64-pc-windows-msvc --python-version 3.11 \
        --only-binary :all: -r pyproject.toml --extra test "torch==2.9.*" "typer<0.21"  # Wine 8 cannot load what later ones need.
    touch "$env/.installed"
fi

# Wine's own C runtime lacks functions that NumPy calls, and OpenMP cannot read the processor's layout there.
export WINEDLLOVERRIDES="ucrtbase=n,b" KMP_AFFINITY=disabled
export WINEPREFIX=$env/prefix WINEDEBUG=-all WINEPATH="Z:$env/Library/bin" PYTHONPATH="Z:$root"
python() { wine "$env/python.exe" "$@" </dev/null 2>&1 | cat; }

python -m pytest -q -p no:cacheprovider examples tests/test_systems.py

cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT
cp -r "$root/data_samples" .
sed -n '/^```python$/,/^```$/p' "$root/README.md" | grep -v '^```' >readme.py
echo '    print("The program in the README served", queue.stats.to_dict()["patches"], "patches.")' >>readme.py
python readme.py

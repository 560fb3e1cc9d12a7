#!/bin/sh
# Installs torch for the given interpreter: the CPU build where there is no GPU, which saves several GB.
set -eu
python=$1
torch=torch==2.13.0

echo "Installing torch and the other packages; this takes a few minutes, once."
if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
    "$python" -m pip install --quiet "$torch+cpu" 2>/dev/null && exit
    # pip is not set up with a source of CPU builds. uv knows where PyTorch publishes them.
    "$python" -m pip install --quiet uv &&
        "$python" -m uv pip install --quiet --python "$python" --torch-backend cpu "$torch" && exit
    echo "No CPU build of torch was found, so pip takes its default build, which may include CUDA."
fi
"$python" -m pip install --quiet "$torch"

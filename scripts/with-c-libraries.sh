#!/bin/sh
# Runs a command with GSL and FFTW, which 21cmFAST builds against, in the compiler's reach.
# Installs them if it can without a password; otherwise prints the command that does.
set -eu

add_prefix() {
    export CPATH="$1/include${CPATH:+:$CPATH}"
    export LIBRARY_PATH="$1/lib${LIBRARY_PATH:+:$LIBRARY_PATH}"
    export LDFLAGS="-Wl,-rpath,$1/lib ${LDFLAGS:-}"
}

found() {
    printf '#include <gsl/gsl_rng.h>\n#include <fftw3.h>\n' | "${CC:-cc}" -E - >/dev/null 2>&1
}

has() { command -v "$1" >/dev/null 2>&1; }

if has brew; then add_prefix "$(brew --prefix)"; fi
if [ -n "${CONDA_PREFIX:-}" ]; then add_prefix "$CONDA_PREFIX"; fi

if ! found; then
    apt='apt-get update && apt-get install -y build-essential libgsl-dev libfftw3-dev'
    if has apt-get && [ "$(id -u)" = 0 ]; then
        sh -c "$apt"
    elif has apt-get && sudo -n true 2>/dev/null; then
        sudo sh -c "$apt"
    elif has brew; then
        brew install gsl fftw
    elif [ -n "${CONDA_PREFIX:-}" ]; then
        "${CONDA_EXE:-conda}" install --yes --channel conda-forge gsl fftw
    fi
fi

if ! found; then
    echo "21cmFAST needs a C compiler, GSL and FFTW. Run this, then make again:" >&2
    if has apt-get; then
        echo "    sudo sh -c '$apt'" >&2
    elif has dnf; then
        echo "    sudo dnf install gcc gsl-devel fftw-devel" >&2
    else
        echo "    conda install --channel conda-forge c-compiler gsl fftw" >&2
    fi
    exit 1
fi

exec "$@"

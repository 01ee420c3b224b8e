# The real parts of TensorRT and pycuda that load without a GPU. It needs python310.sh to have run first.
TENSORRT_PARTS=~/.cache/edge-cil-ci/tensorrt

install_wheels() {  # PYTHON FOLDER PACKAGE...
    "$1" -m pip install --quiet --only-binary :all: --no-deps --upgrade --target "$TENSORRT_PARTS/$2" "${@:3}"
}

# Install again whenever this script or the project's Python changes.
tensorrt_stamp=$(cat "${BASH_SOURCE[0]}" .python-version | cksum)
if [ "$(cat "$TENSORRT_PARTS/installed" 2>/dev/null)" != "$tensorrt_stamp" ]; then
    rm -rf "$TENSORRT_PARTS"

    # TensorRT-RTX has TensorRT's parser and builder, and they work without a driver.
    install_wheels .venv/bin/python rtx tensorrt-rtx-cu12-bindings==1.7.1.116 tensorrt-rtx-cu12-libs==1.7.1.116

    # The bindings of JetPack 6, of JetPack 7 and of the latest release. JetPack 6's Python is the one that all three
    # have builds for. To be imported, they need only empty libraries with the symbols that they link to.
    for version in 10.3.0 10.16.1.11 11.5.0.63; do
        install_wheels "$EDGE_CIL_TEST_PYTHON310" "$version" "tensorrt-cu12-bindings==$version"
        for library in nvinfer nvonnxparser nvinfer_plugin; do
            name="lib$library.so.${version%%.*}"
            printf 'void *%s(void) { return 0; }\n' create{InferBuilder,InferRefitter,InferRuntime}_INTERNAL \
                createNvOnnxParser{,Refitter}_INTERNAL get{Builder,}PluginRegistry getNvOnnxParserVersion \
                initLibNvInferPlugins | gcc -x c - -shared -fPIC -Wl,-soname,"$name" -o "$TENSORRT_PARTS/$version/$name"
        done
    done

    # pycuda can be imported over CUDA's stub of the driver.
    CONDA_OVERRIDE_CUDA=12.9 micromamba create --quiet --yes --prefix "$TENSORRT_PARTS/pycuda" \
        --override-channels --channel conda-forge "python=$(cat .python-version)" pycuda cuda-driver-dev_linux-64=12.9
    ln -sf targets/x86_64-linux/lib/stubs/libcuda.so "$TENSORRT_PARTS/pycuda/libcuda.so.1"
    echo "$tensorrt_stamp" > "$TENSORRT_PARTS/installed"
fi
export EDGE_CIL_TEST_TENSORRT="$TENSORRT_PARTS"

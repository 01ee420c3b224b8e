# The real parts of TensorRT and pycuda that load without a GPU.
TENSORRT_PARTS=~/.cache/edge-cil-ci/tensorrt

install_wheels() {  # FOLDER PACKAGE...
    .venv/bin/pip install --quiet --only-binary :all: --no-deps --upgrade --target "$TENSORRT_PARTS/$1" "${@:2}"
}

if [ ! -e "$TENSORRT_PARTS/installed" ]; then
    # TensorRT-RTX has TensorRT's parser and builder, and they work with no driver.
    install_wheels rtx tensorrt-rtx-cu12-bindings==1.7.1.116 tensorrt-rtx-cu12-libs==1.7.1.116

    # The bindings import over libraries that hold nothing but the symbols that they link to.
    for version in 10.3.0 10.16.1.11 11.4.0.106; do
        install_wheels "$version" "tensorrt-cu12-bindings==$version"
        for library in nvinfer nvonnxparser nvinfer_plugin; do
            name="lib$library.so.${version%%.*}"
            printf 'void *%s(void) { return 0; }\n' create{InferBuilder,InferRefitter,InferRuntime}_INTERNAL \
                createNvOnnxParser{,Refitter}_INTERNAL get{Builder,}PluginRegistry getNvOnnxParserVersion \
                initLibNvInferPlugins | gcc -x c - -shared -fPIC -Wl,-soname,"$name" -o "$TENSORRT_PARTS/$version/$name"
        done
    done

    # pycuda imports over CUDA's stub of the driver.
    CONDA_OVERRIDE_CUDA=12.9 micromamba create --quiet --yes --prefix "$TENSORRT_PARTS/pycuda" \
        --override-channels --channel conda-forge python=3.11 pycuda cuda-driver-dev_linux-64=12.9
    ln -sf targets/x86_64-linux/lib/stubs/libcuda.so "$TENSORRT_PARTS/pycuda/libcuda.so.1"
    touch "$TENSORRT_PARTS/installed"
fi
export EDGE_CIL_TEST_TENSORRT="$TENSORRT_PARTS"

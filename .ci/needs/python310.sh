# JetPack 6's Python and numpy, with what a device installs, and so no torch.
python310=~/.cache/edge-cil-ci/python310
if [ ! -x "$python310/bin/python" ]; then
    micromamba create --quiet --yes --prefix "$python310" --override-channels --channel conda-forge python=3.10 pip
fi
if ! cmp --silent pyproject.toml "$python310/pyproject.toml"; then
    "$python310/bin/python" -m pip install --quiet --editable '.[video,serve,heic]' numpy==1.26.4 \
        httpx hypothesis onnx opencv-python-headless psutil pytest
    cp pyproject.toml "$python310/"
fi
export EDGE_CIL_TEST_PYTHON310="$python310/bin/python"
